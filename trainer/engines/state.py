"""What a checkpoint holds of an engine.

`EngineState` has the weights and each parameter's optimizer state, as whole tensors by plain name.
`SavedState` has the changed attributes of the model and the task, the rest of the optimizers'
state, and the state dicts of callbacks and feeds. A run whose loss depends on anything else is
refused.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...data.batch import Batch
from ...general_util import UserError
from ...general_util.distributed.world import World
from ...general_util.tensors import (
    cpu_copy,
    in_full_precision,
    is_sparse,
    map_tensors,
    moved_back,
    moved_to,
    places_off_cpu,
)
from ..optim.groups import GROUP_KEY, members_of
from ..runs.weights import Entry, encode
from ..tasks.task import Task, TaskRunner, copy_of
from . import tensor_parallel
from .forward_state import Rehearsal
from .inputs import EngineInputs
from .state_tree import Holders, StateSnapshot, StateTree, defines_state_dict, dotted
from .task_step import TaskStep
from .update import Update, is_torchs, with_modes


class EngineState:
    """Every method is collective. Engines that shard in another way have a subclass."""

    def __init__(self, step: TaskStep, updates: list[Update], world: World) -> None:
        self.model, self._updates, self.world = step.model, updates, world
        self.parameters = step.trained_parameters()
        """Those that are trained. A task's begin with `task.`."""
        of_model = set(self.model.parameters())
        self.of_task = {name: p for name, p in self.parameters.items() if p not in of_model}
        self._with_modes = [member for update in updates for member in with_modes(update.optimizer)]
        self.averages: dict[str, Tensor] = {}
        """trainer.ema's average of each trained parameter's held part, from the first step on."""
        for optimizer in self._with_modes:
            optimizer.train()

    def export_share(self, writers: Sequence[int], but: Container[str] = ()) -> Iterator[Entry]:
        """Copies of the entries that this rank writes, when these ranks write a checkpoint.

        A parameter and its state go to one of them, and everything else to rank 0.
        """
        loads = dict.fromkeys(writers if self.world.mesh.data == self.world.size else [0], 0)
        writer_of = {}
        for name, parameter in self.model.named_parameters():
            writer_of[name] = rank = min(loads, key=loads.__getitem__)
            loads[rank] += getattr(parameter, "ds_numel", parameter.numel())
        for key, value in itertools.chain(self._export_evaluated(), self.export_optimizer()):
            name = key.partition("/")[2].partition("/")[0]  # Of KIND/NAME or optimizer/NAME/FIELD.
            is_dense = isinstance(value, Tensor) and not is_sparse(value)
            if key not in but and self.world.rank == (writer_of.get(name, 0) if is_dense else 0):
                yield key, cpu_copy(value)

    def _export_evaluated(self) -> Iterator[Entry]:
        with self.optimizer_in_eval_mode():
            yield from self.export_weights()
            for name, parameter in self.of_task.items():
                yield name.replace(".", "/", 1), self._whole(parameter, parameter)

    @contextmanager
    def optimizer_in_eval_mode(self, is_exact: bool = True) -> Iterator[None]:
        """There and back may round, so the weights get their bits back if `is_exact`."""
        parameters = self.parameters.values() if self._with_modes and is_exact else ()
        kept = [(held, held.clone()) for held in (_local(self.held(p)) for p in parameters)]
        for optimizer in self._with_modes:
            optimizer.eval()
        yield
        for optimizer in self._with_modes:
            optimizer.train()
        for held, values in kept:
            held.copy_(values)

    def export_weights(self) -> Iterator[Entry]:
        """Whole on rank 0, one tensor at a time. Every rank must run through it."""
        for name, value in self.model.state_dict(keep_vars=True).items():
            is_parameter = isinstance(value, nn.Parameter)
            yield f"model/{name}", self._whole(value, value) if is_parameter else value

    def export_optimizer(self) -> Iterator[Entry]:
        yield from self._export_by_parameter()
        for name, parameter in self.parameters.items() if self._with_modes else ():
            yield f"training/{name}", self._whole(parameter, parameter)
        for name, average in self.averages.items():
            yield f"ema/{name}", self._whole(self.parameters[name], average)
        for update in self._updates:
            yield from _numbers_in_groups(update)
            if loss_scale := update.precision.export_loss_scale():
                yield "/".join(filter(None, ["loss_scale", update.plan.phase])), loss_scale

    def _export_by_parameter(self) -> Iterator[Entry]:
        for update in self._updates:
            for name, parameter in update.named.items():
                for key, value in update.optimizer.state.get(parameter, {}).items():
                    if isinstance(value, Tensor) and value.shape == parameter.shape:
                        value = self._whole(parameter, value)
                    # Several phases may each have a state of one parameter.
                    yield f"optimizer/{name}/{dotted(update.plan.phase, str(key))}", value

    def held(self, parameter: Tensor) -> Tensor:
        """The part of a parameter that this rank keeps between steps."""
        return parameter.detach()

    def whole_weights(self) -> dict[str, Any]:
        """A copy of the plain model's state dict, on the CPU of every rank."""
        return {key.removeprefix("model/"): cpu_copy(value) for key, value in self.export_weights()}

    def import_optimizer(self, entries: Iterable[Entry]) -> dict[str, Any]:
        """Returns the entries that are not the engine's."""
        others, in_training = {}, set[str]()
        by_phase = {update.plan.phase: update for update in self._updates}
        for key, value in entries:
            kind, _, rest = key.partition("/")
            owner, _, field = rest.rpartition("/")
            update = self._updates[0]
            if update.plan.phase and kind in ("optimizer", "group", "loss_scale"):
                phase, _, field = field.partition(".")
                update = by_phase[phase]
            if kind == "optimizer" and owner in update.named:
                # torch's optimizers keep state in the masters' type. Others may choose half.
                if torch.is_tensor(value) and is_torchs(update.optimizer):
                    value = in_full_precision(value)
                self._import_state(update.optimizer, update.named[owner], field, value)
            elif kind == "ema" and rest in self.parameters:
                self.averages[rest] = self._shard(self.parameters[rest], in_full_precision(value))
            elif kind == "training" and rest in self.parameters:
                self._assign(self.parameters[rest], value)
                in_training.add(rest)
            elif kind == "task" and (name := f"task.{rest}") in self.of_task.keys() - in_training:
                self._assign(self.of_task[name], value)
            elif kind == "group" and (group := _numbered_groups(update).get(int(owner))):
                group[field] = moved_to(self.world.device, value)
            elif kind == "loss_scale":
                update.precision.import_loss_scale(**value)
            elif kind not in ("optimizer", "ema", "group", "training"):
                others[key] = value
        return others

    @torch.no_grad()
    def _assign(self, parameter: Tensor, whole: Tensor) -> None:
        _local(self.held(parameter)).copy_(_local(self._shard(parameter, whole)))

    def _import_state(self, optimizer: Any, parameter: Tensor, key: str, value: Any) -> None:
        if isinstance(value, Tensor) and key == "step":
            value = self._placed_step(value, optimizer, parameter)
        elif isinstance(value, Tensor):
            value = self._shard(parameter, value)
        else:  # Such as LBFGS's history.
            value = map_tensors(lambda tensor: tensor.to(self.world.device, copy=True), value)
        optimizer.state[parameter][key] = value

    def _placed_step(self, step: Tensor, optimizer: Any, parameter: Tensor) -> Tensor:
        """Fused kernels count steps on the device, and all others on the CPU."""
        groups = [g for g in optimizer.param_groups if g.get("fused") or g.get("capturable")]
        is_fused = len(groups) == len(optimizer.param_groups)
        is_fused = is_fused or any(p is parameter for group in groups for p in group["params"])
        return step.to(parameter.device if is_fused else "cpu", copy=True)

    def _whole(self, parameter: Tensor, local: Tensor) -> Tensor:
        """`local` is the parameter itself, or a tensor that is split as its held part is."""
        return tensor_parallel.gather(parameter, local)

    def _shard(self, parameter: Tensor, whole: Tensor) -> Tensor:
        local = tensor_parallel.take_shard(parameter, whole)
        if local.shape != parameter.shape or local.is_sparse:
            return local.to(self.world.device, copy=True)
        # Fused optimizers need state laid out as its parameter is.
        return torch.empty_like(parameter, dtype=local.dtype).copy_(local)


def _local(held: Any) -> Tensor:
    """This rank's slice of FSDP's DTensor, or else the tensor itself."""
    return held.to_local() if hasattr(held, "to_local") else held


def _numbered_groups(update: Update) -> dict[int, dict[str, Any]]:
    groups = enumerate(update.optimizer.param_groups)
    return {g[GROUP_KEY].number if GROUP_KEY in g else place: g for place, g in groups}


def _numbers_in_groups(update: Update) -> Iterator[Entry]:
    """Some optimizers keep counters and estimates beside their settings."""
    for number, group in _numbered_groups(update).items():
        owner = getattr(group.get(GROUP_KEY), "optimizer", None) or update.optimizer
        if not type(owner).__module__.startswith("torch.optim"):
            for key, value in group.items():
                is_number = isinstance(value, Tensor) and value.numel() == 1
                if key != "lr" and (is_number or isinstance(value, bool | int | float)):
                    yield f"group/{number}/{dotted(update.plan.phase, key)}", value


class WeightAverage:
    """An exponential moving average of the weights, as torch.optim.swa_utils keeps one.

    Each rank averages the slices that it holds: no buffers, and none of a task's parameters.
    """

    def __init__(self, state: EngineState, decay: float, release: Callable[[], None]) -> None:
        self._state, self._decay, self._release = state, decay, release
        self._parameters = {n: p for n, p in state.parameters.items() if n not in state.of_task}

    def _pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        state, named = self._state, self._parameters
        # In one order on all ranks, which gather them in it. A fork may have unfrozen some.
        for name in (name for name in named if name not in state.averages):
            state.averages[name] = state.held(named[name]).clone()
        averages = [_local(state.averages[name]) for name in named]
        return averages, [_local(state.held(p)) for p in named.values()]

    @torch.no_grad()
    def update(self) -> None:
        if self._parameters:  # A run may train only its task's.
            torch._foreach_lerp_(*self._pairs(), 1 - self._decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        yield
        self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        self._release()
        if self._state.averages:
            for average, weight in zip(*self._pairs(), strict=True):
                kept = weight.clone()
                weight.copy_(average)
                average.copy_(kept)


MODEL_STATE, TASK_STATE, OPTIMIZER_STATE = "state/model", "state/task", "state/optimizer"
_ON_DEVICE = "state/on_device/"
_PASSES = 2  # What one pass has changed may reach the loss only in the next.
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
        trees = self._trees.items()
        names = [dotted(prefix, *place) for prefix, tree in trees for place in tree.changes()[1]]
        if not self._checks:  # Their changes show only in that two like passes differ.
            self._rehearsal.find_holders()
            names += self._rehearsal.opaque
        names = list(dict.fromkeys(itertools.chain(*self._world.gather(names))))
        self._checks += 1
        # A copy that is made anew may drift from the lost one, so some checks are repeated.
        if not names or (self._checked.issuperset(names) and self._checks.bit_count() > 1):
            return
        self._checked.update(names)
        if not self._resumes_alike():
            listed = " or ".join(names[:3]) + (" or others" if names[3:] else "")
            raise UserError(
                f"the loss depends on {listed}, which a checkpoint cannot hold, so a resumed run "
                "would go on from other values.\nKeep tensors, numbers and text, or define a "
                "state_dict and a load_state_dict that rebuilds the rest, in the task "
                "(get_extra_state and set_extra_state in a model). Make layers and hooks in "
                "__init__. For a copy of the model, add '+task.teacher=${model}'."
            )

    def _resumes_alike(self) -> bool:
        """This also settles what is left out beside it: flags, nothing or everything."""
        with self._rehearsal.trying() as present:
            for gradients in (False, True):  # Some steps differentiate, and need them.
                if all(self._world.gather(expected := self._losses(present, gradients, False))):
                    break
            for attempt, kinds in enumerate([(bool,), (), (object,)]):
                for tree in self._trees.values():
                    tree.leaves_out = kinds
                # A later attempt must succeed twice, since an iterator may just have come round.
                found = (self._losses(present, gradients, True) for _ in range(1 + bool(attempt)))
                if all(self._agree(expected, losses) for losses in found):
                    return True
        return False

    def _agree(self, expected: list[float], found: list[float]) -> bool:
        tolerance = 1e-5 if self._rehearsal.precision.name == "fp32" else 1e-3
        is_alike = bool(expected and found) and all(
            math.isclose(ours, theirs, rel_tol=tolerance) or not math.isfinite(ours)
            for ours, theirs in zip(expected, found, strict=True)
        )
        return all(self._world.gather(is_alike))

    def _losses(self, present: StateSnapshot, gradients: bool, resumed: bool) -> list[float]:
        """Empty if a pass fails."""
        if resumed or gradients:  # The first passes see the live objects, which nothing has loaded.
            present.restore()
        try:
            if resumed:
                for tree in self._trees.values():
                    tree.forget_lost()
                present.load_state_dicts()
            with torch.set_grad_enabled(gradients):
                return [self._loss(number) for number in range(_PASSES)]
        except Exception:
            if self._world.mesh.pipeline > 1:
                raise  # The other stages wait for this one.
            return []

    def _loss(self, number: int) -> float:
        rehearsal, task, size = self._rehearsal, self._rehearsal.task, self._example.size
        # Not the seed of a past step, which would make a random layer just as it was made then.
        rehearsal.seed(task.position.step + 1, number)
        result = rehearsal.run_local(self._example)
        if result is not None and task.combines:
            with rehearsal.norms.rehearsing(size):
                result = task.combined(result, size).loss
        return 0.0 if result is None else float(result.detach().double().sum())


class OptimizerExtras:
    """Each parameter's state is saved by its name, which any engine can take. This is the rest."""

    def __init__(self, optimizer: Optimizer, inputs: EngineInputs) -> None:
        self._optimizer, self._device = optimizer, inputs.world.device
        self._is_zero = inputs.traits.flattens_parameters
        engine, mesh = inputs.settings.engine_name, inputs.world.mesh
        self._is_sliced = self._is_zero or engine in ("fsdp", "pipeline") or mesh.tensor > 1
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
        for name, key in self._attributes.changes()[1]:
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
        if self._is_sliced:
            raise UserError(
                f"{type(member).__name__} keeps state that only its own state_dict knows, which "
                "the ranks cannot put together.\nUse engine=ddp, without dist.tensor_parallel."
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
