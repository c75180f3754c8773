"""A task's state, but for its trained parameters, which the engine saves with the model's."""

from dataclasses import astuple
from typing import Any

import torch

from ...general_util.errors import UserError
from ..tasks.task import Task
from .attributes import Attributes
from .model.holders import holders_in
from .model.snapshot import has_own_state_dict


class TaskState:
    def __init__(self, task: Task, device: torch.device) -> None:
        self._position, self._holder = task._position, task._users_object
        self._attributes = Attributes(holders_in(self._holder), device)
        self._has_own = has_own_state_dict(self._holder)
        if self._has_own and not hasattr(self._holder, "load_state_dict"):
            raise UserError("the task has a state_dict.\nGive it a load_state_dict too.")

    def state_dict(self) -> dict[str, Any]:
        if self._holder is None:
            return {}
        state = self._attributes.state_dict()
        state |= {"position": astuple(self._position)} if isinstance(self._holder, Task) else {}
        return state | ({"own": self._holder.state_dict()} if self._has_own else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._attributes.load_state_dict(
            {key: state[key] for key in state if "/" in key or key == "on_cpu"}
        )
        if "position" in state:
            self._position.step, self._position.epoch = state["position"]
        if self._has_own and "own" in state:
            self._holder.load_state_dict(state["own"])
