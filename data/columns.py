"""The arrays and lists that a user's dataset has at hand, which are quick to hash whole."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from .content import Leaf, as_array

Column = np.ndarray | Sequence[str]
TARGET_NAMES = ("targets", "target", "labels", "label", "y")


def unwrapped(dataset: Any, indices: np.ndarray) -> tuple[Any, np.ndarray]:
    """The dataset below any Subsets, such as random_split's, and these samples' indices in it."""
    while type(dataset) is Subset:
        dataset, indices = (
            dataset.dataset,
            np.asarray(dataset.indices)[indices] % len(dataset.dataset),
        )
    return dataset, indices


def columns_of(dataset: Any) -> dict[str, Column]:
    """By name, each attribute that has numbers or text for every sample."""
    held = dict(getattr(dataset, "__dict__", {}))
    if isinstance(dataset, list):
        held["items"] = dataset
    for name, value in list(held.items()):
        if name == "tensors" and isinstance(value, tuple):  # Those of a TensorDataset.
            held |= {f"{name}.{number}": item for number, item in enumerate(held.pop(name))}
        elif hasattr(type(value), "iloc") and value.ndim == 2:  # A table of pandas.
            held |= {f"{name}.{key}": item for key, item in held.pop(name).items()}
    columns = {name: _as_column(value, len(dataset)) for name, value in held.items()}
    return {name: column for name, column in columns.items() if column is not None}


def _as_column(value: Any, length: int) -> Column | None:
    if isinstance(value, Tensor):
        value = as_array(value) if value.is_cpu else None
    elif hasattr(type(value), "iloc"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray):
        if value.shape[:1] != (length,) or not value.size:
            return None
        if value.dtype.kind in "biuf":
            return value
        value = value.tolist() if value.ndim == 1 else None
    if not isinstance(value, list | tuple) or len(value) != length:
        return None
    kinds = set(map(type, value))
    if kinds == {str}:
        # Paths change when the data moves.
        return None if os.path.exists(value[0]) else value
    are_numbers = all(issubclass(kind, int | float | np.number) for kind in kinds)
    return array if are_numbers and (array := np.asarray(value)).dtype.kind in "biuf" else None


def is_same(entry: Any, leaf: Leaf) -> bool:
    """Whether a part of a sample is this entry of a column, perhaps in another type or shape."""
    if isinstance(entry, str) or not isinstance(leaf, np.ndarray):
        return isinstance(entry, str) and isinstance(leaf, str) and entry == leaf
    if leaf.dtype.kind not in "biuf" or leaf.size != entry.size:
        return False
    first, second = (own.astype(np.float32).ravel() for own in (entry, leaf))
    return np.array_equal(first, second, equal_nan=True)
