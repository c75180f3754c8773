"""What a checkpoint holds besides weights and each parameter's optimizer state.

That is the changed attributes of the model and the task, the rest of the optimizers' state, and the
state dicts of callbacks and feeds. A run whose loss depends on anything else is refused.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...data.batch import Batch
from ...general_util.errors import UserError
from ...general_util.tensors import cpu_copy, map_tensors, moved_back, moved_to, places_off_cpu
from ..optim.groups import members_of
from ..runs.weights import Entry, encode
from ..tasks.task import Task, TaskRunner, copy_of
from .forward_state import Rehearsal
from .inputs import EngineInputs
from .state_tree import Holders, StateSnapshot, StateTree, defines_state_dict
from .update import Update, is_torchs, with_modes

MODEL_STATE, TASK_STATE, OPTIMIZER_STATE = "state/model", "state/task", "state/optimizer"
_ON_DEVICE = "state/on_device/"
_PASSES = 2  # What one pass has changed may reach the loss only in the next.
_LISTED = 3
_WORDS = {
    "_modules": "the layers of",
    **dict.fromkeys(("_forward_pre_hooks", "_forward_hooks", "_backward_hooks"), "the hooks of"),
}
_PLAIN = (bool, int, float, str, type(None), Tensor, list, tuple)


class SavedState(dict[str, Any]):
    """By checkpoint key, objects with a state dict. Every rank walks it, and rank 0 writes."""

    def __init__(
        self, inputs: EngineInputs, rehearsal: Rehearsal, updates: list[Update], is_checked: bool
    ) -> None:
        self._world, device = inputs.world, inputs.world.device
        model = self[MODEL_STATE] = StateTree(Holders(inputs.model), device, of_model=True)
        task = self[TASK_STATE] = TaskState(inputs.task, device)
        trees = {"": model, "task": task.tree}
        self.resume_check = ResumeCheck(rehearsal, trees) if is_checked else None
        for update in updates:
            key = "/".join(filter(None, [OPTIMIZER_STATE, update.plan.phase]))
            self[key] = OptimizerExtras(update.optimizer, inputs)

    def entries(self) -> Iterator[Entry]:
        if self.resume_check:
            self.resume_check.refuse_lost_state()
        for key, holder in self.items():
            state, mesh = holder.state_dict(), self._world.mesh
            if mesh.pipeline > 1 and key in (MODEL_STATE, TASK_STATE):
                # Each stage changes only its layers, and the last one the task.
                sends = mesh.data_rank == mesh.tensor_rank == 0
                stages = self._world.gather(map_tensors(cpu_copy, state if sends else {}))
                state = {name: value for stage in stages for name, value in stage.items()}
            if state or not key.startswith("state/"):
                yield key, [state]
            if not key.startswith("state/") and (places := places_off_cpu(state)):
                yield _ON_DEVICE + key, [places]

    def load(self, stored: Mapping[str, Any], keys: Iterable[str]) -> None:
        for key in filter(stored.__contains__, keys):
            (state,), (places,) = stored[key], stored.get(_ON_DEVICE + key, [[]])
            moved = moved_back(self._world.device, state, places) if places else state
            self[key].load_state_dict(moved)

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
            places = state.get("own_on_device", [])
            self._holder.load_state_dict(moved_back(self._device, state["own"], places))


class ResumeCheck:
    """Shows that training does not depend on what a checkpoint has to leave out. Collective.

    That is mostly a cache, a logger or something kept to look at. So a micro-batch goes through the
    task as it is, and again without those changes, as in a resumed run. The losses must agree.
    """

    def __init__(self, rehearsal: Rehearsal, trees: dict[str, StateTree]) -> None:
        """The trees are by the prefix of their names."""
        self._rehearsal, self._trees, self._world = rehearsal, trees, rehearsal.world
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
            omissions = tree.sorted_changes()[1]
            names += [_described(prefix, *place) for place in omissions.unsaved]
            flags |= omissions.possible_flags
        if not self._checks:  # Their changes show only in that two like passes differ.
            self._rehearsal.find_holders()
            names += self._rehearsal.opaque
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
        tolerance = 1e-5 if self._rehearsal.precision.name == "fp32" else 1e-3
        with self._rehearsal.trying() as present, self._rehearsal.completing(present):
            for gradients in (False, True):  # Some steps differentiate, and need them.
                expected = self._losses(present, gradients, resumed=False)
                if not any(self._world.gather(expected is None)):
                    break
            known = {tree: tree.misjudged for tree in self._trees.values()}
            for changed in (set(), *({name} for name in possible_flags)):
                for tree in known:
                    tree.misjudged = known[tree] ^ changed
                found = self._losses(present, gradients, resumed=True)
                is_alike = bool(expected and found) and all(
                    math.isclose(ours, theirs, rel_tol=tolerance) or not math.isfinite(ours)
                    for ours, theirs in zip(expected or (), found or (), strict=True)
                )
                if all(self._world.gather(is_alike)):
                    return True
        return False

    def _losses(self, present: StateSnapshot, gradients: bool, resumed: bool) -> list[float] | None:
        """None if a pass fails."""
        if resumed or gradients:  # The first passes see the live objects, which nothing has loaded.
            present.restore()
        try:
            if resumed:
                for tree in self._trees.values():
                    omissions = tree.sorted_changes()[1]
                    tree.forget(omissions.unsaved + omissions.stale_flags)
                present.load_state_dicts()
            with torch.set_grad_enabled(gradients):
                return [self._loss(number) for number in range(_PASSES)]
        except Exception:
            if self._world.mesh.pipeline > 1:
                raise  # The other stages wait for this one.
            return None

    def _loss(self, number: int) -> float:
        rehearsal, task, size = self._rehearsal, self._rehearsal.task, self._example.size
        # Not the seed of a past step, which would make a random layer just as it was made then.
        rehearsal.seed(task.position.step + 1, number)
        result = rehearsal.run_local(self._example)
        if result is not None and task.combines:
            with rehearsal.norms.rehearsing(size, is_compared=False):
                result = task.combined(result, size).loss
        return 0.0 if result is None else float(result.detach().double().sum())


def _described(prefix: str, holder: str, key: str) -> str:
    owner = ".".join(filter(None, [prefix, holder]))
    if key in _WORDS:
        return f"{_WORDS[key]} {owner or 'the model'}"
    return f"{owner}.{key}".lstrip(".")


class OptimizerExtras:
    """Each parameter's state is saved by its name, which any engine can take. This is the rest."""

    def __init__(self, optimizer: Optimizer, inputs: EngineInputs) -> None:
        self._optimizer, self._device = optimizer, inputs.world.device
        self._is_zero, engine = inputs.traits.flattens_parameters, inputs.settings.engine_name
        is_sliced = self._is_zero or engine in ("fsdp", "pipeline")
        self._sliced_by = f"engine={engine}" if is_sliced else None
        if inputs.world.mesh.tensor > 1:
            self._sliced_by = "dist.tensor_parallel"
        for member in with_modes(optimizer) if self._is_zero else ():
            raise UserError(
                f"{type(member).__name__} moves the weights in its train and eval, and under ZeRO "
                "it has only copies of them.\nUse engine=ddp or fsdp."
            )
        members = enumerate(members_of(optimizer))
        self._members = {str(place): member for place, member in members if not is_torchs(member)}
        self._attributes = StateTree(self._members, self._device, ignored=("state", "param_groups"))

    def state_dict(self) -> dict[str, Any]:
        if not self._members:
            return {}
        state = self._optimizer.state
        shared = {key: state[key] for key in state if not isinstance(key, Tensor)}
        has_groups = any(len(member.param_groups) > 1 for member in self._members.values())
        if shared and has_groups and self._is_zero:
            raise UserError(
                f"the optimizer keeps {next(iter(shared))!r} for all its groups, and ZeRO steps "
                "them one by one.\nUse engine=ddp or fsdp."
            )
        self._refuse_lost_tensors()
        custom = _without_objects_in_groups(self._custom_states())
        return {"shared": shared, "attributes": self._attributes.state_dict(), "own": custom}

    def _refuse_lost_tensors(self) -> None:
        """As in a dict by parameter. An optimizer with its own state dict answers for those."""
        for name, key in self._attributes.sorted_changes()[1].unsaved:
            member = self._members[name]
            known = set(map(id, _leaves(dict(member.state))))
            tensors = [leaf for leaf in _leaves(vars(member)[key]) if type(leaf) is Tensor]
            if type(member).state_dict is Optimizer.state_dict and set(map(id, tensors)) - known:
                raise UserError(
                    f"{type(member).__name__} keeps tensors in {key}, which a checkpoint cannot "
                    "hold.\nKeep them in self.state[parameter]."
                )

    def _custom_states(self) -> dict[str, Any]:
        """The state dicts that tell more than an optimizer's `state` and its groups do."""
        states = {}
        for name, member in self._members.items():
            custom = {} if type(member).state_dict is Optimizer.state_dict else member.state_dict()
            known = {id(value) for value in _leaves(dict(member.state))}
            is_usual = custom.keys() == {"state", "param_groups"}
            if custom and not (is_usual and known.issuperset(map(id, _leaves(custom["state"])))):
                self._refuse_if_sliced(member)
                states[name] = custom
                continue
            for key, inner in vars(member).items():  # A wrapper's state dict may leave it out.
                if isinstance(inner, Optimizer) and inner.state and inner.state is not member.state:
                    self._refuse_if_sliced(inner)
                    states[f"{name}.{key}"] = inner.state_dict()
        return states

    def _refuse_if_sliced(self, member: Optimizer) -> None:
        if self._sliced_by:
            raise UserError(
                f"{type(member).__name__} keeps state that only its own state_dict knows, which "
                f"cannot be put together from the slices of {self._sliced_by}.\nUse engine=ddp."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, custom in state.get("own", {}).items():
            place, _, inner = name.partition(".")
            member = getattr(self._members[place], inner) if inner else self._members[place]
            self._refuse_if_sliced(member)
            groups, by_parameter = list(member.param_groups), member.state
            by_name = dict(by_parameter)
            member.load_state_dict(_with_objects_in_groups(custom, member.state_dict()))
            # Loading makes new groups and a new state, and others hold on to the old ones.
            for number, group in enumerate(groups):
                group.update(member.param_groups[number])
                member.param_groups[number] = group
            if member is not self._optimizer and member.state is not by_parameter:
                by_parameter.update(member.state)
                member.state = by_parameter
            member.state.update(by_name)
        self._attributes.load_state_dict(state.get("attributes", {}))
        self._optimizer.state.update(moved_to(self._device, state.get("shared", {})))


def _leaves(value: Any) -> list[Any]:
    if not isinstance(value, Mapping):
        return [value]
    return [leaf for item in value.values() for leaf in _leaves(item)]


def _without_objects_in_groups(state: Any) -> Any:
    """Functions and the like among a group's settings come from the constructor again."""
    if not isinstance(state, Mapping):
        return state
    return {
        key: [{k: v for k, v in group.items() if isinstance(v, _PLAIN)} for group in value]
        if key == "param_groups"
        else _without_objects_in_groups(value)
        for key, value in state.items()
    }


def _with_objects_in_groups(stored: Any, fresh: Any) -> Any:
    if not isinstance(stored, Mapping) or not isinstance(fresh, Mapping):
        return stored
    return {
        key: [new | old for new, old in zip(fresh[key], value, strict=True)]
        if key == "param_groups"
        else _with_objects_in_groups(value, fresh.get(key))
        for key, value in stored.items()
    }
