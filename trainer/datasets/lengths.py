"""The length of each training sample, for trainer.group_by_length."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...data.samples import DatasetSamples, Samples
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger

log = get_child_logger("data")
_MAX_MEASURED_SAMPLES = 1_000_000
_SAMPLES_PER_REQUEST = 64


def lengths_of(samples: Samples, world: World) -> np.ndarray:
    """The dataset's own `lengths`, or else the ranks measure a share of the samples each."""
    assert isinstance(samples, DatasetSamples)
    if (listed := getattr(samples.dataset, "lengths", None)) is not None:
        lengths = _checked(listed, len(samples.dataset))[samples.indices]
    elif len(samples) > _MAX_MEASURED_SAMPLES:
        raise UserError(
            f"trainer.group_by_length measures at most {_MAX_MEASURED_SAMPLES:,} samples.\n"
            "Give the dataset a `lengths` list, with a number for each sample."
        )
    else:
        share = torch.arange(len(samples)).tensor_split(world.size)[world.rank]
        requests = ((places, 0) for places in share.split(_SAMPLES_PER_REQUEST) if len(places))
        sizes = replace(samples, collate=_sizes, is_lazy=False).fetch(requests)
        own = np.fromiter((size for some in sizes for size in some), np.float64)
        lengths = np.concatenate(world.gather(own))
    if lengths.min() == lengths.max():
        log.warning(
            "all samples have one length, so trainer.group_by_length saves nothing. Pad them in "
            "data.collate rather than in the dataset."
        )
    return lengths


def _checked(listed: Any, count: int) -> np.ndarray:
    try:
        return np.asarray(listed, dtype=np.float64).reshape(count)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"the dataset's `lengths` does not hold a number for each of its {count:,} samples.\n"
            "Correct it, or rename it, and the samples will be measured."
        ) from error


def _sizes(samples: list[Any]) -> list[int]:
    return [_size(sample) for sample in samples]


def _size(value: Any) -> int:
    """The numbers and characters in a sample."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return math.prod(value.shape)
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return sum(1 if type(item) is int else _size(item) for item in value)
    return len(value) if isinstance(value, str | bytes) else 1
