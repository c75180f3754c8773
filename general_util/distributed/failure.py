"""How a job fails: the message, the exit status, and the rank that reports it."""

import errno
import os
import resource
import traceback
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from .. import RunError, UserError, redacted
from ..errors import Restart

FAILED, MISTAKE, INTERRUPTED = 1, 2, 75
"""Exit statuses. 75 is EX_TEMPFAIL: try again."""
_FIXES = {
    errno.ENOSPC: "Make room on the disk, or write to another.",
    errno.EDQUOT: "Remove files, have the quota raised, or write to another disk.",
    errno.EFBIG: "Write to a place that takes larger files.",
}
_NO_TORCHVISION = (
    "this needs torchvision, which is not installed.\n"
    "Install the one that fits your torch: pip install torchvision torch=={}"
)


@dataclass(frozen=True)
class Failure:
    rank: int | None
    """The rank that raised it. None for a death or a hang."""
    message: str
    """A summary line, then how to fix it or the traceback."""
    status: int = FAILED
    reporter_rank: int = 0
    """The rank that prints and records it: the first that is still there."""
    stacks: dict[int, str] = field(default_factory=dict)
    """After a hang, the Python stacks that this process has collected, by rank."""
    restart: dict[str, Any] | None = None
    """If the job can go on from its last checkpoint: a "notice" for the log, and its "options"."""

    @classmethod
    def of(cls, error: BaseException, rank: int, world_size: int) -> "Failure":
        if isinstance(error, KeyboardInterrupt):
            return cls(rank, "interrupted.", INTERRUPTED)
        if isinstance(error, Restart):
            return cls(rank, str(error), restart={"notice": error.notice, "options": error.options})
        where = f"rank {rank}: " if world_size > 1 else ""
        no_room = explain_lack_of_room(error)
        if isinstance(error, RunError):
            # Its first line says what could not be written; the cause knows the fix better.
            message = f"{str(error).splitlines()[0]}\n{no_room[1]}" if no_room else str(error)
            return cls(rank, message, MISTAKE if isinstance(error, UserError) else FAILED)
        if no_room:
            return cls(rank, where + "\n".join(no_room))
        if isinstance(error, ModuleNotFoundError) and error.name == "torchvision":
            return cls(rank, _NO_TORCHVISION.format(metadata.version("torch")), MISTAKE)
        summary = redacted(f"{type(error).__name__}: {error}").splitlines()[0]
        details = redacted("".join(traceback.format_exception(error)))[-20_000:]
        return cls(rank, f"{where}{summary}\n{details.rstrip()}")


def explain_lack_of_room(error: BaseException) -> tuple[str, str] | None:
    """The cause and the fix, if a full disk, a quota or a file-size limit lies behind the error."""
    causes = [error]
    for cause in causes:
        for number in _FIXES:
            # safetensors and torch raise errors of their own, which only quote the system's.
            if getattr(cause, "errno", None) == number or os.strerror(number) in str(cause):
                path = getattr(cause, "filename", None) or "a file"
                return f"cannot write {path}: {os.strerror(number)}.", _fix_for(number, str(cause))
        earlier = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
        if earlier is not None and earlier not in causes:
            causes.append(earlier)
    return None


def _fix_for(number: int, text: str) -> str:
    if "</torch_" in text:
        return "Shared memory is full: enlarge /dev/shm, or lower data.num_workers."
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    # A write that is cut short does not say why, so a limit is always worth naming.
    limited = f" Files are limited to {limit:,} bytes here, which ulimit -f changes."
    return _FIXES[number] + ("" if limit == resource.RLIM_INFINITY else limited)
