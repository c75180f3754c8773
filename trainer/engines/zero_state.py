"""The state of ZeRO stages 1 to 3, whose optimizers work on flat partitions.

It is taken apart by parameter here, since DeepSpeed's own checkpoints are tied to one rank count.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as zero_utils
from torch import Tensor, nn
from torch.nn import functional as F

from ...general_util.distributed.world import World
from .model import tensor_parallel
from .precision import Precision
from .state import EngineState, Entry


class ZeroState(EngineState):
    def __init__(self, engine: Any, model: nn.Module, precision: Precision, world: World) -> None:
        self._zero, self.stage = engine.optimizer, engine.zero_optimization_stage()
        super().__init__(model, self._zero.optimizer, precision, world)

    def _whole(self, parameter: Tensor, local: Tensor) -> Tensor:
        if self.stage < 3:
            return super()._whole(parameter, local)
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    def partitions(self) -> list[Tensor]:
        if self.stage == 3:
            return self._zero.fp32_partitioned_groups_flat
        return self._zero.single_partition_of_fp32_groups

    @cached_property
    def _partition_numbers(self) -> dict[Tensor, int]:
        groups = self._zero.fp16_groups if self.stage == 3 else self._zero.bit16_groups
        return {parameter: number for number, group in enumerate(groups) for parameter in group}

    def _partition_of(self, parameter: Tensor) -> Tensor:
        return self.partitions()[self._partition_numbers[parameter]]

    @cached_property
    def _fused_parameters(self) -> set[Tensor]:
        groups = self.optimizer.param_groups
        owners = self._zero.sub_group_to_group_id if self.stage == 3 else range(len(groups))
        return {own for at, own in enumerate(self.partitions()) if groups[owners[at]].get("fused")}

    def _link_state(self) -> None:
        """DeepSpeed links each parameter to its state once, before later groups have any."""
        if self.stage < 3:
            self._zero._relink_hp_params_optimizer_state()

    def export_optimizer(self) -> Iterator[Entry]:
        self._link_state()
        for name, parameter in self.parameters.items():
            partition = self._partition_of(parameter)
            for key, value in self.optimizer.state.get(partition, {}).items():
                if isinstance(value, Tensor) and value.shape == partition.shape:
                    value = zero_utils.safe_get_full_optimizer_state(parameter, key)
                    value = tensor_parallel.gather(parameter, value)
                yield f"optimizer/{name}/{key}", value
        yield from self._export_shared_state()

    def _import_state(self, parameter: Tensor, key: str, value: Any) -> None:
        if isinstance(value, Tensor):
            value = tensor_parallel.take_shard(parameter, value)
        shape, partition = (
            getattr(parameter, "ds_shape", parameter.shape),
            self._partition_of(parameter),
        )
        is_elementwise = key != "step" and getattr(value, "shape", None) == shape
        # Optimizers make their state in the first step, so a resumed one has none to fill.
        state = self.optimizer.state[partition]
        if not is_elementwise:
            is_tensor = isinstance(value, Tensor)
            state[key] = self._placed_step(value, partition) if is_tensor else value
            return
        if key not in state:
            state[key] = torch.zeros_like(partition)
            self._link_state()
        if self.stage == 3:
            # DeepSpeed's setter of whole tensors fails where the ranks do not divide the size.
            zero_utils.safe_set_local_optimizer_state(
                parameter, self._own_slice(parameter, value), key
            )
        else:
            zero_utils.safe_set_full_optimizer_state(parameter, value, key)

    def _own_slice(self, parameter: Tensor, whole: Tensor) -> Tensor:
        mesh, size = self.world.mesh, self.held(parameter).numel()
        padded = F.pad(whole.flatten(), (0, size * mesh.data - whole.numel()))
        return padded.chunk(mesh.data)[mesh.data_rank]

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
        return self._own_slice(parameter, whole).to(self.held(parameter), copy=True)
