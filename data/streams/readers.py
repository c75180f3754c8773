"""Reading some lanes step by step, in this process or in a worker."""

import io
import pickle
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...general_util.errors import RunError
from ...general_util.patches import patched, until_run_ends
from ..samples import read_by_workers
from .lane import Lane, Place, Rereading, StreamSource


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.kinds: dict[tuple[torch.dtype, torch.Size], tuple[int, list[Tensor]]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not Tensor or value.layout != torch.strided:
            return None
        if value.requires_grad or not value.is_cpu:
            return None
        number, tensors = self.kinds.setdefault((value.dtype, value.shape), (len(self.kinds), []))
        tensors.append(value)
        return number


class _Unpacker(pickle.Unpickler):
    def __init__(self, rest: bytes, stacks: list[Tensor]) -> None:
        super().__init__(io.BytesIO(rest))
        self._kinds = [iter(stack.unbind()) for stack in stacks]

    def persistent_load(self, number: int) -> Tensor:
        return next(self._kinds[number])


def pack(value: Any) -> Tensor:
    """Samples as one tensor of bytes, which goes to another process whole.

    torch pickles a tensor slowly, and a view with all that it is a view of. So tensors of one type
    and shape travel as one array, with a pickle of the rest.
    """
    packer = _Packer(rest := io.BytesIO())
    packer.dump(value)
    stacks = [torch.stack(tensors) for _, tensors in packer.kinds.values()]
    arrays = [s if s.dtype == torch.bfloat16 else s.numpy(force=True) for s in stacks]
    content = pickle.dumps((rest.getvalue(), arrays), pickle.HIGHEST_PROTOCOL)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def unpack(packed: Tensor) -> Any:
    rest, arrays = pickle.loads(packed.numpy().data)
    return _Unpacker(rest, list(map(torch.as_tensor, arrays))).load()


class LaneStep(NamedTuple):
    """By lane. Without any samples, it says that these lanes have ended their epoch."""

    samples: dict[int, list[Any]]
    places: dict[int, Place]
    """Each with its snapshot only the first time, since a state may be large."""
    keys: list[int]
    """The samples' hashes."""


Reports = Generator[LaneStep | Rereading, None, None]


@dataclass(frozen=True)
class LaneReader:
    source: StreamSource
    shares: dict[int, int]
    """By lane, its samples in a batch."""
    places: dict[int, Place]
    seed: int
    transform: Callable[[list[Any], int], list[Any]] | None
    drop_last: bool
    allow_changed: bool

    def here(self) -> Reports:
        lanes = [Lane(self.source, number, self.seed, self.transform) for number in self.shares]
        for lane in lanes:
            yield from lane.seek(self.places.get(lane.number), self.allow_changed)
        sent: dict[int, object] = {}
        while True:
            step = LaneStep({}, {}, [])
            for lane in lanes:
                taken = lane.take(share := self.shares[lane.number])
                if len(taken) >= (share if self.drop_last else 1):
                    step.samples[lane.number] = taken
                    step.keys.extend(lane.taken_keys)
                place = lane.place
                is_sent, sent[lane.number] = sent.get(lane.number) is place.snapshot, place.snapshot
                step.places[lane.number] = place._replace(snapshot=None) if is_sent else place
            yield step
            if not step.samples:
                for lane in lanes:
                    yield from lane.begin_next_epoch()

    def in_worker(self) -> Reports:
        with closing(read_by_workers(self._next_packed, iter(int, 1), count=1, ahead=2)) as packed:
            yield from map(unpack, packed)

    @cached_property
    def _reports_in_worker(self) -> Reports:
        # Otherwise a stream that splits itself among workers would leave samples out.
        until_run_ends(patched("torch.utils.data._utils.worker._worker_info", None))
        return self.here()

    def _next_packed(self, _request: int) -> Tensor:
        return pack(next(self._reports_in_worker, None))


class _Stalled(BaseException):
    """No `except Exception` in a stream's retrying loop catches it."""


class Watchdog:
    """Ends a wait for a stream that gives nothing. A signal does that, even within `recv`."""

    def __init__(self, key: str, timeout_s: float) -> None:
        # A little sooner than the other ranks give this one up, since it knows the cause.
        self._key, self._limit_s = key, 0.9 * timeout_s
        self._since: float | None = None
        self._is_over = threading.Event()
        self._can_watch = threading.current_thread() is threading.main_thread()

    def __enter__(self) -> "Watchdog":
        if self._can_watch:
            self._handler = signal.signal(signal.SIGURG, self._interrupt)
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        if self._can_watch and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGURG, self._handler)

    def next(self, items: Iterator[Any]) -> Any:
        try:
            self._since = time.monotonic()
            return next(items)
        except _Stalled:
            raise RunError(
                f"{self._key} has stalled: it gave no batch for {self._limit_s:,.0f} s.\n"
                "If it is only slow, raise dist.timeout_s."
            ) from None
        finally:
            self._since = None

    def _is_late(self) -> bool:
        return (since := self._since) is not None and time.monotonic() - since > self._limit_s

    def _watch(self) -> None:
        while not self._is_over.wait(min(self._limit_s / 20, 5)):
            if self._is_late():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def _interrupt(self, *_: object) -> None:
        if self._is_late():
            raise _Stalled
