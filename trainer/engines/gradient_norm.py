"""The norm of the whole model's gradient, whichever ranks hold its parts."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ...general_util.distributed.world import World, fairscale_groups
from .model.tensor_parallel import split_dimension


def gradient_norm(parameters: Sequence[Tensor], world: World) -> Tensor:
    counted = [
        parameter.grad
        for parameter in parameters
        if parameter.grad is not None
        and (world.mesh.tensor_rank == 0 or split_dimension(parameter) is not None)
    ]
    if world.mesh.data == world.size:
        return torch.nn.utils.get_total_norm(counted)
    square = torch.nn.utils.get_total_norm(counted).to(world.device).square()
    dist.all_reduce(square, group=fairscale_groups().get_model_parallel_group())
    dist.all_reduce(square, group=fairscale_groups().get_pipeline_parallel_group())
    return square.sqrt()
