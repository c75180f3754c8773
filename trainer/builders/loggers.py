"""Building the loggers that the config names."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ...general_util.errors import UserError
from ..config.job import Job
from ..config.schema import Node
from ..targets.build import build

_BUILT_IN = ("tensorboard", "wandb", "mlflow")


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
        if name in _BUILT_IN or "_target_" not in section
    }
    rest = {name: value for name, value in section.items() if name not in nodes}
    keyed = {f"logger.{name}": node for name, node in nodes.items()}
    if "_target_" in rest:
        return keyed | {"logger": rest}
    if stray := [name for name, value in rest.items() if value is not None]:
        advice = f"Write logger.{next(iter(nodes))}.{stray[0]}" if nodes else "Set logger._target_"
        raise UserError(f"logger.{stray[0]} belongs to no logger.\n{advice}, or leave it out.")
    return keyed
