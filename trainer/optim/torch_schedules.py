"""torch's LRScheduler classes as functions of the step, so that they have no state to save."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from ...general_util.errors import UserError
from ..config.schema import SchedulerSettings

_OPTION_TYPES = (int, float, tuple, list)


class _StandIn(Optimizer):
    """Has another optimizer's options, which the scheduler may read and change."""

    def __init__(self, optimizer: Optimizer) -> None:
        groups = [
            {"params": [torch.zeros(1)], **_options_of(group), "lr": float(group["lr"])}
            for group in optimizer.param_groups
        ]
        super().__init__(groups, _options_of(optimizer.param_groups[0]))

    def step(self, closure: Any = None) -> Any:
        """Schedulers warn unless this is called before their own."""


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    own = {k: v for k, v in group.items() if k != "params" and isinstance(v, _OPTION_TYPES)}
    return copy.deepcopy(own)


class TorchSchedule:
    """It is stepped once for each step of the run. A resumed run first takes it through those."""

    def __init__(
        self, make: Callable[[Optimizer], Any], settings: SchedulerSettings, optimizer: Optimizer
    ) -> None:
        self._settings, self._groups = settings, list(optimizer.param_groups)
        self._stand_in = _StandIn(optimizer)
        self._initial = [_options_of(group) for group in self._stand_in.param_groups]
        self._scheduler, self._step = make(self._stand_in), 0
        self._stand_in.step()
        self._cycled: set[str] = set()
        """The options beside the rate that it changes, such as OneCycleLR's momentum."""

    def move_to(self, step: int) -> list[float]:
        """Returns each group's rate, and sets its other options. Steps never go back."""
        scheduled = self._stand_in.param_groups
        while self._step < step:
            self._step += 1
            try:
                self._scheduler.step()
            except ValueError as error:
                raise UserError(
                    f"the scheduler fails after {self._step} steps: {error}\nIts arguments count "
                    "steps, not epochs. Make them cover the run."
                ) from error
        rates = []
        for group, own, initial in zip(self._groups, scheduled, self._initial, strict=True):
            self._cycled |= {key for key in initial if key != "lr" and own[key] != initial[key]}
            group.update({key: own[key] for key in self._cycled if key in initial})
            rate = max(float(own["lr"]), initial["lr"] * (self._settings.min_factor or 0))
            rates.append(initial["lr"] if step < (self._settings.warmup_steps or 0) else rate)
        return rates
