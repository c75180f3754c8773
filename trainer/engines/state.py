"""An engine's weights and optimizer state, as whole tensors by plain parameter name."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...general_util.distributed.world import World
from ...general_util.tensors import cpu_copy, in_full_precision, is_sparse, map_tensors, moved_to
from ..optim.groups import GROUP_KEY
from ..runs.weights import Entry
from . import tensor_parallel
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
        self._set_optimizers_to_train()

    def export_share(self, writers: Sequence[int], but: Container[str] = ()) -> Iterator[Entry]:
        """Copies of the entries that this rank writes, when these ranks write a checkpoint.

        A parameter and its state go to one of them, and everything else to rank 0.
        """
        mesh, weights = self.world.mesh, self.model.state_dict(keep_vars=True)
        loads = dict.fromkeys(writers if mesh.data == self.world.size else [0], 0)
        named = {name: value for name, value in weights.items() if isinstance(value, nn.Parameter)}
        writer_of: dict[Any, int] = {}
        for parameter in dict.fromkeys(named.values()):
            writer_of[parameter] = rank = min(loads, key=loads.__getitem__)
            loads[rank] += getattr(parameter, "ds_numel", parameter.numel())
        for key, value in itertools.chain(self._export_evaluated(), self.export_optimizer()):
            kind, _, name = key.partition("/")
            name = name.rpartition("/")[0] if kind == "optimizer" else name
            owner = (named if kind == "model" else self.parameters).get(name)
            is_dense = isinstance(value, Tensor) and not is_sparse(value)
            if key not in but and self.world.rank == (writer_of.get(owner, 0) if is_dense else 0):
                yield key, cpu_copy(value)

    def _export_evaluated(self) -> Iterator[Entry]:
        with self.optimizer_in_eval_mode():
            yield from self.export_weights()
            yield from self.export_task()

    @contextmanager
    def optimizer_in_eval_mode(self, is_exact: bool = True) -> Iterator[None]:
        """There and back may round, so the weights get their bits back if `is_exact`."""
        parameters = self.parameters.values() if self._with_modes and is_exact else ()
        kept = [(held, held.clone()) for held in (_local(self.held(p)) for p in parameters)]
        for optimizer in self._with_modes:
            optimizer.eval()
        yield
        self._set_optimizers_to_train()
        for held, values in kept:
            held.copy_(values)

    def _set_optimizers_to_train(self) -> None:
        for optimizer in self._with_modes:
            optimizer.train()

    def export_weights(self) -> Iterator[Entry]:
        """Whole on rank 0, one tensor at a time. Every rank must run through it."""
        for name, value in self.model.state_dict(keep_vars=True).items():
            is_parameter = isinstance(value, nn.Parameter)
            yield f"model/{name}", self._whole(value, value) if is_parameter else value

    def export_task(self) -> Iterator[Entry]:
        for name, parameter in self.of_task.items():
            yield name.replace(".", "/", 1), self._whole(parameter, parameter)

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
                    yield f"optimizer/{name}/{_field(update, key)}", value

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


def _field(update: Update, key: str) -> str:
    """Several phases may each have a state of one parameter."""
    return f"{update.plan.phase}.{key}" if update.plan.phase else key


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
                    yield f"group/{number}/{_field(update, key)}", value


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
