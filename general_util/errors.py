"""The errors that end a command without a traceback."""

import difflib
import sys
from collections.abc import Iterable
from contextlib import suppress

from .redaction import redacted


class RunError(Exception):
    """A failure that its message explains in full."""

    def __str__(self) -> str:
        return redacted(super().__str__())


class UserError(RunError):
    """A mistake that the user can fix. The message names the cause, then the fix."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, or all of them when none is near."""
    options = sorted(known)
    nearest = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(options)}."


def print_error(message: str) -> None:
    with suppress(OSError, ValueError):
        print(f"error: {redacted(message)}", file=sys.stderr, flush=True)
