"""Running a job's ranks in child processes, and telling how they have ended.

A server imports torch once, and forks the ranks of one job after another. multiprocessing's own
fork server does not fit: its children run the user's main script again, skip exit handlers, and
start their loader workers through a fork server too.
"""

import atexit
import ctypes
import gc
import importlib
import io
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil

from ...general_util import print_error
from ...general_util.distributed import processes
from ...general_util.distributed.failure import FAILED, INTERRUPTED
from ...general_util.distributed.processes import REQUEUE_SIGNALS, STOP_SIGNALS, StopSignals
from ...general_util.distributed.topology import Topology
from ...general_util.user_code import note_sources
from ..config import Job
from ..config.schema import HUGGINGFACE, TIMM
from ..runs import resuming, run_folder, stored_run
from .ranks import JOB_VARIABLE, child_command

# The ranks end each other. This is for one that is frozen, or dies before they have met.
GRACE_S = 15
_POLL_S = 0.02
# Nothing here may touch a device or leave a thread running. DeepSpeed does the first.
_PRELOADED = ("numpy.ma", "anyrank.trainer.commands.start", "anyrank.trainer.commands.attempt")
_MANY_OBJECTS = 50_000  # Python 3.12 starts with a few hundred frozen ones.
_PRELOADED_FOR_MODELS = {
    TIMM: ("timm",),
    HUGGINGFACE: (
        "transformers.modeling_layers",
        "transformers.modeling_utils",
        "transformers.models.auto.tokenization_auto",
    ),
}
_GPU_FILES = {"/dev/nvidia-uvm", "/dev/kfd"}
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_MAX_LINE_BYTES = 2**20


@dataclass(frozen=True)
class Result:
    """A job's exit status, and the errors that no rank could print."""

    status: int
    errors: Sequence[str] = ()

    @classmethod
    def of_death(cls, job: Job, message: str) -> "Result":
        """Also marks the job's run as failed, since none of its ranks could."""
        if job.kind == "train" and not run_folder.is_claimed(job.folder):
            stored_run.record_death(job.folder, message, job.config if job.in_sweep else None)
        return cls(FAILED, [message])

    def report(self) -> int:
        for message in self.errors:
            print_error(message)
        return self.status


class ForkServer:
    """The launcher's handle on the server, which starts when the first job needs it."""

    _process: "subprocess.Popen[bytes] | None" = None
    _inherited: object = None

    def begin_importing(self, job: Job) -> None:
        """Start a server for this job, unless there is one, and do not wait for it."""
        # A snapshot of the user's code holds no library, so it is no reason for another server.
        paths = list(dict.fromkeys(job.import_paths))
        paths = [p for p in paths if not (job.snapshot and Path(p).is_relative_to(job.snapshot))]
        # Libraries read these while they are imported, so a change takes a new server.
        inherited = dict(os.environ), os.getcwd(), paths
        if self._process and self._process.poll() is None and inherited == self._inherited:
            return
        self.close()
        self._inherited = inherited
        self._connection, server_end = Pipe()
        with server_end:
            command = _server_command(server_end.fileno(), forks=True)
            self._process = subprocess.Popen(command, pass_fds=[server_end.fileno()])
        library = _PRELOADED_FOR_MODELS.get(job.settings.model["_target_"], ())
        with suppress(OSError):
            self._connection.send((paths, library))

    def usable_gpus(self, job: Job, signals: StopSignals) -> list[int]:
        """Asked in a forked process, so that neither this one nor the server starts CUDA."""
        return (sys.platform == "linux" and self._ask("gpus", job, signals)) or []

    def _ask(self, question: str, job: Job, signals: StopSignals) -> Any:
        """None if the server has died, or a signal has cancelled the waiting."""
        self.begin_importing(job)
        with suppress(EOFError, OSError):
            self._connection.send(question)
            while not signals.is_cancelled():
                if self._connection.poll(_POLL_S):
                    return self._connection.recv()
            self.close()
        return None

    def run(
        self,
        job: Job,
        places: list[Topology],
        signals: StopSignals,
        variables: dict[str, str],
        while_waiting: Callable[[], None] = lambda: None,
    ) -> Result:
        """Start ranks with further `variables`, pass the signals on, and wait, in any thread."""
        shared = {**processes.as_launcher(), JOB_VARIABLE: job.to_json(), **variables}
        before = passed_on = len(signals)
        deadline = math.inf
        ranks: list[psutil.Process] = []
        statuses: list[int] = []
        self._ask("ready", job, signals)
        if signals.is_cancelled():
            return Result(INTERRUPTED)
        try:
            self._connection.send([shared | place.as_environment() for place in places])
            for pid in self._connection.recv():
                with suppress(psutil.Error):
                    ranks.append(psutil.Process(pid))
            while len(statuses) < len(places) and time.monotonic() < deadline:
                for received in signals[passed_on:]:
                    _send_signal(ranks, received)
                    passed_on += 1
                if self._connection.poll(_POLL_S):
                    statuses.append(self._connection.recv())
                if any(statuses):
                    deadline = min(deadline, time.monotonic() + GRACE_S)
                while_waiting()
        except (EOFError, ConnectionError):
            # Nobody can learn how a dead server's ranks end, so they count as ended with it.
            statuses.append(self.close() or FAILED)
        finally:
            _send_signal(ranks, signal.SIGKILL)
            psutil.wait_procs(ranks, timeout=3)
            if len(statuses) < len(places):
                self.close()  # A late status must not be taken for the next job's.
        if any(statuses) and signals[before:] and all(s <= 0 or s == INTERRUPTED for s in statuses):
            return Result(INTERRUPTED)
        return _result_of(job, statuses, has_rank_0=places[0].rank == 0)

    def close(self) -> int | None:
        """End the server, if there is one, and return its exit status."""
        process, self._process = self._process, None
        if process:
            process.kill()
            self._connection.close()
        return process.wait() if process else None


def _send_signal(ranks: list[psutil.Process], number: int) -> None:
    for rank in ranks:
        with suppress(psutil.Error):  # It has ended.
            rank.send_signal(number)


def _server_command(descriptor: int, forks: bool) -> list[str]:
    call = f"serve({descriptor}, {forks}, run_handed_job)"
    return child_command(f"from {__name__} import serve; {call}")


def serve(descriptor: int, forks: bool, run_job: Callable[[], None]) -> None:
    """The server's main function. Each forked rank calls `run_job`, which ends in sys.exit.

    A server that is not safe to fork replaces itself by one whose ranks each start Python afresh.
    """
    # Ctrl-C and SLURM signal every process. The server must outlast its ranks, to report on them.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with Connection(descriptor) as launcher:
        try:
            variables = dict(os.environ)
            if forks and not _prepare_to_fork(*launcher.recv()):
                os.execve(sys.executable, _server_command(descriptor, forks=False), variables)
            os.set_inheritable(descriptor, False)
            _answer_requests(launcher, forks)
        except (EOFError, OSError):  # The launcher has gone.
            os._exit(FAILED)
    preloaded = set(sys.modules)
    try:
        run_job()
    except SystemExit as end:
        others = set(threading.enumerate()) - {threading.current_thread()}
        if isinstance(end.code, int) and all(thread.daemon for thread in others):
            _exit_quickly(end.code, set(sys.modules) - preloaded)
        raise


def preload(kind: str, thawing: ExitStack) -> None:
    """Import what a job needs, whose million lasting objects the collector would keep scanning."""
    gc.disable()
    try:
        # Optimizers import torch's compiler, which is slow, and an evaluation does without.
        for name in _PRELOADED if kind == "evaluate" else ("torch._dynamo", *_PRELOADED):
            importlib.import_module(name)
    finally:
        # A forked rank finds them frozen already, and thawing would copy their pages.
        # Counting the frozen ones is slow, so that comes second.
        if len(gc.get_objects()) > _MANY_OBJECTS > gc.get_freeze_count():
            gc.freeze()
            thawing.callback(gc.unfreeze)
        gc.enable()


def _prepare_to_fork(import_paths: list[str], modules: list[str]) -> bool:
    """Import what the ranks share, and say whether this process is still safe to fork."""
    if sys.platform != "linux":  # macOS's system libraries break in a fork.
        return False
    sys.path[:] = dict.fromkeys([*import_paths, *sys.path])
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # As `require` does before transformers.
    try:
        # Should an import ask whether there is a GPU, this answers without starting CUDA.
        with processes.environment({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
            preload("train", ExitStack())
            for name in modules:
                importlib.import_module(name)
        note_sources()  # Each rank would otherwise do that again.
        processes.flush_output()
        # OpenBLAS ends its idle threads at the first fork. Any other thread might hold a lock.
        processes.call_in_fork(lambda: None)
        files = map(os.path.realpath, Path("/proc/self/fd").iterdir())
        return psutil.Process().num_threads() == 1 and _GPU_FILES.isdisjoint(files)
    except Exception:
        return False  # Ranks that start afresh meet the same error, and report it properly.


def _answer_requests(launcher: Connection, forks: bool) -> None:
    """Returns only in a forked rank."""
    while True:
        if (request := launcher.recv()) == "ready":
            launcher.send(True)
        elif request == "gpus":
            from ...general_util.accelerator import usable_gpus

            # If this fails, the first job meets the same fault, and reports it.
            launcher.send(processes.call_in_fork(usable_gpus)[0])
        else:
            pids = []
            for variables in request:
                if not (pid := _start_rank(variables, forks)):
                    return
                pids.append(pid)
            launcher.send(pids)
            for _ in pids:
                launcher.send(os.waitstatus_to_exitcode(os.wait()[1]))


def _start_rank(variables: dict[str, str], forks: bool) -> int:
    """Returns as os.fork does. A request to requeue stays blocked until the rank listens for it."""
    if not forks:
        env = os.environ | variables
        return os.posix_spawn(sys.executable, child_command(), env, setsigmask=REQUEUE_SIGNALS)
    if not (pid := os.fork()):
        import numpy
        import torch

        os.environ.update(variables)
        # A new process would have generators of its own. Python's `random` sees to that by itself.
        numpy.random.seed()
        torch.default_generator.seed()
        # Until the rank listens, Ctrl-C has nothing to save and no traceback to show.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, REQUEUE_SIGNALS)
    return pid


def _exit_quickly(status: int, job_modules: set[str]) -> None:
    """An ordinary exit, except for taking torch apart, which costs more than a small job."""
    atexit._run_exitfuncs()
    for name in job_modules:
        for value in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
            with suppress(Exception):
                if issubclass(type(value), io.IOBase) and value not in (sys.stdout, sys.stderr):
                    value.close()
    ctypes.CDLL(None).fflush(None)
    processes.exit_now(status)


def _result_of(job: Job, statuses: list[int], has_rank_0: bool) -> Result:
    """The ranks' `statuses` are as Popen gives them, in the order of ending."""
    deaths = [-status for status in statuses if status < 0]
    if failures := [status for status in statuses if status > 0]:
        # The other ranks have reported a death, but only this process learns its cause.
        crashes = [number for number in _CRASHES if number in deaths]
        return Result(failures[0], [f"one of the ranks {_describe_death(n)}" for n in crashes])
    if deaths:
        return Result.of_death(job, f"the run {_describe_death(deaths[0])}")
    # Native code can call exit(0), which no Python code gets to see.
    is_known = job.kind == "train" and has_rank_0 and not run_folder.is_claimed(job.folder)
    if is_known and not resuming.has_reached_target(job):
        return Result.of_death(job, "the run's processes left with status 0 before its end.")
    return Result(0)


def _describe_death(number: int) -> str:
    """The rest of a sentence about a process that this signal ended."""
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    if number in _CRASHES:
        return f"crashed in native code with {name}.\nPYTHONFAULTHANDLER=1 shows the calling line."
    return f"was killed by {name}{', perhaps for lack of memory' if name == 'SIGKILL' else ''}."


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
