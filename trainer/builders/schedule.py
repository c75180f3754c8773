"""Building the schedule of the learning rate, and the objective that a plateau follows."""

import math
import numbers
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor

from ...general_util.errors import UserError
from ..attempts.progress import Length
from ..callbacks.plateau import Plateau
from ..config.schema import Settings
from ..optim.schedules import Schedule, build_schedule
from ..storage.metric_keys import held_out_key
from ..targets.build import locate
from ..tasks.task import Task
from ..training.objective import Objective
from ..training.split_metrics import SplitMetrics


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
    settings: Settings, splits: list[str], task: Task, metrics: SplitMetrics, is_strict: bool
) -> Objective:
    objective = Objective(settings, splits, metrics.directions, is_strict)
    if (names := task._logged_names) and not metrics:
        of_ema = [False, True] if settings.trainer.ema else [False]
        objective.require(
            [held_out_key(s, n, ema) for s in splits for ema in of_ema for n in names]
        )
    if settings.optimized_metric:  # Better asked now than after the first epoch.
        objective.mode_for(settings.optimized_metric)
    return objective
