"""Samples such as (a, b, target), which a task of outputs and targets gives to model(a, b)."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from ...data.samples import DatasetSamples
from ..config.schema import Node
from ..targets.build import locate
from ..tasks.kinds import task_kind
from ..tasks.output_task import has_several_inputs
from ..tasks.task import Task
from .source import awaits_an_argument

Batches = dict[str, list[Any]]


def as_pairs(
    task: Node, splits: dict[str, DatasetSamples], batches: Batches
) -> tuple[dict[str, DatasetSamples], Batches, list[Node] | None]:
    """The splits and their batches as ((a, b), target), for looking at the targets.

    Also `DataInfo.several_inputs`. Samples of any other form come back as they are.
    """
    first = next(iter(batches.values()))[0]
    if not has_several_inputs(first) or not _compares_outputs(task):
        return splits, batches, None
    paired = {n: replace(own, collate=partial(_collated, own.collate)) for n, own in splits.items()}
    inputs = [
        {"shape": list(own.shape[1:]), "dtype": str(own.dtype).removeprefix("torch.")}
        for own in first[:-1]
        if isinstance(own, Tensor)
    ]
    seen = {name: list(map(_pair, own)) for name, own in batches.items()}
    return paired, seen, inputs if len(inputs) == len(first) - 1 else None


def _compares_outputs(task: Node) -> bool:
    """A Task of the user's, or a model with its own loss, gives the parts its own meaning."""
    if (kind := task_kind(task)) != "custom":
        return kind in ("auto", "classification", "binary", "regression")
    target = locate(task, "task")
    return (
        not issubclass(target, Task)
        if inspect.isclass(target)
        else awaits_an_argument(target, task)
    )


def _collated(collate: Callable[[list[Any]], Any] | None, samples: list[Any]) -> tuple[Any, Any]:
    if collate:
        return _pair(collate(samples))
    return None, default_collate([sample[-1] for sample in samples])


def _pair(batch: Any) -> tuple[Any, Any]:
    return tuple(batch[:-1]), batch[-1]
