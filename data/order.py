"""Which samples? Pure functions from a position in the run to spans of an epoch's order."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Span(NamedTuple):
    """One forward pass: positions `start` to `stop` of the epoch's order."""

    start: int
    stop: int
    number: int
    """Its place among the micro-batches of the global batch."""
    is_filler: bool = False
    """It has zero weight, and keeps a rank with no samples left in step with the collectives."""


@dataclass(frozen=True)
class BatchPlan:
    """Cuts an epoch into global batches, and those into micro-batches that the ranks take in turn.

    The cuts do not depend on the ranks, and data rank 0 has a real micro-batch in every round.
    """

    samples: int
    batch_size: int
    micro_batch_size: int
    data_ranks: int = 1
    data_rank: int = 0

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    def size_of(self, batch: int) -> int:
        return min(self.batch_size, self.samples - batch * self.batch_size)

    def spans_of(self, batch: int) -> list[Span]:
        """This rank's part of a batch. Every rank gets the same number of spans."""
        start = batch * self.batch_size
        stop = min(start + self.batch_size, self.samples)
        size, spans = self.micro_batch_size, []
        for round_start in range(start, stop, size * self.data_ranks):
            first = round_start + size * self.data_rank
            number = (first - start) // size
            if first < stop:
                spans.append(Span(first, min(first + size, stop), number))
            else:
                spans.append(Span(start, min(start + 2, stop), number, is_filler=True))
        return spans
