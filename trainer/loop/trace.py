"""Recording what each step reads, computes and updates, for `anyrank verify` to compare."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...data.batch import is_pair
from ...general_util.tensors import digest, tensors_in
from ..engines.cut_check import FixedDraws
from ..engines.task_step import StepCall
from ..runs.weights import save_tensors
from .callbacks import Callback, LiveRun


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
            if self._holds_still and _depends_on_micro_batches(module):
                self._events.append({"stage": "held", "name": type(module).__name__})
                module.eval()
            if self._holds_still and isinstance(module, nn.MultiheadAttention | nn.RNNBase):
                module.dropout = 0.0

    @contextmanager
    def _watch(self, step: int, call: StepCall) -> Iterator[None]:
        # A task with combine first runs without a graph, unless the rank has one micro-batch.
        if torch.is_grad_enabled() and not call.part.span.is_filler:
            self._place = {"step": step + 1, "part": call.part.span.number}
            self._size = call.part.size
            for name, value in _named_parts(call.part.data):
                self._note("data", name, value)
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
        if run.rank == 0:
            for name, value in weights.items():
                event = {"step": run.step, "part": math.inf, "stage": "update", "name": name}
                self._events.append(event | {"digest": digest(value)})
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


def _named_parts(data: Any) -> list[tuple[str, Any]]:
    if isinstance(data, Mapping):
        return [(f"the batch's {key!r}", value) for key, value in data.items()]
    return (
        [("the inputs", data[0]), ("the targets", data[1])]
        if is_pair(data)
        else [("the batch", data)]
    )


def _depends_on_micro_batches(module: nn.Module) -> bool:
    is_leaf = next(module.children(), None) is None
    drops = is_leaf and re.search("Drop|StochasticDepth", type(module).__name__)
    return isinstance(module, _BatchNorm) or bool(drops)
