"""An optimizer's parameter groups: their rates, their late starts, and their other optimizers."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...general_util import UserError
from ..config.schema import SchedulerSettings

GROUP_KEY = "anyrank"
"""Under this key, a torch parameter group holds its GroupPlan."""
_OPTION_TYPES = (int, float, tuple, list)


@dataclass
class GroupPlan:
    number: int
    """0 for the parameters that no entry of param_groups takes; the entries follow."""
    start_step: int = 0
    optimizer: Any = None
    is_waiting: bool = False


class GroupedOptimizer(Optimizer):
    """Several optimizers as one, with one state. A waiting group gets no update and no state."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        super().__init__([group for member in optimizers for group in member.param_groups], {})
        self.members = optimizers
        for optimizer in optimizers:
            self.state.update(optimizer.state)
            optimizer.state = self.state
            for group in optimizer.param_groups:
                group[GROUP_KEY].optimizer = optimizer

    def step(self, closure: Any = None) -> Any:
        # Under ZeRO, this object has one of its groups at a time.
        offered = {id(group) for group in self.param_groups if not group[GROUP_KEY].is_waiting}
        state: Any = self.state
        for place, optimizer in enumerate(self.members):
            groups = list(optimizer.param_groups)
            if active := [group for group in groups if id(group) in offered]:
                # In place, since an optimizer that wraps another shares this list with it.
                optimizer.param_groups[:] = active
                # What it keeps for all its parameters, as MADGRAD does, is apart from the others'.
                for key in [key for key in state if type(key) is tuple and key[0] == place]:
                    state[key[1]] = state.pop(key)
                optimizer.step()
                for name in [key for key in state if type(key) is str]:
                    state[place, name] = state.pop(name)
                optimizer.param_groups[:] = groups


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.members if isinstance(optimizer, GroupedOptimizer) else [optimizer]


class _StandIn(Optimizer):
    """Has another optimizer's options, which the scheduler may read and change."""

    def step(self, closure: Any = None) -> Any:
        """Schedulers warn unless this is called before their own."""


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    options = {k: v for k, v in group.items() if k != "params" and isinstance(v, _OPTION_TYPES)}
    return copy.deepcopy(options)


class TorchSchedule:
    """One of torch's schedulers as a function of the step, so that it has no state to save.

    It is stepped once for each step of the run. A resumed run first takes it through those.
    """

    def __init__(
        self, make: Callable[[Optimizer], Any], settings: SchedulerSettings, optimizer: Optimizer
    ) -> None:
        self._settings, self._groups = settings, list(optimizer.param_groups)
        stand_ins = [
            {"params": [torch.zeros(1)], **_options_of(group), "lr": float(group["lr"])}
            for group in self._groups
        ]
        self._stand_in = _StandIn(stand_ins, _options_of(self._groups[0]))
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
        for group, now, initial in zip(self._groups, scheduled, self._initial, strict=True):
            self._cycled |= {key for key in initial if key != "lr" and now[key] != initial[key]}
            group.update({key: now[key] for key in self._cycled if key in initial})
            rate = max(float(now["lr"]), initial["lr"] * (self._settings.min_factor or 0))
            rates.append(initial["lr"] if step < (self._settings.warmup_steps or 0) else rate)
        return rates


class Rates:
    """Sets each group's rate, and whether it waits, for a step."""

    def __init__(
        self, optimizer: Optimizer, schedule: Callable[..., TorchSchedule] | None = None
    ) -> None:
        """Made before an engine replaces the groups' parameters by flat partitions."""
        groups = optimizer.param_groups
        self.base = self.initial = [float(group["lr"]) for group in groups]
        self._schedules = [*map(schedule, members_of(optimizer))] if schedule else []
        self._late = [(g[GROUP_KEY], list(g["params"])) for g in groups if GROUP_KEY in g]
        self._factor: float | None = None

    def move_to(self, step: int) -> None:
        """One of torch's schedulers gives each group a rate of its own, not one factor for all."""
        self.base = [rate for schedule in self._schedules for rate in schedule.move_to(step)]
        self._factor = None

    def apply(self, optimizer: Optimizer, step: int, factor: float) -> list[Tensor]:
        """Returns the parameters that sit this step out."""
        if factor != self._factor:
            self._factor = factor
            for group, rate in zip(optimizer.param_groups, self.base, strict=True):
                group["lr"] = rate * factor
        waiting = []
        for plan, parameters in self._late:
            plan.is_waiting = step < plan.start_step
            if plan.is_waiting:
                waiting += parameters
        return waiting


def start_late_momentum(optimizer: Optimizer, parameters: int) -> None:
    """Fused SGD fails on a group where only some parameters have had a gradient before."""
    if not 0 < len(optimizer.state) < parameters:
        return
    for group in optimizer.param_groups:
        if group.get("fused") and group.get("momentum"):
            new = [p for p in group["params"] if p not in optimizer.state]
            for parameter in new if len(new) < len(group["params"]) else ():
                if parameter.grad is not None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
