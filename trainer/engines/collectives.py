"""Collectives over many tensors, a bounded bucket at a time."""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...general_util.distributed.world import World

Group = dist.ProcessGroup | None
_BUCKET_BYTES = 32 * 2**20


def new_data_group(world: World, backend: str | None = None) -> Any:
    """Another group of the ranks that hold the same part of the model. All ranks must call this."""
    stride = world.size // world.mesh.data
    ranks = [list(range(first, world.size, stride)) for first in range(stride)]
    return dist.new_subgroups_by_enumeration(ranks, backend=backend)[0]


def broadcast_all(tensors: Iterable[Tensor], group: Group) -> None:
    """Give every rank of the group its first rank's values."""
    source = dist.get_global_rank(group, 0) if group else 0
    _in_buckets(tensors, lambda flat: dist.broadcast(flat, source, group))


def sum_all(tensors: Iterable[Tensor], group: Group) -> None:
    _in_buckets(tensors, lambda flat: dist.all_reduce(flat, group=group))


@torch.no_grad()
def _in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    def run(bucket: list[Tensor]) -> None:
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))

    for _, alike in groupby(sorted(tensors, key=lambda t: str(t.dtype)), lambda t: t.dtype):
        bucket, size = list[Tensor](), 0
        for tensor in alike:
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                run(bucket)
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        run(bucket)
