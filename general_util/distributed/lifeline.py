"""Ends every rank when one fails, even ranks that are stuck in a collective.

Each rank has a thread on its rendezvous connection. Rank 0 takes the first failure that it hears
of, handles it, and only then tells the others: a launcher kills the rest once one rank exits.
"""

import os
import selectors
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass

from ..errors import RunError, UserError
from .rendezvous import Channel

FAILED, MISTAKE, INTERRUPTED = 1, 2, 75
"""Exit statuses. 75 is EX_TEMPFAIL: try again."""
_VERDICT_WAIT_S = 10.0


@dataclass(frozen=True)
class Failure:
    rank: int
    message: str
    """A summary line, then how to fix it or the traceback."""
    status: int = FAILED
    died: bool = False

    @property
    def reporter_rank(self) -> int:
        """The rank that reports it: the first that is still there."""
        return int(self.died and self.rank == 0)

    @classmethod
    def of(cls, error: BaseException, rank: int, world_size: int) -> "Failure":
        if isinstance(error, RunError):
            return cls(rank, str(error), MISTAKE if isinstance(error, UserError) else FAILED)
        if isinstance(error, KeyboardInterrupt):
            return cls(rank, "interrupted.", INTERRUPTED)
        where = f"rank {rank}: " if world_size > 1 else ""
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        details = "".join(traceback.format_exception(error))[-20_000:]
        return cls(rank, f"{where}{summary}\n{details.rstrip()}")


def print_error(message: str) -> None:
    with suppress(OSError):
        print(f"error: {message}", file=sys.stderr, flush=True)


def exit_now(status: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


_reporters: list[Callable[[Failure], None]] = []


@contextmanager
def reporting_to(reporter: Callable[[Failure], None]) -> Iterator[None]:
    """Call `reporter` once on each rank with a job's first failure, maybe from another thread."""
    _reporters.append(reporter)
    try:
        yield
    finally:
        _reporters.pop()


class Lifeline:
    def __init__(self, rank: int, channels: dict[int, Channel], hosts: list[str]) -> None:
        self._on_failure = _reporters[-1] if _reporters else self._announce
        self.first_failure: Failure | None = None
        self._rank, self._hosts, self._peers = rank, hosts, channels
        self._main_thread_is_leaving = False
        self._thread = None
        if channels:
            # Rank 0 reports to itself as the others do.
            near, far = map(Channel, socket.socketpair()) if rank == 0 else (channels[0], None)
            self._to_rank_0, self._heard = near, ({0: far, **channels} if far else channels)
            self._thread = threading.Thread(target=self._watch, name="lifeline", daemon=True)
            self._thread.start()

    def fail(self, failure: Failure, *, may_follow_from_peer: bool) -> None:
        """Report this rank's failure, and wait until the job's first one has been handled."""
        self._main_thread_is_leaving = True
        if self._thread:
            # A broken connection usually follows from a peer's failure, which is the one to show.
            self._thread.join(1.0 if may_follow_from_peer else 0.0)
            self._to_rank_0.send({"failure": asdict(failure)})
            self._thread.join(_VERDICT_WAIT_S)
        if self.first_failure is None:
            self.first_failure = failure
            self._on_failure(failure)

    def leave(self) -> None:
        """Wait until every rank has left. Should one fail instead, this process ends."""
        if self._thread:
            self._to_rank_0.send({})
            self._thread.join()

    def close(self) -> None:
        if self._thread:
            for channel in {self._to_rank_0, *self._heard.values()}:
                channel.close()

    def _watch(self) -> None:
        self.first_failure = failure = self._first_failure()
        try:
            if failure:
                self._on_failure(failure)
        finally:
            if self._rank == 0:
                for channel in self._peers.values():
                    channel.send({"failure": asdict(failure)} if failure else {})
            if failure and not self._main_thread_is_leaving:
                exit_now(failure.status)

    def _first_failure(self) -> Failure | None:
        with selectors.DefaultSelector() as selector:
            for rank, channel in self._heard.items():
                selector.register(channel.socket, selectors.EVENT_READ, rank)
            while selector.get_map():
                for key, _ in selector.select():
                    message = self._heard[key.data].receive()
                    if message is None:
                        text = (
                            f"rank {key.data} on {self._hosts[key.data]} died without an error: "
                            "it was killed, perhaps for lack of memory, or it crashed."
                        )
                        return Failure(key.data, text, died=True)
                    if message:
                        return Failure(**message["failure"])
                    selector.unregister(key.fileobj)
        return None

    def _announce(self, failure: Failure) -> None:
        # A rank's own exception shows itself.
        if failure.rank != self._rank and self._rank == failure.reporter_rank:
            print_error(failure.message)
