"""What anyrank prints: its log, output whose reader has gone, and text and tables for a terminal.

Rank 0 alone logs to the terminal. During a run, every rank also logs to a file.
"""

import errno
import logging
import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO

from .files import with_urls
from .patches import replaced
from .redaction import redacted

__all__ = ["get_child_logger"]

log = logging.getLogger("anyrank")
_is_silenced = ContextVar("is_silenced", default=False)
FILE_ONLY = {"file_only": True}
"""As `extra=`, keeps a message off the terminal."""
MISSING = "–"


class Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redacted(with_urls(super().format(record)))


class _Terminal(logging.Handler):
    rank = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self.rank != 0 or getattr(record, "file_only", False) or _is_silenced.get():
            return
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # On a terminal, first wipe the progress bar's line. A dead launcher leaves a broken pipe.
        with suppress(OSError, ValueError):
            wipe = "\r\x1b[K" if sys.stdout.isatty() else ""
            print(wipe + prefix + self.format(record), flush=True)


_terminal = _Terminal()
_terminal.setFormatter(Redacting())
log.addHandler(_terminal)
log.setLevel(logging.INFO)
log.propagate = False


def get_child_logger(name: str) -> logging.Logger:
    """A logger that prints on rank 0 alone and, during a run, writes to each rank's log file."""
    return log.getChild(name.removeprefix("anyrank."))


def logging_as(rank: int) -> AbstractContextManager[None]:
    return replaced(_terminal, "rank", rank)


@contextmanager
def silenced() -> Iterator[None]:
    """Keeps this thread's log off the terminal."""
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def showing_only_warnings() -> AbstractContextManager[None]:
    return replaced(_terminal, "level", logging.WARNING)


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        # On a full disk, the write that matters reports it, and not a traceback per log line.
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(Redacting("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


class _Stream:
    """Standard output or error that outlives its reader: a closed terminal, or `| head`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
                raise
            # Whatever is still buffered, or is written around this object, now goes nowhere.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


class RedactedStream(_Stream):
    """For a library's own output, which may quote a secret that it was given."""

    def write(self, text: str) -> int:
        super().write(redacted(text))
        return len(text)


@contextmanager
def tolerating_closed_output() -> Iterator[None]:
    """Drop whatever anyone prints once nobody reads it, instead of raising BrokenPipeError."""
    # Python has no stream where the command was started without one.
    out, err = (_Stream(s or open(os.devnull, "w")) for s in (sys.stdout, sys.stderr))  # noqa: SIM115
    with replaced(sys, "stdout", out), replaced(sys, "stderr", err):
        try:
            yield
        finally:
            for stream in (out, err):  # Python exits with status 120 if its own last flush fails.
                with suppress(OSError, ValueError):
                    stream.flush()


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel. It imports nothing."""
    return hasattr(getattr(sys.modules.get("IPython"), "get_ipython", object)(), "kernel")


def printable(text: str) -> str:
    """Spell out what a terminal would obey rather than show."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def speed(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 10 else f"{per_second:.2g}"


def table_lines(columns: list[list[str]]) -> list[str]:
    """Each column begins with its heading."""
    return ["  ".join(cells).rstrip() for cells in zip(*map(_padded, columns), strict=True)]


def _padded(column: list[str]) -> list[str]:
    cells = [printable(cell) for cell in column]
    width = max(map(_width, cells))
    cells.insert(1, "-" * width)
    return [cell + " " * (width - _width(cell)) for cell in cells]


def _width(text: str) -> int:
    shown = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in shown)
