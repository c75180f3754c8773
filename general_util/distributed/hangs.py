"""Telling that a job hangs, and which ranks hold it up. Imports no torch.

Waiting for a collective to time out would not do: NCCL then aborts the process that waited, which
is a healthy one. So the ranks report how many collectives they have started in each group.
"""

import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

Counts = dict[str, int]
"""How many collectives a rank has started, by process group."""

ANSWER_S = 5.0
"""A thread gets to run within this time, unless its process is frozen."""
_COMMUNICATING = re.compile(r"/torch/distributed/(distributed_c10d|pipelining/)")
_MAX_STACK_CHARACTERS = 50_000
_MAX_NAMED_RANKS = 20
_FRAMES_SHOWN = 6


def pulse_interval(timeout_s: float) -> float:
    return min(timeout_s / 10, 10.0)


def collective_timeout(timeout_s: float) -> float:
    """The process groups' own limit, which leaves time to find the late ranks first."""
    return timeout_s + 2 * pulse_interval(timeout_s) + 2 * ANSWER_S


class Pulses:
    """What has been heard from some ranks, and when."""

    def __init__(self, ranks: Iterable[int], timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._now = self._changed_at = 0.0
        self._heard_at = dict.fromkeys(ranks, 0.0)
        self._counts: dict[int, Counts] = {}

    def advance(self, seconds: float) -> None:
        """A long gap means that this process was suspended, and most likely the whole job."""
        self._now += min(seconds, 1.0)

    def hear(self, rank: int, counts: Counts) -> None:
        self._heard_at[rank] = self._now
        if counts != self._counts.get(rank):
            self._counts[rank], self._changed_at = counts, self._now

    def forget(self, rank: int) -> None:
        self._heard_at.pop(rank, None)
        self._counts.pop(rank, None)

    @property
    def is_stalled(self) -> bool:
        return self._now - self._changed_at > self._timeout_s

    @property
    def is_hung(self) -> bool:
        """Ranks that have all started the same collectives are busy, and may take any time."""
        silence_s = self._now - min(self._heard_at.values(), default=self._now)
        if silence_s > max(self._timeout_s, ANSWER_S) + pulse_interval(self._timeout_s):
            return True
        return self.is_stalled and bool(_ranks_ahead(self._counts))


def _ranks_ahead(counts: Mapping[int, Counts]) -> set[int]:
    """Those that have started a collective which another member of its group has not."""
    fewest: Counts = {}
    for own in counts.values():
        for group, count in own.items():
            fewest[group] = min(count, fewest.get(group, count))
    return {rank for rank, own in counts.items() if any(own[g] > fewest[g] for g in own)}


@dataclass(frozen=True)
class Answer:
    """What a rank says when asked where it is."""

    counts: Counts
    is_communicating: bool
    place: str
    """The innermost frames of its main thread."""
    stacks: str

    @classmethod
    def of(cls, rank: int, counts: Counts, main_thread: int, error: str | None) -> "Answer":
        frames = sys._current_frames()
        main = traceback.extract_stack(frames.pop(main_thread))
        sections = [f"Rank {rank} on {socket.gethostname()} at {time.strftime('%F %T')}\n"]
        sections += [f"{error}\n"] if error else []
        sections.append(f"Main thread, most recent call last:\n{''.join(main.format())}")
        for thread in threading.enumerate():
            if thread.ident in frames and thread is not threading.current_thread():
                stack = "".join(traceback.format_stack(frames[thread.ident]))
                sections.append(f"Thread {thread.name}:\n{stack}")
        return cls(
            counts,
            is_communicating=bool(error or _COMMUNICATING.search(main[-1].filename)),
            place="".join(main.format()[-_FRAMES_SHOWN:]).rstrip(),
            stacks="\n".join(sections)[:_MAX_STACK_CHARACTERS],
        )


def late_ranks(answers: Mapping[int, Answer], silent: list[int]) -> list[int]:
    """The ranks that answer, but are not waiting for another."""
    ahead = _ranks_ahead({rank: answer.counts for rank, answer in answers.items()})
    if silent and not ahead:
        return []  # On a GPU, a rank waits wherever it reads a result, so its stack proves nothing.
    return sorted(r for r in answers if r not in ahead and not answers[r].is_communicating)


def describe_hang(
    answers: Mapping[int, Answer], silent: list[int], hosts: list[str], timeout_s: float
) -> str:
    def named(ranks: list[int]) -> str:
        names = ", ".join(f"rank {rank} on {hosts[rank]}" for rank in ranks[:_MAX_NAMED_RANKS])
        more = len(ranks) - _MAX_NAMED_RANKS
        return f"{names} and {more} more" if more > 0 else names

    late, limit = late_ranks(answers, silent), f"dist.timeout_s={timeout_s:g}"
    if not late and not silent:
        return (
            f"the ranks waited for each other for longer than {limit}.\nCheck that all of them "
            "call the same collectives in the same order, and that the network between them works."
        )
    lines = [f"{named(sorted(silent + late))} did not arrive within {limit}."]
    if silent:
        lines.append(f"No answer from {named(silent)}: stopped, or stuck outside Python.")
    if late:
        lines.append(f"Rank {late[0]} is at:\n{answers[late[0]].place}")
    return "\n".join([*lines, "If it is only slow, raise dist.timeout_s."])
