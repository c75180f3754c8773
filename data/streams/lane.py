"""One reader of a stream, which can find its way back to any place that it has been.

A lane reads in blocks, each under a seed of its own, so its samples depend on their position alone
and not on the batch size, the process or what else that process reads.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...general_util.accelerator import CPU
from ...general_util.errors import UserError
from ...general_util.seeding import Stream, derive, generators_in
from ..content import content_of, identity_of

BLOCK = 64
_WORK_PER_SNAPSHOT = 200
_REPORT_EVERY_S = 1.0
_END = object()


@dataclass(frozen=True)
class StreamSource:
    key: str
    build: Callable[[int], Any]
    """A new stream for this lane."""
    lanes: int
    salt: int
    """Differs by split."""
    copy_state: Callable[[Any], Any] | None = None
    """Gives a copy that a checkpoint can hold. None if the stream has no such state."""
    lengths: tuple[int, ...] | None = None
    """What each lane says of itself."""
    checks_lengths: bool = False
    reseeds: bool = False
    """Whether it holds generators without a seed. Those with one are left to run."""
    repeats: bool = True
    asks_for_rank: bool = False
    is_hashed: bool = False
    """Whether its lanes hash the samples of their first epoch."""


class Snapshot(NamedTuple):
    read: int
    mark: int
    state: Any
    following: int
    """A checksum of the block that came next."""


class Place(NamedTuple):
    epoch: int
    position: int
    """The samples that have been given out in this epoch."""
    read: int
    mark: int
    """A checksum over one sample of each block that has been read in this epoch."""
    snapshot: Snapshot | None


class Rereading(NamedTuple):
    """A lane is not at its place yet."""

    lane: int
    done: int
    total: int
    state_has_failed: bool


def checksum_of(samples: list[Any]) -> int:
    return derive(0, *map(content_of, samples))


def _spaced(block: list[Any]) -> int:
    return checksum_of(block[:: BLOCK // 4] + block[-1:])


class Lane:
    def __init__(
        self,
        source: StreamSource,
        number: int,
        seed: int,
        transform: Callable[[list[Any], int], list[Any]] | None = None,
    ) -> None:
        """It begins with `seek`."""
        self._source, self.number, self._seed, self._transform = source, number, seed, transform
        self._snapshot_due, self._was_restored, self._state_has_failed = 0.0, False, False
        self._waiting: list[tuple[Any, int | None]] = []
        self.taken_keys: list[int] = []
        self._has_ended = False

    @property
    def place(self) -> Place:
        position = self._read - len(self._waiting)
        return Place(self._epoch, position, self._read, self._mark, self._snapshot)

    def take(self, count: int) -> list[Any]:
        """Fewer at the end of the epoch. `taken_keys` then has their hashes."""
        while len(self._waiting) < count and not self._has_ended:
            self._waiting += self._transformed(self._read_block())
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        self.taken_keys = [key for _, key in taken if key is not None]
        return [sample for sample, _ in taken]

    def seek(self, place: Place | None, allow_changed: bool = False) -> Iterator[Rereading]:
        """By the quickest way that gives the samples which were seen there."""
        if place is None:
            return self._begin(0, anew=True)
        if not self._restore(place):
            self._state_has_failed = place.snapshot is not None
            self._begin(place.epoch, anew=True)
            yield from self._reread(place.read)
        if not self._is_at(place) and place.epoch and self._source.repeats:
            yield from self._reread_epochs(place.epoch)
            yield from self._reread(place.read)
        if not self._is_at(place) and not allow_changed and self._source.repeats:
            raise UserError(
                f"{self._source.key} does not give the samples that it gave before the run was "
                f"interrupted, in the first {place.read:,} of lane {self.number}.\nRestore the "
                "data, or go on from that position regardless with data.allow_changed=true."
            )
        if (waiting := self._read - place.position) > 0:
            self._waiting = self._transformed(self._block)[-waiting:]

    def begin_next_epoch(self) -> Iterator[Rereading]:
        self._begin(self._epoch + 1)
        if self._was_restored and self._source.repeats:
            # A state that was loaded may still hold, or may lack what one epoch leaves to the next.
            self._was_restored, other = False, Lane(self._source, self.number, self._seed)
            other._begin(self._epoch, anew=True)
            if _spaced(other._read_block()) == _spaced(self._read_block()):
                self._waiting = self._transformed(self._block)
            else:
                yield from self._reread_epochs(self._epoch)

    def _begin(self, epoch: int, anew: bool = False) -> None:
        if anew:
            self.stream = self._source.build(self.number)
            self._held = generators_in(self.stream) if self._source.reseeds else []
        self._epoch, self._is_new, self._read, self._mark = epoch, anew, 0, 0
        self._samples: Iterator[Any] | None = None
        self._snapshot: Snapshot | None = None
        self._block: list[Any] = []
        self._waiting, self._has_ended = [], False
        if callable(set_epoch := getattr(self.stream, "set_epoch", None)):
            # Alike in all lanes, which may each take their part of one shuffle.
            self._seed_all(derive(self._seed, Stream.ORDER, self._source.salt, epoch))
            set_epoch(epoch)

    def _seed_all(self, key: int) -> None:
        CPU.seed_everything(key)
        for generator in self._held:
            generator.seed(key)

    def _key(self, use: Stream, read: int) -> int:
        return derive(self._seed, use, self._source.salt, self._epoch, self.number, read)

    def _read_block(self) -> list[Any]:
        read, mark, copy_state = self._read, self._mark, self._source.copy_state
        state, cost = _END, 0.0
        if copy_state and self._samples and time.monotonic() >= self._snapshot_due:
            cost = -time.thread_time()
            state = copy_state(self.stream.state_dict())
            cost += time.thread_time()
        self._seed_all(self._key(Stream.ORDER, read))
        if self._samples is None:
            self._samples = itertools.chain(self.stream)
        block = list(itertools.islice(self._samples, BLOCK))
        if not (block or read or self._is_new):  # It can be read only once.
            self._begin(self._epoch, anew=True)
            return self._read_block()
        self._read, self._has_ended = read + len(block), len(block) < BLOCK
        if self._source.checks_lengths:
            self._check_length(self._samples)
        if not block:
            return block
        self._block, self._mark = block, derive(mark, content_of(block[-1]))
        if state is not _END:
            cost -= time.thread_time()
            self._snapshot = Snapshot(read, mark, state, _spaced(block))
            self._snapshot_due = time.monotonic() + _WORK_PER_SNAPSHOT * (cost + time.thread_time())
        return block

    def _transformed(self, block: list[Any]) -> list[tuple[Any, int | None]]:
        """Each with its hash, from before the transform."""
        is_hashed = self._source.is_hashed and not self._epoch
        keys = list(map(identity_of, block)) if is_hashed else [None] * len(block)
        if self._transform and block:
            block = self._transform(block, self._key(Stream.AUGMENTATION, self._read - len(block)))
        return list(zip(block, keys, strict=True))

    def _check_length(self, samples: Iterator[Any]) -> None:
        assert self._source.lengths
        length, read = self._source.lengths[self.number], self._read
        if read == length and not self._has_ended:
            self._has_ended = next(samples, _END) is _END
        if read != length if self._has_ended else read >= length:
            which = f"lane {self.number} of " if self._source.lanes > 1 else ""
            raise UserError(
                f"the __len__ of {which}{self._source.key} is {length:,}, and it gives "
                f"{f'{read:,}' if self._has_ended else 'more'} samples, so its epochs cannot be "
                "counted.\nCorrect that, or set trainer.max_steps in place of max_epochs."
            )

    def _is_at(self, place: Place) -> bool:
        return (self._read, self._mark) == (place.read, place.mark)

    def _restore(self, place: Place) -> bool:
        """Whether the stream's state leads to the samples that the run has seen since."""
        if not ((snapshot := place.snapshot) and (copy_state := self._source.copy_state)):
            return False
        self._begin(place.epoch, anew=True)
        self._read, self._mark = snapshot.read, snapshot.mark
        try:
            self.stream.load_state_dict(copy_state(snapshot.state))
            if _spaced(self._read_block()) != snapshot.following:
                return False
            self._snapshot = snapshot
            while self._read < place.read and not self._has_ended:
                self._read_block()
        except Exception:  # A fault of the data shows again when it is read from its start.
            return False
        self._was_restored = self._is_at(place)
        return self._was_restored

    def _reread(self, count: int | None) -> Iterator[Rereading]:
        """Up to `count` samples, or to the end of the epoch."""
        due = 0.0
        while not self._has_ended and (count is None or self._read < count):
            if time.monotonic() >= due:
                yield Rereading(self.number, self._read, count or 0, self._state_has_failed)
                due = time.monotonic() + _REPORT_EVERY_S
            self._read_block()

    def _reread_epochs(self, count: int) -> Iterator[Rereading]:
        """For a stream whose epochs build on each other."""
        self._begin(0, anew=True)
        for epoch in range(1, count + 1):
            yield from self._reread(None)
            self._begin(epoch)
