"""What watches a run: its metrics, callbacks and loggers, and the display of its progress."""

import inspect
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ...general_util.accelerator import CPU
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ..config.job import Job
from ..config.schema import Node, Settings
from ..config.targets import build
from ..tasks.task import TaskRunner
from .callbacks import Callback
from .evaluation import SplitMetrics

_BUILT_IN_LOGGERS = ("tensorboard", "wandb", "mlflow")


def build_metrics(settings: Settings, task: TaskRunner, world: World) -> SplitMetrics:
    metrics = {}
    for name, node in _named_nodes(settings.metrics, "metrics").items():
        if name in ("loss", "count", *task.logged_names):
            raise UserError(f"metrics.{name} has the name of one of the task's values.\nRename it.")
        metrics[name] = metric = build(node, f"metrics.{name}")
        if not all(hasattr(metric, method) for method in ("update", "compute", "reset")):
            raise UserError(
                f"metrics.{name} lacks update, compute or reset.\nUse a torchmetrics class."
            )
    if metrics:
        task.request_metric_inputs()
    return SplitMetrics(metrics, world)


def _named_nodes(group: Node | None, key: str) -> dict[str, Node]:
    """The entries of `metrics` or `callbacks`. One that is set to null is switched off."""
    nodes = {name: node for name, node in (group or {}).items() if node is not None}
    for name, node in nodes.items():
        if not isinstance(node, dict) or "_target_" not in node:
            raise UserError(
                f"{key}.{name} names no class.\nWrite +{key}.NAME._target_=module.Class"
            )
    return nodes


def build_callbacks(settings: Settings) -> dict[str, Callback]:
    callbacks = {}
    for name, node in _named_nodes(settings.callbacks, "callbacks").items():
        CPU.seed_everything(settings.seed)
        callbacks[name] = callback = build(node, f"callbacks.{name}")
        if not isinstance(callback, Callback):
            raise UserError(
                f"callbacks.{name} is no anyrank.Callback.\nMake it a subclass of that."
            )
        saves, loads = (
            getattr(type(callback), m) is not getattr(Callback, m)
            for m in ("state_dict", "load_state_dict")
        )
        if saves != loads:
            raise UserError(
                f"callbacks.{name} needs both state_dict and load_state_dict, or neither."
            )
        if hook := _uncalled_hook(callback):
            raise UserError(
                f"callbacks.{name} has {hook}, which is no hook of anyrank's and is never called."
                "\nName it on_start, after_step, after_evaluation or on_end, or call it from one."
            )
    return callbacks


def _uncalled_hook(callback: Callback) -> str | None:
    """A method with a name such as Lightning's on_epoch_end, which the class itself never uses."""
    kinds = [kind for kind in type(callback).__mro__ if issubclass(kind, Callback)]
    members = [item for kind in kinds for item in vars(kind).items()]
    methods = [(name, inspect.unwrap(item)) for name, item in members if inspect.isfunction(item)]
    codes, used = [method.__code__ for _, method in methods], set[Any]()
    while codes:
        code = codes.pop()
        used.update(code.co_names, code.co_consts)
        codes += filter(inspect.iscode, code.co_consts)
    hooks = (name for name, _ in methods if name.startswith(("on_", "after_", "before_")))
    return next((name for name in hooks if not hasattr(Callback, name) and name not in used), None)


class Loggers:
    """Any number of loggers as one."""

    def __init__(self, loggers: list[Any], closing: ExitStack) -> None:
        self._loggers, self._closing = loggers, closing

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for logger in self._loggers:
            logger.log(step, dict(metrics))

    def log_image(self, step: int, name: str, path: Path) -> None:
        for logger in self._loggers:
            if hasattr(logger, "log_image"):
                logger.log_image(step, name, path)

    def close(self) -> None:
        self._closing.close()


def build_logger(job: Job, start_step: int) -> Loggers:
    """For rank 0 alone. Without a logger in the config, the result does nothing."""
    offered = {"run_dir": job.folder, "start_step": start_step, "config": job.config}
    loggers = []
    with ExitStack() as closing:
        for key, node in _logger_nodes(job.settings.logger or {}).items():
            loggers.append(logger := build(node, key, **offered))
            if hasattr(logger, "close"):
                closing.callback(logger.close)
        return Loggers(loggers, closing.pop_all())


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
