"""Adding small tensors up over the data ranks, hundreds of times in a step."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from ...general_util.distributed.world import World
from .collectives import new_data_group


def small_sums(world: World) -> Callable[[Tensor], Tensor]:
    # A group of its own, since DDP reduces gradients while these go on.
    group = new_data_group(world)

    def total(values: Tensor) -> Tensor:
        values = values.clone()
        dist.all_reduce(values, group=group)
        return values

    return total
