"""The one registry of state that a checkpoint walks, beside the engine's tensors."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from ...general_util.distributed.world import World
from ...general_util.tensors import map_tensors, moved_back, places_off_cpu
from ..config.schema import Settings
from ..storage.nested import encode
from .attributes import Attributes
from .model.holders import holders_in
from .optimizer_state import OptimizerExtras
from .state import Entry
from .task_state import TaskState
from .task_step import TaskStep
from .update import Update

MODEL_STATE, TASK_STATE, OPTIMIZER_STATE = "state/model", "state/task", "state/optimizer"
_ON_DEVICE = "state/on_device/"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any) -> None: ...


class SavedState(dict[str, Stateful]):
    """By checkpoint key. Every rank walks it, and rank 0's states are written."""

    def entries(self) -> Iterator[Entry]:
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


class _OfAllStages:
    """Each stage of a pipeline changes only its own layers, and the last one the task."""

    def __init__(self, holder: Stateful, world: World) -> None:
        self._holder, self._world = holder, world

    def state_dict(self) -> dict[str, Any]:
        mesh, own = self._world.mesh, map_tensors(Tensor.cpu, self._holder.state_dict())
        states: list[dict[str, Any]] = self._world.gather(
            own if mesh.data_rank == mesh.tensor_rank == 0 else {}
        )
        return {key: value for state in states for key, value in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._holder.load_state_dict(state)


def saved_state_of(
    step: TaskStep, updates: list[Update], settings: Settings, world: World
) -> SavedState:
    saved = SavedState()
    saved[MODEL_STATE] = Attributes(holders_in(step.model), world.device, of_model=True)
    saved[TASK_STATE] = TaskState(step.task, world.device, step.model)
    if world.mesh.pipeline > 1:
        saved = SavedState({key: _OfAllStages(own, world) for key, own in saved.items()})
    for update in updates:
        key = "/".join(filter(None, [OPTIMIZER_STATE, update.plan.phase]))
        saved[key] = OptimizerExtras(update.optimizer, settings, world.device)
    return saved
