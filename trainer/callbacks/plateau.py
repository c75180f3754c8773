"""scheduler=plateau: torch's ReduceLROnPlateau, fed with the optimized metric."""

import math
from typing import Any, cast

import torch

from ..config.schema import SchedulerSettings
from ..training.hooks import Callback, LiveRun
from ..training.objective import Objective

_REMEMBERED = ("best", "num_bad_epochs")


class Plateau(Callback):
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
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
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
