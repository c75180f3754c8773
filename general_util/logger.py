"""Logging: rank 0 prints to the terminal, and every rank keeps a file."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .redaction import redacted

__all__ = ["get_child_logger"]

_ROOT = logging.getLogger("anyrank")
FILE_ONLY = {"file_only": True}
"""As `extra=`, keeps a message off the terminal."""


class Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redacted(super().format(record))


class _Terminal(logging.Handler):
    rank = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self.rank != 0 or getattr(record, "file_only", False):
            return
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # On a terminal, first wipe the progress bar's line. A dead launcher leaves a broken pipe.
        with suppress(OSError, ValueError):
            wipe = "\r\x1b[K" if sys.stdout.isatty() else ""
            print(wipe + prefix + self.format(record), flush=True)


_terminal = _Terminal()
_terminal.setFormatter(Redacting())
_ROOT.addHandler(_terminal)
_ROOT.setLevel(logging.INFO)
_ROOT.propagate = False


def get_child_logger(name: str) -> logging.Logger:
    """A logger that prints on rank 0 alone and, during a run, writes to each rank's log file."""
    return _ROOT.getChild(name.removeprefix("anyrank."))


@contextmanager
def logging_as(rank: int) -> Iterator[None]:
    before, _terminal.rank = _terminal.rank, rank
    try:
        yield
    finally:
        _terminal.rank = before


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        # On a full disk, the write that matters reports it, and not a traceback per log line.
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(Redacting("%(asctime)s %(levelname)s %(message)s"))
    _ROOT.addHandler(handler)
    try:
        yield
    finally:
        _ROOT.removeHandler(handler)
        with suppress(OSError):
            handler.close()
