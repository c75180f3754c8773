"""The learning rate, as a factor that is a function of the step."""

import math
from collections.abc import Callable

from ..config.schema import SchedulerSettings

Schedule = Callable[[int], float]
_ONECYCLE_START, _ONECYCLE_END = 1 / 25, 1 / 25 / 1e4  # OneCycleLR's defaults.


def depends_on_length(settings: SchedulerSettings) -> bool:
    stretches = settings.name == "multistep" and settings.milestones is None
    return stretches or settings.name in ("cosine", "onecycle")


def build_schedule(settings: SchedulerSettings, steps_per_epoch: int, total: int) -> Schedule:
    def step_decay(step: int) -> float:
        return settings.gamma ** (step // steps_per_epoch // settings.step_size)

    def multistep(step: int) -> float:
        milestones = [total / 2, total * 3 / 4]
        if settings.milestones is not None:
            milestones = [epoch * steps_per_epoch for epoch in settings.milestones]
        passed = sum(step >= milestone for milestone in milestones)
        return settings.gamma**passed

    def cosine(step: int) -> float:
        warmup = int(settings.warmup_fraction * total)
        if step < warmup:
            return (step + 1) / warmup
        return _eased(1, 0, (step - warmup) / (total - warmup))

    def onecycle(step: int) -> float:
        peak = max(settings.warmup_fraction * total - 1, 0)
        if step < peak:
            return _eased(_ONECYCLE_START, 1, step / peak)
        return _eased(1, _ONECYCLE_END, (step - peak) / max(total - 1 - peak, 1))

    schedules = {"step": step_decay, "multistep": multistep, "cosine": cosine, "onecycle": onecycle}
    return schedules.get(settings.name, lambda step: 1.0)


def _eased(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2
