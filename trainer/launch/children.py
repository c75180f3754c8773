"""The supervisor: it starts a job's processes, passes signals on, waits, and records a death."""

import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from ...general_util.distributed.failure import FAILED, INTERRUPTED
from ...general_util.distributed.processes import (
    REQUEUE_SIGNALS,
    as_launcher,
    handling_stop_signals,
)
from ...general_util.distributed.topology import Topology
from ...general_util.errors import print_error
from ..config.job import Job
from ..runs.resuming import has_reached_target
from ..runs.run_folder import is_claimed
from ..runs.stored_run import record_death
from .fork_server import ForkServer
from .ranks import JOB_VARIABLE

# The ranks end each other. This is for one that is frozen, or dies before they have met.
GRACE_S = 15
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_MAX_LINE_BYTES = 2**20


@dataclass(frozen=True)
class Result:
    """How a job has ended."""

    status: int
    """The exit status."""
    errors: Sequence[str] = ()
    """Those that no rank could print."""

    @classmethod
    def of_death(cls, job: Job, message: str, status: int = FAILED) -> "Result":
        """Also marks the job's run as failed, since none of its ranks could."""
        if job.kind == "train" and not is_claimed(job.folder):
            record_death(job.folder, message, job.config if job.in_sweep else None)
        return cls(status, [message])

    def report(self) -> int:
        """Print the errors, and return the status."""
        for message in self.errors:
            print_error(message)
        return self.status


class StopSignals(list[signal.Signals]):
    """Those that this process has received while it listened."""

    def listening(self) -> AbstractContextManager[None]:
        return handling_stop_signals(self.append)

    def is_cancelled(self) -> bool:
        """USR1 and USR2 do not count: after one of those, a job must still start and requeue."""
        return any(received not in REQUEUE_SIGNALS for received in self)


def supervise(
    job: Job,
    ranks: list[Topology],
    server: ForkServer,
    signals: StopSignals,
    variables: dict[str, str] | None = None,
    while_waiting: Callable[[], None] = lambda: None,
) -> Result:
    """See a job's ranks to their end, in any thread. They all get the further `variables`."""
    before = passed_on = len(signals)
    server.wait_until_ready(job, signals.is_cancelled)
    if signals.is_cancelled():
        return Result(INTERRUPTED)
    shared = {**as_launcher(), JOB_VARIABLE: job.to_json(), **(variables or {})}
    statuses: list[int] = []  # In the order of ending.
    deadline = math.inf
    try:
        server.start_ranks([shared | rank.as_environment() for rank in ranks])
        while len(statuses) < len(ranks) and time.monotonic() < deadline:
            for received in signals[passed_on:]:
                server.signal_ranks(received)
                passed_on += 1
            if (status := server.next_status()) is not None:
                statuses.append(status)
            if status:
                deadline = min(deadline, time.monotonic() + GRACE_S)
            while_waiting()
    finally:
        server.kill_remaining_ranks()
    if any(statuses):
        return _result_of_failure(job, statuses, was_signalled=len(signals) > before)
    # Native code can call exit(0), which no Python code gets to see.
    is_known = job.kind == "train" and ranks[0].rank == 0 and not is_claimed(job.folder)
    if is_known and not has_reached_target(job):
        message = "the run's processes left with status 0 before it had finished."
        return Result.of_death(job, message)
    return Result(0)


def _result_of_failure(job: Job, statuses: list[int], was_signalled: bool) -> Result:
    failures = [status for status in statuses if status > 0]
    deaths = [-status for status in statuses if status < 0]
    if was_signalled and set(failures) <= {INTERRUPTED}:
        return Result(INTERRUPTED)
    if not failures:
        return Result.of_death(job, f"the run {_describe_death(deaths[0])}")
    # The other ranks have reported the death, but only this process learns its cause.
    crashes = [number for number in _CRASHES if number in deaths]
    return Result(failures[0], [f"one of the ranks {_describe_death(n)}" for n in crashes])


def _describe_death(number: int) -> str:
    """The rest of a sentence about a process that this signal ended."""
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    if number == signal.SIGKILL:
        return f"was killed by {name}, perhaps for lack of memory."
    if number in _CRASHES:
        return (
            f"crashed in native code with {name} ({signal.strsignal(number)}).\n"
            "Run it with PYTHONFAULTHANDLER=1 to see the line of Python that called that code."
        )
    return f"was killed by {name} ({signal.strsignal(number)})."


@dataclass
class OutputFile:
    """A file that a job's processes write their output to, while this process shows it."""

    path: Path
    offset: int = 0

    def new_lines(self, has_ended: bool = False) -> Iterator[str]:
        """Only whole lines, until the job has ended. A progress bar leaves its last state."""
        size = self.path.stat().st_size
        with self.path.open("rb") as file:
            file.seek(self.offset)
            while self.offset < size and (line := file.readline(_MAX_LINE_BYTES)):
                if not (has_ended or line.endswith(b"\n") or len(line) == _MAX_LINE_BYTES):
                    return
                self.offset += len(line)
                yield line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
