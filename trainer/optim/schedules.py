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
    custom: Schedule | None = None,
) -> Schedule:
    """Steps count from 0. `custom` is the factor of the plateau and custom schedulers."""
    warmup = settings.warmup_steps or 0
    if settings.name == "cosine":
        warmup = warmup or int(settings.warmup_fraction * total)

    def shape(step: int) -> float:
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

    def schedule(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        return max((custom or shape)(step), settings.min_factor or 0.0)

    return schedule


def _eased(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2
