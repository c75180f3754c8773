"""This process's environment, signal handlers, exit, forks, launcher and cores."""

import json
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NoReturn, TypeVar

import psutil

from .topology import Environment, detect_launcher, tasks_per_node

T = TypeVar("T")
REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT, *REQUEUE_SIGNALS]
# nohup starts a command with HUP ignored. Left so, it stays ignored in the children too.
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
    STOP_SIGNALS.append(signal.SIGHUP)
_WATCHED = "ANYRANK_LAUNCHERS"
_handlers: list[Callable[[signal.Signals], None]] = []


@contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """None removes a variable."""
    before = {name: os.environ.get(name) for name in changes}
    _set_variables(changes)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _tell_all_handlers(received: int, _frame: object) -> None:
    """The outer ones too: a sweep must hear of a signal that came too late to stop its job."""
    for handler in _handlers:
        handler(signal.Signals(received))


@contextmanager
def handling_stop_signals(handler: Callable[[signal.Signals], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Python delivers signals to the main thread alone.
        return
    _handlers.append(handler)
    before = {number: signal.signal(number, _tell_all_handlers) for number in STOP_SIGNALS}
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, REQUEUE_SIGNALS)  # The fork server blocks them.
        yield
    finally:
        _handlers.pop()
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


class StopSignals(list[signal.Signals]):
    """Those that this process has received while it listened."""

    def listening(self) -> AbstractContextManager[None]:
        return handling_stop_signals(self.append)

    def is_cancelled(self) -> bool:
        """USR1 and USR2 do not count: after one of those, a job must still start and requeue."""
        return any(received not in REQUEUE_SIGNALS for received in self)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # A closed stream is None.
            stream.flush()


def exit_now(status: int) -> NoReturn:
    flush_output()
    os._exit(status)


def call_in_fork(function: Callable[[], T]) -> tuple[T | None, int]:
    """Its result, which is pickled, or None if it raises or dies. Also the child's exit status."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writing, "wb") as pipe:
                pipe.write(pickle.dumps(function()))
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with open(reading, "rb") as pipe:
            answer = pipe.read()
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return pickle.loads(answer) if answer and not status else None, status


def launcher_pids() -> list[int]:
    """The processes that started this rank, innermost first. A user's shell is not one."""
    if _WATCHED in os.environ:
        host, pids = json.loads(os.environ[_WATCHED])
        return pids if host == socket.gethostname() else []
    launcher = detect_launcher(os.environ)
    if launcher == "deepspeed":
        # The deepspeed command starts a second launcher, and dies alone on TERM.
        with suppress(psutil.Error):
            for parent in psutil.Process().parents():
                if "deepspeed.launcher.launch" in parent.cmdline():
                    outer = " ".join(psutil.Process(parent.ppid()).cmdline())
                    return [parent.pid, *([parent.ppid()] if "deepspeed" in outer else [])]
    return [os.getppid()] if launcher in ("torchrun", "deepspeed", "mpirun") else []


def as_launcher() -> dict[str, str]:
    """The environment that makes children watch this process, and those that started it."""
    return {_WATCHED: json.dumps([socket.gethostname(), [os.getpid(), *launcher_pids()]])}


def is_alive(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return psutil.pid_exists(pid)


def choose_threads(
    env: Environment, launcher: str, ranks_here: int, usable_cores: int, node_cores: int
) -> int:
    """Share the node's cores out among its ranks."""
    asked = env.get("OMP_NUM_THREADS", "")
    # torchrun sets 1 wherever the user set nothing.
    if asked.isdigit() and int(asked) > 0 and not (launcher == "torchrun" and asked == "1"):
        return int(asked)
    per_task = env.get("SLURM_CPUS_PER_TASK", "")
    # SLURM and mpirun pin each task to cores of its own, which are not to be divided again.
    if launcher == "slurm" and per_task.isdigit():
        # A node's only task may have started several ranks on its cores.
        ranks_per_task = max(ranks_here // max(tasks_per_node(env, ranks_here)), 1)
        share = min(usable_cores, int(per_task) // ranks_per_task)
    else:
        share = usable_cores if launcher == "mpirun" else usable_cores // ranks_here
    return max(1, min(share, node_cores // ranks_here))


def count_cores() -> tuple[int, int]:
    """The cores that this process may use, and the node's physical cores."""
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        usable = min(usable, max(1, int(quota) // int(period)))
    return usable, psutil.cpu_count(logical=False) or usable
