"""The one registry of state that a checkpoint walks, beside the engine's tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import Any, Protocol

import torch

from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.tensors import cpu_copy, map_tensors, moved_back, places_off_cpu
from ..config.schema import Settings
from ..storage.nested import encode
from ..tasks.task import Task
from .forward_state import ForwardState
from .optimizer_state import OptimizerExtras
from .resume_check import ResumeCheck
from .state import Entry
from .state_tree import Holders, StateTree, has_own_state_dict
from .update import Update

MODEL_STATE, TASK_STATE, OPTIMIZER_STATE = "state/model", "state/task", "state/optimizer"
_ON_DEVICE = "state/on_device/"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any) -> None: ...


class SavedState(dict[str, Stateful]):
    """By checkpoint key. Every rank walks it, and rank 0's states are written."""

    resume_check: ResumeCheck | None = None

    def entries(self) -> Iterator[Entry]:
        if self.resume_check:
            self.resume_check.refuse_lost_state()
        for key, holder in self.items():
            state = holder.state_dict()
            if state or not key.startswith("state/"):
                yield key, [state]
            if not key.startswith("state/") and (places := places_off_cpu(state)):
                yield _ON_DEVICE + key, [places]

    def load(self, stored: Mapping[str, Any], device: torch.device) -> None:
        for key, holder in self.items():
            if key in stored:
                (state,), (places,) = stored[key], stored.get(_ON_DEVICE + key, [[]])
                holder.load_state_dict(moved_back(device, state, places) if places else state)

    def check(self) -> None:
        """Better refused now than at the first checkpoint."""
        for key, state in self.entries():
            encode(state, key, id)


class TaskState:
    """All but its trained parameters, which the engine saves with the model's."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self._position, self._holder, self._device = task._position, task._users_object, device
        self.tree = StateTree(Holders(self._holder), device)
        self._has_own = has_own_state_dict(self._holder)
        if self._has_own and not hasattr(self._holder, "load_state_dict"):
            raise UserError("the task has a state_dict.\nGive it a load_state_dict too.")

    def state_dict(self) -> dict[str, Any]:
        state = self.tree.state_dict()
        state |= {"position": astuple(self._position)} if isinstance(self._holder, Task) else {}
        if self._has_own:
            state["own"] = self._holder.state_dict()
            state |= {"own_on_device": places} if (places := places_off_cpu(state["own"])) else {}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tree.load_state_dict(state)
        if "position" in state:
            self._position.step, self._position.epoch = state["position"]
        if self._has_own and "own" in state:
            self._holder.load_state_dict(
                moved_back(self._device, state["own"], state.get("own_on_device", []))
            )


class _OfAllStages:
    """Each stage of a pipeline changes only its own layers, and the last one the task."""

    def __init__(self, holder: Stateful, world: World) -> None:
        self._holder, self._world = holder, world

    def state_dict(self) -> dict[str, Any]:
        mesh, own = self._world.mesh, map_tensors(cpu_copy, self._holder.state_dict())
        states: list[dict[str, Any]] = self._world.gather(
            own if mesh.data_rank == mesh.tensor_rank == 0 else {}
        )
        return {key: value for state in states for key, value in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._holder.load_state_dict(state)


def saved_state_of(
    state: ForwardState, updates: list[Update], settings: Settings, is_built_in: bool
) -> SavedState:
    step, world = state.rehearsal.inference.step, state.world
    model = StateTree(Holders(step.model), world.device, of_model=True)
    task = TaskState(step.task, world.device)
    saved = SavedState({MODEL_STATE: model, TASK_STATE: task})
    if world.mesh.pipeline > 1:
        saved = SavedState({key: _OfAllStages(holder, world) for key, holder in saved.items()})
    if not is_built_in or settings.callbacks:
        saved.resume_check = ResumeCheck(state, {"": model, "task": task.tree})
    for update in updates:
        key = "/".join(filter(None, [OPTIMIZER_STATE, update.plan.phase]))
        saved[key] = OptimizerExtras(update.optimizer, settings, world.device)
    return saved
