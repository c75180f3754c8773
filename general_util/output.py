"""Standard output and error that outlive their reader: a closed terminal, or `| head`."""

import errno
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from .redaction import redacted

_READER_IS_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)


class _Stream:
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
            if error.errno not in _READER_IS_GONE:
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
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            # Python has no stream where the command was started without one.
            tolerant = _Stream(stream or open(os.devnull, "w"))  # noqa: SIM115
            stack.enter_context(redirect(cast(TextIO, tolerant)))
            # Python exits with status 120 if its own last flush fails.
            stack.callback(_flush, tolerant)
        yield


def _flush(stream: _Stream) -> None:
    with suppress(OSError, ValueError):
        stream.flush()
