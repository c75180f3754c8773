"""Hashing what samples and columns hold, to the same 64-bit keys on every machine."""

import dataclasses
import hashlib
import numbers
import operator
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from ..general_util.seeding import derive_each
from ..general_util.tensors import in_full_precision
from .batch import targets_of

Leaf = np.ndarray | str | None
"""None stands for an object whose content cannot be seen."""
Column = np.ndarray | Sequence[str]
_CHUNK_BYTES, _MOST_NUMBERS = 2**20, 4096
_TRAINED_TYPES = (np.dtype(np.float32), np.dtype(np.int64))


def leaves_of(value: Any) -> Iterator[Leaf]:
    """The numbers and the text in a sample."""
    if isinstance(value, Tensor):
        yield _as_array(in_full_precision(value.to_dense()))
    elif isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        if len(value) > 2 and set(map(type, value)) <= {int, float}:  # Such as token ids.
            value = np.asarray(value)
            yield None if value.dtype.hasobject else value
        else:
            for item in value:
                yield from leaves_of(item)
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from leaves_of(value[key])
    elif isinstance(value, bytes | bytearray):
        yield np.frombuffer(value, np.uint8)
    elif isinstance(value, os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, numbers.Number) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)  # PIL's images too.
        if not array.dtype.hasobject:
            yield array
        elif array.ndim:
            yield from leaves_of(array.tolist())
        else:
            yield str(value)
    elif dataclasses.is_dataclass(value):
        yield from leaves_of([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(value, "to_dict"):  # A row of pandas, or a graph.
        yield from leaves_of(value.to_dict())
    else:
        yield "" if value is None else None


def _as_array(tensor: Tensor) -> np.ndarray | None:
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError):  # NumPy lacks its type or its layout.
        return None


class Hashed(NamedTuple):
    content: int
    """It leaves out the folders of absolute paths, so that data may move."""
    identity: int | None
    """The same for two copies of one sample. None if a part of it cannot be seen."""
    targets: int
    nbytes: int


def hash_samples(samples: list[Any]) -> list[Hashed]:
    """It has the form of a collate function, so that workers send keys and not samples."""
    hashed = []
    for sample in samples:
        leaves = list(leaves_of(sample))
        content, identity, nbytes = _hash(leaves)
        if any(map(operator.is_not, leaves, converted := list(map(_as_trained, leaves)))):
            identity = _hash(converted)[1]
        hashed.append(Hashed(content, identity, content_of(targets_of(sample)), nbytes))
    return hashed


def content_of(sample: Any) -> int:
    return _hash(leaves_of(sample))[0]


def identity_of(sample: Any) -> int | None:
    return _hash(map(_as_trained, leaves_of(sample)))[1]


def _as_trained(leaf: Any) -> Any:
    """In the types that a model gets, so that a copy in float32 or int32 is found. Pixels stay."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype in _TRAINED_TYPES:
        return leaf
    if leaf.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return leaf.astype(np.float32)
    is_pixels = leaf.dtype == np.uint8 and leaf.ndim > 0
    return leaf.astype(np.int64) if leaf.dtype.kind in "iu" and not is_pixels else leaf


def _hash(leaves: Iterable[Leaf]) -> tuple[int, int | None, int]:
    checksum, folders, nbytes, is_seen = hashlib.sha256(), "", 0, True
    for leaf in leaves:
        if leaf is None:
            is_seen = False
            continue
        if isinstance(leaf, str):
            if leaf.startswith(os.sep) and os.path.exists(leaf):
                folder, leaf = os.path.split(leaf)
                folders += folder
            content = leaf.encode(errors="surrogatepass")
        else:
            content = _with_one_nan(leaf).tobytes()
        checksum.update(len(content).to_bytes(8))
        checksum.update(content)
        nbytes += len(content)
    key = int.from_bytes(checksum.digest()[:8])
    return key, (key ^ text_key(folders) if folders else key) if is_seen else None, nbytes


def _with_one_nan(array: np.ndarray) -> np.ndarray:
    """The sign of a NaN depends on how it was made, and on the processor."""
    if array.dtype.kind == "f" and np.count_nonzero(is_nan := np.isnan(array)):
        return np.where(is_nan, array.dtype.type("nan"), array)
    return array


def text_key(text: str) -> int:
    """Two checksums, since a cryptographic hash of a million lines takes a second longer."""
    content = text.encode("utf-8", "surrogatepass")
    return zlib.crc32(content) << 32 | zlib.adler32(content)


def row_keys(column: Column, rows: np.ndarray, as_trained: bool = False) -> np.ndarray:
    """A key for each of these rows. An array's is the sum of its words times random factors."""
    if not isinstance(column, np.ndarray):
        return np.fromiter(map(text_key, map(column.__getitem__, rows.tolist())), np.uint64)
    converted = _as_trained if as_trained else np.asarray
    width = converted(column[:1]).nbytes
    word = np.uint32 if width % 4 == 0 else np.uint8
    factors = derive_each(1, np.arange(width // word().itemsize)) | np.uint64(1)
    keys, step = np.empty(len(rows), np.uint64), max(_CHUNK_BYTES // width, 1)
    for start in range(0, len(rows), step):
        chunk = np.ascontiguousarray(_with_one_nan(converted(column[rows[start : start + step]])))
        words = chunk.reshape(len(chunk), -1).view(word)
        keys[start : start + step] = np.einsum("ij,j->i", words.astype(np.uint64), factors)
    return keys


def numbers_in(value: Any) -> np.ndarray:
    """A sample as one vector, with a number for each word of its text. A long one is thinned."""
    parts = [np.zeros(0)]
    for leaf in leaves_of(value):
        if isinstance(leaf, str):
            words = leaf.encode(errors="surrogatepass").split()
            parts.append(np.array([zlib.crc32(word) for word in words]))
        elif leaf is not None and leaf.dtype.kind in "biuf":
            parts.append(leaf.ravel())
    vector = np.concatenate(parts)
    return vector[:: len(vector) // _MOST_NUMBERS + 1].copy()


def unwrapped(dataset: Any, indices: np.ndarray) -> tuple[Any, np.ndarray]:
    """The dataset below any Subsets, such as random_split's, and these samples' indices in it."""
    while type(dataset) is Subset:
        indices = np.asarray(dataset.indices)[indices] % len(dataset.dataset)
        dataset = dataset.dataset
    return dataset, indices


def columns_of(dataset: Any) -> dict[str, Column]:
    """By name, each attribute with numbers or text for every sample. Those are quick to hash."""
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
        value = _as_array(value) if value.is_cpu else None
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
    first, second = (array.astype(np.float32).ravel() for array in (entry, leaf))
    return np.array_equal(first, second, equal_nan=True)
