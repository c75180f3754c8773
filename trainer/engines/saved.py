"""The one registry of state that a checkpoint walks, beside the engine's tensors."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import Any, Protocol

import torch

from ...data.batch import Batch
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.tensors import cpu_copy, map_tensors, moved_back, places_off_cpu
from ..runs.weights import encode
from ..tasks.task import Task, TaskRunner, copy_of
from .forward_state import ForwardState
from .optimizer_state import OptimizerExtras
from .state import Entry
from .state_tree import Holders, StateSnapshot, StateTree, defines_state_dict
from .update import Update

MODEL_STATE, TASK_STATE, OPTIMIZER_STATE = "state/model", "state/task", "state/optimizer"
_ON_DEVICE = "state/on_device/"
_PASSES = 2  # What one pass has changed may reach the loss only in the next.
_LISTED = 3
_WORDS = {"_modules": "the layers of", "_backward_hooks": "the hooks of"}
_WORDS |= dict.fromkeys(("_forward_pre_hooks", "_forward_hooks"), "the hooks of")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any) -> None: ...


class SavedState(dict[str, Stateful]):
    """By checkpoint key. Every rank walks it, and rank 0's states are written."""

    resume_check: "ResumeCheck | None" = None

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

    def __init__(self, task: TaskRunner, device: torch.device) -> None:
        self._position, self._holder, self._device = task.position, task.user_object, device
        self.tree = StateTree(Holders(self._holder), device)
        self._has_state_dict = defines_state_dict(self._holder)
        if self._has_state_dict and not hasattr(self._holder, "load_state_dict"):
            raise UserError("the task has a state_dict.\nGive it a load_state_dict too.")

    def state_dict(self) -> dict[str, Any]:
        state = self.tree.state_dict()
        state |= {"position": astuple(self._position)} if isinstance(self._holder, Task) else {}
        if self._has_state_dict:
            state["own"] = self._holder.state_dict()
            state |= {"own_on_device": places} if (places := places_off_cpu(state["own"])) else {}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tree.load_state_dict(state)
        if "position" in state:
            self._position.step, self._position.epoch = state["position"]
        if self._has_state_dict and "own" in state:
            self._holder.load_state_dict(
                moved_back(self._device, state["own"], state.get("own_on_device", []))
            )


class _OfAllStages:
    """Each stage of a pipeline changes only its own layers, and the last one the task."""

    def __init__(self, holder: Stateful, world: World) -> None:
        self._holder, self._world = holder, world

    def state_dict(self) -> dict[str, Any]:
        mesh, local = self._world.mesh, map_tensors(cpu_copy, self._holder.state_dict())
        states: list[dict[str, Any]] = self._world.gather(
            local if mesh.data_rank == mesh.tensor_rank == 0 else {}
        )
        return {key: value for state in states for key, value in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._holder.load_state_dict(state)


def saved_state_of(state: ForwardState, updates: list[Update], is_built_in: bool) -> SavedState:
    step, world, settings = state.rehearsal.inference.step, state.world, state.settings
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


class ResumeCheck:
    """Shows that training does not depend on what a checkpoint has to leave out. Collective.

    That is mostly a cache, a logger or something kept to look at. So a micro-batch goes through the
    task as it is, and again without those changes, as in a resumed run. The losses must agree.
    """

    def __init__(self, state: ForwardState, trees: dict[str, StateTree]) -> None:
        """The trees are by the prefix of their names."""
        self._state, self._trees, self._world = state, trees, state.world
        self._checks, self._checked = 0, set[str]()
        self._example: Any = None

    def begin_training(self, batch: Batch) -> None:
        self._example = copy_of(batch.parts[0])
        for tree in self._trees.values():
            tree.begin_training()

    def refuse_lost_state(self) -> None:
        """After an attempt's first step, and before each checkpoint."""
        if self._example is None:
            return
        names, flags = [], set[str]()
        for prefix, tree in self._trees.items():
            omissions = tree.omissions()
            names += [_described(prefix, *place) for place in omissions.unsaved]
            flags |= omissions.possible_flags
        if not self._checks:  # Their changes show only in that two like passes differ.
            self._state.find_holders()
            names += self._state.opaque
        everyone = self._world.gather((names, flags))
        names = list(dict.fromkeys(name for of_rank, _ in everyone for name in of_rank))
        self._checks += 1
        # A copy that is made anew may drift from the lost one, so some checks are repeated.
        if not names or (self._checked.issuperset(names) and self._checks.bit_count() > 1):
            return
        self._checked.update(names)
        if not self._resumes_alike(sorted(set().union(*(of_rank for _, of_rank in everyone)))):
            listed = " or ".join(names[:_LISTED]) + (" or others" if names[_LISTED:] else "")
            raise UserError(
                f"the loss depends on {listed}, which a checkpoint cannot hold, so a resumed run "
                "would go on from other values.\nKeep tensors, numbers and text, or define a "
                "state_dict and a load_state_dict that rebuilds the rest, in the task "
                "(get_extra_state and set_extra_state in a model). Make layers and hooks in "
                "__init__. For a copy of the model, add '+task.teacher=${model}'."
            )

    def _resumes_alike(self, possible_flags: list[str]) -> bool:
        """If not, one attribute at a time is tried on the other side: saved, or left out."""
        tolerance = 1e-5 if self._state.rehearsal.precision.name == "fp32" else 1e-3
        with self._state.trying() as present, self._state.completing(present):
            for gradients in (False, True):  # Some steps differentiate, and need them.
                expected = self._losses(present, gradients, resumed=False)
                if not any(self._world.gather(expected is None)):
                    break
            for changed in (set(), *({name} for name in possible_flags)):
                for tree in self._trees.values():
                    tree.misjudged ^= changed
                found = self._losses(present, gradients, resumed=True)
                is_alike = bool(expected and found) and all(
                    math.isclose(ours, theirs, rel_tol=tolerance) or not math.isfinite(ours)
                    for ours, theirs in zip(expected or (), found or (), strict=True)
                )
                if all(self._world.gather(is_alike)):
                    return True
                for tree in self._trees.values():
                    tree.misjudged ^= changed
        return False

    def _losses(self, present: StateSnapshot, gradients: bool, resumed: bool) -> list[float] | None:
        """None if a pass fails."""
        if resumed or gradients:  # The first passes see the live objects, which nothing has loaded.
            present.restore()
        try:
            if resumed:
                for tree in self._trees.values():
                    omissions = tree.omissions()
                    tree.forget(omissions.unsaved + omissions.stale_flags)
                present.load_state_dicts()
            with torch.set_grad_enabled(gradients):
                return [self._loss(number) for number in range(_PASSES)]
        except Exception:
            if self._world.mesh.pipeline > 1:
                raise  # The other stages wait for this one.
            return None

    def _loss(self, number: int) -> float:
        rehearsal, size = self._state.rehearsal, self._example.size
        task = rehearsal.inference.task
        # Not the seed of a past step, which would make a random layer just as it was made then.
        rehearsal.seed(task.position.step + 1, number)
        with rehearsal.on_local_samples():
            result = rehearsal.run(self._example, None)[1]
        if result is not None and task.combines:
            with rehearsal.norms.rehearsing(size, is_compared=False):
                result = task.combined(result, size).loss
        return 0.0 if result is None else float(result.detach().double().sum())


def _described(prefix: str, holder: str, key: str) -> str:
    owner = ".".join(filter(None, [prefix, holder]))
    return (
        f"{_WORDS[key]} {owner or 'the model'}" if key in _WORDS else f"{owner}.{key}".lstrip(".")
    )
