"""The state of a pipeline, whose stages each send their part to rank 0."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .state import EngineState, Entry


class PipelineState(EngineState):
    own_keys: set[str]
    """The model's entries that this stage holds."""
    group: dist.ProcessGroup
    """All ranks on gloo, for these messages alone."""

    def _whole(self, parameter: Tensor, local: Tensor) -> Tensor:
        return super()._whole(parameter, local) if local.numel() else local

    def export_weights(self) -> Iterator[Entry]:
        return self._to_rank_0(
            entry for entry in super().export_weights() if entry[0] in self.own_keys
        )

    def whole_weights(self) -> dict[str, Any]:
        return self.world.broadcast(super().whole_weights())

    def export_optimizer(self) -> Iterator[Entry]:
        def is_own(key: str) -> bool:
            is_of_parameter = key.startswith(("optimizer/", "ema/", "training/"))
            return self.world.mesh.pipeline_rank == 0 or is_of_parameter

        return self._to_rank_0(entry for entry in super().export_optimizer() if is_own(entry[0]))

    def _to_rank_0(self, own: Iterator[Entry]) -> Iterator[Entry]:
        group = self.group
        if self.world.rank == 0:
            yield from own
            for stage in range(1, self.world.mesh.pipeline):
                yield from iter(partial(_receive, stage * self.world.mesh.tensor, group), None)
        elif self.world.mesh.data_rank == 0:
            sends = self.world.mesh.tensor_rank == 0
            for key, value in own:
                if sends:
                    value = value.detach().cpu() if isinstance(value, Tensor) else value
                    dist.send_object_list([(key, value)], 0, group)
            if sends:
                dist.send_object_list([None], 0, group)


def _receive(source: int, group: dist.ProcessGroup) -> Any:
    box = [None]
    dist.recv_object_list(box, source, group)
    return box[0]
