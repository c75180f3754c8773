"""Parameter groups that start late or have an optimizer of their own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .torch_schedules import TorchSchedule

GROUP_KEY = "anyrank"
"""Under this key, a torch parameter group holds its GroupPlan."""


@dataclass
class GroupPlan:
    number: int
    """0 for the parameters that no entry of param_groups takes; the entries follow."""
    start_step: int = 0
    optimizer: Any = None
    is_waiting: bool = False


class GroupedOptimizer(torch.optim.Optimizer):
    """Several optimizers as one, with one state. A waiting group gets no update and no state."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        super().__init__([group for own in optimizers for group in own.param_groups], {})
        self.members = optimizers
        for optimizer in optimizers:
            self.state.update(optimizer.state)
            optimizer.state = self.state
            for group in optimizer.param_groups:
                group[GROUP_KEY].optimizer = optimizer

    def step(self, closure: Any = None) -> Any:
        # Under ZeRO, this object has one of its groups at a time.
        offered = {id(group) for group in self.param_groups if not group[GROUP_KEY].is_waiting}
        for place, optimizer in enumerate(self.members):
            groups = list(optimizer.param_groups)
            if active := [group for group in groups if id(group) in offered]:
                # In place, since an optimizer that wraps another shares this list with it.
                optimizer.param_groups[:] = active
                self._step_member(place, optimizer)
                optimizer.param_groups[:] = groups

    def _step_member(self, place: int, optimizer: torch.optim.Optimizer) -> None:
        """What it keeps for all its parameters, as MADGRAD does, is held apart from the others'."""
        state: Any = self.state
        for key in [key for key in state if type(key) is tuple and key[0] == place]:
            state[key[1]] = state.pop(key)
        optimizer.step()
        for name in [key for key in state if type(key) is str]:
            state[place, name] = state.pop(name)


def members_of(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    return optimizer.members if isinstance(optimizer, GroupedOptimizer) else [optimizer]


class Rates:
    """Sets each group's rate, and whether it waits, for a step."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, schedule: Callable[..., TorchSchedule] | None = None
    ) -> None:
        """Made before an engine replaces the groups' parameters by flat partitions."""
        groups = optimizer.param_groups
        self.base = self.initial = [float(group["lr"]) for group in groups]
        self._schedules = [schedule(own) for own in members_of(optimizer)] if schedule else []
        self._late = [(g[GROUP_KEY], list(g["params"])) for g in groups if GROUP_KEY in g]
        self._factor: float | None = None

    def move_to(self, step: int) -> None:
        """One of torch's schedulers gives each group a rate of its own, not one factor for all."""
        if self._schedules:
            self.base = [rate for own in self._schedules for rate in own.move_to(step)]
            self._factor = None

    def apply(self, optimizer: torch.optim.Optimizer, step: int, factor: float) -> list[Tensor]:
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


def start_late_momentum(optimizer: torch.optim.Optimizer, parameters: int) -> None:
    """Fused SGD fails on a group where only some parameters have had a gradient before."""
    if not 0 < len(optimizer.state) < parameters:
        return
    for group in optimizer.param_groups:
        if group.get("fused") and group.get("momentum"):
            new = [p for p in group["params"] if p not in optimizer.state]
            for parameter in new if len(new) < len(group["params"]) else ():
                if parameter.grad is not None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
