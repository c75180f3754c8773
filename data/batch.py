"""A global batch as one rank sees it, and its micro-batches."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..general_util.tensors import map_tensors, to_channels_last

IGNORED = -100
"""The label that does not count, as in torch's cross-entropy."""


class Span(NamedTuple):
    """One forward pass: positions `start` to `stop` of the order."""

    start: int
    stop: int
    number: int
    """Its place among the micro-batches of the global batch."""
    is_filler: bool = False
    """It has zero weight, and keeps a rank with no samples left in step with the collectives."""


class MicroBatch(NamedTuple):
    data: Any
    """What the collate function gave: a pair of inputs and targets, a dict, or anything else."""
    span: Span
    on_host: Any = None
    """The same with the host's copy of each tensor that has one, to read without waiting."""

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
    epoch: int = 0
    """Counting from 0."""
    sorted_places: Any = None
    """If the batch is sorted by length: where each sample of the order has gone in it."""


class SampleList(list[Any]):
    """A micro-batch with an item for each sample, which is no pair even if it has two."""


def is_pair(data: Any) -> bool:
    return isinstance(data, (tuple, list)) and len(data) == 2 and type(data) is not SampleList


def has_several_inputs(data: Any) -> bool:
    """Whether it has the form (a, b, …, target). Only a task that compares outputs reads it so."""
    return isinstance(data, (tuple, list)) and len(data) > 2 and type(data) is not SampleList


def target_key(data: Mapping[str, Any]) -> str | None:
    """The entry of a dict batch that holds its targets."""
    return next((key for key in ("labels", "label", "targets", "target") if key in data), None)


def targets_of(data: Any) -> Any:
    """None for a batch that has none."""
    if is_pair(data):
        return data[1]
    return data[key] if isinstance(data, Mapping) and (key := target_key(data)) else None


def with_channels_last(data: Any) -> Any:
    """Only a pair's inputs change their layout."""
    if is_pair(data) and not hasattr(data, "_make"):
        return map_tensors(to_channels_last, data[0]), data[1]
    return map_tensors(to_channels_last, data)
