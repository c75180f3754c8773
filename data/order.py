"""The order of the samples, and its cut into batches and micro-batches.

Both are pure functions of a position, which counts samples from the run's start.
"""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from ..general_util.seeding import Stream, derive, permutation


class Order(Protocol):
    def at(self, start: int, stop: int) -> np.ndarray:
        """The indices of the samples at these positions, whatever was asked before."""


class InTurn(NamedTuple):
    """The samples as they lie, again and again."""

    size: int

    def at(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) % self.size


class Shuffled(NamedTuple):
    """One shuffle of all samples after another."""

    size: int
    seed: int
    taken: int | None = None
    """Of each shuffle, if not all are."""

    def at(self, start: int, stop: int) -> np.ndarray:
        parts, taken = [], self.taken or self.size
        for number in range(start // taken, (stop - 1) // taken + 1):
            key, first = derive(self.seed, Stream.ORDER, number), number * taken
            within = max(start - first, 0), min(stop - first, taken)
            parts.append(permutation(key, self.size, *within))
        return np.concatenate(parts)


class Span(NamedTuple):
    """One forward pass: positions `start` to `stop` of the order."""

    start: int
    stop: int
    number: int
    """Its place among the micro-batches of the global batch."""
    is_filler: bool = False
    """It has zero weight, and keeps a rank with no samples left in step with the collectives."""


@dataclass(frozen=True)
class BatchPlan:
    """Cuts the order into global batches, and those into micro-batches that the ranks take in turn.

    The cuts do not depend on the ranks, and data rank 0 has a real micro-batch in every round.
    """

    epoch_size: int | None
    """In samples. No batch straddles two epochs. None if the order has no epochs."""
    batch_size: int
    micro_batch_size: int
    data_ranks: int = 1
    data_rank: int = 0
    epoch_ends: tuple[int, ...] = ()
    """The steps after which the epochs end, where they need not be of one length."""

    @cached_property
    def steps_per_epoch(self) -> int | None:
        return self.epoch_size and math.ceil(self.epoch_size / self.batch_size)

    def epoch_of(self, step: int) -> int:
        """Counting from 0."""
        return step // self.steps_per_epoch if self.steps_per_epoch else 0

    def end_of_epoch(self, step: int) -> int:
        """The first step of the epoch after this step's."""
        return (self.epoch_of(step) + 1) * (self.steps_per_epoch or sys.maxsize)

    def part_size(self, samples: int) -> int:
        """The micro-batch size for a batch of so many samples."""
        return self.micro_batch_size

    def start_of(self, step: int) -> int:
        if not (self.epoch_size and self.steps_per_epoch):
            return step * self.batch_size
        epoch, number = divmod(step, self.steps_per_epoch)
        return epoch * self.epoch_size + number * self.batch_size

    def spans_between(self, start: int, stop: int) -> list[Span]:
        """This rank's part of a batch. Every rank gets the same number of spans."""
        size, spans = self.part_size(stop - start), []
        for round_start in range(start, stop, size * self.data_ranks):
            first = round_start + size * self.data_rank
            number = (first - start) // size
            if first < stop:
                spans.append(Span(first, min(first + size, stop), number))
            else:
                spans.append(Span(start, min(start + 2, stop), number, is_filler=True))
        return spans
