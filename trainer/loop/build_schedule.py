"""The schedules of the learning rate. All but torch's own give a factor for each step."""

import inspect
import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from ...general_util.errors import UserError
from ..config.schema import Node, SchedulerSettings, Settings
from ..config.targets import arguments_of, build, check_arguments, locate, parameters_of
from ..optim.groups import TorchSchedule
from ..runs.progress import Length
from .callbacks import Callback, LiveRun
from .objective import Objective

Schedule = Callable[[int], float]
_ONECYCLE_START, _ONECYCLE_END = 1 / 25, 1 / 25 / 1e4  # OneCycleLR's defaults.
_REMEMBERED = ("best", "num_bad_epochs")


class Plateau(Callback):
    """scheduler=plateau: torch's ReduceLROnPlateau, fed with the optimized metric."""

    def __init__(self, settings: SchedulerSettings, objective: Objective, base_rate: float) -> None:
        self._settings, self._objective = settings, objective
        # torch ignores falls below an absolute size, so it must see the real rate.
        self._base_rate = base_rate or 1.0
        self._state: dict[str, Any] = {"lr": self._base_rate}

    def factor(self, _step: int) -> float:
        return self._state["lr"] / self._base_rate

    def after_evaluation(self, run: LiveRun, metrics: dict[str, float]) -> None:
        settings, mode = self._settings, cast(Any, self._objective.mode)
        stand_in = torch.optim.SGD([torch.zeros(1)], lr=self._state["lr"])
        lowest = (settings.min_factor or 0) * self._base_rate
        scheduler = lr_scheduler.ReduceLROnPlateau(
            stand_in, mode, settings.factor, settings.patience, min_lr=lowest
        )
        watched = [self._objective.metric, mode]
        if self._state.get("watched") == watched:
            vars(scheduler).update({key: self._state[key] for key in _REMEMBERED})
        scheduler.step(metrics.get(str(self._objective.metric), math.nan))
        self._state = {key: getattr(scheduler, key) for key in _REMEMBERED}
        self._state |= {"lr": stand_in.param_groups[0]["lr"], "watched": watched}

    def state_dict(self) -> dict[str, Any]:
        return {**self._state, "base_rate": self._base_rate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A fork may have another optimizer.lr, to which the falls so far then apply.
        self._state = {**state, "lr": state["lr"] * (self._base_rate / state["base_rate"])}


def schedule_for(settings: Settings, length: Length, plateau: Plateau | None) -> Schedule:
    """Steps count from 0."""
    scheduler, total = settings.scheduler, length.total_steps
    warmup = scheduler.warmup_steps or 0
    if scheduler.name == "cosine":
        warmup = warmup or int(scheduler.warmup_fraction * total)
    shape: Schedule = plateau.factor if plateau else partial(_factor, scheduler, length, warmup)
    if (node := _custom_node(scheduler)) and not _takes_optimizer(node):
        function, arguments = locate(node, "scheduler"), arguments_of(node, "scheduler")
        check_arguments(function, "scheduler", ["step", "total"], arguments)
        shape = partial(_custom_factor, partial(function, **arguments), total)
    lowest = scheduler.min_factor or 0.0
    return lambda step: (step + 1) / warmup if step < warmup else max(shape(step), lowest)


def _factor(settings: SchedulerSettings, length: Length, warmup: int, step: int) -> float:
    """That of a built-in schedule, after the warm-up."""
    total, epochs_done = length.total_steps, length.epochs_done
    match settings.name:
        case "step":
            return settings.gamma ** (epochs_done(step) // settings.step_size)
        case "multistep" if settings.milestones is not None:
            return settings.gamma ** sum(epochs_done(step) >= n for n in settings.milestones)
        case "multistep":
            return settings.gamma ** sum(step >= n for n in (total / 2, total * 3 / 4))
        case "cosine":
            return _eased(1, 0, (step - warmup) / (total - warmup))
        case "linear":
            return (total - step) / (total - warmup)
        case "wsd":
            return min(1.0, (total - step) / (settings.decay_fraction * total))
        case "onecycle":
            peak = warmup - 1 if warmup else max(settings.warmup_fraction * total - 1, 0)
            if step < peak:
                return _eased(_ONECYCLE_START, 1, step / peak)
            return _eased(1, _ONECYCLE_END, (step - peak) / max(total - 1 - peak, 1))
    return 1.0


def _eased(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def _custom_node(settings: SchedulerSettings) -> Node | None:
    node = {"_target_": settings._target_, **(settings.arguments or {})}
    return node if settings.name == "custom" else None


def _takes_optimizer(node: Node) -> bool:
    target = locate(node, "scheduler")
    is_torchs = inspect.isclass(target) and issubclass(target, lr_scheduler.LRScheduler)
    return is_torchs or "optimizer" in parameters_of(target)


def torch_schedule_for(settings: Settings, total: int) -> Callable[..., TorchSchedule] | None:
    """For a `scheduler._target_` that takes the optimizer, and sets the rates itself."""
    node = _custom_node(settings.scheduler)
    if not node or not _takes_optimizer(node):
        return None
    make = partial(_torch_scheduler, node, "scheduler", total)
    return partial(TorchSchedule, make, settings.scheduler)


def _torch_scheduler(node: Node, key: str, total: int | None, optimizer: Optimizer) -> Any:
    node = {name: value for name, value in node.items() if name != "_partial_"}
    parameters = parameters_of(locate(node, key))
    offered: Node = {"optimizer": optimizer, "total_steps": None if "epochs" in node else total}
    if "schedulers" in parameters and isinstance(node.get("schedulers"), list):
        members = [member if isinstance(member, dict) else {} for member in node.pop("schedulers")]
        offered["schedulers"] = [  # As SequentialLR has.
            _torch_scheduler(member, f"{key}.schedulers.{number}", None, optimizer)
            for number, member in enumerate(members)
        ]
    scheduler = build(node, key, *([] if "optimizer" in parameters else [optimizer]), **offered)
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        raise UserError("ReduceLROnPlateau follows a metric, not the step.\nUse scheduler=plateau.")
    if not isinstance(scheduler, lr_scheduler.LRScheduler):
        raise UserError(
            f"{key}._target_={node['_target_']} takes an optimizer, and gives no LRScheduler.\n"
            "Name a subclass of that, or a function of (step, total)."
        )
    return scheduler


def _custom_factor(function: Callable[[int, int], Any], total: int, step: int) -> float:
    factor = function(step, total)
    if not isinstance(factor, numbers.Real | Tensor) or not 0 <= float(factor) < math.inf:
        raise UserError(
            f"scheduler._target_ gave {factor!r} for step {step}.\nReturn a factor of 0 or more."
        )
    return float(factor)
