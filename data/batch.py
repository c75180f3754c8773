"""A global batch as one rank sees it, and its micro-batches."""

from typing import Any, NamedTuple

from .order import Span


class MicroBatch(NamedTuple):
    inputs: Any
    targets: Any
    span: Span

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start


class Batch(NamedTuple):
    """One rank's part of a global batch."""

    step: int
    """The optimizer steps before it."""
    size: int
    """Samples on all ranks together."""
    parts: list[MicroBatch]
