"""The order of the samples: a shuffle, a mixture or a user's sampler, and its cut into batches.

An order is a function of a position, which counts samples from the run's start. Its `at(start,
stop)` gives the indices of the samples at those positions, whatever was asked before.
"""

import bisect
import itertools
import math
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, DistributedSampler, TensorDataset

from ..general_util import UserError
from ..general_util.distributed.world import World
from ..general_util.seeding import Stream, derive, generators_in, keeping_generators, permutation
from ..trainer.config import Settings, build, locate
from ..trainer.config.schema import sampler_key
from ..trainer.runs import Record
from .batch import Span
from .read_samples import AllIndices, DatasetSamples, Samples, TensorSamples, seed_generators
from .splits import DataInfo, Splits

# The positions in a batch of two million, times such a numerator, stay below 2**63.
_MAX_DENOMINATOR = 2**42
WINDOW_SAMPLES = 2**16
"""An order is drawn, and asked for, in stretches of about this length."""
MAX_PASSES, MIN_ENDLESS = 100, 10**7
"""An epoch without a length is taken for endless past both: so often the dataset, and so long."""
_ANYRANK_SPLITS = (
    "anyrank splits each batch over the ranks itself.\nGive the order of the whole run: leave "
    "DistributedSampler out, and take no rank into account."
)


class InTurn(NamedTuple):
    """The samples as they lie, again and again."""

    size: int

    def at(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) % self.size


class Shuffled(NamedTuple):
    """One shuffle of all samples after another."""

    size: int
    seed: int
    taken: int | None = None
    """Of each shuffle, if not all are."""

    def at(self, start: int, stop: int) -> np.ndarray:
        parts, taken = [], self.taken or self.size
        for number in range(start // taken, (stop - 1) // taken + 1):
            key, first = derive(self.seed, Stream.ORDER, number), number * taken
            within = max(start - first, 0), min(stop - first, taken)
            parts.append(permutation(key, self.size, *within))
        return np.concatenate(parts)


@dataclass(frozen=True)
class BatchPlan:
    """Cuts the order into global batches, and those into micro-batches that the ranks take in turn.

    The cuts do not depend on the ranks, and data rank 0 has a real micro-batch in every round.
    """

    epoch_size: int | None
    """In samples. No batch straddles two epochs. None if the order has no epochs."""
    batch_size: int
    micro_batch_size: int
    data_ranks: int = 1
    data_rank: int = 0
    epoch_ends: tuple[int, ...] = ()
    starts: np.ndarray | None = None
    """For a sampler: the steps after which its epochs end, and the position of each batch."""
    parts: int | None = None
    """If set, a batch of any size is cut into so many micro-batches."""

    @cached_property
    def steps_per_epoch(self) -> int | None:
        return self.epoch_size and math.ceil(self.epoch_size / self.batch_size)

    def epoch_of(self, step: int) -> int:
        """Counting from 0."""
        if self.steps_per_epoch:
            return step // self.steps_per_epoch
        return bisect.bisect_right(self.epoch_ends, step)

    def end_of_epoch(self, step: int) -> int:
        """The first step of the epoch after this step's."""
        epoch, usual = self.epoch_of(step), self.steps_per_epoch or sys.maxsize
        return self.epoch_ends[epoch] if self.epoch_ends else (epoch + 1) * usual

    def part_size(self, samples: int) -> int:
        """The micro-batch size for a batch of so many samples."""
        return math.ceil(samples / self.parts) if self.parts else self.micro_batch_size

    def start_of(self, step: int) -> int:
        if self.epoch_size and self.steps_per_epoch:
            epoch, number = divmod(step, self.steps_per_epoch)
            return epoch * self.epoch_size + number * self.batch_size
        return step * self.batch_size if self.starts is None else int(self.starts[step])

    def spans_between(self, start: int, stop: int) -> list[Span]:
        """This rank's part of a batch. Every rank gets the same number of spans."""
        size, spans = self.part_size(stop - start), []
        for round_start in range(0, math.ceil((stop - start) / size), self.data_ranks):
            number = round_start + self.data_rank
            if (first := start + number * size) < stop:
                spans.append(Span(first, min(first + size, stop), number))
            else:
                spans.append(Span(start, min(start + 2, stop), number, is_filler=True))
        return spans


class Mixture(ConcatDataset[Any]):
    datasets: list[Any]

    def __init__(self, sources: Mapping[str, Any]) -> None:
        super().__init__(sources.values())
        self.names = list(sources)
        self.classes = next((d.classes for d in self.datasets if hasattr(d, "classes")), None)


def sources_of(samples: Samples) -> dict[str, DatasetSamples]:
    """The samples that each source has in this split, which is empty unless it is a mixture."""
    if not isinstance(samples, DatasetSamples) or not isinstance(samples.dataset, Mixture):
        return {}
    mixture, sources = samples.dataset, {}
    for number, dataset in enumerate(mixture.datasets):
        end, indices = mixture.cumulative_sizes[number], samples.indices
        if isinstance(indices, AllIndices):
            indices = AllIndices(len(dataset))
        else:
            indices = indices[(indices >= (start := end - len(dataset))) & (indices < end)] - start
        sources[mixture.names[number]] = replace(samples, dataset=dataset, indices=indices)
    return sources


def with_sources_apart(splits: Mapping[str, Samples]) -> dict[str, Samples]:
    """With train/NAME for each source of a mixture, so that a look at it misses no small one."""
    sources = sources_of(splits["train"]) if "train" in splits else {}
    apart: Splits = {f"train/{name}": source for name, source in sources.items() if len(source)}
    return apart | {name: splits[name] for name in splits if not (sources and name == "train")}


class Mixed:
    """The first source takes its share of the positions, evenly spaced, the second of the rest, …

    Whole numbers alone decide that, so the counts up to any position are known at once.
    """

    def __init__(
        self, sizes: Mapping[str, int], weights: Sequence[float], seed: int | None
    ) -> None:
        """Without a `seed`, each source is read in its own order."""
        self._names, self._firsts = list(sizes), np.cumsum([0, *sizes.values()])
        shares = [Fraction(str(weight)) for weight in weights]
        self._shares_of_rest = [
            (share and share / sum(shares[number:])).limit_denominator(_MAX_DENOMINATOR)
            for number, share in enumerate(shares)
        ]
        self._orders = [
            InTurn(size) if seed is None else Shuffled(size, derive(seed, Stream.MIXTURE, number))
            for number, size in enumerate(sizes.values())
        ]

    def counts(self, position: int) -> dict[str, int]:
        """How many samples each source has given before this position."""
        counts = {}
        for name, share in zip(self._names, self._shares_of_rest, strict=True):
            counts[name] = int(position * share)
            position -= counts[name]
        return counts

    def at(self, start: int, stop: int) -> np.ndarray:
        indices, left, rest = np.empty(stop - start, np.int64), np.arange(stop - start), start
        for number, share in enumerate(self._shares_of_rest):
            before, remainder = divmod(rest * share.numerator, share.denominator)
            given = (remainder + np.arange(len(left) + 1) * share.numerator) // share.denominator
            is_taken = np.diff(given) > 0
            if count := int(given[-1]):
                places = self._orders[number].at(before, before + count)
                indices[left[is_taken]] = self._firsts[number] + places
            left, rest = left[~is_taken], rest - before
        return indices


Window = tuple[np.ndarray, np.ndarray]
"""Some whole batches of one epoch: their samples' places, and their sizes."""


def _checksum(places: np.ndarray, sizes: np.ndarray) -> int:
    return zlib.crc32(sizes.data, zlib.crc32(places.data))


class SamplerOrder:
    """Collective. An `Order` that holds only the stretch in use."""

    def __init__(self, samples: Samples, settings: Settings, world: World, plan: BatchPlan) -> None:
        self._settings, name = settings, str(sampler_key(settings.data))
        self._key, self._node = f"data.{name}", getattr(settings.data, name)
        self._gives_batches = name == "batch_sampler"
        # Whole, since a sampler may go by any attribute.
        self._dataset: Any = getattr(samples, "dataset", None)
        if isinstance(samples, TensorSamples):
            self._dataset = TensorDataset(samples.inputs, samples.targets)
            vars(self._dataset).update(targets=samples.targets, labels=samples.targets)
        self._place_of: np.ndarray | None = None
        """Each index's place in the training split, or -1, if that is a part of the dataset."""
        if len(samples) < len(self._dataset):
            self._place_of = np.full(len(self._dataset), -1)
            self._place_of[samples.indices] = np.arange(len(samples))
        self.checksums: list[int] = []
        self.plan = self._drawn_plan(plan)
        if any(world.gather(world.broadcast(self.checksums) != self.checksums)):
            raise UserError(
                f"{self._key} gives another order on each rank, and {_ANYRANK_SPLITS} Sort any set "
                "that it goes through, and draw from a global generator or one that it holds."
            )
        self._first = sys.maxsize  # The position of the first sample that is kept. None is yet.

    def at(self, start: int, stop: int) -> np.ndarray:
        if start < self._first:
            self._coming = zip(self.checksums, filter(None, self._windows()), strict=False)
            self._kept, self._first = np.empty(0, np.int64), 0
        while stop > self._first + len(self._kept):
            checksum, (places, sizes) = next(self._coming)
            if _checksum(places, sizes) != checksum:
                raise UserError(
                    f"{self._key} gives another order each time that it is built, so the run could "
                    "not resume.\nDraw from a global generator or from one that the sampler holds, "
                    "and let the order depend on the epoch but not on training."
                )
            # The step that is being trained may lie in the stretch that was asked for before.
            dropped = min(max(start - 3 * WINDOW_SAMPLES - self._first, 0), len(self._kept))
            self._kept = np.concatenate([self._kept[dropped:], places])
            self._first += dropped
        return self._kept[start - self._first : stop - self._first]

    def _drawn_plan(self, plan: BatchPlan) -> BatchPlan:
        """It goes through the whole run, and notes the checksums."""
        trainer, steps, sizes, ends = self._settings.trainer, 0, [np.zeros(1, np.int64)], []
        for window in self._windows():
            if window is None:
                ends.append(steps)
                if len(ends) == trainer.max_epochs or steps == trainer.max_steps:
                    break
                continue
            self.checksums.append(_checksum(*window))
            sizes.append(window[1])
            steps += len(window[1])
            if trainer.max_steps and steps > trainer.max_steps:
                ends.append(trainer.max_steps + 1)  # The run does not finish this epoch.
                break
        scales = self._gives_batches and trainer.micro_batch_size is None
        parts = math.ceil(plan.batch_size / plan.micro_batch_size) if scales else None
        starts = np.concatenate(sizes).cumsum()
        return replace(plan, epoch_size=None, epoch_ends=tuple(ends), starts=starts, parts=parts)

    def _build(self) -> Any:
        node, key, size = self._node, self._key, self._settings.trainer.batch_size
        offered = {"dataset": self._dataset, "data_source": self._dataset, "batch_size": size}
        target = locate(node, key)
        # Building torch's class itself would fail without a process group.
        sampler = target if target is DistributedSampler else build(node, key, **offered)
        parts = sampler, getattr(sampler, "sampler", None)
        if sampler is DistributedSampler or any(isinstance(p, DistributedSampler) for p in parts):
            raise UserError(f"{key} is a DistributedSampler, and {_ANYRANK_SPLITS}")
        return sampler

    def _windows(self) -> Iterator[Window | None]:
        """Without end. None marks the end of an epoch."""
        with keeping_generators():
            seed_generators(derive(self._settings.seed, Stream.ORDER), ())
            sampler = self._build()
        held = generators_in(sampler)
        may_be_long = self._settings.trainer.max_steps or isinstance(sampler, Sized)
        limit = max(MAX_PASSES * len(self._dataset), MIN_ENDLESS)
        for epoch in itertools.count():
            windows, drawn = self._epoch(sampler, epoch), 0
            for number in itertools.count():
                with keeping_generators():
                    seed_generators(derive(self._settings.seed, Stream.ORDER, epoch, number), held)
                    if (window := next(windows, None)) is None:
                        break
                drawn += len(window[0])
                if drawn > limit and not may_be_long:
                    raise UserError(
                        f"{self._key} has given over {limit:,} samples in one epoch.\nIf it has no "
                        "end, set trainer.max_steps. If it has, give it a __len__."
                    )
                yield window
            if not drawn:
                raise UserError(
                    f"{self._key} gives no batch in epoch {epoch + 1}.\nLet its __iter__ give a "
                    "batch's worth of indices, and begin anew each time, unlike a generator."
                )
            yield None

    def _epoch(self, sampler: Iterable[Any], epoch: int) -> Iterator[Window]:
        # torch's BatchSampler does not pass it on.
        for holder in (sampler, getattr(sampler, "sampler", None)):
            if callable(set_epoch := getattr(holder, "set_epoch", None)):
                set_epoch(epoch)
                break
        yield from self._joined(sampler) if self._gives_batches else self._cut(iter(sampler))

    def _cut(self, drawn: Iterator[Any]) -> Iterator[Window]:
        places, size = np.empty(0, np.int64), self._settings.trainer.batch_size
        while indices := list(itertools.islice(drawn, WINDOW_SAMPLES)):
            places = np.concatenate([places, self._places(indices)])
            if count := len(places) // size:
                yield places[: count * size], np.full(count, size)
                places = places[count * size :]
        if len(places) and not self._settings.data.drop_last:
            yield places, np.array([len(places)])

    def _joined(self, drawn: Iterable[Any]) -> Iterator[Window]:
        batches, count = list[np.ndarray](), 0
        for places in filter(len, map(self._places, drawn)):
            batches.append(places)
            if (count := count + len(places)) >= WINDOW_SAMPLES:
                yield np.concatenate(batches), np.array([*map(len, batches)])
                batches, count = [], 0
        if batches:
            yield np.concatenate(batches), np.array([*map(len, batches)])

    def _places(self, drawn: Any) -> np.ndarray:
        indices, size = np.array(None), len(self._dataset)
        with suppress(TypeError, ValueError):
            indices = np.array(list(drawn))
        are_whole = indices.ndim == 1 and (indices.dtype.kind in "iu" or not indices.size)
        if not are_whole or ((indices < 0) | (indices >= size)).any():
            raise UserError(
                f"{self._key} gives {drawn!r:.60}.\ndata.sampler must give whole numbers below the "
                f"{size:,} of the whole `dataset`, and data.batch_sampler lists of them."
            )
        indices = indices.astype(np.int64)
        places = indices if self._place_of is None else self._place_of[indices]
        return places[places >= 0]


Order = InTurn | Shuffled | Mixed | SamplerOrder


def with_checked_order(
    info: DataInfo, order: Order, settings: Settings, stored: Record | None
) -> DataInfo:
    """A sampler may repeat within a process, and yet differ in the next: a set of text does."""
    if not isinstance(order, SamplerOrder):
        return info
    name = f"train: order of seed {settings.seed} in batches of {settings.trainer.batch_size}"
    before, now = DataInfo.of(stored) or info, str(order.checksums[0])
    has_trained = stored and stored.step and before.fingerprint == info.fingerprint
    has_changed = has_trained and (before.checksums or {}).get(name, now) != now
    if has_changed and not settings.data.allow_changed:
        raise UserError(
            f"data.{sampler_key(settings.data)} gives another order than when the run began.\n"
            "Sort any set that it goes through, or go on with data.allow_changed=true."
        )
    return replace(info, checksums={**(info.checksums or {}), name: now})
