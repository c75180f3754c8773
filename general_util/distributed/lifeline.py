"""Ends every rank when one fails or hangs, even ranks that are stuck in a collective.

Each rank has a thread on its rendezvous connection. Rank 0 takes the first failure that it hears
of, handles it, and only then tells the others: a launcher kills the rest once one rank exits.
"""

import multiprocessing
import os
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, NoReturn

from ..errors import print_error
from .failure import MISTAKE, Failure
from .hangs import ANSWER_S, Answer, Counts, Pulses, describe_hang, pulse_interval
from .rendezvous import Channel

_VERDICT_WAIT_S = 10.0
_TICK_S = 0.5
_LINGER_S = 4 * _TICK_S


def exit_now(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # A closed stream is None.
            stream.flush()
    os._exit(status)


Reporter = Callable[[Failure], Callable[[], NoReturn] | None]
_reporters: list[Reporter] = []


@contextmanager
def reporting_to(reporter: Reporter) -> Iterator[None]:
    """Call `reporter` once on each rank with a job's first failure, maybe from another thread.

    It may return a function that replaces this process, once the other ranks have been told.
    """
    _reporters.append(reporter)
    try:
        yield
    finally:
        _reporters.pop()


class Lifeline:
    def __init__(
        self,
        rank: int,
        channels: dict[int, Channel],
        hosts: list[str],
        timeout_s: float,
        count_collectives: Callable[[], Counts],
    ) -> None:
        self._on_failure = _reporters[-1] if _reporters else self._announce
        self.first_failure: Failure | None = None
        self._rank, self._hosts, self._peers = rank, hosts, channels
        self._timeout_s, self._count_collectives = timeout_s, count_collectives
        self._main_thread = threading.get_ident()
        self._own_error: str | None = None
        self._has_failed = threading.Event()
        self._has_left = False
        self._sending = threading.RLock()
        self._thread = None
        if channels:
            # Rank 0 reports to itself as the others do.
            near, far = map(Channel, socket.socketpair()) if rank == 0 else (channels[0], None)
            self._to_rank_0, self._heard = near, ({0: far, **channels} if far else channels)
            self._selector = selectors.DefaultSelector()
            for peer, channel in self._heard.items():
                channel.socket.settimeout(timeout_s + ANSWER_S)  # A peer may freeze mid-message.
                self._selector.register(channel.socket, selectors.EVENT_READ, peer)
            self._thread = threading.Thread(target=self._watch, name="lifeline", daemon=True)
            self._thread.start()

    def fail(self, failure: Failure, *, may_follow_from_peer: bool, timed_out: bool) -> None:
        """Report this rank's failure, and wait until the job's first one has been handled."""
        self._own_error = failure.message
        self._has_failed.set()
        if self._thread:
            # A broken connection usually follows from a peer's failure, which is the one to show.
            self._thread.join(1.0 if may_follow_from_peer and not timed_out else 0.0)
            self._tell_rank_0({"timed_out": True} if timed_out else {"failure": asdict(failure)})
            self._thread.join(_VERDICT_WAIT_S)
        if self.first_failure is None:  # Rank 0 has not answered, so it will not report either.
            self.first_failure = replace(failure, reporter_rank=self._rank)
            self._on_failure(self.first_failure)

    def leave(self) -> None:
        """Wait until every rank has left. Should one fail instead, this process ends."""
        if self._thread:
            with self._sending:
                self._has_left = True
                self._tell_rank_0({})
            self._thread.join()

    def close(self) -> None:
        if self._thread:
            self._selector.close()
            for channel in {self._to_rank_0, *self._heard.values()}:
                channel.close()

    def _tell_rank_0(self, message: dict[str, Any]) -> None:
        with self._sending:
            self._to_rank_0.send(message)

    def _tell_peers(self, message: dict[str, Any]) -> None:
        if self._rank == 0:
            for channel in self._peers.values():
                channel.send(message)

    def _watch(self) -> None:
        try:
            failure = self._first_failure()
        except (OSError, ValueError):
            if self.first_failure is None:
                raise
            return  # The main thread gave up waiting for rank 0, and closed the connections.
        self.first_failure, restart = failure, None
        try:
            if failure:
                restart = self._on_failure(failure)
        finally:
            self._tell_peers({"failure": asdict(replace(failure, stacks={}))} if failure else {})
            if failure and failure.stacks and self._rank > 0:
                time.sleep(_LINGER_S)  # Each finds out by itself that rank 0 is frozen.
            if failure and failure.status == MISTAKE:
                # This rank may be about to find the same one, which a script can then catch.
                self._has_failed.wait(_LINGER_S)
            if failure and (restart or self._own_error is None):
                # A loader worker that hangs would never notice that its rank is gone.
                for child in multiprocessing.active_children():
                    child.kill()
                if restart:
                    restart()
                exit_now(failure.status)

    def _first_failure(self) -> Failure | None:
        """None once all have left. Rank 0 listens to every rank, and the others to rank 0."""
        staying, pulses = set(self._heard), Pulses(self._heard, self._timeout_s)
        looked_at, pulse_at = time.monotonic(), 0.0
        interval = pulse_interval(self._timeout_s)
        while staying:
            if time.monotonic() >= pulse_at:
                self._send_pulse()
                pulse_at = time.monotonic() + interval
            for rank, message in self._receive(min(interval, _TICK_S)):
                if message is None:
                    if rank in staying:
                        return self._death_of(rank, pulses.is_stalled)
                elif "failure" in message:
                    return Failure(**message["failure"])
                elif "timed_out" in message:
                    return self._hang()
                elif "pulse" in message:
                    pulses.hear(rank, message["pulse"])
                elif "question" in message:
                    self._tell_rank_0({"answer": asdict(self._own_answer())})
                else:
                    staying.discard(rank)
                    pulses.forget(rank)
            if (elapsed := time.monotonic() - looked_at) >= min(interval, _TICK_S):
                looked_at += elapsed
                pulses.advance(elapsed)
                if pulses.is_hung:
                    return self._hang()
        return None

    def _send_pulse(self) -> None:
        self._tell_peers({"pulse": {}})
        with self._sending:
            if not self._has_left:
                self._tell_rank_0({"pulse": self._count_collectives()})

    def _receive(self, wait_s: float) -> Iterator[tuple[int, dict[str, Any] | None]]:
        """Messages by sender. None, which comes once, is a closed connection."""
        for key, _ in self._selector.select(wait_s):
            if (message := self._heard[key.data].receive()) is None:
                self._selector.unregister(key.fileobj)
            yield key.data, message

    def _own_answer(self) -> Answer:
        return Answer.of(self._rank, self._count_collectives(), self._main_thread, self._own_error)

    def _ask_all(self) -> dict[int, Answer]:
        answers = {self._rank: self._own_answer()}
        self._tell_peers({"question": True})
        deadline = time.monotonic() + (ANSWER_S if self._rank == 0 else 0)
        while len(answers) < len(self._selector.get_map()) and time.monotonic() < deadline:
            for rank, message in self._receive(_TICK_S):
                if message and "answer" in message:
                    answers[rank] = Answer(**message["answer"])
        return answers

    def _hang(self) -> Failure:
        answers = self._ask_all()
        silent = sorted(set(self._heard) - set(answers))
        message = describe_hang(answers, silent, self._hosts, self._timeout_s)
        return Failure(None, message, reporter_rank=int(self._rank > 0), stacks=_stacks(answers))

    def _death_of(self, rank: int, after_stall: bool) -> Failure:
        message = (
            f"rank {rank} on {self._hosts[rank]} died without an error: "
            "it was killed, perhaps for lack of memory, or it crashed."
        )
        if rank == 0 or not after_stall:
            return Failure(None, message, reporter_rank=int(rank == 0))
        # Sends and receives are not counted, so NCCL is the first to notice a hang in one.
        message += "\nOn a GPU, NCCL may have ended it for waiting past dist.timeout_s for a peer."
        return Failure(None, message, stacks=_stacks(self._ask_all()))

    def _announce(self, failure: Failure) -> None:
        # A rank's own exception shows itself.
        if failure.rank != self._rank and self._rank == failure.reporter_rank:
            print_error(failure.message)


def _stacks(answers: dict[int, Answer]) -> dict[int, str]:
    return {rank: answer.stacks for rank, answer in answers.items()}
