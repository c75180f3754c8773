"""The optimizer under ZeRO: its step, its loss scale and its state.

It steps on each parameter's piece of ZeRO's flat partitions. On a whole partition, it could neither
leave out a parameter that got no gradient, nor count the steps of each.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from ...general_util.tensors import cpu_copy
from ..optim.groups import start_late_momentum
from . import tensor_parallel
from .losses import zeroed_gradients
from .precision import Precision
from .state import EngineState, Entry
from .update import Update

_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000  # As in torch's GradScaler.


class Fragment(NamedTuple):
    """The part of one parameter that this rank updates."""

    values: nn.Parameter
    """A view of the partition."""
    in_partition: int
    in_parameter: int

    def of(self, whole: Tensor) -> Tensor:
        return whole.flatten().narrow(0, self.in_parameter, len(self.values))


class ZeroOptimizer(torch.optim.Optimizer):
    """What DeepSpeed gets. It replaces this one's parameters by its partitions, from stage 1 on."""

    def __init__(self, inner: torch.optim.Optimizer) -> None:
        groups = [{"params": list(g["params"]), "lr": g["lr"]} for g in inner.param_groups]
        super().__init__(groups, {})
        self.inner, self.unused = inner, set[Tensor]()
        self.fragments: dict[Tensor, Fragment] = {}
        self._by_partition: dict[Tensor, list[Tensor]] = {}
        self._is_split = False
        self._group_of = {p: group for group in inner.param_groups for p in group["params"]}

    def split(self, zero: Any, stage: int, data_rank: int) -> None:
        """Hand the inner optimizer the fragments in place of the parameters."""
        self._is_split = True
        for partition, parameters in _partitions(zero, stage):
            offset = 0
            for parameter in parameters:
                if stage == 3:  # An equal slice of each, padded at the end.
                    size = parameter.partition_numel()
                    places = offset, min(size * data_rank, parameter.ds_numel)
                    offset, size = offset + size, min(size, parameter.ds_numel - places[1])
                elif mapping := parameter._hp_mapping:
                    places = mapping.hp_fragment_address.start, mapping.lp_fragment_address.start
                    size = mapping.hp_fragment_address.numel
                else:
                    size = 0
                if size:
                    values = nn.Parameter(partition.detach().narrow(0, places[0], size))
                    self.fragments[parameter] = Fragment(values, *places)
                    self._by_partition.setdefault(partition, []).append(parameter)
        for group in self.inner.param_groups:
            for parameter in group["params"]:
                self._split_state(parameter)
            held = [self.fragments[p].values for p in group["params"] if p in self.fragments]
            group["params"][:] = held

    def _split_state(self, parameter: Any) -> None:
        """Adagrad, for one, makes its state in its constructor."""
        state, fragment = self.inner.state.pop(parameter, {}), self.fragments.get(parameter)
        shape = getattr(parameter, "ds_shape", parameter.shape)
        for key, value in state.items() if fragment else ():
            if fragment and key != "step" and getattr(value, "shape", None) == shape:
                value = fragment.of(value).to(fragment.values.device, copy=True)
            self.inner.state[self.fragments[parameter].values][key] = value

    def step(self, closure: Any = None) -> Any:
        if not self._is_split:
            for parameter in self.unused:
                parameter.grad = None
            start_late_momentum(self.inner, len(self._group_of))
            return self.inner.step()
        # DeepSpeed offers one partition at a time.
        for partition in (p for group in self.param_groups for p in group["params"]):
            if partition.grad is not None and partition in self._by_partition:
                self._step_on(partition, partition.grad)
        return None

    def _step_on(self, partition: Tensor, gradient: Tensor) -> None:
        parameters = self._by_partition[partition]
        used = [self.fragments[p] for p in parameters if p not in self.unused]
        for values, start, _ in used:
            values.grad = gradient.narrow(0, start, len(values))
        # Only that group, since some optimizers count their steps in each.
        groups, self.inner.param_groups = self.inner.param_groups, [self._group_of[parameters[0]]]
        start_late_momentum(self.inner, len(self.fragments))
        self.inner.step()
        self.inner.param_groups = groups
        for fragment in used:
            fragment.values.grad = None


def _partitions(zero: Any, stage: int) -> list[tuple[Tensor, list[Any]]]:
    if stage == 3:
        return list(zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True))
    return list(zip(zero.single_partition_of_fp32_groups, zero.bit16_groups, strict=True))


class ZeroPrecision(Precision):
    """DeepSpeed enters autocast itself. From stage 1 on, the loss scale is managed here."""

    def __init__(self, name: str, engine: Any) -> None:
        self.name, self._engine, self.scaler = name, engine, engine.torch_autocast_z0_gradscaler
        self._scale: dict[str, Any] | None = None
        if name == "fp16" and engine.zero_optimization_stage() > 0:
            # ZeRO's own scaler for autocast clips before it unscales, and sees one partition only.
            engine.optimizer.torch_autocast_gradscaler = None
            self._set_scale(_FIRST_SCALE, 0)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def after_step(self) -> None:
        if self._scale:
            scale, applied = self._scale["scale"], self._engine.was_step_applied()
            good_steps = (self._scale["good_steps"] + 1) % _GROWTH_INTERVAL if applied else 0
            if good_steps == 0:
                scale *= 2 if applied else 0.5
            self._set_scale(scale, good_steps)

    def _set_scale(self, scale: float, good_steps: int) -> None:
        self._scale = {"scale": scale, "good_steps": good_steps}
        self._engine.optimizer.override_loss_scale(scale)

    def export_loss_scale(self) -> dict[str, Any] | None:
        return self._scale or super().export_loss_scale()

    def import_loss_scale(self, scale: float, good_steps: int) -> None:
        super().import_loss_scale(scale, good_steps)
        if self._scale:
            self._set_scale(scale, good_steps)


@dataclass(eq=False)
class ZeroUpdate(Update):
    precision: ZeroPrecision
    engine: Any
    outer: ZeroOptimizer
    refreshes: bool
    """Whether ZeRO's copy of the weights is taken from the model before each step."""

    def __post_init__(self) -> None:
        self._stage = self.engine.zero_optimization_stage()
        self.engine.clip_fp32_gradients = self._clip_at_stage_0

    def without_gradients(self, waiting: list[Tensor]) -> Any:
        return zeroed_gradients(waiting)  # ZeRO moves gradients away during the backward pass.

    def leave_out(self, unused: list[Tensor]) -> None:
        self.outer.unused = set(unused)
        # Stage 1 reduces the gradients that a rank happens to have.
        for parameter in self.parameters if self._stage == 1 else ():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def apply(self) -> Tensor | None:
        if self.refreshes:
            self.engine.optimizer.refresh_fp32_params()
        self.engine.step()
        self.precision.after_step()
        if not self.max_norm:
            return None
        norm = self.engine.get_global_grad_norm() if self._stage else self._stage_0_norm
        return torch.as_tensor(norm, device=self.world.device).float()

    def _clip_at_stage_0(self) -> None:
        """Replaces DeepSpeed's own clipping, which does not keep the norm."""
        self._stage_0_norm = self.clip()


class ZeroState(EngineState):
    """Joins the fragments by parameter, since DeepSpeed's checkpoints are tied to a rank count."""

    stage: int
    fragments: dict[Tensor, Fragment]

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._updates[0].optimizer

    def _whole(self, parameter: Tensor, local: Tensor) -> Tensor:
        if self.stage < 3:
            return super()._whole(parameter, local)
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    def _state_of(self, parameter: Tensor) -> dict[str, Any]:
        fragment = self.fragments.get(parameter)
        return self.optimizer.state.get(fragment.values, {}) if fragment else {}

    def _export_by_parameter(self) -> Iterator[Entry]:
        # A rank without a fragment does not know what the optimizer keeps. A type marks what is
        # kept for each element.
        local = {
            (name, key): value.dtype
            if getattr(value, "shape", None) == self.fragments[parameter].values.shape
            else cpu_copy(value)
            for name, parameter in self.parameters.items()
            for key, value in self._state_of(parameter).items()
        }
        known = {
            key: value for of_rank in self.world.gather(local) for key, value in of_rank.items()
        }
        for (name, key), value in known.items():
            if isinstance(value, torch.dtype):
                value = self._joined(self.parameters[name], key, value)
            yield f"optimizer/{name}/{key}", value

    def _joined(self, parameter: Tensor, key: str, dtype: torch.dtype) -> Tensor:
        shape = getattr(parameter, "ds_shape", parameter.shape)
        whole = torch.zeros(shape, dtype=dtype, device=self.world.device)
        if key in (state := self._state_of(parameter)):
            self.fragments[parameter].of(whole).copy_(state[key])
        dist.all_reduce(whole, group=self.world.data_group)
        return tensor_parallel.gather(parameter, whole)

    def _import_state(self, optimizer: Any, parameter: Tensor, key: str, value: Any) -> None:
        if not (fragment := self.fragments.get(parameter)):
            return
        if isinstance(value, Tensor) and key == "step":
            value = self._placed_step(value, optimizer, fragment.values)
        elif isinstance(value, Tensor):
            value = tensor_parallel.take_shard(parameter, value) if value.dim() else value
            is_elementwise = value.shape == getattr(parameter, "ds_shape", parameter.shape)
            value = fragment.of(value) if is_elementwise else value
            value = value.to(fragment.values.device, copy=True)
        optimizer.state[fragment.values][key] = value

    @torch.no_grad()
    def _assign(self, parameter: Tensor, whole: Tensor) -> None:
        super()._assign(parameter, whole)
        if fragment := self.fragments.get(parameter):
            fragment.values.copy_(fragment.of(whole))

    def held(self, parameter: Any) -> Tensor:
        return (parameter.ds_tensor if self.stage == 3 else parameter).detach()

    def _whole_average(self, parameter: Any, average: Tensor) -> Tensor:
        if self.stage < 3:
            return super()._whole_average(parameter, average)
        local = average.to(self.world.device)
        slices = [torch.empty_like(local) for _ in range(self.world.mesh.data)]
        dist.all_gather(slices, local)
        return torch.cat(slices)[: parameter.ds_numel].view(parameter.ds_shape)

    def _shard_average(self, parameter: Tensor, whole: Tensor) -> Tensor:
        if self.stage < 3:
            return super()._shard_average(parameter, whole)
        mesh, held = self.world.mesh, self.held(parameter)
        padded = F.pad(whole.flatten(), (0, held.numel() * mesh.data - whole.numel()))
        return padded.chunk(mesh.data)[mesh.data_rank].to(held, copy=True)
