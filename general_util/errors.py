"""The errors that end a command without a traceback."""

import difflib
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .files import with_urls
from .redaction import redacted

# Only CUDA's allocator raises torch.OutOfMemoryError. The others are cuBLAS's, MPS's and the CPU's.
_OUT_OF_MEMORY = re.compile("out of memory|_STATUS_ALLOC_FAILED|can't allocate memory")


class RunError(Exception):
    """A failure that its message explains in full."""

    def __str__(self) -> str:
        return redacted(with_urls(super().__str__()))


class UserError(RunError):
    """A mistake that the user can fix. The message names the cause, then the fix."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of anyrank's frames."""
        return [f"error: {self}"]


class OutOfMemory(RunError):
    """In a pass of "training" or "evaluation", where fewer samples at once might fit."""

    def __init__(self, during: str, samples: int, cause: str) -> None:
        some = f"{samples} samples at once" if samples > 1 else "a single sample"
        super().__init__(f"{during} ran out of memory with {some}.")
        self.samples, self.half, self._cause = samples, (samples + 1) // 2, cause

    def with_advice(self, advice: str) -> RunError:
        return RunError(f"{self}\n{advice}\n{self._cause}")


class Restart(RunError):
    """The job can go on from its last checkpoint, with `options` as fields of its `Job`.

    The message is for where it cannot be restarted: the cause, then what to set.
    """

    def __init__(self, message: str, notice: str, options: dict[str, Any]) -> None:
        super().__init__(message)
        self.notice, self.options = notice, options


class JobFailed(Exception):
    """A job that a command started has failed, and has said why. The command exits as it did."""

    def __init__(self, status: int) -> None:
        self.status = status

    @classmethod
    def raise_for(cls, status: int) -> None:
        if status:
            raise cls(status)


def raise_if_out_of_memory(error: RuntimeError, during: str, samples: int) -> None:
    """Evaluation can always start again with half. For training, commands/recovery.py decides."""
    if not _OUT_OF_MEMORY.search(str(error)):
        return
    lack = OutOfMemory(during, samples, str(error).splitlines()[0])
    if during == "training":
        raise lack from error
    if samples == 1:
        raise lack.with_advice("Try trainer.eval_precision=bf16, or shorter samples.") from error
    raise Restart(
        f"{lack}\nSet trainer.eval_batch_size={lack.half}.",
        f"{lack} It starts again with {lack.half}.",
        {"max_eval_batch_size": lack.half},
    ) from error


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, or all of them when none is near."""
    options = sorted(known)
    nearest = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(options)}."


def print_error(message: str) -> None:
    with suppress(OSError, ValueError):
        print(f"error: {redacted(message)}", file=sys.stderr, flush=True)
