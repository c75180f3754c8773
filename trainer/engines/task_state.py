"""A task's state, but for its trained parameters, which the engine saves with the model's."""

from dataclasses import astuple
from typing import Any

import torch
from torch import nn

from ...general_util.errors import UserError
from ...general_util.tensors import moved_back, places_off_cpu
from ..tasks.task import Task
from .attributes import Attributes
from .model.holders import holders_in
from .model.snapshot import has_own_state_dict


class TaskState:
    def __init__(self, task: Task, device: torch.device, model: nn.Module | None = None) -> None:
        self._position, self._holder = task._position, task._users_object
        self._holders, self._model, self._device = holders_in(self._holder), model, device
        self._attributes = Attributes(self._holders, device)
        self._has_own = has_own_state_dict(self._holder)
        if self._has_own and not hasattr(self._holder, "load_state_dict"):
            raise UserError("the task has a state_dict.\nGive it a load_state_dict too.")

    def state_dict(self) -> dict[str, Any]:
        if self._holder is None:
            return {}
        self._refuse_late_copies()
        state = self._attributes.state_dict()
        state |= {"position": astuple(self._position)} if isinstance(self._holder, Task) else {}
        if self._has_own:
            state["own"] = self._holder.state_dict()
            state |= {"own_on_device": places} if (places := places_off_cpu(state["own"])) else {}
        return state

    def _refuse_late_copies(self) -> None:
        """A resumed run would copy the model again, as it is by then."""
        if self._model is None or self._has_own:
            return
        for name, held in holders_in(self._holder).items():
            is_new = name not in self._holders and isinstance(held, nn.Module)
            if is_new and _is_copy_of_a_part(held, self._model):
                raise UserError(
                    f"the task copies the model into {name} during the run, and a resumed run "
                    "could not restore that.\nTake it as an argument: '+task.teacher=${model}'."
                )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._attributes.load_state_dict(
            {key: state[key] for key in state if "/" in key or key == "on_cpu"}
        )
        if "position" in state:
            self._position.step, self._position.epoch = state["position"]
        if self._has_own and "own" in state:
            self._holder.load_state_dict(
                moved_back(self._device, state["own"], state.get("own_on_device", []))
            )


def _is_copy_of_a_part(module: nn.Module, model: nn.Module) -> bool:
    """Single layers are not counted, since unrelated networks have some alike."""
    if any(part is module for part in model.modules()):
        return False
    shapes = [parameter.shape for parameter in module.parameters()]
    parts = [part for part in model.modules() if part is model or list(part.children())]
    return bool(shapes) and any(
        type(part) is type(module) and [p.shape for p in part.parameters()] == shapes
        for part in parts
    )
