"""Building the schedule, the objective and the user's callbacks."""

import math
import numbers
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...general_util.seeding import seed_everything
from ..callbacks.plateau import Plateau
from ..config.schema import Settings
from ..optim.schedules import Schedule, build_schedule
from ..tasks.output_task import OutputTask
from ..tasks.task import Task
from ..training.hooks import Callback
from ..training.objective import Objective
from ..training.progress import Length
from ..training.split_metrics import SplitMetrics
from .targets import build, locate
from .task import named_nodes

log = get_child_logger("callbacks")


def schedule_for(settings: Settings, length: Length, plateau: Plateau | None) -> Schedule:
    own = plateau.factor if plateau else None
    if settings.scheduler.name == "custom":
        own = partial(
            _custom_factor, locate(asdict(settings.scheduler), "scheduler"), length.total_steps
        )
    return build_schedule(settings.scheduler, length.steps_per_epoch, length.total_steps, own)


def _custom_factor(function: Callable[[int, int], Any], total: int, step: int) -> float:
    factor = function(step, total)
    if not isinstance(factor, numbers.Real | Tensor) or not 0 <= float(factor) < math.inf:
        raise UserError(
            f"scheduler._target_ gave {factor!r} for step {step}.\nReturn a factor of 0 or more."
        )
    return float(factor)


def build_objective(
    settings: Settings, splits: list[str], task: Task, metrics: SplitMetrics
) -> Objective:
    objective = Objective(settings, splits, metrics.directions)
    if (names := getattr(task, "names", None)) and isinstance(task, OutputTask) and not metrics:
        prefixes = ["", "ema_"] if settings.trainer.ema else [""]
        objective.require(
            [f"{s}/{prefix}{n}" for s in splits for prefix in prefixes for n in names]
        )
    return objective


def build_callbacks(settings: Settings) -> dict[str, Callback]:
    callbacks = {}
    for name, node in named_nodes(settings.callbacks, "callbacks").items():
        seed_everything(settings.seed, torch.device("cpu"))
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
        # Lightning's and others' names for hooks would never be called.
        for hook in (m for m in dir(callback) if m.startswith(("on_", "after_", "before_"))):
            if not hasattr(Callback, hook) and callable(getattr(callback, hook)):
                log.warning(f"callbacks.{name} has {hook}, which is no hook of anyrank's.")
    return callbacks
