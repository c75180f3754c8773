"""Starting ranks as child processes, and seeing them to their end."""

import math
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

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
from .slots import Placement

# The ranks end each other. This is for one that is frozen, or dies before they have met.
GRACE_S = 15
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)


class _Subprocesses:
    """Ranks that each start Python afresh. A ForkServer has the same methods."""

    def __init__(self) -> None:
        self._running: list[subprocess.Popen[bytes]] = []

    def start(self, variables: list[dict[str, str]]) -> None:
        for own in variables:
            self._running.append(subprocess.Popen(child_command(), env={**os.environ, **own}))

    def send_signal(self, number: int) -> None:
        for child in self._running:
            child.send_signal(number)

    def next_status(self, timeout_s: float) -> int | None:
        if self._running and all(child.poll() is None for child in self._running):
            with suppress(subprocess.TimeoutExpired):
                self._running[0].wait(timeout_s)
        for child in self._running:
            if child.poll() is not None:
                self._running.remove(child)
                return child.returncode
        return None


def run_children(
    job: Job,
    topologies: list[Topology],
    server: ForkServer | None = None,
    placement: Placement | None = None,
) -> int:
    """A sweep passes its `server`, so that all its jobs share one import of torch."""
    shared = {**as_launcher(), JOB_VARIABLE: job.to_json()}
    shared |= placement.variables(len(topologies), os.environ) if placement else {}
    complain = placement.print_error if placement else print_error
    ranks: ForkServer | _Subprocesses = _Subprocesses()
    signalled = placement.signalled if placement else []
    statuses: list[int] = []

    def is_cancelled() -> bool:
        return any(received not in REQUEUE_SIGNALS for received in signalled)

    with handling_stop_signals(signalled.append), ExitStack() as stack:
        if not server and len(topologies) > 1:
            server = stack.enter_context(closing(ForkServer()))
        if server and server.prepare(job, is_cancelled):
            ranks = server
        if is_cancelled():
            return INTERRUPTED
        try:
            ranks.start([shared | topology.as_environment() for topology in topologies])
            _wait(ranks, len(topologies), statuses, signalled)
        finally:
            ranks.send_signal(signal.SIGKILL)
            killed = [ranks.next_status(GRACE_S) for _ in topologies[len(statuses) :]]
            if server and None in killed:
                server.close()  # A late status must not be taken for the next job's.
    if (
        signalled
        and any(statuses)
        and all(status <= 0 or status == INTERRUPTED for status in statuses)
    ):
        return INTERRUPTED
    if not any(statuses) and topologies[0].rank == 0 and _is_unfinished(job):
        message = "the run's processes left with status 0 before it had finished."
        return _fail(job, message, complain)
    return _verdict(job, statuses, complain)


def _is_unfinished(job: Job) -> bool:
    """Native code can call exit(0), which no Python code gets to see."""
    if job.kind != "train" or is_claimed(job.folder):
        return False
    return not has_reached_target(job)


def _wait(
    ranks: ForkServer | _Subprocesses,
    count: int,
    statuses: list[int],
    signalled: list[signal.Signals],
) -> None:
    """Add the statuses in the order of ending. Ranks that long outlive a failure are left out."""
    deadline, forwarded = math.inf, 0
    while len(statuses) < count and time.monotonic() < deadline:
        for received in signalled[forwarded:]:
            ranks.send_signal(received)
            forwarded += 1
        if (status := ranks.next_status(0.02)) is not None:
            statuses.append(status)
            if status:
                deadline = min(deadline, time.monotonic() + GRACE_S)


def _verdict(job: Job, statuses: list[int], complain: Callable[[str], None]) -> int:
    if not any(statuses):
        return 0
    if failures := [status for status in statuses if status > 0]:
        # The other ranks have reported the death, but only this process learns its cause.
        for number in {-status for status in statuses} & set(_CRASHES):
            complain(f"one of the ranks {describe_death(number)}")
        return failures[0]
    return _fail(job, f"the run {describe_death(-next(filter(None, statuses)))}", complain)


def _fail(job: Job, message: str, complain: Callable[[str], None]) -> int:
    complain(message)
    if job.kind == "train" and not is_claimed(job.folder):
        record_death(job.folder, message, job.config if job.in_sweep else None)
    return FAILED


def describe_death(number: int) -> str:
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
