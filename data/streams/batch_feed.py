"""Opening a user's stream, and its samples as batches.

Lane k fills the k-th part of each batch, until it ends its epoch.
"""

import copy
import itertools
import math
import re
import sys
from collections.abc import Generator, Iterator, Sized
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ...general_util import UserError, json_sha256, log, patched
from ...general_util.distributed.world import World
from ...general_util.seeding import Stream, derive, keeping_generators
from ...general_util.tensors import cpu_copy
from ...trainer.config import Node, Settings, flatten
from ...trainer.runs.weights import decode, encode
from ..batch import Batch
from ..batch_feed import Feed
from ..order import BatchPlan, InTurn
from ..read_samples import DatasetReader, DatasetSamples, Samples, StreamSource
from ..source import build_dataset, number_of, takes_lanes
from .reading import (
    BLOCK,
    Lane,
    Place,
    Reports,
    all_to_all,
    checksum_of,
    in_worker,
    read_lanes,
    unless_stalled,
)

_STEPS_PER_REPORT = 1024
_Step = tuple[dict[int, list[Any]], list[int]]
"""By lane, the samples that this rank has read, and the number that each lane of any rank has."""


class FirstSamples(list[Any]):
    """They stand for a stream wherever anyrank looks at a few samples."""

    classes: Any = None

    def __getitem__(self, index: Any) -> Any:
        return copy.deepcopy(super().__getitem__(index))


def open_stream(settings: Settings, node: Node, key: str, built: Any) -> tuple[Any, StreamSource]:
    """Its first samples, and what they show. `built` is the node's stream, still unread."""
    lanes = (settings.data.lanes or 1) if key == "train" else 1
    is_sharded = lanes > 1 and not takes_lanes(node, key)
    build = partial(_shard if is_sharded else build_dataset, node, key, lanes=lanes)
    source = StreamSource(f"data.{key}", build, lanes, number_of(key))
    count = max(BLOCK, settings.trainer.batch_size if settings.trainer.overfit else 0)
    get_world_size, probes = dist.get_world_size, [Lane(source, n, seed=0) for n in range(lanes)]

    def read(number: int) -> FirstSamples:
        probes[number].begin(0)
        with unless_stalled(source.key, settings.dist.timeout_s):
            return FirstSamples(sample for sample, _ in probes[number].take(count))

    def gives_first(number: int) -> bool:
        return checksum_of(read(number)) == checksum_of(first)

    def noting_calls(group: Any = None) -> int:
        source.asks_for_rank = True
        return get_world_size(group)

    with keeping_generators(), patched("torch.distributed.get_world_size", noting_calls):
        for number in range(lanes):
            if first := read(number):
                break
        else:
            raise UserError(f"data.{key} ({node['_target_']}) has no samples.")
        if not gives_first(number):
            if is_sharded:
                raise UserError(
                    f"data.{key} has another order each time that it is built, so its lanes would "
                    "not share out the shards.\nGive its shuffle a seed."
                )
            source.reseeds = True
            first = read(number)
            source.repeats = gives_first(number)
        if number + 1 < lanes and gives_first(number + 1):
            raise UserError(
                f"lanes {number} and {number + 1} of data.{key} give the same samples.\nLet each "
                "read its own part, such as files[lane::lanes]."
            )
        if key == "train":
            # If a checkpoint cannot hold its state, reading the stream again gives the same run.
            with suppress(UserError, NotImplementedError):
                if hasattr(built, "state_dict") and hasattr(built, "load_state_dict"):
                    _copy(probes[number].stream.state_dict())
                    source.copy_state = _copy
            with suppress(TypeError, NotImplementedError):  # As from a DataLoader or ChainDataset.
                lengths = [len(build(n)) for n in range(lanes) if isinstance(built, Sized)]
                source.lengths = lengths if any(lengths) else None
            source.checks_lengths = bool(settings.trainer.max_epochs)
    first.classes = getattr(built, "classes", None)
    return first, source


def _shard(node: Node, key: str, lane: int, lanes: int) -> Any:
    """A lane's part of a stream of the `datasets` library."""
    kinds: Any = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    if not isinstance(stream := build_dataset(node, key), kinds):
        raise UserError(
            f"data.lanes={lanes} needs a stream that can be split.\nLet its constructor take "
            "`lane` and `lanes`, or leave data.lanes out."
        )
    if stream.num_shards < lanes:
        raise UserError(
            f"data.lanes={lanes} exceeds the stream's {stream.num_shards} shards.\nUse fewer lanes."
        )
    # `shard` would share a `skip` or a `take` out among the lanes, which leaves other samples.
    if re.search(r"'(skipped|taken|num_taken)':", repr(stream.state_dict())):
        return stream.filter(lambda _, index: index % lanes == lane, with_indices=True)
    return stream.shard(lanes, lane)


def _copy(state: Any) -> Any:
    return decode(encode(state, "the stream's state", cpu_copy), lambda tensor: tensor)


def planned_stream(source: StreamSource, settings: Settings, plan: BatchPlan) -> BatchPlan:
    data, trainer, scheduler = settings.data, settings.trainer, settings.scheduler
    if trainer.group_by_length:
        raise UserError("trainer.group_by_length has no effect on a stream.\nLeave it out.")
    if source.lengths:
        shares = zip(source.lengths, source.shares_of(plan.batch_size), strict=True)
        steps = max((math.floor if data.drop_last else math.ceil)(a / b) for a, b in shares)
        return replace(plan, epoch_size=steps * plan.batch_size or None)
    by_epochs = scheduler.name == "step" or (scheduler.name == "multistep" and scheduler.milestones)
    if by_epochs or trainer.max_epochs or not trainer.max_steps:
        raise UserError(
            "data.train is a stream without a length, so its epochs cannot be counted.\nSet "
            "trainer.max_steps, no trainer.max_epochs, and a schedule over steps such as "
            "scheduler=cosine. Or give it a __len__."
        )
    return replace(plan, epoch_size=None)


def describe_stream(source: StreamSource, workers: int) -> str:
    resuming = (
        "Resuming loads its state, and reads it again only if that fails a check."
        if source.copy_state
        else "It has no state_dict that a checkpoint can hold, so resuming reads it again."
    )
    idle = " Only one process can read a lane." if workers > source.lanes else ""
    return f"Lanes of the stream: {source.lanes}. {resuming}{idle}"


class StreamFeed(Feed):
    """Collective. One rank reads each lane, so no two ranks can disagree on what it gave."""

    def __init__(
        self, samples: Samples, plan: BatchPlan, settings: Settings, world: World, **options: Any
    ) -> None:
        """`samples` are the stream's first. A held-out one is read up to the plan's epoch size."""
        super().__init__(samples, plan, world.device, InTurn(len(samples)), **options)
        assert isinstance(samples, DatasetSamples) and samples.stream
        self._head, self._world, self._timeout_s = samples, world, settings.dist.timeout_s
        self.source = replace(samples.stream, on_read=None)  # Workers may get it as a pickle.
        self._is_held_out = self.source.key != "data.train"
        self._drop_last = bool(settings.data.drop_last) and not self._is_held_out
        self._allow_changed, lanes = settings.data.allow_changed, self.source.lanes
        # A place in a stream with another config means nothing in this one.
        self._identity = json_sha256([flatten(settings.data.train or {}), lanes])
        data_ranks = world.gather(plan.data_rank)
        self._plan_of_rank = [replace(plan, data_rank=number) for number in data_ranks]
        # Where the lanes divide among the ranks, each reads the part that it trains on.
        self._rank_of_lane = [data_ranks.index(n * plan.data_ranks // lanes) for n in range(lanes)]
        self._lanes = [lane for lane, rank in enumerate(self._rank_of_lane) if rank == world.rank]
        self._places: dict[int, Place] = {}
        self._on_read, self._hashes, self._size = samples.stream.on_read, list[int](), 0
        self.saved = {} if self._is_held_out else {"data/stream": self}

    def state_dict(self) -> dict[str, Any]:
        """As of the last batch that was given out, however far the workers have read."""
        self._report_hashes()  # No checkpoint may hold weights that have seen held-out samples.
        places = [item for of_rank in self._world.gather(self._places) for item in of_rank.items()]
        return {"stream": self._identity, "seed": self.seed, "lanes": dict(sorted(places))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["stream"] != self._identity:
            log.info("The stream is another than the checkpoint's, so it is read from its start.")
            return
        self._allow_changed |= state["seed"] != self.seed  # A fork may have another.
        self._places = {lane: state["lanes"][lane] for lane in self._lanes}

    def indices_of(self, step: int) -> list[int]:
        """A stream has no indices, so these are the positions of the latest batch's samples."""
        return list(range(start := self.plan.start_of(step), start + self._size))

    def batches(self, start: int, stop: int | None) -> Generator[Batch, None, None]:
        """`start` must be the step of the state that was loaded."""
        reader = DatasetReader(self._head)
        steps = range(start, sys.maxsize if stop is None else stop)
        if self._is_held_out:
            self._places, self._hashes = {}, []
        with ExitStack() as stack:
            readers = [stack.enter_context(closing(reports)) for reports in self._readers(reader)]
            for step, (samples, sizes) in zip(steps, self._steps(start, readers), strict=False):
                first = self.plan.start_of(step)
                if self._is_held_out:
                    sizes = [min(sizes[0], self.plan.start_of(step + 1) - first)]
                self._size, by_place, parts = sum(sizes), self._exchanged(samples, sizes), []
                spans = self.plan.spans_between(first, first + self._size)
                listed = [[by_place[n - first] for n in range(s.start, s.stop)] for s in spans]
                if spans[-1].is_filler:  # It shares its samples, which collating may alter.
                    listed[-1] = copy.deepcopy(listed[-1])
                for span, chosen in zip(spans, listed, strict=True):
                    key = derive(self.seed, Stream.AUGMENTATION, span.start, len(chosen))
                    ((data, on_host),) = self._on_device([reader.collated(chosen, key)], ahead=0)
                    parts.append(self._prepare(data, on_host, step, span))
                yield Batch(step, self._size, parts, self.plan.epoch_of(step))
                if not self._is_held_out and (step + 1) % _STEPS_PER_REPORT == 0:
                    self._report_hashes()
        if self._is_held_out:
            self._report_hashes()
            self._on_read = None  # Later evaluations read the same samples.

    def _report_hashes(self) -> None:
        mine, self._hashes = np.array(self._hashes, np.uint64), []
        if self._on_read and len(hashes := np.concatenate(self._world.gather(mine))):
            self._on_read(hashes)

    def _readers(self, reader: DatasetReader) -> list[Reports]:
        """One for each process that reads some of this rank's lanes."""
        transform = reader.transformed if self._head.transform else None
        lanes = [
            Lane(self.source, n, self.seed, transform, bool(self._on_read)) for n in self._lanes
        ]
        shares, workers = self.source.shares_of(self.plan.batch_size), self._head.workers
        options = shares, {**self._places}, self._drop_last, self._allow_changed
        count = min(workers or 1, len(lanes))
        reads = [partial(read_lanes, lanes[n::count], *options) for n in range(count)]
        return [in_worker(read) if workers else read() for read in reads]

    def _steps(self, step: int, readers: list[Reports]) -> Iterator[_Step]:
        for epoch in itertools.count():
            going, first_step, is_uneven = list(readers), step, False
            while any(sizes := (read := self._step(going))[1]):
                if not (epoch or is_uneven or all(sizes)):
                    is_uneven = True
                    log.info(
                        f"Lane {sizes.index(0)} of the stream has ended after step {step}. Batches "
                        "are smaller until all lanes have, so that each sample comes once."
                    )
                step += 1
                yield read
            if self._is_held_out:
                return
            # A run may resume at the very end of an epoch.
            if step == first_step and (epoch or not step):
                raise UserError("data.train gives no batch.\nCheck its files, and data.drop_last.")
            if not (epoch or self.source.lengths):
                log.info(f"The stream has ended after step {step}, and begins again.")

    def _step(self, going: list[Reports]) -> _Step:
        """Takes those readers out of `going` that have ended their epoch."""
        samples, awaited = dict[int, list[Any]](), list(going)
        # The ranks meet after every block, so a long rereading is taken for no hang.
        while True:
            with unless_stalled(self.source.key, self._timeout_s):
                reports = {reader: report for reader in awaited if (report := next(reader))}
            for reader, report in reports.items():
                awaited.remove(reader)
                samples |= report.samples
                self._hashes += report.hashes
                for lane, place in report.places.items():
                    self._places[lane] = self._places.get(lane, {}) | place
                if not report.samples:
                    going.remove(reader)
            sizes = [len(samples.get(lane, ())) for lane in range(self.source.lanes)]
            sums = torch.tensor([*sizes, len(awaited)])
            if self._world.size > 1:
                dist.all_reduce(sums, group=self._world.control)
            *sizes, late = sums.tolist()
            if not late:
                return samples, sizes

    def _exchanged(self, samples: dict[int, list[Any]], sizes: list[int]) -> dict[int, Any]:
        """By their place in the batch, with those that other ranks have read for this one."""
        firsts = [0, *itertools.accumulate(sizes)]
        held = {n: s for lane in samples for n, s in enumerate(samples[lane], firsts[lane])}
        readers, lacking = np.repeat(self._rank_of_lane, sizes).tolist(), []
        for rank, plan in enumerate(self._plan_of_rank):
            spans = plan.spans_between(0, firsts[-1])
            lacking.append([n for s in spans for n in range(s.start, s.stop) if readers[n] != rank])
        if any(lacking):
            parcels = [{n: held[n] for n in places if n in held} for places in lacking]
            held |= all_to_all(parcels, self._world.control)
        return held
