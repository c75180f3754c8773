"""The supervisor: it starts a job's processes, passes signals on, waits, and records a death."""

import math
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from ...general_util.distributed.failure import FAILED, INTERRUPTED
from ...general_util.distributed.processes import as_launcher, handling_stop_signals
from ...general_util.distributed.topology import Topology
from ...general_util.errors import print_error
from ..config.job import Job
from ..runs.record_writer import record_death
from ..runs.resuming import has_reached_target
from ..runs.run_folder import is_claimed
from .fork_server import REQUEUE_SIGNALS, ForkServer
from .ranks import JOB_VARIABLE, child_command

# The ranks end each other. This is for one that is frozen, or dies before they have met.
GRACE_S = 15
POLL_S = 0.02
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


class Subprocesses:
    """Ranks that each start Python afresh. A ForkServer has the same methods."""

    def __init__(self) -> None:
        self._running: list[subprocess.Popen[bytes]] = []

    def start(self, variables: list[dict[str, str]]) -> None:
        for further in variables:
            self._running.append(subprocess.Popen(child_command(), env=os.environ | further))

    def send_signal(self, number: int) -> None:
        for child in self._running:
            child.send_signal(number)

    def next_status(self, timeout_s: float) -> int | None:
        for child in self._running:
            with suppress(subprocess.TimeoutExpired):
                status = child.wait(timeout_s / len(self._running))
                self._running.remove(child)
                return status
        return None


class Supervisor:
    """Sees one job's processes to their end. One thread can poll those of several jobs."""

    def __init__(
        self,
        job: Job,
        processes: ForkServer | Subprocesses,
        variables: list[dict[str, str]],
        signals: StopSignals,
        starts_rank_0: bool = True,
    ) -> None:
        """`variables` has the further environment of each process."""
        shared = {**as_launcher(), JOB_VARIABLE: job.to_json()}
        self.job, self._processes, self._starts_rank_0 = job, processes, starts_rank_0
        self._variables = [shared | further for further in variables]
        self._signals, self._signals_before = signals, len(signals)
        self._signals_passed_on = len(signals)
        self._statuses: list[int] = []  # In the order of ending.
        self._has_started, self._deadline = False, math.inf
        if isinstance(processes, ForkServer):
            processes.begin_importing(job)

    def wait(self) -> Result:
        while (result := self.poll(POLL_S)) is None:
            pass
        return result

    def poll(self, timeout_s: float = 0) -> Result | None:
        """None while the job goes on."""
        if not self._has_started and self._signals.is_cancelled():
            return Result(INTERRUPTED)
        try:
            if not (self._has_started or self._start(timeout_s)) or self._is_running(timeout_s):
                return None
        except BaseException:
            self._kill_the_rest()
            raise
        self._kill_the_rest()
        return self._result()

    def _start(self, timeout_s: float) -> bool:
        if isinstance(self._processes, ForkServer):
            if (can_fork := self._processes.can_fork(timeout_s)) is None:
                return False
            self._processes = self._processes if can_fork else Subprocesses()
        self._processes.start(self._variables)
        self._has_started = True
        return True

    def _is_running(self, timeout_s: float) -> bool:
        for received in self._signals[self._signals_passed_on :]:
            self._processes.send_signal(received)
            self._signals_passed_on += 1
        if (status := self._processes.next_status(timeout_s)) is not None:
            self._statuses.append(status)
            if status:
                self._deadline = min(self._deadline, time.monotonic() + GRACE_S)
        return len(self._statuses) < len(self._variables) and time.monotonic() < self._deadline

    def _kill_the_rest(self) -> None:
        self._processes.send_signal(signal.SIGKILL)
        left = len(self._variables) - len(self._statuses) if self._has_started else 0
        killed = [self._processes.next_status(GRACE_S) for _ in range(left)]
        if None in killed and isinstance(self._processes, ForkServer):
            self._processes.close()  # A late status must not be taken for the next job's.

    def _result(self) -> Result:
        job = self.job
        failures = [status for status in self._statuses if status > 0]
        deaths = [-status for status in self._statuses if status < 0]
        if not failures and not deaths:
            # Native code can call exit(0), which no Python code gets to see.
            is_known = job.kind == "train" and self._starts_rank_0 and not is_claimed(job.folder)
            if is_known and not has_reached_target(job):
                message = "the run's processes left with status 0 before it had finished."
                return Result.of_death(job, message)
            return Result(0)
        if self._signals[self._signals_before :] and set(failures) <= {INTERRUPTED}:
            return Result(INTERRUPTED)
        if not failures:
            return Result.of_death(job, f"the run {_describe_death(deaths[0])}")
        # The other ranks have reported the death, but only this process learns its cause.
        crashes = [number for number in _CRASHES if number in deaths]
        return Result(failures[0], [f"one of the ranks {_describe_death(n)}" for n in crashes])


def run_children(job: Job, topologies: list[Topology], server: ForkServer | None = None) -> Result:
    """A sweep passes its `server`, so that all its jobs share one import of torch."""
    signals, variables = StopSignals(), [topology.as_environment() for topology in topologies]
    with signals.listening(), closing(ForkServer()) as for_this_job:
        processes = server or (for_this_job if len(topologies) > 1 else Subprocesses())
        return Supervisor(job, processes, variables, signals, topologies[0].rank == 0).wait()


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
