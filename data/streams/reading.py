"""Reading a stream, in this process or in a worker, and resuming it from any place.

A lane is one independent reader of the stream. It reads in blocks, each under a seed of its own, so
its samples depend on their position alone: not on the batch size, nor on the process.
"""

import copyreg
import io
import itertools
import pickle
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...general_util import RunError, UserError, log, patched
from ...general_util.patches import until_run_ends
from ...general_util.seeding import Stream, derive, generators_in
from ..hash_samples import content_of, identity_of
from ..read_samples import StreamSource, map_in_workers, seed_generators

BLOCK = 64
_WORK_PER_COPY = 200  # So copying the stream's state takes half a percent of the time.

Place = dict[str, Any]
"""Where a lane is, as a checkpoint holds it: its `epoch`, how many samples of that it has given out
(`position`) and has `read`, and a checksum over one sample of each block so far (`mark`). Its
`snapshot`, if any, has an earlier `read` and `mark`, the stream's `state` there, and a checksum of
the `following` block."""


class LaneStep(NamedTuple):
    """By lane. Without any samples, it says that these lanes have ended their epoch."""

    samples: dict[int, list[Any]]
    places: dict[int, Place]
    hashes: list[int]


Reports = Generator[LaneStep | None, None, None]
"""None says that a lane is being read again, and is not at its place yet."""


def checksum_of(samples: list[Any]) -> int:
    return derive(0, *map(content_of, samples))


def _block_checksum(block: list[Any]) -> int:
    return checksum_of(block[:: BLOCK // 4] + block[-1:])


@dataclass
class Lane:
    """Call `begin` or `seek` first."""

    source: StreamSource
    number: int
    seed: int
    transform: Callable[[list[Any], int], list[Any]] | None = None
    is_hashed: bool = False
    _snapshot_due, _was_restored = 0.0, False

    def begin(self, epoch: int, rebuild: bool = True) -> None:
        if rebuild:
            self.stream = self.source.build(self.number)
            self._held = generators_in(self.stream) if self.source.reseeds else []
        self._epoch, self._is_new, self._read, self._mark = epoch, rebuild, 0, 0
        self._samples: Iterator[Any] | None = None
        self._unreported: Place = {"snapshot": None}
        self._block: list[Any] = []
        self._waiting: list[tuple[Any, int | None]] = []
        self._has_ended = False
        if callable(set_epoch := getattr(self.stream, "set_epoch", None)):
            # Alike in all lanes, which may each take their part of one shuffle.
            seed_generators(derive(self.seed, Stream.ORDER, self.source.salt, epoch), self._held)
            set_epoch(epoch)

    def take(self, count: int) -> list[tuple[Any, int | None]]:
        """Samples, each with its hash if that is needed. Fewer at the end of the epoch."""
        while len(self._waiting) < count and not self._has_ended:
            self._waiting += self._transformed(self._read_block())
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken

    def report_place(self) -> Place:
        """With the snapshot only if that is new, since a state may be large."""
        snapshot, self._unreported = self._unreported, {}
        place = {"epoch": self._epoch, "position": self._read - len(self._waiting)}
        return place | {"read": self._read, "mark": self._mark} | snapshot

    def seek(self, place: Place, allow_changed: bool = False) -> Iterator[None]:
        """By the quickest way that gives the samples which were seen there."""
        epoch, read, repeats = place["epoch"], place["read"], self.source.repeats
        if not self._restore(place):
            why = " Its state gives other samples than the run has seen." * bool(place["snapshot"])
            log.info(f"Reading lane {self.number} of the stream again, up to its position.{why}")
            yield from self._reread(epoch, epoch, read)
        if not self._is_at(place) and epoch and repeats:  # Its epochs may build on each other.
            yield from self._reread(0, epoch, read)
        if not self._is_at(place) and not allow_changed and repeats:
            raise UserError(
                f"{self.source.key} does not give the samples that it gave before the run was "
                f"interrupted, in the first {read:,} of lane {self.number}.\nRestore the "
                "data, or go on from that position regardless with data.allow_changed=true."
            )
        if (waiting := self._read - place["position"]) > 0:
            self._waiting = self._transformed(self._block)[-waiting:]

    def begin_next_epoch(self) -> Iterator[None]:
        self.begin(self._epoch + 1, rebuild=False)
        if self._was_restored and self.source.repeats:
            # A state that was loaded may still hold, or may lack what one epoch leaves to the next.
            self._was_restored, fresh = False, Lane(self.source, self.number, self.seed)
            fresh.begin(self._epoch)
            if _block_checksum(fresh._read_block()) == _block_checksum(self._read_block()):
                self._waiting = self._transformed(self._block)
            else:
                yield from self._reread(0, self._epoch, 0)

    def _key(self, use: Stream, read: int) -> int:
        return derive(self.seed, use, self.source.salt, self._epoch, self.number, read)

    def _read_block(self) -> list[Any]:
        read, snapshot = self._read, None
        if self.source.copy_state and self._samples and time.monotonic() >= self._snapshot_due:
            started = time.thread_time()
            state = self.source.copy_state(self.stream.state_dict())
            snapshot = {"read": read, "mark": self._mark, "state": state}
            self._snapshot_due = time.monotonic() + _WORK_PER_COPY * (time.thread_time() - started)
        seed_generators(self._key(Stream.ORDER, read), self._held)
        self._samples = self._samples or itertools.chain(self.stream)
        block = list(itertools.islice(self._samples, BLOCK))
        if not (block or read or self._is_new):  # It can be read only once.
            self.begin(self._epoch)
            return self._read_block()
        self._read, self._has_ended = read + len(block), len(block) < BLOCK
        if self.source.checks_lengths and self.source.lengths:
            self._check_length(self.source.lengths[self.number], self._samples)
        if block:
            self._block, self._mark = block, derive(self._mark, content_of(block[-1]))
        if block and snapshot:
            self._unreported = {"snapshot": snapshot | {"following": _block_checksum(block)}}
        return block

    def _transformed(self, block: list[Any]) -> list[tuple[Any, int | None]]:
        """Each with its hash, from before the transform."""
        hashes = [identity_of(s) if self.is_hashed and not self._epoch else None for s in block]
        if self.transform and block:
            block = self.transform(block, self._key(Stream.AUGMENTATION, self._read - len(block)))
        return list(zip(block, hashes, strict=True))

    def _check_length(self, length: int, samples: Iterator[Any]) -> None:
        if self._read == length and not self._has_ended:
            self._has_ended = not list(itertools.islice(samples, 1))
        if self._read != length if self._has_ended else self._read >= length:
            raise UserError(
                f"the __len__ of lane {self.number} of data.train is {length:,}, and it gives "
                f"{f'{self._read:,}' if self._has_ended else 'more'} samples, so its epochs cannot "
                "be counted.\nCorrect that, or set trainer.max_steps in place of max_epochs."
            )

    def _is_at(self, place: Place) -> bool:
        return (self._read, self._mark) == (place["read"], place["mark"])

    def _restore(self, place: Place) -> bool:
        """Whether the stream's state leads to the samples that the run has seen since."""
        if not ((snapshot := place["snapshot"]) and (copy_state := self.source.copy_state)):
            return False
        self.begin(place["epoch"])
        self._read, self._mark, self._unreported = snapshot["read"], snapshot["mark"], {}
        try:
            self.stream.load_state_dict(copy_state(snapshot["state"]))
            if _block_checksum(self._read_block()) != snapshot["following"]:
                return False
            while self._read < place["read"] and not self._has_ended:
                self._read_block()
        except Exception:  # A fault of the data shows again when it is read from its start.
            return False
        self._was_restored = self._is_at(place)
        return self._was_restored

    def _reread(self, first_epoch: int, epoch: int, count: int) -> Iterator[None]:
        """A new stream, from the start of `first_epoch` to `count` samples into `epoch`."""
        self.begin(first_epoch)
        while self._epoch < epoch or (self._read < count and not self._has_ended):
            yield
            if self._has_ended:
                self.begin(self._epoch + 1, rebuild=False)
            else:
                self._read_block()


def read_lanes(
    lanes: list[Lane],
    shares: list[int],
    places: dict[int, Place],
    drop_last: bool,
    allow_changed: bool,
) -> Reports:
    """Those of one process, a step at a time. `shares` has each lane's samples in a batch."""
    for lane in lanes:
        if place := places.get(lane.number):
            yield from lane.seek(place, allow_changed)
        else:
            lane.begin(0)
    while True:
        step = LaneStep({}, {}, [])
        for lane in lanes:
            taken = lane.take(share := shares[lane.number])
            if len(taken) >= (share if drop_last else 1):
                step.samples[lane.number] = [sample for sample, _ in taken]
                step.hashes.extend(key for _, key in taken if key is not None)
            step.places[lane.number] = lane.report_place()
        yield step
        for lane in () if step.samples else lanes:
            yield from lane.begin_next_epoch()


def in_worker(read: Callable[[], Reports]) -> Reports:
    packed = map_in_workers(partial(_next_packed, read), itertools.count(), count=1, ahead=2)
    with closing(packed):
        yield from map(unpack, packed)


def _next_packed(read: Callable[[], Reports], _request: int) -> Tensor:
    return pack(next(_started_in_worker(read), None))


@cache
def _started_in_worker(read: Callable[[], Reports]) -> Reports:
    # Otherwise a stream that splits itself among workers would leave samples out.
    until_run_ends(patched("torch.utils.data._utils.worker._worker_info", None))
    return read()


def pack(value: Any) -> Tensor:
    """Samples as one tensor of bytes, which goes to another process whole."""
    pickler = pickle.Pickler(content := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, Tensor: _reduce_tensor}
    pickler.dump(value)
    return torch.frombuffer(bytearray(content.getvalue()), dtype=torch.uint8)


def unpack(packed: Tensor) -> Any:
    return pickle.loads(packed.numpy().data)


def all_to_all(parcels: list[dict[int, Any]], group: Any) -> dict[int, Any]:
    """Sends each rank its parcel, and returns the items of those that came."""
    packed = list(map(pack, parcels))
    sent = torch.tensor([len(content) for content in packed])
    dist.all_to_all_single(coming := torch.empty_like(sent), sent, group=group)
    received = torch.empty(int(coming.sum()), dtype=torch.uint8)
    dist.all_to_all_single(received, torch.cat(packed), coming.tolist(), sent.tolist(), group)
    return {n: item for part in received.split(coming.tolist()) for n, item in unpack(part).items()}


def _reduce_tensor(tensor: Tensor) -> Any:
    """torch pickles a tensor slowly, and a view with all that it is a view of."""
    try:
        return torch.from_numpy, (tensor.numpy(),)
    except (TypeError, RuntimeError):  # NumPy lacks its type or its layout.
        return tensor.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class _Stalled(BaseException):
    """No `except Exception` in a stream's retrying loop catches it."""


@contextmanager
def unless_stalled(key: str, timeout_s: float) -> Iterator[None]:
    """Ends a wait for a stream that gives nothing. A signal does that, even within `recv`."""
    if threading.current_thread() is not threading.main_thread():
        return (yield)
    handler = signal.signal(signal.SIGALRM, _interrupt)
    # A little sooner than the other ranks give this one up, since it knows the cause.
    timer = signal.setitimer(signal.ITIMER_REAL, 0.9 * timeout_s)
    try:
        yield
    except _Stalled:
        raise RunError(
            f"{key} has stalled: it gave no batch for {0.9 * timeout_s:,.0f} s.\nIf it is only "
            "slow, raise dist.timeout_s."
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)


def _interrupt(*_: object) -> None:
    raise _Stalled
