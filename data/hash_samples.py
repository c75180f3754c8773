"""Hashing a split's samples, to notice changed data and to find copies in other splits.

The 64-bit keys are the same on every machine. The budgets are counts and bytes, never time, so
every attempt and every rank looks at the same samples.
"""

import copy
import dataclasses
import hashlib
import math
import numbers
import operator
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from ..general_util.seeding import Stream, derive, derive_each, permutation
from ..general_util.tensors import in_full_precision
from .batch import targets_of
from .read_samples import AllIndices, DatasetSamples, looks_at, path_in, peek, peek_lazily

# For each split.
MAX_READ_SAMPLES, MAX_READ_BYTES = 20_000, 64 * 2**20
READ_OF_A_LARGER_SPLIT = 5_000
MAX_COLUMN_BYTES, MAX_COMPARED_ROWS = 512 * 2**20, 2_000_000
_PROBES, _SAMPLES_PER_REQUEST, _CHUNK_BYTES, _MOST_NUMBERS = 8, 32, 2**20, 4096
_TARGET_NAMES = ("targets", "target", "labels", "label", "y")
_TRAINED_TYPES = (np.dtype(np.float32), np.dtype(np.int64))
CUT_BITS = 16

Leaf = np.ndarray | str | None
"""None stands for an object whose content cannot be seen."""
Column = np.ndarray | Sequence[str]


@dataclass(frozen=True)
class Keys:
    """A key for each sample that was looked at. Copies of a sample have the same one."""

    keys: np.ndarray
    numbers: Callable[[np.ndarray], list[np.ndarray]] | None = None
    """The samples at some places of `keys`, as vectors."""
    read_all: Callable[[], np.ndarray] | None = None
    """The keys of all samples in their order, if a budget has limited `keys` to a part."""
    readable: int | None = None
    """Of a stream, `numbers` has only the first samples."""

    @classmethod
    def of_part(cls, keys_at: Callable[[Any], Any], part: Any, whole: Any, numbers: Any) -> "Keys":
        """`keys_at` hashes the samples that are listed in `part` or in `whole`."""
        read_all = None if len(part) == len(whole) else lambda: keys_at(whole)
        return cls(keys_at(part), numbers, read_all)


@dataclass
class Survey:
    """The hashes of one split."""

    size: int
    checksums: dict[str, str] = field(default_factory=dict)
    keys: dict[str, Keys] = field(default_factory=dict)
    """By what was hashed: the "samples" as they are read, the "rows" of the columns that they
    consist of, all "arrays" that may be their inputs, or the names of their "files". For text,
    see `keys_of_origins`."""
    is_augmented: bool = False

    def with_groups(self, keys: np.ndarray | None) -> "Survey":
        """With the key of each sample's "groups", if data.group gives it one."""
        return self if keys is None else replace(self, keys=self.keys | {"groups": Keys(keys)})


def fixed_places(size: int, count: int) -> np.ndarray:
    """Drawn at random, since even steps could miss a pattern, and the same each time."""
    return permutation(derive(0, Stream.SPLIT, 0, size), size, 0, max(count, 1))


def places_to_read(size: int) -> np.ndarray:
    return fixed_places(size, size if size <= MAX_READ_SAMPLES else READ_OF_A_LARGER_SPLIT)


def checksum_of_keys(keys: Any) -> str:
    return hashlib.sha256(np.asarray(keys, np.uint64).tobytes()).hexdigest()[:32]


class _Hashed(NamedTuple):
    content: int
    """It leaves out the folders of absolute paths, so that data may move."""
    identity: int | None
    """The same for two copies of one sample. None if a part of it cannot be seen."""
    targets: int
    nbytes: int


def survey_dataset(samples: DatasetSamples, key: int, repeats: bool) -> Survey:
    """`key` seeds the dataset's draws. Without `repeats`, it draws from elsewhere too."""
    # Samples are compared before the transforms, which differ between the splits.
    samples = replace(samples, transform=None)
    places = places_to_read(len(samples))
    looks = partial(_probed, key=key), partial(_readings, places=places, key=key, repeats=repeats)
    with closing(looks_at(samples, *looks)) as results:
        survey = _survey_of_columns(samples, results.__next__)
        read, survey.is_augmented, has_steady_targets = next(results)
    if repeats:
        survey.checksums["samples"] = checksum_of_keys([sample.content for sample in read])
    elif has_steady_targets:
        survey.checksums["targets"] = checksum_of_keys([sample.targets for sample in read])
    if any(sample.identity is None for sample in read):
        return survey
    in_order = np.argsort(places[: len(read)])
    numbers = partial(_numbers_at, samples, places[in_order], key)

    def read_all() -> np.ndarray:
        hashed = _hashed(samples, np.arange(len(samples)), key, math.inf)
        # One whose content cannot be seen is nobody's copy.
        return np.fromiter((sample.identity or n for n, sample in enumerate(hashed)), np.uint64)

    keys = np.array([sample.identity for sample in read], np.uint64)[in_order]
    survey.keys["samples"] = Keys(keys, numbers, read_all if len(read) < len(samples) else None)
    return survey


def keys_of_origins(samples: DatasetSamples, origins_of: Callable[[Any], Any]) -> dict[str, Keys]:
    """Tokens and class numbers change with a run's settings, and a sample's origin does not.

    `origins_of` gives three numbers for each of some samples: the key of its row or token file,
    which piece of that it is, and a number that differs where the pieces do. The "rows" say which
    piece of which origin a sample is, and the "cuts" how that origin was cut up.
    """

    def keys_at(places: Any) -> np.ndarray:
        return origins_of(samples.subset(np.asarray(places)))[:, :2].sum(1)

    whole: Any = AllIndices(len(samples))
    places = _rows_within_budget([], whole, MAX_COMPARED_ROWS)
    rows = Keys.of_part(keys_at, places, whole, partial(_numbers_at, samples, places, 0))
    origins, _, cuts = origins_of(samples.subset(places[:: len(places) // MAX_READ_SAMPLES + 1])).T
    return {"rows": rows, "cuts": Keys(origins << CUT_BITS | cuts % 2**CUT_BITS)}


def _numbers_at(samples: DatasetSamples, places: np.ndarray, key: int, chosen: Any) -> list[Any]:
    return list(peek(samples.each(_numbers_in), [places[chosen]], key)[0])


def _readings(
    samples: DatasetSamples, places: np.ndarray, key: int, repeats: bool
) -> tuple[list[_Hashed], bool, bool]:
    """The hashes, whether another key changes them, and whether the targets and sizes repeat."""
    read = list(_hashed(samples, places, key))
    second = read if repeats else _hashed(samples, places, key)
    are_steady = [one[2:] for one in read] == [one[2:] for one in second]
    again = list(_hashed(samples, places[: min(len(read), _SAMPLES_PER_REQUEST)], key + 1))
    return read, again != read[: len(again)], are_steady


def _hashed(
    samples: DatasetSamples, places: np.ndarray, key: int, budget: float | None = None
) -> Iterator[_Hashed]:
    left = budget or MAX_READ_BYTES
    requests = np.split(places, range(_SAMPLES_PER_REQUEST, len(places), _SAMPLES_PER_REQUEST))
    with closing(peek_lazily(samples.each(_hash_sample), requests, key)) as fetched:
        for hashed in fetched:
            yield from hashed
            if (left := left - sum(sample.nbytes for sample in hashed)) <= 0:
                break


def _hash_sample(sample: Any) -> _Hashed:
    content, identity, nbytes = _hash(leaves := _leaves_of(sample))
    if any(map(operator.is_not, leaves, converted := list(map(_as_trained, leaves)))):
        identity = _hash(converted)[1]
    return _Hashed(content, identity, content_of(targets_of(sample)), nbytes)


def content_of(sample: Any) -> int:
    return _hash(_leaves_of(sample))[0]


def identity_of(sample: Any) -> int | None:
    return _hash(list(map(_as_trained, _leaves_of(sample))))[1]


def _leaves_of(value: Any) -> list[Leaf]:
    """The numbers and the text in a sample."""
    if isinstance(value, Tensor):
        return [_as_array(in_full_precision(value.to_dense()))]
    if isinstance(value, str | os.PathLike):
        return [os.fsdecode(value)]
    if isinstance(value, list | tuple):
        if len(value) > 2 and set(map(type, value)) <= {int, float}:  # Such as token ids.
            return [None if (array := np.asarray(value)).dtype.hasobject else array]
        return [leaf for item in value for leaf in _leaves_of(item)]
    if isinstance(value, Mapping):
        return [leaf for key in sorted(value, key=str) for leaf in _leaves_of(value[key])]
    if isinstance(value, bytes | bytearray):
        return [np.frombuffer(value, np.uint8)]
    if isinstance(value, numbers.Number) or hasattr(value, "__array_interface__"):
        if not (array := np.asarray(value)).dtype.hasobject:  # PIL's images too.
            return [array]
        return _leaves_of(array.tolist()) if array.ndim else [str(value)]
    if dataclasses.is_dataclass(value):
        return _leaves_of([getattr(value, field.name) for field in dataclasses.fields(value)])
    if hasattr(value, "to_dict"):  # A row of pandas, or a graph.
        return _leaves_of(value.to_dict())
    return ["" if value is None else None]


def _as_array(tensor: Tensor) -> np.ndarray | None:
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError):  # NumPy lacks its type or its layout.
        return None


def _as_trained(leaf: Any) -> Any:
    """In the types that a model gets, so that a copy in float32 or int32 is found. Pixels stay."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype in _TRAINED_TYPES:
        return leaf
    if leaf.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return leaf.astype(np.float32)
    is_pixels = leaf.dtype == np.uint8 and leaf.ndim > 0
    return leaf.astype(np.int64) if leaf.dtype.kind in "iu" and not is_pixels else leaf


def _hash(leaves: list[Leaf]) -> tuple[int, int | None, int]:
    """The content, the identity and the bytes, as in `_Hashed`."""
    checksum, folders, nbytes = hashlib.sha256(), "", 0
    for leaf in (seen := [leaf for leaf in leaves if leaf is not None]):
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
    identity = key ^ text_key(folders) if folders else key
    return key, identity if len(seen) == len(leaves) else None, nbytes


def _with_one_nan(array: np.ndarray) -> np.ndarray:
    """The sign of a NaN depends on how it was made, and on the processor."""
    if array.dtype.kind == "f" and np.count_nonzero(is_nan := np.isnan(array)):
        return np.where(is_nan, array.dtype.type("nan"), array)
    return array


def text_key(text: str) -> int:
    """Two checksums, since a cryptographic hash of a million lines takes a second longer."""
    content = text.encode("utf-8", "surrogatepass")
    return zlib.crc32(content) << 32 | zlib.adler32(content)


def _numbers_in(value: Any) -> np.ndarray:
    """A sample as one vector, with a number for each word of its text. A long one is thinned."""
    parts = [np.zeros(0)]
    for leaf in _leaves_of(value):
        if isinstance(leaf, str):
            parts.append(np.array([*map(zlib.crc32, leaf.encode(errors="surrogatepass").split())]))
        elif leaf is not None and leaf.dtype.kind in "biuf":
            parts.append(leaf.ravel())
    vector = np.concatenate(parts)
    return vector[:: len(vector) // _MOST_NUMBERS + 1].copy()


# Columns: attributes of a dataset with numbers or text for every sample. Those are quick to hash.


def _probed(samples: DatasetSamples, key: int) -> list[list[Leaf]]:
    return peek(samples.each(_leaves_of), [fixed_places(len(samples), _PROBES)], key)[0]


def _survey_of_columns(samples: DatasetSamples, probe: Callable[[], list[list[Leaf]]]) -> Survey:
    survey = Survey(len(samples))
    dataset, indices = samples.dataset, cast(np.ndarray, samples.indices)
    while type(dataset) is Subset:  # Such as random_split's.
        dataset, indices = cast(Any, dataset.dataset), np.asarray(dataset.indices)[indices]
        indices %= len(dataset)
    columns, probes = _columns_of(dataset), fixed_places(len(samples), _PROBES)
    # Copied before reading, so that a cache which reading fills is not taken for the data.
    entries = {name: [copy.copy(c[i]) for i in indices[probes]] for name, c in columns.items()}
    probed = probe()
    # For each column, which parts of the samples are its entries.
    shown = {name: set.intersection(*map(_places_in, entries[name], probed)) for name in entries}
    for name, column in columns.items():
        if shown[name] or name.rpartition(".")[2] in _TARGET_NAMES:
            rows = _rows_within_budget([column], indices, len(indices))
            survey.checksums[f"column {name}"] = checksum_of_keys(_column_keys(column, rows))

    rows_are_samples = len(set().union(*shown.values())) == len(probed[0]) > 0
    usable = [c for name, c in columns.items() if shown[name] or isinstance(c, np.ndarray)]
    # Measurements or pixels may be the inputs. Indices and positions may be shared by the splits.
    wide = [c.dtype for c in usable if isinstance(c, np.ndarray) and c[0].size >= 4]
    if rows_are_samples or any(dtype.kind == "f" or dtype == np.uint8 for dtype in wide):
        survey.keys["arrays"] = keys_of_rows(usable, indices)
    if rows_are_samples:  # Without other columns, such as ids, in which copies may differ.
        parts = [column for name, column in columns.items() if shown[name]]
        is_all = len(parts) == len(usable)
        survey.keys["rows"] = survey.keys["arrays"] if is_all else keys_of_rows(parts, indices)
    if (files := replace(samples, dataset=dataset).files) and os.path.isfile(path_in(files[0])):
        survey.keys["files"] = replace(keys_of_rows([[*map(str, files)]], indices), numbers=None)
    return survey


def _columns_of(dataset: Any) -> dict[str, Column]:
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


def _places_in(entry: Any, leaves: list[Leaf]) -> set[int]:
    """The parts of a sample that are this entry of a column, perhaps in another type or shape."""
    if isinstance(entry, str):
        return {n for n, leaf in enumerate(leaves) if isinstance(leaf, str) and leaf == entry}
    values = entry.astype(np.float32).ravel()
    return {
        number
        for number, leaf in enumerate(leaves)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" and leaf.size == entry.size
        if np.array_equal(leaf.astype(np.float32).ravel(), values, equal_nan=True)
    }


def _rows_within_budget(columns: list[Column], indices: np.ndarray, most: int) -> np.ndarray:
    for column in columns:
        if isinstance(column, np.ndarray):
            budget = MAX_READ_BYTES if isinstance(column, np.memmap) else MAX_COLUMN_BYTES
            most = min(most, budget // column[:1].nbytes)
        else:
            some = column[:: len(column) // 1000 + 1]
            most = min(most, MAX_COLUMN_BYTES * len(some) // (1 + sum(map(len, some))))
    is_all = most >= len(indices)
    return np.asarray(indices) if is_all else np.sort(indices[fixed_places(len(indices), most)])


def keys_of_rows(columns: list[Any], indices: np.ndarray) -> Keys:
    def keys_at(rows: Any) -> np.ndarray:
        keys = np.zeros(len(rows), np.uint64)
        for column in columns:
            keys = derive_each(0, keys ^ _column_keys(column, np.asarray(rows), _as_trained))
        return keys

    def numbers(places: np.ndarray) -> list[np.ndarray]:
        return [_numbers_in([column[row] for column in columns]) for row in rows[places]]

    rows = _rows_within_budget(columns, indices, MAX_COMPARED_ROWS)
    return Keys.of_part(keys_at, rows, indices, numbers)


def _column_keys(column: Column, rows: np.ndarray, converted: Any = np.asarray) -> np.ndarray:
    """A key for each of these rows. An array's is the sum of its words times random factors."""
    if not isinstance(column, np.ndarray):
        return np.fromiter(map(text_key, map(column.__getitem__, rows.tolist())), np.uint64)
    width = converted(column[:1]).nbytes
    word = np.uint32 if width % 4 == 0 else np.uint8
    factors = derive_each(1, np.arange(width // word().itemsize)) | np.uint64(1)
    keys, step = np.empty(len(rows), np.uint64), max(_CHUNK_BYTES // width, 1)
    for start in range(0, len(rows), step):
        chunk = np.ascontiguousarray(_with_one_nan(converted(column[rows[start : start + step]])))
        words = chunk.reshape(len(chunk), -1).view(word)
        keys[start : start + step] = np.einsum("ij,j->i", words.astype(np.uint64), factors)
    return keys
