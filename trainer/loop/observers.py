"""What watches a run without taking part in its steps.

The metrics, callbacks and loggers that the config names, curves.png, and `anyrank verify`'s trace.
"""

import inspect
import json
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...general_util import UserError, log
from ...general_util.accelerator import CPU
from ...general_util.distributed.world import World
from ...general_util.tensors import digest, tensors_in
from ..config import Job, Node, Settings, build
from ..engines.cut_check import FixedDraws
from ..engines.modules import switch_off_dropout
from ..engines.task_step import StepCall
from ..reports import plots
from ..reports.history import read_curves
from ..runs.weights import save_tensors
from ..tasks.task import TaskRunner
from .callbacks import Callback, LiveRun, defines
from .evaluation import SplitMetrics

_BUILT_IN_LOGGERS = ("tensorboard", "wandb", "mlflow")


def _named_nodes(group: Node | None, key: str) -> dict[str, Node]:
    """The entries of `metrics` or `callbacks`. One that is set to null is switched off."""
    nodes = {name: node for name, node in (group or {}).items() if node is not None}
    for name, node in nodes.items():
        if not isinstance(node, dict) or "_target_" not in node:
            raise UserError(f"{key}.{name} names no class.\nWrite +{key}.NAME._target_=mine.Class")
    return nodes


def build_metrics(settings: Settings, task: TaskRunner, world: World) -> SplitMetrics:
    metrics = {}
    for name, node in _named_nodes(settings.metrics, "metrics").items():
        if name in ("loss", "count", *task.logged_names):
            raise UserError(f"metrics.{name} has the name of one of the task's values.\nRename it.")
        metrics[name] = metric = build(node, f"metrics.{name}")
        if not all(hasattr(metric, method) for method in ("update", "compute", "reset")):
            raise UserError(f"metrics.{name} lacks update, compute or reset.\nUse torchmetrics.")
    task.feeds_metrics |= bool(metrics)
    return SplitMetrics(metrics, world)


def build_callbacks(settings: Settings) -> dict[str, Callback]:
    callbacks = {}
    for name, node in _named_nodes(settings.callbacks, "callbacks").items():
        CPU.seed_everything(settings.seed)
        callbacks[name] = callback = build(node, f"callbacks.{name}")
        if not isinstance(callback, Callback):
            raise UserError(f"callbacks.{name} is no anyrank.Callback.\nMake it a subclass.")
        if defines(callback, "state_dict") != defines(callback, "load_state_dict"):
            raise UserError(f"callbacks.{name} needs both state_dict and load_state_dict, or none.")
        if hook := _uncalled_hook(callback):
            raise UserError(
                f"callbacks.{name} has {hook}, which is never called.\nName it on_start, "
                "after_step, after_evaluation or on_end, or call it from one of those."
            )
    return callbacks


def _uncalled_hook(callback: Callback) -> str | None:
    """A method with a name such as Lightning's on_epoch_end, which the class itself never uses."""
    kinds = [kind for kind in type(callback).__mro__ if issubclass(kind, Callback)]
    methods = [pair for k in kinds for pair in vars(k).items() if inspect.isfunction(pair[1])]
    codes = [inspect.unwrap(method).__code__ for _, method in methods]
    for code in codes:  # The list grows by the functions and comprehensions within.
        codes += filter(inspect.iscode, code.co_consts)
    used = {name for code in codes for name in (*code.co_names, *code.co_consts)}
    hooks = (name for name, _ in methods if name.startswith(("on_", "after_", "before_")))
    return next((name for name in hooks if not hasattr(Callback, name) and name not in used), None)


class Loggers:
    """Those that the config names, as one. They are for rank 0 alone."""

    def __init__(self, job: Job, start_step: int) -> None:
        offered = {"run_dir": job.folder, "start_step": start_step, "config": job.config}
        self._loggers = []
        with ExitStack() as closing:
            for key, node in _logger_nodes(job.settings.logger or {}).items():
                self._loggers.append(logger := build(node, key, **offered))
                if hasattr(logger, "close"):
                    closing.callback(logger.close)
            self.close = closing.pop_all().close

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for logger in self._loggers:
            logger.log(step, dict(metrics))

    def log_image(self, step: int, name: str, path: Path) -> None:
        for logger in self._loggers:
            if hasattr(logger, "log_image"):
                logger.log_image(step, name, path)


def _logger_nodes(section: Node) -> dict[str, Node]:
    """Hydra merges the options of `logger=[a,b]`, so each built-in one has a key of its own.

    A `_target_` at the top is one more logger, and the other keys there are its arguments.
    """
    nodes = {
        name: node
        for name, node in section.items()
        if isinstance(node, dict) and "_target_" in node
        if name in _BUILT_IN_LOGGERS or "_target_" not in section
    }
    rest = {name: value for name, value in section.items() if name not in nodes}
    keyed = {f"logger.{name}": node for name, node in nodes.items()}
    if "_target_" in rest:
        return keyed | {"logger": rest}
    if stray := [name for name, value in rest.items() if value is not None]:
        advice = f"Write logger.{next(iter(nodes))}.{stray[0]}" if nodes else "Set logger._target_"
        raise UserError(f"logger.{stray[0]} belongs to no logger.\n{advice}, or leave it out.")
    return keyed


class Plots(Callback):
    def on_end(self, run: LiveRun) -> None:
        try:
            plots.plot_curves(read_curves(run.folder), run.folder / "curves.png")
        except Exception as error:  # The run's results do not depend on the picture.
            log.warning(f"cannot draw curves.png: {error}")


class StepTrace(Callback):
    """Writes trace-RANK.jsonl, and the first step's changes as update.safetensors."""

    def __init__(self, holds_still: bool = False, keeps_update: bool = False) -> None:
        self._holds_still, self._keeps_update = holds_still, keeps_update
        self._events: list[dict[str, Any]] = []
        self._place: dict[str, int] | None = None
        self._size = 0

    def on_start(self, run: LiveRun) -> None:
        engine = run._engine
        engine.watchers.append(self._watch)
        self._parameters = [name for name, _ in engine.model.named_parameters()]
        self._before = run.weights() if self._keeps_update else None
        for name, module in engine.model.named_modules():
            label = f"{name or 'the model'} ({type(module).__name__})"
            if not engine.settings.trainer.compile:
                module.register_forward_hook(partial(self._note_output, label))
            if self._holds_still:
                self._hold_still(module)

    def _hold_still(self, module: nn.Module) -> None:
        """Switch off what depends on the micro-batches by nature."""
        name, is_leaf = type(module).__name__, next(module.children(), None) is None
        if isinstance(module, _BatchNorm) or (is_leaf and re.search("Drop|StochasticDepth", name)):
            module.eval()
        switch_off_dropout(module)

    @contextmanager
    def _watch(self, step: int, call: StepCall) -> Iterator[None]:
        # A task with combine first runs without a graph, unless the rank has one micro-batch.
        if torch.is_grad_enabled() and not call.part.span.is_filler:
            self._place = {"step": step + 1, "part": call.part.span.number}
            self._size = call.part.size
            for number, tensor in enumerate(tensors_in(call.part.data), 1):
                self._note("data", f"tensor {number} of the batch", tensor)
        with FixedDraws(call.part.size) if self._holds_still else nullcontext():
            yield
        if hasattr(call, "scores"):
            self._note("loss", "the task's loss", call.scores.loss)
        self._place = None

    def _note_output(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        self._note("forward", name, output)

    def _note(self, stage: str, name: str, value: Any) -> None:
        if self._place is None:
            return
        tensors = [tensor.detach().cpu() for tensor in tensors_in(value)]
        event = {**self._place, "stage": stage, "name": name, "digest": digest(tensors)}
        if self._holds_still and tensors and tensors[0].shape[:1] == (self._size,):
            # A size for each sample, which can be compared however the batch was cut.
            rows = tensors[0].reshape(self._size, -1).double().abs().sum(1)
            event |= {"shape": list(tensors[0].shape[1:]), "rows": rows.tolist()}
        self._events.append(event)

    def after_step(self, run: LiveRun) -> None:
        weights = {k: v for k, v in run.weights().items() if isinstance(v, Tensor)}
        place = {"step": run.step, "part": math.inf, "stage": "update"}
        for name, value in weights.items() if run.rank == 0 else ():
            self._events.append(place | {"name": name, "digest": digest(value)})
        if self._before:
            changes = {n: (weights[n] - self._before[n]).float() for n in self._parameters}
            changes = _gradients_by_phase(run) if run._engine.settings.phases else changes
            if run.rank == 0:
                save_tensors(changes, run.folder / "update.safetensors")
        with (run.folder / f"trace-{run.rank}.jsonl").open("a") as file:
            file.writelines(json.dumps(event) + "\n" for event in self._events)
        self._events, self._before = [], None


def _gradients_by_phase(run: LiveRun) -> dict[str, Tensor]:
    """SGD's momentum after the first step. An unused parameter has none, which counts as zero."""
    engine = run._engine
    kept = dict(engine.state.export_optimizer())
    return {
        f"{name}, in the phase {update.plan.phase}": kept.get(
            f"optimizer/{name}/{update.plan.phase}.momentum_buffer", torch.zeros(parameter.shape)
        ).to("cpu", torch.float32)
        for update in engine.updates
        for name, parameter in update.named.items()
    }
