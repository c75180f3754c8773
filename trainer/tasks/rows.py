"""Tensors as the cells of `anyrank predict`'s rows."""

import json
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...general_util.tensors import map_tensors

Row = dict[str, Any]
DescribeOutputs = Callable[[Any, int], list[Row]]
"""From a model's outputs and their number of samples, to a row for each sample."""


def numbered_columns(tensors: dict[str, Tensor]) -> list[Row]:
    rows: list[Row] = [{} for _ in next(iter(tensors.values()))]
    for name, tensor in tensors.items():
        for row, numbers in zip(rows, tensor.reshape(len(rows), -1).tolist(), strict=True):
            row |= {f"{name}_{index}": f"{number:.9g}" for index, number in enumerate(numbers)}
    return rows


def as_json(predictions: Any, targets: Any) -> str:
    """Scores with an axis of classes become the classes that win."""
    are_tensors = isinstance(predictions, Tensor) and isinstance(targets, Tensor)
    if are_tensors and not targets.is_floating_point() and predictions.dim() == targets.dim() + 1:
        predictions = predictions.argmax(-1 if predictions.shape[:-1] == targets.shape else 1)
    return json.dumps(map_tensors(Tensor.tolist, predictions), default=str)
