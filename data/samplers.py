"""The order that a user's sampler or batch sampler gives.

It is drawn twice: once at the start, to count the run's steps, and again as training goes. Both
begin at the first epoch with a new sampler, so one that remembers earlier epochs resumes exactly.
"""

import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..general_util.accelerator import CPU
from ..general_util.errors import UserError
from ..general_util.seeding import Stream, derive, generators_in, keeping_generators

_WINDOW_SAMPLES = 2**16
MAX_PASSES, MIN_ENDLESS = 100, 10**7
"""An epoch without a length is taken for endless past both: so often the dataset, and so long."""


class Window(NamedTuple):
    """Some whole batches of one epoch."""

    places: np.ndarray
    sizes: np.ndarray

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.sizes.data, zlib.crc32(self.places.data))


@dataclass(frozen=True)
class UsersSampler:
    key: str
    build: Callable[[], Iterable[Any]]
    seed: int
    batch_size: int | None
    """None where it gives whole batches."""
    drop_last: bool
    dataset_size: int
    place_of: np.ndarray | None
    """Each index's place in the training split, or -1 if it is not trained on. None: the same."""

    def windows(self, may_be_endless: bool) -> Iterator[Window | None]:
        """Without end. None marks the end of an epoch."""
        with keeping_generators():
            CPU.seed_everything(derive(self.seed, Stream.ORDER))
            sampler = self.build()
        held = generators_in(sampler)
        limit = max(MAX_PASSES * self.dataset_size, MIN_ENDLESS)
        for epoch in itertools.count():
            windows, drawn = self._epoch(sampler, epoch), 0
            for number in itertools.count():
                key = derive(self.seed, Stream.ORDER, epoch, number)
                with keeping_generators():
                    CPU.seed_everything(key)
                    for generator in held:
                        generator.seed(key)
                    window = next(windows, None)
                if window is None:
                    break
                drawn += len(window.places)
                if drawn > limit and not (may_be_endless or isinstance(sampler, Sized)):
                    raise UserError(
                        f"{self.key} has given over {limit:,} samples in one epoch.\nIf it has no "
                        "end, set trainer.max_steps. If it has, give it a __len__."
                    )
                yield window
            if not drawn:
                raise UserError(
                    f"{self.key} gives no batch in epoch {epoch + 1}.\nLet its __iter__ begin anew "
                    "each time, which a generator does not, and give a batch's worth of indices."
                )
            yield None

    def _epoch(self, sampler: Iterable[Any], epoch: int) -> Iterator[Window]:
        # torch's BatchSampler does not pass it on.
        for own in (sampler, getattr(sampler, "sampler", None)):
            if callable(set_epoch := getattr(own, "set_epoch", None)):
                set_epoch(epoch)
                break
        drawn = iter(sampler)
        yield from self._cut(drawn, self.batch_size) if self.batch_size else self._joined(drawn)

    def _cut(self, drawn: Iterator[Any], size: int) -> Iterator[Window]:
        places = np.empty(0, np.int64)
        while indices := list(itertools.islice(drawn, _WINDOW_SAMPLES)):
            places = np.concatenate([places, self._places(indices)])
            if count := len(places) // size:
                yield Window(places[: count * size], np.full(count, size))
                places = places[count * size :]
        if len(places) and not self.drop_last:
            yield Window(places, np.array([len(places)]))

    def _joined(self, drawn: Iterator[Any]) -> Iterator[Window]:
        batches: list[np.ndarray] = []
        count = 0
        for indices in drawn:
            if len(places := self._places(indices)):
                batches.append(places)
                count += len(places)
            if count >= _WINDOW_SAMPLES:
                yield Window(np.concatenate(batches), np.array([*map(len, batches)]))
                batches, count = [], 0
        if batches:
            yield Window(np.concatenate(batches), np.array([*map(len, batches)]))

    def _places(self, drawn: Any) -> np.ndarray:
        try:
            indices = np.array(list(drawn))
        except (TypeError, ValueError):
            indices = np.array(None)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise UserError(
                f"{self.key} gives {drawn[0] if self.batch_size else drawn!r:.60}.\ndata.sampler "
                "must give whole numbers, and data.batch_sampler lists of them."
            )
        indices = indices.astype(np.int64)
        if len(stray := indices[(indices < 0) | (indices >= self.dataset_size)]):
            raise UserError(
                f"{self.key} gives the index {stray[0]}, and the dataset has "
                f"{self.dataset_size:,} samples.\nLet it take `dataset`, and go by that."
            )
        return indices if self.place_of is None else (own := self.place_of[indices])[own >= 0]


class Drawn:
    """An `Order` that holds only the stretch in use."""

    def __init__(
        self, sampler: UsersSampler, max_epochs: int | None, max_steps: int | None
    ) -> None:
        self._sampler, sizes, steps = sampler, [np.zeros(1, np.int64)], 0
        self.checksums: list[int] = []
        self.epoch_ends: list[int] = []
        """In steps. An epoch that the run does not finish ends a step after the run."""
        for window in sampler.windows(may_be_endless=max_steps is not None):
            if window is None:
                self.epoch_ends.append(steps)
                if len(self.epoch_ends) == max_epochs or steps == max_steps:
                    break
                continue
            self.checksums.append(window.checksum)
            sizes.append(window.sizes)
            steps += len(window.sizes)
            if max_steps and steps > max_steps:
                self.epoch_ends.append(max_steps + 1)
                break
        self.starts = np.concatenate(sizes).cumsum()
        """The position of each step's batch."""
        self._begin()

    def _begin(self) -> None:
        drawn = filter(None, self._sampler.windows(may_be_endless=True))
        self._coming = zip(self.checksums, drawn, strict=False)
        self._kept, self._first, self._end, self._asked = deque[np.ndarray](), 0, 0, 0

    def at(self, start: int, stop: int) -> np.ndarray:
        if start < self._first:
            self._begin()
        if stop > self._end:
            # The step that is being trained may lie in the stretch that was asked for before.
            needed, self._asked = (self._asked or start) - 2 * _WINDOW_SAMPLES, start
            while stop > self._end:
                self._draw()
                while len(self._kept) > 1 and self._first + len(self._kept[0]) < min(needed, start):
                    self._first += len(self._kept.popleft())
        parts, end = [], self._end
        for places in reversed(self._kept):
            if end <= start:
                break
            end -= len(places)
            parts.append(places[max(start - end, 0) : max(stop - end, 0)])
        return np.concatenate(parts[::-1])

    def _draw(self) -> None:
        checksum, window = next(self._coming)
        if window.checksum != checksum:
            raise UserError(
                f"{self._sampler.key} gives another order each time that it is built, so the run "
                "could be neither resumed nor shared by ranks.\nDraw from the global generator of "
                "torch, NumPy or Python, or from one that the sampler holds, and let the order "
                "depend on the epoch but not on training."
            )
        self._kept.append(window.places)
        self._end += len(window.places)
