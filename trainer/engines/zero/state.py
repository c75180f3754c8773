"""The state of ZeRO stages 1 to 3, whose optimizer has a fragment of each parameter at most.

It is put together by parameter here, since DeepSpeed's own checkpoints are tied to one rank count.
"""

from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from ....general_util.tensors import cpu_copy
from ..model import tensor_parallel
from ..state import EngineState, Entry
from .fragments import Fragment


class ZeroState(EngineState):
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
        own = {
            (name, key): value.dtype
            if getattr(value, "shape", None) == self.fragments[parameter].values.shape
            else cpu_copy(value)
            for name, parameter in self.parameters.items()
            for key, value in self._state_of(parameter).items()
        }
        known = {key: value for of_rank in self.world.gather(own) for key, value in of_rank.items()}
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
        own = average.to(self.world.device)
        slices = [torch.empty_like(own) for _ in range(self.world.mesh.data)]
        dist.all_gather(slices, own)
        return torch.cat(slices)[: parameter.ds_numel].view(parameter.ds_shape)

    def _shard_average(self, parameter: Tensor, whole: Tensor) -> Tensor:
        if self.stage < 3:
            return super()._shard_average(parameter, whole)
        mesh, held = self.world.mesh, self.held(parameter)
        padded = F.pad(whole.flatten(), (0, held.numel() * mesh.data - whole.numel()))
        return padded.chunk(mesh.data)[mesh.data_rank].to(held, copy=True)
