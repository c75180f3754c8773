"""Passing a batch's samples from the ranks that have read them to the ranks that train on them."""

import itertools
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ...general_util.distributed.world import World
from ..order import BatchPlan
from .pickling import pack, unpack

Pieces = list[tuple[int, int, int]]
"""Each is a lane, and a range of its samples in this batch."""


class Exchange:
    """Every lane has one reader, so no two ranks can disagree on what it gave."""

    def __init__(self, world: World, plan: BatchPlan, lanes: int) -> None:
        self._world, self._plan = world, plan
        self._data_ranks = world.gather(plan.data_rank)
        # Where the lanes divide among the ranks, each reads the part that it trains on.
        self._readers = [
            self._data_ranks.index(lane * plan.data_ranks // lanes) for lane in range(lanes)
        ]
        self.own_lanes = [lane for lane in range(lanes) if self._readers[lane] == world.rank]
        self._sizes: list[int] = []

    def summed(self, values: list[int]) -> list[int]:
        if self._world.size == 1:
            return values
        dist.all_reduce(sums := torch.tensor(values), group=self._world.control)
        return sums.tolist()

    def micro_batches(self, samples: dict[int, list[Any]], sizes: list[int]) -> list[list[Any]]:
        """This rank's, from its own lanes' `samples` and the `sizes` of all lanes' parts."""
        if sizes != self._sizes:
            self._route(sizes)
        pieces = {
            (lane, start, stop): samples[lane][start:stop]
            for lane, start, stop in self._sent[self._world.rank]
        }
        if self._crosses_ranks:
            pieces |= self._swap(samples)
        return [[sample for piece in own for sample in pieces[piece]] for own in self._needed]

    def _route(self, sizes: list[int]) -> None:
        edges, rank = [0, *itertools.accumulate(sizes)], self._world.rank
        by_data_rank = [
            [
                [
                    (lane, max(span.start, first) - first, min(span.stop, end) - first)
                    for lane, (first, end) in enumerate(itertools.pairwise(edges))
                    if max(span.start, first) < min(span.stop, end)
                ]
                for span in replace(self._plan, data_rank=data_rank).spans_between(0, edges[-1])
            ]
            for data_rank in range(self._plan.data_ranks)
        ]
        wanted = [[*itertools.chain(*by_data_rank[own])] for own in self._data_ranks]
        self._sizes, self._needed = sizes, by_data_rank[self._plan.data_rank]
        self._sent: list[Pieces] = [
            [piece for piece in pieces if self._readers[piece[0]] == rank] for pieces in wanted
        ]
        self._crosses_ranks = any(
            self._readers[piece[0]] != other for other, own in enumerate(wanted) for piece in own
        )

    def _swap(self, samples: dict[int, list[Any]]) -> dict[tuple[int, int, int], list[Any]]:
        group, parcels = self._world.control, []
        for rank, pieces in enumerate(self._sent):
            content = {(lane, a, b): samples[lane][a:b] for lane, a, b in pieces}
            is_sent = content and rank != self._world.rank
            parcels.append(pack(content) if is_sent else torch.empty(0, dtype=torch.uint8))
        sent = torch.tensor([len(parcel) for parcel in parcels])
        dist.all_to_all_single(coming := torch.empty_like(sent), sent, group=group)
        received = torch.empty(int(coming.sum()), dtype=torch.uint8)
        dist.all_to_all_single(received, torch.cat(parcels), coming.tolist(), sent.tolist(), group)
        contents = [unpack(parcel) for parcel in received.split(coming.tolist()) if len(parcel)]
        return {piece: own for content in contents for piece, own in content.items()}
