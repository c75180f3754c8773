"""A process that imports torch once, and forks the ranks of one job after another.

multiprocessing's own fork server does not fit: its children run the user's main script again,
skip exit handlers, and start their loader workers through a fork server too.
"""

import atexit
import ctypes
import gc
import importlib
import io
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil

from ...general_util.distributed.failure import FAILED
from ...general_util.distributed.processes import (
    REQUEUE_SIGNALS,
    STOP_SIGNALS,
    environment,
    exit_now,
    flush_output,
)
from ...general_util.user_code import note_sources
from ..config.job import Job
from .ranks import child_command

POLL_S = 0.02
# Nothing here may touch a device or leave a thread running. DeepSpeed does the first.
PRELOADED = ("torch._dynamo", "anyrank.trainer.commands.start", "anyrank.trainer.commands.attempt")
_PRELOADED_FOR_PLOTS = ("matplotlib.figure", "matplotlib.backends.backend_agg")
_GPU_FILES = {"/dev/nvidia-uvm", "/dev/kfd"}


class ForkServer:
    """The launcher's handle on the server, which starts when the first job needs it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._inherited: object = None
        self._ranks: dict[int, psutil.Process] = {}

    def begin_importing(self, job: Job) -> None:
        """Start a server for this job, unless there is one, and do not wait for it."""
        # A snapshot of the user's code holds no library, so it is no reason for another server.
        paths = [
            path
            for path in dict.fromkeys(job.import_paths)
            if not (job.snapshot and Path(path).is_relative_to(job.snapshot))
        ]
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
        plots = _PRELOADED_FOR_PLOTS if job.settings.trainer.plot else ()
        with suppress(OSError):
            self._connection.send((paths, [*PRELOADED, *plots]))

    def wait_until_ready(self, job: Job, is_cancelled: Callable[[], bool]) -> None:
        self._ask("ready", job, is_cancelled)

    def usable_gpus(self, job: Job, is_cancelled: Callable[[], bool]) -> list[int]:
        """Asked in a forked process, so that neither this one nor the server starts CUDA."""
        return (sys.platform == "linux" and self._ask("gpus", job, is_cancelled)) or []

    def _ask(self, question: str, job: Job, is_cancelled: Callable[[], bool]) -> Any:
        """None if the server has died, which `next_status` reports, or if waiting is cancelled."""
        self.begin_importing(job)
        with suppress(EOFError, OSError):
            self._connection.send(question)
            while not is_cancelled():
                if self._connection.poll(POLL_S):
                    return self._connection.recv()
            self.close()
        return None

    def start_ranks(self, variables: list[dict[str, str]]) -> None:
        """One for each set of further environment variables."""
        with suppress(EOFError, OSError):
            self._connection.send(variables)
            for pid in self._connection.recv():
                with suppress(psutil.Error):
                    self._ranks[pid] = psutil.Process(pid)

    def signal_ranks(self, number: int) -> None:
        for rank in self._ranks.values():
            with suppress(psutil.Error):
                rank.send_signal(number)

    def next_status(self) -> int | None:
        """The exit status of a rank that ends within a moment, as Popen gives it."""
        try:
            if not self._connection.poll(POLL_S):
                return None
            pid, status = self._connection.recv()
        except (EOFError, OSError):
            # Nobody can learn how a dead server's ranks end, so they count as ended with it.
            return (self._process and self._process.wait()) or FAILED
        self._ranks.pop(pid, None)
        return status

    def kill_remaining_ranks(self) -> None:
        if self._ranks:
            self.signal_ranks(signal.SIGKILL)
            psutil.wait_procs(list(self._ranks.values()), timeout=3)
            self.close()  # Their statuses must not be taken for the next job's.

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._process, self._ranks = None, {}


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
            if forks and not _preload(*launcher.recv()):
                os.execve(sys.executable, _server_command(descriptor, forks=False), variables)
            os.set_inheritable(descriptor, False)
            _answer_requests(launcher, _fork_rank if forks else _spawn_rank)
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


def _preload(import_paths: list[str], modules: list[str]) -> bool:
    """Import the modules, and say whether this process is still safe to fork."""
    if sys.platform != "linux":  # macOS's system libraries break in a fork.
        return False
    sys.path[:] = dict.fromkeys([*import_paths, *sys.path])
    gc.disable()
    try:
        # Should an import ask whether there is a GPU, this answers without starting CUDA.
        with environment({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
            for name in modules:
                importlib.import_module(name)
        note_sources()  # Each rank would otherwise do that again.
        flush_output()
        gc.freeze()  # A rank's collector would write to these objects, and so copy their pages.
        gc.enable()
        # OpenBLAS ends its idle threads at the first fork. Any other thread might hold a lock.
        _call_in_fork(lambda: None)
        files = map(os.path.realpath, Path("/proc/self/fd").iterdir())
        return psutil.Process().num_threads() == 1 and _GPU_FILES.isdisjoint(files)
    except Exception:
        return False  # Ranks that start afresh meet the same error, and report it properly.


def _answer_requests(launcher: Connection, start_rank: Callable[[dict[str, str]], int]) -> None:
    """Returns only in a forked rank."""

    def send_gpus() -> None:
        from ...general_util.distributed.gpus import usable_gpus

        launcher.send(usable_gpus())

    while True:
        if (request := launcher.recv()) == "ready":
            launcher.send(True)
        elif request == "gpus":
            if not _call_in_fork(send_gpus):
                launcher.send([])  # The first job meets the same fault, and reports it.
        else:
            pids = []
            for variables in request:
                if not (pid := start_rank(variables)):
                    return
                pids.append(pid)
            launcher.send(pids)
            for _ in pids:
                pid, status = os.wait()
                launcher.send((pid, os.waitstatus_to_exitcode(status)))


def _call_in_fork(function: Callable[[], None]) -> bool:
    """Whether it has succeeded."""
    if not (pid := os.fork()):
        try:
            function()
            os._exit(0)
        finally:
            os._exit(FAILED)
    return os.waitpid(pid, 0)[1] == 0


def _fork_rank(variables: dict[str, str]) -> int:
    """Returns as os.fork does. A request to requeue stays blocked until the rank listens for it."""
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


def _spawn_rank(variables: dict[str, str]) -> int:
    env = os.environ | variables
    return os.posix_spawn(sys.executable, child_command(), env, setsigmask=REQUEUE_SIGNALS)


def _exit_quickly(status: int, job_modules: set[str]) -> None:
    """An ordinary exit, except for taking torch apart, which costs more than a small job."""
    atexit._run_exitfuncs()
    for name in job_modules:
        for value in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
            with suppress(Exception):
                if issubclass(type(value), io.IOBase) and value not in (sys.stdout, sys.stderr):
                    value.close()
    ctypes.CDLL(None).fflush(None)
    exit_now(status)
