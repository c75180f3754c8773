"""From a model's outputs to the columns of a prediction: labels, probabilities and amounts."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.splits import DataInfo
from ...data.tables.encoding import Encoding
from ..config import Settings, task_kind
from ..tasks.output_task import logits_of

Columns = dict[str, Any]
"""By name, an array or a list with a value for each sample."""
Blocks = Iterator[Columns]
"""Consecutive inputs' predictions, each with the column `input` first."""
_MAX_CLASS_COLUMNS = 100
_WHOLE_OR_TRUTH = re.compile(r"0|-?[1-9][0-9]{0,17}|true|false")


def rows_of(columns: Columns) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def joined(blocks: list[Columns]) -> dict[str, np.ndarray]:
    parts = {name: [block[name] for block in blocks] for name in blocks[0]}
    # numpy would pad texts to one length.
    return {
        name: np.concatenate(
            [np.array(p, object) if isinstance(p, list) else p for p in parts[name]]
        )
        for name in parts
    }


class OutputColumns:
    """It works on whole batches, and is the same for a file, a split and Python."""

    def __init__(self, settings: Settings, info: DataInfo) -> None:
        self._kind, self._is_text = task_kind(settings.task), bool(info.text)
        self._classes = info.classes or []
        self._targets = Encoding.of(info.encoding).targets if info.encoding else []
        self._labels = _typed(self._classes)

    def __call__(self, outputs: Any, size: int) -> Columns:
        kind, classes = self._kind, self._classes
        if kind == "custom" and not isinstance(outputs, Tensor) and not hasattr(outputs, "logits"):
            named = outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs)
            batches = {k: v for k, v in named if getattr(v, "shape", ())[:1] == (size,)}
            if parts := [_numbered(f"output_{key}", batches[key]) for key in batches]:
                return {name: part[name] for part in parts for name in part}
        values = logits_of(outputs).cpu()
        if size == 1 and values.shape[:1] != (1,):
            values = values[None]  # The model has squeezed the batch's axis away.
        flat = values.reshape(size, -1)
        width = flat.shape[1]
        if self._targets and not classes and width == len(self._targets):
            return self._of_targets(flat)
        is_of_two = len(classes) == 2 and (kind == "auto" or self._targets or self._is_text)
        if width == 1 and (is_of_two or kind == "binary"):
            two = classes if len(classes) == 2 else ["0", "1"]
            return _of_classes(flat, two, _typed(two))
        if kind == "binary":
            return _numbered("probability", flat.sigmoid())
        if self._is_text and width == 1:
            return {"prediction": flat[:, 0].numpy()}
        has_class_axis = values.dim() > 1 and values.shape[1] >= max(len(classes), 2)
        if not classes or kind == "regression" or not has_class_axis:
            return _numbered("output", flat)
        if values.dim() > 2:
            return {"labels": [json.dumps(labels) for labels in values.argmax(1).tolist()]}
        return _of_classes(values, classes, self._labels)

    def _of_targets(self, outputs: Tensor) -> Columns:
        """Several labels, or amounts in the units of the file."""
        columns: Columns = {}
        for target, values in zip(self._targets, outputs.T, strict=True):
            name = "predicted input" if target.name == "input" else target.name
            name = "prediction" if self._is_text and len(self._targets) == 1 else name
            if classes := target.categories:
                found = _of_classes(values[:, None], classes, _typed(classes))
                columns[name], columns[f"{name} probability"] = found["label"], found["probability"]
                columns[f"probability_{name}"] = found[f"probability_{classes[1]}"]
            else:
                columns[name] = values.double().numpy() * target.std + target.mean
        return columns


def _of_classes(logits: Tensor, classes: Sequence[str], labels: np.ndarray) -> Columns:
    """A lone logit is the second class's. The arithmetic is that of the metrics."""
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    if logits.shape[1] > len(labels):  # Spare outputs go by their numbers.
        labels = np.array([*labels.tolist(), *range(len(labels), logits.shape[1])], object)
    winners, probabilities = logits.numpy().argmax(1), logits.softmax(1).numpy()
    columns = {"label": labels[winners]}
    columns["probability"] = probabilities[np.arange(len(winners)), winners]
    named = classes if len(classes) <= _MAX_CLASS_COLUMNS else ()
    return columns | {f"probability_{name}": probabilities[:, n] for n, name in enumerate(named)}


def _typed(classes: Sequence[str]) -> np.ndarray:
    """Whole numbers or truth values if all are, so that in Python they equal the user's targets."""
    values = [json.loads(name) if _WHOLE_OR_TRUTH.fullmatch(name) else name for name in classes]
    is_typed = set(map(type, values)) in ({int}, {bool})
    return np.array(values) if is_typed else np.array(classes, object)


def _numbered(name: str, values: Tensor) -> Columns:
    flat = values.reshape(len(values), -1).cpu()
    array = (flat.float() if flat.is_floating_point() and flat.itemsize < 4 else flat).numpy()
    return {f"{name}_{number}": column for number, column in enumerate(array.T.copy())}
