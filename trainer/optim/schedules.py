"""The learning rate, as a factor that is a function of the step."""

from collections.abc import Callable

from ..config.schema import SchedulerSettings

Schedule = Callable[[int], float]


def depends_on_length(settings: SchedulerSettings) -> bool:
    stretches = settings.name == "multistep" and settings.milestones is None
    return stretches or settings.name in ("cosine", "onecycle", "linear", "wsd", "custom")
