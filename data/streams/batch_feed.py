"""Opening a user's stream, and its samples as batches.

Lane k fills the k-th part of each batch, until it ends its epoch.
"""

import copy
import itertools
import math
import re
import sys
from collections.abc import Generator, Sized
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.files import json_sha256
from ...general_util.patches import patched
from ...general_util.seeding import Stream, derive, keeping_generators
from ...general_util.tensors import cpu_copy
from ...trainer.config.identity import flatten
from ...trainer.config.schema import Node, Settings, sampler_key
from ...trainer.runs.weights import decode, encode
from .. import log
from ..batch import Batch
from ..batch_feed import Feed
from ..order import BatchPlan, InTurn
from ..read_samples import DatasetReader, DatasetSamples, Samples, StreamSource
from ..source import build_dataset, number_of, takes_lanes
from . import reading
from .reading import BLOCK, Lane, LaneReader, Place, Reports, Rereading, Watchdog, checksum_of

_LOGGED_EPOCHS, _STEPS_PER_REPORT = 3, 1024
_Step = tuple[dict[int, list[Any]], list[int]]
"""By lane, the samples that this rank has read, and the number that each lane of any rank has."""


@dataclass(frozen=True)
class FirstSamples:
    """They stand for a stream wherever anyrank looks at a few samples."""

    held: list[Any]
    classes: Any

    def __len__(self) -> int:
        return len(self.held)

    def __getitem__(self, index: int) -> Any:
        return copy.deepcopy(self.held[index])


def open_stream(settings: Settings, node: Node, key: str, built: Any) -> tuple[Any, StreamSource]:
    """Its first samples, and what they show. `built` is the node's stream, still unread."""
    lanes = (settings.data.lanes or 1) if key == "train" else 1
    is_sharded, is_sized = lanes > 1 and not takes_lanes(node, key), isinstance(built, Sized)
    build = partial(_shard if is_sharded else build_dataset, node, key, lanes=lanes)
    source = StreamSource(f"data.{key}", build, lanes, number_of(key))
    count = max(BLOCK, settings.trainer.batch_size if settings.trainer.overfit else 0)

    def read(number: int) -> tuple[list[Any], Lane]:
        lane = Lane(source, number, seed=0)
        lane.begin(0)
        with Watchdog(source.key, settings.dist.timeout_s) as watchdog:
            return [sample for sample, _ in watchdog.next(map(lane.take, [count]))], lane

    def gives_first(number: int) -> bool:
        return checksum_of(read(number)[0]) == checksum_of(first)

    calls, get_world_size = list[Any](), dist.get_world_size

    def noting_calls(group: Any = None) -> int:
        calls.append(group)
        return get_world_size(group)

    with keeping_generators(), patched("torch.distributed.get_world_size", noting_calls):
        for number in range(lanes):
            first, lane = read(number)
            if first:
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
            first = read(number)[0]
            source.repeats = gives_first(number)
        if number + 1 < lanes and gives_first(number + 1):
            raise UserError(
                f"lanes {number} and {number + 1} of data.{key} give the same samples.\nLet each "
                "read its own part, such as files[lane::lanes]."
            )
        if key == "train":
            # If a checkpoint cannot hold its state, reading the stream again gives the same run.
            with suppress(UserError, NotImplementedError):
                if hasattr(lane.stream, "state_dict") and hasattr(lane.stream, "load_state_dict"):
                    _copy(lane.stream.state_dict())
                    source.copy_state = _copy
            with suppress(TypeError, NotImplementedError):  # As from a DataLoader or ChainDataset.
                lengths = tuple(map(len, map(build, range(lanes)))) if is_sized else ()
                source.lengths = lengths if any(lengths) else None
            source.checks_lengths = bool(settings.trainer.max_epochs)
    source.asks_for_rank = bool(calls)
    return FirstSamples(first, getattr(built, "classes", None)), source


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
    given = {f"data.{sampler_key(data)}": sampler_key(data), "data.shuffle=true": data.shuffle}
    given["trainer.group_by_length"] = trainer.group_by_length
    if key := next(filter(given.get, given), None):
        raise UserError(f"{key} needs indices, and data.train is a stream.\nLeave it out.")
    steps = 0
    if source.lengths:
        rounded = math.floor if data.drop_last else math.ceil
        shares = source.shares_of(plan.batch_size)
        steps = max(rounded(a / b) for a, b in zip(source.lengths, shares, strict=True))
    elif trainer.max_epochs or not trainer.max_steps:
        raise UserError(
            "data.train is a stream without a length, so its epochs cannot be counted.\nSet "
            "trainer.max_steps and no trainer.max_epochs, or give it a __len__."
        )
    elif scheduler.name == "step" or (scheduler.name == "multistep" and scheduler.milestones):
        raise UserError(
            f"scheduler={scheduler.name} goes by epochs, and data.train is a stream without a "
            "length.\nUse a schedule over steps, such as scheduler=cosine."
        )
    return replace(plan, epoch_size=steps * plan.batch_size or None)


def describe_stream(source: StreamSource, workers: int) -> str:
    lanes = "one lane" if source.lanes == 1 else f"{source.lanes} lanes"
    resuming = (
        "Resuming loads its state, and reads it again only if that fails a check."
        if source.copy_state
        else "It has no state_dict that a checkpoint can hold, so resuming reads it again."
    )
    idle = " Only one process can read a lane." if workers > source.lanes else ""
    return f"The stream has {lanes}. {resuming}{idle}"


class StreamFeed(Feed):
    """Collective. One rank reads each lane, so no two ranks can disagree on what it gave."""

    def __init__(
        self, samples: Samples, plan: BatchPlan, settings: Settings, world: World, **options: Any
    ) -> None:
        """`samples` are the stream's first. A held-out one is read up to the plan's epoch size."""
        super().__init__(samples, plan, world.device, InTurn(len(samples)), **options)
        assert isinstance(samples, DatasetSamples) and samples.stream
        self._head, self.source, self._world = samples, samples.stream, world
        self._is_held_out = self.source.key != "data.train"
        self._timeout_s = settings.dist.timeout_s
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
        self._on_read, self._hashes, self._size = samples.on_read, list[int](), 0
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
        with closing(self._steps(start, reader)) as read:
            for step, (samples, sizes) in zip(steps, read, strict=False):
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

    def _steps(self, step: int, reader: DatasetReader) -> Generator[_Step, None, None]:
        source, workers = replace(self.source, is_hashed=bool(self._on_read)), self._head.workers
        transform = reader.transformed if self._head.transform else None
        shares, readers = source.shares_of(self.plan.batch_size), list[Reports]()
        for first in range(count := min(max(workers, 1), len(self._lanes))):
            mine = [Lane(source, n, self.seed, transform) for n in self._lanes[first::count]]
            lanes = LaneReader(mine, shares, {**self._places}, self._drop_last, self._allow_changed)
            readers.append(lanes.in_worker() if workers else lanes.in_this_process())
        with ExitStack() as stack:
            readers = [stack.enter_context(closing(reports)) for reports in readers]
            watchdog = stack.enter_context(Watchdog(self.source.key, self._timeout_s))
            for epoch in itertools.count():
                going, first_step, is_logged = list(readers), step, epoch < _LOGGED_EPOCHS
                while any(sizes := (read := self._step(going, watchdog))[1]):
                    if is_logged and not all(sizes):
                        is_logged = False
                        log.info(
                            f"Lane {sizes.index(0)} of the stream has ended after step {step}. "
                            "Batches are smaller until all lanes have, so that no sample is "
                            "dropped or repeated."
                        )
                    step += 1
                    yield read
                if self._is_held_out:
                    return
                # A run may resume at the very end of an epoch.
                if step == first_step and (epoch or not step):
                    raise UserError(
                        f"{self.source.key} gives no batch from its start.\nCheck its files"
                        f"{', or leave data.drop_last out' if self._drop_last else ''}."
                    )
                if epoch < _LOGGED_EPOCHS and not self.source.lengths:
                    log.info(f"The stream has ended after step {step}, and begins again.")

    def _step(self, going: list[Reports], watchdog: Watchdog) -> _Step:
        """Takes those readers out of `going` that have ended their epoch."""
        samples, awaited = dict[int, list[Any]](), list(going)
        for meeting in itertools.count():
            # The ranks meet at least every few seconds, so a long rereading is taken for no hang.
            has_failed = False
            for reader in list(awaited):
                if isinstance(report := watchdog.next(reader), Rereading):
                    has_failed |= report.state_has_failed
                    continue
                awaited.remove(reader)
                samples |= report.samples
                self._hashes += report.hashes
                for lane, place in report.places.items():
                    self._places[lane] = self._places.get(lane, {}) | place
                if not report.samples:
                    going.remove(reader)
            sums = [len(samples.get(lane, ())) for lane in range(self.source.lanes)]
            sums += [len(awaited), has_failed]
            if self._world.size > 1:
                dist.all_reduce(tensor := torch.tensor(sums), group=self._world.control)
                sums = tensor.tolist()
            *sizes, is_late, failures = sums
            if not is_late:
                break
            if meeting == 0:
                why = " Its state gives other samples than the run has seen." if failures else ""
                log.info(f"Reading the stream again up to the run's position.{why}")
        return samples, sizes

    def _exchanged(self, samples: dict[int, list[Any]], sizes: list[int]) -> dict[int, Any]:
        """By their place in the batch, with those that other ranks have read for this one."""
        firsts, held = [0, *itertools.accumulate(sizes)], dict[int, Any]()
        for lane, listed in samples.items():
            held.update(enumerate(listed, firsts[lane]))
        if self._world.size == 1:
            return held
        readers, lacking = np.repeat(self._rank_of_lane, sizes).tolist(), []
        for rank, plan in enumerate(self._plan_of_rank):
            spans = plan.spans_between(0, firsts[-1])
            lacking.append([n for s in spans for n in range(s.start, s.stop) if readers[n] != rank])
        if any(lacking):
            parcels = [{n: held[n] for n in places if n in held} for places in lacking]
            for parcel in reading.all_to_all(parcels, self._world.control):
                held |= parcel
        return held
