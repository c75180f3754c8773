"""Ends every rank when one fails or hangs, even ranks that are stuck in a collective.

Each rank has a thread on its rendezvous connection. Rank 0 takes the first failure that it hears
of, handles it, and only then tells the others: a launcher kills the rest once one rank exits.

To find a hang, the ranks report how many collectives they have started in each group. Waiting for
a collective to time out would not do: NCCL then aborts the process that waited, a healthy one.
"""

import multiprocessing
import re
import selectors
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NoReturn

from .. import print_error
from ..compat import count_collectives
from .failure import MISTAKE, Failure
from .processes import exit_now
from .rendezvous import Channel, Meeting

Counts = dict[str, int]
"""How many collectives a rank has started, by process group."""

ANSWER_S = 5.0
"""A thread gets to run within this time, unless its process is frozen."""
_COMMUNICATING = re.compile(r"/torch/distributed/(distributed_c10d|pipelining/)")
_MAX_STACK_CHARACTERS = 50_000
_FRAMES_SHOWN = 6
_VERDICT_WAIT_S = 10.0
_TICK_S = 0.5
_LINGER_S = 4 * _TICK_S

Reporter = Callable[[Failure], Callable[[], NoReturn] | None]
"""Is called once on each rank with a job's first failure, maybe from another thread.

It may return a function that replaces this process, once the other ranks have been told.
"""


def _heartbeat_interval(timeout_s: float) -> float:
    return min(timeout_s / 10, 10.0)


def collective_timeout(timeout_s: float) -> float:
    """The process groups' own limit, which leaves time to find the late ranks first."""
    return timeout_s + 2 * _heartbeat_interval(timeout_s) + 2 * ANSWER_S


class Heartbeats:
    """What has been heard from the ranks that have not left, and when."""

    def __init__(self, ranks: Iterable[int], timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._now = self._changed_at = 0.0
        self.heard_at = dict.fromkeys(ranks, 0.0)
        self._counts: dict[int, Counts] = {}

    def advance(self, seconds: float) -> None:
        """A long gap means that this process was suspended, and most likely the whole job."""
        self._now += min(seconds, 1.0)

    def hear(self, rank: int, counts: Counts) -> None:
        self.heard_at[rank] = self._now
        if counts != self._counts.get(rank):
            self._counts[rank], self._changed_at = counts, self._now

    def forget(self, rank: int) -> None:
        self.heard_at.pop(rank, None)
        self._counts.pop(rank, None)

    @property
    def is_stalled(self) -> bool:
        return self._now - self._changed_at > self._timeout_s

    @property
    def is_hung(self) -> bool:
        """Ranks that have all started the same collectives are busy, and may take any time."""
        silence_s = self._now - min(self.heard_at.values(), default=self._now)
        if silence_s > max(self._timeout_s, ANSWER_S) + _heartbeat_interval(self._timeout_s):
            return True
        return self.is_stalled and bool(_ranks_ahead(self._counts))


def _ranks_ahead(counts: Mapping[int, Counts]) -> set[int]:
    """Those that have started a collective which another member of its group has not."""
    fewest: Counts = {}
    for started in counts.values():
        for group, count in started.items():
            fewest[group] = min(count, fewest.get(group, count))
    return {rank for rank in counts if any(n > fewest[group] for group, n in counts[rank].items())}


@dataclass(frozen=True)
class StackReport:
    """What a rank says when asked where it is."""

    counts: Counts
    is_communicating: bool
    place: str
    """The innermost frames of its main thread."""
    stacks: str


def describe_hang(
    answers: Mapping[int, StackReport], silent: list[int], hosts: list[str], timeout_s: float
) -> str:
    limit = f"dist.timeout_s={timeout_s:g}"
    ahead = _ranks_ahead({rank: answer.counts for rank, answer in answers.items()})
    late = sorted(r for r in answers if r not in ahead and not answers[r].is_communicating)
    if silent and not ahead:
        late = []  # On a GPU, a rank waits wherever it reads a result, so its stack proves nothing.
    if not late and not silent:
        return (
            f"the ranks waited for each other for longer than {limit}.\nCheck that all of them "
            "call the same collectives in the same order, and that the network between them works."
        )
    absent = ", ".join(f"rank {rank} on {hosts[rank]}" for rank in sorted(silent + late))
    if late:
        where = f"Rank {late[0]} is at:\n{answers[late[0]].place}"
    else:
        where = f"Rank {silent[0]} does not answer: it is stopped, or stuck outside Python."
    return (
        f"{absent} did not arrive within {limit}.\n{where}\n"
        "If it is only slow, raise dist.timeout_s."
    )


class Lifeline:
    """A rank's thread that exchanges heartbeats and failures with rank 0."""

    def __init__(self, rank: int, met: Meeting, timeout_s: float, report: Reporter | None) -> None:
        channels, self._hosts = met
        self._on_failure = report or self._announce
        self.first_failure: Failure | None = None
        self._rank, self._timeout_s = rank, timeout_s
        self._peers = list(channels.values()) if rank == 0 else []
        self._main_thread = threading.get_ident()
        self._local_error: str | None = None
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
        self._local_error = failure.message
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
        for channel in self._peers:
            channel.send(message)

    def _watch(self) -> None:
        if failure := self._first_failure():
            self._end_after(failure)
        else:
            self._tell_peers({})

    def _end_after(self, failure: Failure) -> None:
        """Returns only if the main thread has failed itself, and so will end the process."""
        self.first_failure, restart = failure, None
        try:
            restart = self._on_failure(failure)
        finally:
            self._tell_peers({"failure": asdict(replace(failure, stacks={}))})
            if failure.stacks and self._rank > 0:
                time.sleep(_LINGER_S)  # Each finds out by itself that rank 0 is frozen.
            if failure.status == MISTAKE:
                # This rank may be about to find the same one, which a script can then catch.
                self._has_failed.wait(_LINGER_S)
            if restart or self._local_error is None:
                # A loader worker that hangs would never notice that its rank is gone.
                for child in multiprocessing.active_children():
                    child.kill()
                if restart:
                    restart()
                exit_now(failure.status)

    def _first_failure(self) -> Failure | None:
        """None once all have left. Rank 0 listens to every rank, and the others to rank 0."""
        heartbeats = Heartbeats(self._heard, self._timeout_s)
        looked_at, beat_at = time.monotonic(), 0.0
        interval = _heartbeat_interval(self._timeout_s)
        while heartbeats.heard_at:
            if time.monotonic() >= beat_at:
                self._tell_peers({"heartbeat": {}})
                with self._sending:
                    if not self._has_left:
                        self._tell_rank_0({"heartbeat": count_collectives()})
                beat_at = time.monotonic() + interval
            for rank, message in self._receive(min(interval, _TICK_S)):
                if message is None:
                    if rank in heartbeats.heard_at:
                        return self._death_of(rank, heartbeats.is_stalled)
                elif "failure" in message:
                    return Failure(**message["failure"])
                elif "timed_out" in message:
                    return self._hang()
                elif "heartbeat" in message:
                    heartbeats.hear(rank, message["heartbeat"])
                elif "question" in message:
                    self._tell_rank_0({"answer": asdict(self._stack_report())})
                else:
                    heartbeats.forget(rank)
            if (elapsed := time.monotonic() - looked_at) >= min(interval, _TICK_S):
                looked_at += elapsed
                heartbeats.advance(elapsed)
                if heartbeats.is_hung:
                    return self._hang()
        return None

    def _receive(self, wait_s: float) -> Iterator[tuple[int, dict[str, Any] | None]]:
        """Messages by sender. None, which comes once, is a closed connection."""
        for key, _ in self._selector.select(wait_s):
            if (message := self._heard[key.data].receive()) is None:
                self._selector.unregister(key.fileobj)
            yield key.data, message

    def _stack_report(self) -> StackReport:
        frames, error = sys._current_frames(), self._local_error
        main = traceback.extract_stack(frames.pop(self._main_thread))
        sections = [
            f"Rank {self._rank} on {socket.gethostname()} at {time.strftime('%F %T')}\n",
            *([f"{error}\n"] if error else []),
            f"Main thread, most recent call last:\n{''.join(main.format())}",
            *(
                f"Thread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
                for thread in threading.enumerate()
                if thread.ident in frames and thread is not threading.current_thread()
            ),
        ]
        return StackReport(
            count_collectives(),
            is_communicating=bool(error or _COMMUNICATING.search(main[-1].filename)),
            place="".join(main.format()[-_FRAMES_SHOWN:]).rstrip(),
            stacks="\n".join(sections)[:_MAX_STACK_CHARACTERS],
        )

    def _ask_all(self) -> dict[int, StackReport]:
        """Only rank 0 has others to ask."""
        answers = {self._rank: self._stack_report()}
        self._tell_peers({"question": True})
        deadline = time.monotonic() + ANSWER_S
        while len(answers) < len(self._selector.get_map()) and time.monotonic() < deadline:
            for rank, message in self._receive(_TICK_S):
                if message and "answer" in message:
                    answers[rank] = StackReport(**message["answer"])
        return answers

    def _hang(self) -> Failure:
        answers = self._ask_all()
        silent = sorted(set(self._heard) - set(answers))
        message = describe_hang(answers, silent, self._hosts, self._timeout_s)
        return Failure(None, message, reporter_rank=int(self._rank > 0), stacks=_stacks(answers))

    def _death_of(self, rank: int, after_stall: bool) -> Failure:
        message = (
            f"rank {rank} on {self._hosts[rank]} died without an error: it crashed, or was killed, "
            "perhaps for lack of memory or by NCCL's time-out."
        )
        # Sends and receives are not counted, so NCCL is the first to notice a hang in one.
        answers = self._ask_all() if rank > 0 and after_stall else {}
        return Failure(None, message, reporter_rank=int(rank == 0), stacks=_stacks(answers))

    def _announce(self, failure: Failure) -> None:
        # A rank's own exception shows itself.
        if failure.rank != self._rank and self._rank == failure.reporter_rank:
            print_error(failure.message)


def _stacks(answers: dict[int, StackReport]) -> dict[int, str]:
    return {rank: answer.stacks for rank, answer in answers.items()}
