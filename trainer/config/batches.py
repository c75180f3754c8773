"""How a batch is cut when the config leaves that open."""

import math

from .schema import Settings

_BITWISE_MICRO_BATCHES = 4
_LENGTH_GROUPS = 4


def default_micro_batch_size(settings: Settings, data_ranks: int) -> int:
    if settings.trainer.bitwise:
        return math.ceil(settings.trainer.batch_size / _BITWISE_MICRO_BATCHES)
    stages = settings.dist.pipeline_parallel
    per_rank = 2 * stages if stages > 1 else 1
    if settings.trainer.group_by_length:
        per_rank = max(per_rank, math.ceil(_LENGTH_GROUPS / data_ranks))
    return math.ceil(settings.trainer.batch_size / (data_ranks * per_rank))
