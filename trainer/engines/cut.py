"""How a run cuts its batches, as far as engines need to know."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ...data.batch import Batch, MicroBatch


@dataclass(frozen=True)
class Cut:
    micro_batch_size: int
    is_users: bool
    """Whether the user set that size. A forward pass then stands for itself, not for the batch."""
    norms_see_batch: bool
    """Whether BatchNorm takes its statistics over all ranks, which have one micro-batch each."""
    last_step: int
    whole_and_parts: Callable[[int, list[int], int], list[MicroBatch]]
    """As the training feed's."""
    part_size: Callable[[int], int]
    """The micro-batch size for a batch of so many samples."""
    may_cut: bool
    """Whether any batch may have several micro-batches."""

    @classmethod
    def none(cls, batch_size: int) -> "Cut":
        """For an engine that only evaluates."""
        return cls(batch_size, False, False, 0, lambda *_: [], lambda _: batch_size, False)

    def is_checked(self, step: int) -> bool:
        """A fault may not show at the initial weights, or while a term's weight is still zero."""
        return step in (0, 1, 4, 16, 64, 256, 512, self.last_step) or step % 1000 == 0

    def micro_batches_in(self, batch: Batch) -> int:
        """On all ranks together, without the fillers."""
        return math.ceil(batch.size / self.part_size(batch.size))

    def sizes_in(self, batch: Batch) -> list[int]:
        size = self.part_size(batch.size)
        return [min(size, batch.size - start) for start in range(0, batch.size, size)]
