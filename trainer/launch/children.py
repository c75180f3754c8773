"""Running a job in child processes: its result, and the record of a death that no rank saw."""

import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...general_util.distributed.failure import FAILED, INTERRUPTED
from ...general_util.distributed.processes import StopSignals, as_launcher
from ...general_util.distributed.topology import Topology
from ...general_util.errors import print_error
from ..config.job import Job
from ..runs.resuming import has_reached_target
from ..runs.run_folder import is_claimed
from ..runs.stored_run import record_death
from .fork_server import ForkServer
from .ranks import JOB_VARIABLE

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


def supervise(
    job: Job,
    ranks: list[Topology],
    server: ForkServer,
    signals: StopSignals,
    variables: dict[str, str] | None = None,
    while_waiting: Callable[[], None] = lambda: None,
) -> Result:
    """See a job's ranks to their end, in any thread. They all get the further `variables`."""
    shared = {**as_launcher(), JOB_VARIABLE: job.to_json(), **(variables or {})}
    before, of_each = len(signals), [shared | rank.as_environment() for rank in ranks]
    statuses = server.run_ranks(job, of_each, signals, while_waiting)
    failures = [status for status in statuses if status > 0]
    deaths = [-status for status in statuses if status < 0]
    if any(statuses) and signals[before:] and set(failures) <= {INTERRUPTED}:
        return Result(INTERRUPTED)
    if failures:
        # The other ranks have reported a death, but only this process learns its cause.
        crashes = [number for number in _CRASHES if number in deaths]
        return Result(failures[0], [f"one of the ranks {_describe_death(n)}" for n in crashes])
    if deaths:
        return Result.of_death(job, f"the run {_describe_death(deaths[0])}")
    # Native code can call exit(0), which no Python code gets to see.
    is_known = job.kind == "train" and ranks[0].rank == 0 and not is_claimed(job.folder)
    if is_known and not has_reached_target(job):
        message = "the run's processes left with status 0 before it had finished."
        return Result.of_death(job, message)
    return Result(0)


def _describe_death(number: int) -> str:
    """The rest of a sentence about a process that this signal ended."""
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    cause = f"{name} ({signal.strsignal(number)})."
    if number in _CRASHES:
        advice = "Run it with PYTHONFAULTHANDLER=1 to see the line of Python that called that code."
        return f"crashed in native code with {cause}\n{advice}"
    if number == signal.SIGKILL:
        return f"was killed by {name}, perhaps for lack of memory."
    return f"was killed by {cause}"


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
