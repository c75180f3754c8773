"""The state of ZeRO stages 1 to 3, whose optimizers work on flat partitions.

It is taken apart by parameter here, since DeepSpeed's own checkpoints are tied to one rank count.
"""

from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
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

    def export_optimizer(self) -> Iterator[Entry]:
        partition = self.partitions()[0]
        state = self.optimizer.state.get(partition, {})
        for name, parameter in self.parameters.items():
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape == partition.shape:
                    value = zero_utils.safe_get_full_optimizer_state(parameter, key)
                    value = tensor_parallel.gather(parameter, value)
                yield f"optimizer/{name}/{key}", value
        yield from self._export_shared_state()

    def _import_state(self, parameter: Tensor, key: str, value: Any) -> None:
        if isinstance(value, Tensor):
            value = tensor_parallel.take_shard(parameter, value)
        alike = key != "step" and getattr(value, "shape", None) == getattr(
            parameter, "ds_shape", parameter.shape
        )
        if key not in self.optimizer.state[self.partitions()[0]]:
            self._create_state(key, value, alike)
        if alike and self.stage == 3:
            # DeepSpeed's setter of whole tensors fails where the ranks do not divide the size.
            size = parameter.ds_tensor.ds_numel  # type: ignore[attr-defined]
            padded = F.pad(value.flatten(), (0, size * self.world.mesh.data - value.numel()))
            local = padded.chunk(self.world.mesh.data)[self.world.mesh.data_rank]
            zero_utils.safe_set_local_optimizer_state(parameter, local, key)
        elif alike:
            zero_utils.safe_set_full_optimizer_state(parameter, value, key)

    def _create_state(self, key: str, value: Any, alike: bool) -> None:
        """Optimizers make their state in the first step, so a resumed one has none to fill."""
        for partition in self.partitions():
            if alike:
                own = torch.zeros_like(partition)
            elif isinstance(value, Tensor):
                own = self._placed_step(value, partition.device)
            else:
                own = value
            self.optimizer.state[partition][key] = own
        if self.stage < 3:
            self._zero._relink_hp_params_optimizer_state()
