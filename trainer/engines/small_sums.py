"""Adding small tensors up over the data ranks, hundreds of times in a step.

On gloo, each such sum passes through several threads, and takes longer than the layer that needs
it. CPU ranks that share a machine therefore write to each other's pipes.
"""

import os
import select
import sys
import time
import weakref
from contextlib import suppress

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ...general_util.distributed.world import World
from ...general_util.errors import RunError
from .collectives import new_data_group

_MAX_PIPED_RANKS = 16  # Each rank writes to all others.
_SPIN_S = 0.002  # Waking from a sleep takes longer than most waits.


class SmallSums:
    """Building one is collective, and so is each call. All ranks get the same bits."""

    def __init__(self, world: World, timeout_s: float) -> None:
        # A group of its own, since DDP reduces gradients while these go on.
        self._group, self._rank, self._timeout_s = new_data_group(world), world.rank, timeout_s
        self._incoming: dict[int, int] = {}
        self._outgoing: dict[int, int] = {}
        self._capacity = 0
        is_near = len(set(world.hosts)) == 1 and world.mesh.data == world.size <= _MAX_PIPED_RANKS
        if all(world.gather(is_near and world.device.type == "cpu" and sys.platform == "linux")):
            self._connect(world)

    def _connect(self, world: World) -> None:
        import fcntl

        pipes = {rank: os.pipe() for rank in range(world.size) if rank != world.rank}
        self._incoming = {rank: reading for rank, (reading, _) in pipes.items()}
        paths = {rank: f"/proc/{os.getpid()}/fd/{writing}" for rank, (_, writing) in pipes.items()}
        offers = world.gather({rank: (path, os.readlink(path)) for rank, path in paths.items()})
        capacities = []
        for rank, reading in self._incoming.items():
            os.set_blocking(reading, False)
            path, name = offers[rank][world.rank]
            with suppress(OSError):
                if os.readlink(path) == name:  # In another container, it means something else.
                    self._outgoing[rank] = os.open(path, os.O_WRONLY)
                    capacities.append(fcntl.fcntl(self._outgoing[rank], fcntl.F_GETPIPE_SZ))
        # All write before they read, so a message has to fit in the pipe, beside a part of a page.
        self._capacity = min(
            world.gather(min(capacities) // 2 if len(capacities) == len(pipes) else 0)
        )
        opened = [*self._outgoing.values(), *(end for pipe in pipes.values() for end in pipe)]
        weakref.finalize(self, _close, opened)

    def __call__(self, values: Tensor) -> Tensor:
        if values.nbytes > self._capacity:
            values = values.clone()
            dist.all_reduce(values, group=self._group)
            return values
        own = values.detach().numpy()
        message = own.tobytes()
        for writing in self._outgoing.values():
            os.write(writing, message)
        terms = np.empty((len(self._incoming) + 1, *own.shape), own.dtype)
        terms[self._rank] = own
        for rank, reading in self._incoming.items():
            self._receive(rank, reading, terms[rank].data.cast("B"))
        return torch.from_numpy(terms.sum(0))

    def _receive(self, rank: int, reading: int, empty: memoryview) -> None:
        started = time.monotonic()
        while len(empty):
            try:
                empty = empty[os.readv(reading, [empty]) :]
            except BlockingIOError:
                if time.monotonic() - started < _SPIN_S:
                    os.sched_yield()
                    continue
                waiting = select.poll()
                waiting.register(reading, select.POLLIN)
                if not waiting.poll(1000 * self._timeout_s):
                    raise RunError(
                        f"rank {rank} did not reach a BatchNorm layer within dist.timeout_s="
                        f"{self._timeout_s:g}.\nIf it is only slow, raise dist.timeout_s."
                    ) from None


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
