"""Building the schedule, the objective and the user's callbacks."""

import inspect
import math
import numbers
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...general_util.errors import UserError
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
    if (names := getattr(task, "names", None)) and isinstance(task, OutputTask) and not metrics:
        prefixes = ["", "ema_"] if settings.trainer.ema else [""]
        objective.require(
            [f"{s}/{prefix}{n}" for s in splits for prefix in prefixes for n in names]
        )
    if settings.optimized_metric:  # Better asked now than after the first epoch.
        objective.mode_for(settings.optimized_metric)
    return objective


def build_callbacks(settings: Settings, is_strict: bool) -> dict[str, Callback]:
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
        if is_strict and (hook := _uncalled_hook(callback)):
            raise UserError(
                f"callbacks.{name} has {hook}, which is no hook of anyrank's and is never called."
                "\nName it on_start, after_step, after_evaluation or on_end, or call it from one."
            )
    return callbacks


def _uncalled_hook(callback: Callback) -> str | None:
    """A method with a name such as Lightning's on_epoch_end, which the class itself never uses."""
    kinds = [kind for kind in type(callback).__mro__ if issubclass(kind, Callback)]
    members = [item for kind in kinds for item in vars(kind).items()]
    methods = [(name, inspect.unwrap(own)) for name, own in members if inspect.isfunction(own)]
    codes, used = [method.__code__ for _, method in methods], set[Any]()
    while codes:
        code = codes.pop()
        used.update(code.co_names, (own for own in code.co_consts if isinstance(own, str)))
        codes += filter(inspect.iscode, code.co_consts)
    hooks = (name for name, _ in methods if name.startswith(("on_", "after_", "before_")))
    return next((name for name in hooks if not hasattr(Callback, name) and name not in used), None)
