"""A stream's samples as batches. Lane k fills the k-th part of each, until it ends its epoch."""

import copy
import itertools
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.files import json_sha256
from ...general_util.logger import get_child_logger
from ...general_util.seeding import Stream, derive
from ...trainer.config.identity import flatten
from ...trainer.config.schema import Settings
from ..batch import Batch
from ..feed import Feed
from ..order import BatchPlan
from ..samples import DatasetReader, DatasetSamples
from .lane import Place, Rereading, Snapshot
from .readers import LaneReader, Reports, Watchdog, pack, unpack

log = get_child_logger("data")
_LOGGED_EPOCHS, _STEPS_PER_REPORT = 3, 1024
Pieces = list[tuple[int, int, int]]
"""Each is a lane, and a range of its samples in this batch."""


def shares_of(batch_size: int, lanes: int) -> list[int]:
    """Each lane's samples in a batch."""
    return [batch_size * (k + 1) // lanes - batch_size * k // lanes for k in range(lanes)]


class StreamFeed(Feed):
    """Collective. The `samples` are the stream's first, on which the cut is checked."""

    def __init__(
        self,
        samples: DatasetSamples,
        plan: BatchPlan,
        settings: Settings,
        world: World,
        is_held_out: bool = False,
        **options: Any,
    ) -> None:
        """A held-out stream is read once, up to the plan's epoch size."""
        super().__init__(samples, plan, world.device, **options)
        assert samples.stream
        self._head, self.source, self._world = samples, samples.stream, world
        self._is_held_out, self._timeout_s = is_held_out, settings.dist.timeout_s
        self._drop_last = bool(settings.data.drop_last) and not is_held_out
        self._allow_changed = settings.data.allow_changed
        # A place in a stream with another config means nothing in this one.
        self._identity = json_sha256([flatten(settings.data.train or {}), self.source.lanes])
        self._exchange = Exchange(world, plan, self.source.lanes)
        self._places: dict[int, Place] = {}
        self._on_read, self._keys, self._size = samples.on_read, list[int](), 0
        self.saved = {} if is_held_out else {"data/stream": self}

    def state_dict(self) -> dict[str, Any]:
        """As of the last batch that was given out, however far the workers have read."""
        self._report_keys()  # No checkpoint may hold weights that have seen held-out samples.
        places = {k: v for of_rank in self._world.gather(self._places) for k, v in of_rank.items()}
        lanes = {
            lane: place._asdict() | {"snapshot": place.snapshot and place.snapshot._asdict()}
            for lane, place in sorted(places.items())
        }
        return {"stream": self._identity, "seed": self._seed, "lanes": lanes}

    def _report_keys(self) -> None:
        mine, self._keys = np.array(self._keys, np.uint64), []
        if self._on_read and len(keys := np.concatenate(self._world.gather(mine))):
            self._on_read(keys)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["stream"] != self._identity:
            log.info("The stream is another than the checkpoint's, so it is read from its start.")
            return
        self._allow_changed |= state["seed"] != self._seed  # A fork may have another.
        for lane in self._exchange.lanes_read_here:
            snapshot = (place := state["lanes"][lane])["snapshot"]
            self._places[lane] = Place(**place | {"snapshot": snapshot and Snapshot(**snapshot)})

    def indices_of(self, step: int) -> list[int]:
        """A stream has no indices, so these are the positions of the latest batch's samples."""
        return list(range(start := self.plan.start_of(step), start + self._size))

    def batches(self, start: int, stop: int | None) -> Generator[Batch, None, None]:
        """`start` must be the step of the state that was loaded."""
        reader = DatasetReader(self._head)
        transform = reader.transformed if self._head.transform else None
        if self._is_held_out:
            self._places, self._keys = {}, []
        with closing(self._steps(start, transform)) as read:
            steps = itertools.count(start) if stop is None else range(start, stop)
            for step, (samples, sizes) in zip(steps, read, strict=False):
                first = self.plan.start_of(step)
                if self._is_held_out:
                    sizes = [min(sizes[0], self.plan.start_of(step + 1) - first)]
                self._size = sum(sizes)
                spans, parts = self.plan.spans_between(first, first + self._size), []
                micro_batches = self._exchange.micro_batches(samples, sizes)
                # A filler shares its samples, which collating may alter.
                micro_batches = [
                    copy.deepcopy(listed) if span.is_filler else listed
                    for span, listed in zip(spans, micro_batches, strict=True)
                ]
                for span, listed in zip(spans, micro_batches, strict=True):
                    key = derive(self._seed, Stream.AUGMENTATION, span.start, len(listed))
                    ((data, on_host),) = self._on_device([reader.collated(listed, key)], ahead=0)
                    parts.append(self._prepare(data, on_host, step, span))
                yield Batch(step, self._size, parts, self.plan.epoch_of(step))
                if not self._is_held_out and (step + 1) % _STEPS_PER_REPORT == 0:
                    self._report_keys()
        if self._is_held_out:
            self._report_keys()
            self._on_read = None  # Later evaluations read the same samples.

    def _readers(self, transform: Any) -> Iterator[Reports]:
        lanes, workers = self._exchange.lanes_read_here, self._head.workers
        source = replace(self.source, is_hashed=self._on_read is not None)
        all_shares = shares_of(self.plan.batch_size, source.lanes)
        for first in range(count := min(max(workers, 1), len(lanes))):
            shares = {lane: all_shares[lane] for lane in lanes[first::count]}
            options = self._seed, transform, self._drop_last, self._allow_changed
            reader = LaneReader(source, shares, dict(self._places), *options)
            yield reader.in_worker() if workers else reader.here()

    def _steps(
        self, step: int, transform: Any
    ) -> Generator[tuple[dict[int, list[Any]], list[int]], None, None]:
        """This rank's samples by lane, and how many each lane of any rank has."""
        with ExitStack() as stack:
            readers = [stack.enter_context(closing(r)) for r in self._readers(transform)]
            watchdog = stack.enter_context(Watchdog(self.source.key, self._timeout_s))
            may_be_empty = step > 0
            for epoch in itertools.count():
                going, is_whole = list(readers), True
                while True:
                    samples, sizes = self._step(going, watchdog)
                    if not any(sizes):
                        break
                    if is_whole and not all(sizes) and epoch < _LOGGED_EPOCHS:
                        is_whole = False
                        log.info(
                            f"Lane {sizes.index(0)} of the stream has ended after step {step}. "
                            "Batches are smaller until all lanes have, so that no sample is "
                            "dropped or repeated."
                        )
                    step, may_be_empty = step + 1, True
                    yield samples, sizes
                if self._is_held_out:
                    return
                if not may_be_empty:
                    raise UserError(
                        f"{self.source.key} gives no batch from its start.\nCheck its files"
                        f"{', or leave data.drop_last out' if self._drop_last else ''}."
                    )
                may_be_empty = False
                if epoch < _LOGGED_EPOCHS and not self.source.lengths:
                    log.info(f"The stream has ended after step {step}, and begins again.")

    def _step(
        self, going: list[Reports], watchdog: Watchdog
    ) -> tuple[dict[int, list[Any]], list[int]]:
        """Takes those readers out of `going` that have ended their epoch."""
        samples: dict[int, list[Any]] = {}
        awaited, bar = list(going), None
        while True:
            # The ranks meet at least every few seconds, so a long rereading is taken for no hang.
            late: list[Rereading] = []
            for reader in list(awaited):
                report = watchdog.next(reader)
                if isinstance(report, Rereading):
                    late.append(report)
                    continue
                awaited.remove(reader)
                samples |= report.samples
                self._keys += report.keys
                self._note(report.places)
                if not report.samples:
                    going.remove(reader)
            sizes = [len(samples.get(lane, ())) for lane in range(self.source.lanes)]
            totals = [sum(report[field] for report in late) for field in (1, 2, 3)]
            *sizes, is_late, done, total, failed = self._exchange.summed(
                [*sizes, len(late), *totals]
            )
            if not is_late:
                if bar is not None:
                    bar.close()
                return samples, sizes
            bar = self._begin_rereading(bool(failed)) if bar is None else bar
            bar.total, bar.n = total, done
            bar.refresh()

    def _note(self, places: dict[int, Place]) -> None:
        for lane, place in places.items():
            before = self._places.get(lane)
            if before and before.epoch == place.epoch and not place.snapshot:
                place = Place(*place[:-1], before.snapshot)
            self._places[lane] = place

    def _begin_rereading(self, state_has_failed: bool) -> Any:
        from tqdm import tqdm

        cause = " Its state gives other samples than the run has seen." if state_has_failed else ""
        log.info(f"Reading the stream again up to the run's position.{cause}")
        is_shown = self._world.rank == 0 and sys.stdout.isatty()
        return tqdm(desc="reading again", file=sys.stdout, leave=False, disable=not is_shown)


class Exchange:
    """Passes a batch's samples from the ranks that have read them to those that train on them.

    Every lane has one reader, so no two ranks can disagree on what it gave.
    """

    def __init__(self, world: World, plan: BatchPlan, lanes: int) -> None:
        self._world, self._plan = world, plan
        self._data_ranks = world.gather(plan.data_rank)
        # Where the lanes divide among the ranks, each reads the part that it trains on.
        self._readers = [
            self._data_ranks.index(lane * plan.data_ranks // lanes) for lane in range(lanes)
        ]
        self.lanes_read_here = [n for n in range(lanes) if self._readers[n] == world.rank]
        self._sizes: list[int] = []

    def summed(self, values: list[int]) -> list[int]:
        if self._world.size == 1:
            return values
        dist.all_reduce(sums := torch.tensor(values), group=self._world.control)
        return sums.tolist()

    def micro_batches(self, samples: dict[int, list[Any]], sizes: list[int]) -> list[list[Any]]:
        """This rank's, from the `samples` that it has read and the `sizes` of all lanes' parts."""
        if sizes != self._sizes:
            self._route(sizes)
        pieces = {
            (lane, start, stop): samples[lane][start:stop]
            for lane, start, stop in self._sent[self._world.rank]
        }
        if self._crosses_ranks:
            pieces |= self._swap(samples)
        return [[sample for piece in part for sample in pieces[piece]] for part in self._needed]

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
        wanted = [[*itertools.chain(*by_data_rank[number])] for number in self._data_ranks]
        self._sizes, self._needed = sizes, by_data_rank[self._plan.data_rank]
        self._sent: list[Pieces] = [
            [piece for piece in pieces if self._readers[piece[0]] == rank] for pieces in wanted
        ]
        self._crosses_ranks = any(
            self._readers[piece[0]] != other
            for other, pieces in enumerate(wanted)
            for piece in pieces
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
        return {piece: listed for content in contents for piece, listed in content.items()}
