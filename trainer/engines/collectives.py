"""Collectives over many tensors, a bounded bucket at a time."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...general_util.distributed.world import World
from ...general_util.errors import UserError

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


# Which parameters a step has used. The plain loop gives the others no decay and no momentum.


class GradientUse:
    """For engines that give every parameter a gradient, if only zeros, in order to reduce it."""

    def __init__(self, parameters: dict[str, Any], world: World, watches: bool = True) -> None:
        self._world = world
        self._used, self.in_this_pass = set[str](), set[str]()
        self._counts = self.takes_one_gradient = False
        self._pending: Any = None
        self.ballot: Callable[[], list[int]] = list
        """Gives bytes to send along, which spares a vote of all ranks its own all-reduce."""
        self._votes: Tensor | None = None
        for name, parameter in parameters.items() if watches else ():
            parameter.register_post_accumulate_grad_hook(partial(self.note, name))

    def begin_pass(self, counts: bool) -> None:
        """A filler's backward pass does not count, and nor does one that a callback starts."""
        self._counts, self.in_this_pass = counts, set()

    def note(self, name: str, _parameter: Any = None) -> None:
        if self.takes_one_gradient and name in self.in_this_pass:
            raise shared_under_checkpointing(name)
        self.in_this_pass.add(name)
        if self._counts:
            self._used.add(name)

    def unused(self, parameters: Mapping[str, Tensor]) -> list[Tensor]:
        """By any rank, since the last call. A rank that has used them all waits for no other."""
        used, self._used, self._counts = self._used, set(), False
        flags, world = [name in used for name in parameters], self._world
        if world.mesh.data > 1:
            if self._pending:
                self._pending.wait()
            if world.mesh.pipeline == 1:
                shared = torch.tensor([*flags, *self.ballot()], dtype=torch.uint8)
                group, self._votes = world.control, shared[len(flags) :]
            else:  # Its stages each have other parameters.
                shared = torch.tensor(flags, dtype=torch.uint8, device=world.device)
                group = world.data_group
            self._pending = dist.all_reduce(shared, dist.ReduceOp.MAX, group, async_op=True)
            if not all(flags):
                self._pending.wait()
                flags = shared[: len(flags)].tolist()
        return [p for p, flag in zip(parameters.values(), flags, strict=True) if not flag]

    def take_votes(self) -> list[int]:
        """The highest of the ranks' ballots. Empty if none has been sent since the last call."""
        votes, self._votes = self._votes, None
        if votes is None or not len(votes):
            return []
        self._pending.wait()
        return votes.tolist()


def shared_under_checkpointing(name: str) -> UserError:
    return UserError(
        f"{name} gets a gradient twice in one backward pass, as a layer does that is used twice "
        "under reentrant checkpointing, and this engine would reduce only one.\n"
        "Call checkpoint with use_reentrant=False."
    )
