"""Working on tensors inside nested containers."""

import copy
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Mapping, MutableMapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply a function to each tensor in nested containers, which keep their types."""
    return _map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Tensor | str | PackedSequence):
        return function(value)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = _map_leaves(function, item)
        return mapped
    if isinstance(value, list | tuple):
        items = [_map_leaves(function, item) for item in value]
        if hasattr(value, "_make"):  # A named tuple.
            return value._make(items)
        if isinstance(value, tuple):
            return tuple(items)
        listed = copy.copy(value)
        listed[:] = items
        return listed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(clone, name, _map_leaves(function, getattr(value, name)))
        return clone
    return function(value)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def moved_to(
    device: torch.device, value: Any, move: Callable[[Tensor], Tensor] | None = None
) -> Any:
    """Objects such as graph batches and packed sequences move with their own `to`."""

    def move_leaf(leaf: Any) -> Any:
        if move and isinstance(leaf, Tensor):
            return move(leaf)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return _map_leaves(move_leaf, value)


def beside(other: Tensor, constant: Tensor) -> Tensor:
    """A tensor that seldom changes, on the other's device. It is copied only when it has."""
    if constant.device == other.device:
        return constant
    return _copy_on(other.device, constant, constant._version)


@lru_cache(maxsize=4)
def _copy_on(device: torch.device, tensor: Tensor, _version: int) -> Tensor:
    return tensor.to(device)


def places_off_cpu(value: Any) -> list[int]:
    """Which of `tensors_in(value)` are on a device. A checkpoint gives them all back on the CPU."""
    return [place for place, tensor in enumerate(tensors_in(value)) if not tensor.is_cpu]


def moved_back(device: torch.device, value: Any, places: list[int]) -> Any:
    numbers, moved = itertools.count(), set(places)
    return map_tensors(
        lambda tensor: tensor.to(device) if next(numbers) in moved else tensor, value
    )


def in_full_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def in_single_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def digest(*values: Any) -> str:
    """A checksum of the shapes and bytes of the tensors in `values`."""
    checksum = hashlib.sha256()
    for tensor in tensors_in(values):
        checksum.update(str(list(tensor.shape)).encode())
        dense = tensor.detach().cpu().to_dense().contiguous()
        checksum.update(dense.view(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def to_channels_last(tensor: Tensor) -> Tensor:
    # Cloning sets the strides even of one-channel images, which count as contiguous either way.
    return tensor.clone(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def cpu_copy(value: Any) -> Any:
    """A copy on the CPU, which later steps leave alone."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)
