"""The learning rate, as a factor that is a function of the step."""

import math
from collections.abc import Callable

from ..config.schema import SchedulerSettings

Schedule = Callable[[int], float]
_ONECYCLE_START, _ONECYCLE_END = 1 / 25, 1 / 25 / 1e4  # OneCycleLR's defaults.


def depends_on_length(settings: SchedulerSettings) -> bool:
    stretches = settings.name == "multistep" and settings.milestones is None
    return stretches or settings.name in ("cosine", "onecycle", "linear", "wsd", "custom")


def build_schedule(
    settings: SchedulerSettings,
    epochs_done: Callable[[int], int],
    total: int,
    own: Schedule | None = None,
) -> Schedule:
    """Steps count from 0. `own` is the factor of the plateau and custom schedulers."""
    warmup = settings.warmup_steps or 0
    if settings.name == "cosine":
        warmup = warmup or int(settings.warmup_fraction * total)

    def step_decay(step: int) -> float:
        return settings.gamma ** (epochs_done(step) // settings.step_size)

    def multistep(step: int) -> float:
        if settings.milestones is None:
            return settings.gamma ** sum(step >= own for own in (total / 2, total * 3 / 4))
        return settings.gamma ** sum(epochs_done(step) >= own for own in settings.milestones)

    def cosine(step: int) -> float:
        return _eased(1, 0, (step - warmup) / (total - warmup))

    def linear(step: int) -> float:
        return (total - step) / (total - warmup)

    def wsd(step: int) -> float:
        return min(1.0, (total - step) / (settings.decay_fraction * total))

    def onecycle(step: int) -> float:
        peak = warmup - 1 if warmup else max(settings.warmup_fraction * total - 1, 0)
        if step < peak:
            return _eased(_ONECYCLE_START, 1, step / peak)
        return _eased(1, _ONECYCLE_END, (step - peak) / max(total - 1 - peak, 1))

    shapes = {"step": step_decay, "multistep": multistep, "cosine": cosine, "onecycle": onecycle}
    shapes |= {"linear": linear, "wsd": wsd}
    shape = own or shapes.get(settings.name, lambda step: 1.0)

    def schedule(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        return max(shape(step), settings.min_factor or 0.0)

    return schedule


def _eased(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2
