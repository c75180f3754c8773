"""FSDP2: each rank holds a slice of every parameter, gradient and optimizer state."""

import warnings
from collections import Counter
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ...data.feed import MicroBatch
from .base import Engine, Ingredients
from .modules import has_parameters, layers_of


class FullyShardedEngine(Engine):
    def _place(self, ingredients: Ingredients) -> None:
        self._split_and_recompute(ingredients)
        mesh = init_device_mesh(self.device.type, (self.world.size,))
        uses = Counter(id(p) for _, p in self.model.named_parameters(remove_duplicate=False))
        # A layer is gathered only while it runs. Shared parameters stay with the root.
        units = [
            layer
            for layer in layers_of(self.model)
            if has_parameters(layer) and all(uses[id(p)] == 1 for p in layer.parameters())
        ]
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        for unit in [*units, self.model]:
            fully_shard(unit, mesh=mesh)

    def set_training(self, training: bool) -> None:
        # Without a backward pass, the root's parameters stay gathered.
        assert isinstance(self.model, FSDPModule)
        self.model.reshard()
        super().set_training(training)

    def infer(self, part: MicroBatch) -> Any:
        return self.model(part.inputs)  # Also for a filler: the others need this rank's slices.

    def _whole(self, parameter: Tensor, local: Tensor) -> Tensor:
        return local.detach().full_tensor() if isinstance(local, DTensor) else local  # type: ignore[attr-defined]

    def _shard(self, parameter: Tensor, whole: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor) or whole.shape != parameter.shape:
            return whole.to(self.device, copy=True)
        place = (parameter.device_mesh, parameter.placements)
        return distribute_tensor(whole, *place, src_data_rank=None).clone()
