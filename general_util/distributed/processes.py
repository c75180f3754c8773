"""This process's environment, signal handlers, exit and launcher."""

import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

from .topology import detect_launcher

STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2]
# nohup starts a command with HUP ignored. Left so, it stays ignored in the children too.
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
    STOP_SIGNALS.append(signal.SIGHUP)
_WATCHED = "ANYRANK_LAUNCHERS"
_handlers: list[Callable[[signal.Signals], None]] = []


@contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """None removes a variable."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)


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
        yield
    finally:
        _handlers.pop()
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # A closed stream is None.
            stream.flush()


def exit_now(status: int) -> NoReturn:
    flush_output()
    os._exit(status)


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
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
