"""Working on tensors inside nested containers."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply a function to a tensor, or to each tensor in nested dicts, lists and tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        if hasattr(value, "_make"):  # A named tuple.
            return value._make(items)
        return tuple(items) if isinstance(value, tuple) else items
    return value


def digest(*values: Any) -> str:
    """A checksum of the shapes and bytes of the tensors in `values`."""
    checksum = hashlib.sha256()

    def add(tensor: Tensor) -> None:
        checksum.update(str(list(tensor.shape)).encode())
        checksum.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)

    map_tensors(add, values)
    return checksum.hexdigest()


def to_channels_last(tensor: Tensor) -> Tensor:
    # Cloning sets the strides even of one-channel images, which count as contiguous either way.
    return tensor.clone(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
