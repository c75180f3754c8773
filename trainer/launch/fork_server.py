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

from ...general_util.distributed.processes import STOP_SIGNALS, environment, exit_now, flush_output
from ...general_util.user_code import note_sources
from ..config.job import Job
from ..runs.code import snapshot_in_use
from ..runs.record_writer import package_versions
from .ranks import child_command

REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# Nothing here may touch a device or leave a thread running. DeepSpeed does the first.
_PRELOADED = (
    "torch._dynamo",
    "anyrank.general_util.dist_utils",
    "anyrank.trainer.commands.start",
    "anyrank.trainer.commands.attempt",
)
_PRELOADED_FOR_PLOTS = ("matplotlib.figure", "matplotlib.backends.backend_agg")
_GPU_FILES = ("/dev/nvidia-uvm", "/dev/kfd")
_ASK_FOR_GPUS = "gpus"


class ForkServer:
    """The launcher's handle on the server, which starts when the first job needs it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._inherited: object = None
        self._is_ready = False
        self._is_safe = sys.platform == "linux"  # macOS's system libraries break in a fork.
        self._ranks: dict[int, psutil.Process] = {}

    def begin_importing(self, job: Job) -> None:
        """Start a server for this job, unless there is one, and do not wait for it."""
        # A snapshot of the user's code holds no library, so it is no reason for another server.
        copies = snapshot.copied_import_paths if (snapshot := snapshot_in_use(job)) else []
        paths = [path for path in dict.fromkeys(job.import_paths) if path not in copies]
        # Libraries read these while they are imported, so a change takes a new server.
        inherited = dict(os.environ), os.getcwd(), paths
        if self._process and self._process.poll() is None and inherited == self._inherited:
            return
        self.close()
        if not self._is_safe:
            return
        self._connection, server_end = Pipe()
        with server_end:
            call = f"from {__name__} import serve; serve({server_end.fileno()}, run_handed_job)"
            self._process = subprocess.Popen(child_command(call), pass_fds=[server_end.fileno()])
        self._inherited = inherited
        plots = _PRELOADED_FOR_PLOTS if job.settings.trainer.plot else ()
        with suppress(OSError):
            self._connection.send((paths, [*_PRELOADED, *plots]))

    def can_fork(self, timeout_s: float) -> bool | None:
        """None while the server is still importing."""
        if self._process and not self._is_ready:
            with suppress(EOFError, OSError):
                if not self._connection.poll(timeout_s):
                    return None
                self._is_ready = self._is_safe = self._connection.recv()
            if not self._is_ready:
                self.close()
        return self._is_ready

    def usable_gpus(self, job: Job, is_cancelled: Callable[[], bool]) -> list[int]:
        """Asked in a forked process, so that neither this one nor the server starts CUDA."""
        self.begin_importing(job)
        while self.can_fork(0.1) is None:
            if is_cancelled():
                return []
        if self._is_ready:
            with suppress(EOFError, OSError):
                self._connection.send(_ASK_FOR_GPUS)
                if self._connection.poll(job.settings.dist.timeout_s):
                    return self._connection.recv()
            self.close()
        elif sys.platform == "linux":
            import torch

            return list(range(torch.cuda.device_count()))
        return []

    def start(self, variables: list[dict[str, str]]) -> None:
        """Fork one rank for each set of further environment variables."""
        self._ranks = {}
        with suppress(EOFError, OSError):
            self._connection.send(variables)
            for _ in variables:
                with suppress(psutil.Error):
                    pid = self._connection.recv()
                    self._ranks[pid] = psutil.Process(pid)

    def send_signal(self, number: int) -> None:
        for rank in list(self._ranks.values()):
            with suppress(psutil.Error):
                rank.send_signal(number)

    def next_status(self, timeout_s: float) -> int | None:
        """The exit status of the next rank to end, as Popen gives it."""
        try:
            if not self._connection.poll(timeout_s):
                return None
            pid, status = self._connection.recv()
        except (EOFError, OSError):
            # The server was killed. Its ranks go too, since nobody could learn how they end.
            self.send_signal(signal.SIGKILL)
            psutil.wait_procs(list(self._ranks.values()), timeout=3)
            self._ranks = {}
            self.close()
            return -signal.SIGKILL
        self._ranks.pop(pid, None)
        return status

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._process, self._is_ready = None, False


def serve(descriptor: int, run_job: Callable[[], None]) -> None:
    """The server's main function. Each forked rank calls `run_job`, which ends in sys.exit."""
    _fork_on_request(descriptor)
    preloaded = set(sys.modules)
    try:
        run_job()
    except SystemExit as end:
        others = set(threading.enumerate()) - {threading.current_thread()}
        if isinstance(end.code, int) and all(thread.daemon for thread in others):
            _exit_quickly(end.code, set(sys.modules) - preloaded)
        raise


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


def _fork_on_request(descriptor: int) -> None:
    """Returns only in a forked rank."""
    # Ctrl-C and SLURM signal every process. The server must outlast its ranks, to report on them.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with suppress(EOFError, OSError), Connection(descriptor) as launcher:
        launcher.send(_preload(*launcher.recv()))
        while True:
            if (ranks := launcher.recv()) == _ASK_FOR_GPUS:
                _answer_with_gpus(launcher)
                continue
            pids = []
            for variables in ranks:
                if not (pid := os.fork()):
                    return _become_rank(variables)
                pids.append(pid)
            for pid in pids:
                launcher.send(pid)
            for _ in pids:
                pid, status = os.wait()
                launcher.send((pid, os.waitstatus_to_exitcode(status)))
    os._exit(0)


def _answer_with_gpus(launcher: Connection) -> None:
    if not (pid := os.fork()):
        try:
            from ...general_util.distributed.gpus import usable_gpus

            launcher.send(usable_gpus())
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(pid, 0)[1]:
        launcher.send([])  # The first job meets the same fault, and reports it.


def _preload(import_paths: list[str], modules: list[str]) -> bool:
    """Import the modules, and say whether this process is still safe to fork."""
    sys.path[:] = dict.fromkeys([*import_paths, *sys.path])
    gc.disable()
    try:
        # Should an import ask whether there is a GPU, this answers without starting CUDA.
        with environment({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
            for name in modules:
                importlib.import_module(name)
        # Each rank would otherwise work these out again.
        note_sources()
        package_versions()
        flush_output()
        gc.freeze()  # A rank's collector would write to these objects, and so copy their pages.
        gc.enable()
        # OpenBLAS ends its idle threads at the first fork. Any other thread might hold a lock.
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
        files = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        return psutil.Process().num_threads() == 1 and not set(files) & set(_GPU_FILES)
    except Exception:
        return False  # Ranks that start afresh meet the same error, and report it properly.


def _become_rank(variables: dict[str, str]) -> None:
    import numpy
    import torch

    os.environ.update(variables)
    # A new process would have generators of its own. Python's `random` sees to that by itself.
    numpy.random.seed()
    torch.default_generator.seed()
    for number in REQUEUE_SIGNALS:
        signal.signal(number, _postpone)
    # Until the rank listens, Ctrl-C has nothing to save and no traceback to show.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _postpone(number: int, _frame: Any) -> None:
    """Repeat a request to requeue until the rank has set its own handler."""
    timer = threading.Timer(0.1, os.kill, (os.getpid(), number))
    timer.daemon = True
    timer.start()
