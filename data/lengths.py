"""The length of each training sample, for trainer.group_by_length and trainer.max_tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ..general_util.distributed.world import World
from ..general_util.errors import UserError
from ..general_util.logger import get_child_logger
from .mixture import Mixture
from .samples import DatasetSamples, Samples
from .text.datasets import TokenisedText
from .text.token_files import TokenBlocks

log = get_child_logger("data")
_MAX_MEASURED_SAMPLES = 1_000_000


@dataclass(frozen=True)
class _MappedLengths:
    """Numbers of a split's samples, from its datasets' mapped files, of which it copies none."""

    arrays: list[np.ndarray]
    indices: Any

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        indices, start = self.indices[places], 0
        found = np.zeros(len(indices), np.int64)
        for array in self.arrays:
            is_inside = (indices >= start) & (indices < start + len(array))
            found[is_inside] = array[indices[is_inside] - start]
            start += len(array)
        return found


def _text_datasets(samples: DatasetSamples) -> list[Any]:
    """The datasets of data=text and data=tokens, unless one of the user's is among them."""
    dataset = samples.dataset
    datasets = dataset.datasets if isinstance(dataset, Mixture) else [dataset]
    return datasets if all(isinstance(d, TokenisedText | TokenBlocks) for d in datasets) else []


def lengths_of(samples: Samples, world: World) -> Any:
    """The dataset's `lengths`, or else the ranks measure a share of the samples each."""
    assert isinstance(samples, DatasetSamples)
    if datasets := _text_datasets(samples):
        return _MappedLengths([dataset.lengths for dataset in datasets], samples.indices)
    if (listed := getattr(samples.dataset, "lengths", None)) is not None:
        try:
            lengths = np.asarray(listed, np.float64).reshape(len(samples.dataset))[samples.indices]
        except (TypeError, ValueError) as error:
            raise UserError(
                "the dataset's `lengths` does not hold a number for each of its "
                f"{len(samples.dataset):,} samples.\nCorrect it, or rename it, and the samples "
                "will be measured."
            ) from error
    elif len(samples) > _MAX_MEASURED_SAMPLES:
        raise UserError(
            f"trainer.group_by_length measures at most {_MAX_MEASURED_SAMPLES:,} samples.\n"
            "Give the dataset a `lengths` list, with a number for each sample."
        )
    else:
        lengths = _measured(samples.each(_size), world)
    if lengths.min() == lengths.max():
        log.warning(
            "all samples have one length, so trainer.group_by_length saves nothing. Pad them in "
            "data.collate rather than in the dataset."
        )
    return lengths


def counted_tokens_of(samples: Samples, task: Any, world: World) -> Any:
    """For each sample, or one number where all are blocks of one length."""
    assert isinstance(samples, DatasetSamples)
    if datasets := _text_datasets(samples):
        if all(isinstance(dataset, TokenBlocks) for dataset in datasets):
            return int(datasets[0].counted_tokens[0])
        return _MappedLengths([dataset.counted_tokens for dataset in datasets], samples.indices)
    if len(samples) > _MAX_MEASURED_SAMPLES:
        raise UserError(
            f"trainer.max_tokens counts the tokens of at most {_MAX_MEASURED_SAMPLES:,} samples of "
            "a dataset of your own.\nUse trainer.max_steps, or data=text or data=tokens."
        )
    collate = samples.collate or default_collate

    def counts(listed: list[Any]) -> list[int]:
        return [int(task.count(collate([sample]))) for sample in listed]

    return _measured(replace(samples, collate=counts, is_lazy=False), world)


def _measured(samples: DatasetSamples, world: World) -> np.ndarray:
    """The batches of `samples` list numbers. Each rank reads a share of them."""
    share = np.array_split(np.arange(len(samples)), world.size)[world.rank]
    numbers = [number for listed in samples.scan(share, 64) for number in listed]
    return np.concatenate(world.gather(np.array(numbers, np.float64)))


def _size(value: Any) -> int:
    """The numbers and characters in a sample."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return math.prod(value.shape)
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return sum(1 if type(item) is int else _size(item) for item in value)
    return len(value) if isinstance(value, str | bytes) else 1
