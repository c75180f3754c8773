"""Working on tensors inside nested containers."""

import copy
import dataclasses
import hashlib
import itertools
import zlib
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .seeding import derive_each

_CHECKSUM_PIECE = 2**20
_SPARSE_LAYOUTS = {getattr(torch, f"sparse_{name}") for name in ("coo", "csr", "csc", "bsr", "bsc")}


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


def on_device_of(other: Tensor, constant: Tensor) -> Tensor:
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


def is_dense(tensor: Any) -> bool:
    """Whether it is an ordinary tensor, whole, with values of its own."""
    if type(tensor) not in (Tensor, nn.Parameter) or hasattr(tensor, "ds_id"):
        return False
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def is_sparse(tensor: Any) -> bool:
    """In any layout. `Tensor.is_sparse` knows only COO."""
    return isinstance(tensor, Tensor) and tensor.layout in _SPARSE_LAYOUTS


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """A sparse tensor's indices and then its values, or else the tensor itself."""
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def _bytes_of(flat: Tensor) -> memoryview:
    # Unlike `numpy`, this leaves the storage resizable, which FSDP needs.
    return np.from_dlpack(flat.view(torch.uint8)).data


def checksum(tensor: Tensor) -> Tensor:
    """It shows any change of bits or of their order, and waits for no device."""
    flat = tensor.detach().contiguous().view(-1)
    total = flat.new_zeros((), dtype=torch.int64)
    if flat.is_cpu:
        return total + (zlib.crc32(_bytes_of(flat)) if len(flat) else 0)
    words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    for piece in words.split(_CHECKSUM_PIECE):
        total = total * 31 + (piece * _random_odd_numbers(flat.device)[: len(piece)]).sum()
    return total


@cache
def _random_odd_numbers(device: torch.device) -> Tensor:
    numbers = derive_each(0, np.arange(_CHECKSUM_PIECE)).view(np.int64) | 1
    return torch.from_numpy(numbers).to(device)


def digest(*values: Any) -> str:
    """A checksum of the shapes and bytes of the tensors in `values`."""
    hashed = hashlib.sha256()
    for tensor in tensors_in(values):
        hashed.update(str(list(tensor.shape)).encode())
        hashed.update(_bytes_of(tensor.detach().cpu().to_dense().contiguous().view(-1)))
    return hashed.hexdigest()


def to_channels_last(tensor: Tensor) -> Tensor:
    # Cloning sets the strides even of one-channel images, which count as contiguous either way.
    return tensor.clone(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def cpu_copy(value: Any) -> Any:
    """A copy on the CPU, which later steps leave alone."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)
