"""How a batch is cut when the config leaves that open."""

import math

from .schema import Node, Settings, TrainerSettings

_BITWISE_MICRO_BATCHES = 4
_LENGTH_GROUPS = 4
EVAL_BATCH_SIZE = 256
"""The most that evaluation takes at once by default, and the unit of max_eval_batches."""


def needs_micro_batches(settings: Settings) -> bool:
    trainer = settings.trainer
    return trainer.bitwise or trainer.group_by_length or settings.dist.pipeline_parallel > 1


def default_micro_batch_size(settings: Settings, data_ranks: int, has_norms: bool = False) -> int:
    """Where BatchNorm must see micro-batches, they are the same on any number of data ranks."""
    if settings.trainer.bitwise:
        return math.ceil(settings.trainer.batch_size / _BITWISE_MICRO_BATCHES)
    if has_norms and needs_micro_batches(settings):
        data_ranks = 1
    stages = settings.dist.pipeline_parallel
    per_rank = 2 * stages if stages > 1 else 1
    if settings.trainer.group_by_length:
        per_rank = max(per_rank, math.ceil(_LENGTH_GROUPS / data_ranks))
    return math.ceil(settings.trainer.batch_size / (data_ranks * per_rank))


def eval_micro_batch_size(
    trainer: TrainerSettings, earlier: Node, in_training: int | None, limit: int | None
) -> int:
    """By default no more than training takes at once. `earlier` are a stored run's choices.

    A run keeps its size, so that a collate function's draws stay the same in each evaluation.
    """
    default = min(in_training or EVAL_BATCH_SIZE, EVAL_BATCH_SIZE)
    if earlier:
        default = earlier.get("eval_micro_batch_size", EVAL_BATCH_SIZE)
    size = trainer.eval_batch_size or default
    return min(size, limit or size)
