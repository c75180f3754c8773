"""One look at a split's content, for its checksums and to find its samples in other splits.

The budgets are counts and bytes, never time, so every attempt and every rank looks at the same.
"""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from ..general_util.errors import UserError
from ..general_util.files import file_sha256
from ..general_util.seeding import Stream, derive, derive_each, permutation
from .content import (
    Column,
    Hashed,
    columns_of,
    hash_samples,
    is_same,
    leaves_of,
    numbers_in,
    row_keys,
    unwrapped,
)
from .samples import DatasetSamples, TensorSamples, path_in, peek, peek_lazily

# For each split.
MAX_READ_SAMPLES, MAX_READ_BYTES = 20_000, 64 * 2**20
READ_OF_A_LARGER_SPLIT = 5_000
MAX_COLUMN_BYTES, MAX_COMPARED_ROWS = 512 * 2**20, 2_000_000
_PROBES, _SAMPLES_PER_REQUEST, _PIECE_BYTES = 8, 32, 4096
_TARGET_NAMES = ("targets", "target", "labels", "label", "y")
_ODD = np.uint64(0x9E3779B97F4A7C15)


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

    def subset(self, places: np.ndarray) -> "Keys":
        numbers = self.numbers
        return Keys(self.keys[places], numbers and (lambda chosen: numbers(places[chosen])))


@dataclass
class Survey:
    size: int
    checksums: dict[str, str] = field(default_factory=dict)
    keys: dict[str, Keys] = field(default_factory=dict)
    """By what was hashed: the "samples" as they are read, the "rows" of the columns that they
    consist of, all "arrays" that may be their inputs, or the names of their "files"."""
    is_augmented: bool = False


def fixed_places(size: int, count: int) -> np.ndarray:
    """Drawn at random, since even steps could miss a pattern, and the same each time."""
    return permutation(derive(0, Stream.SPLIT, 0, size), size, 0, max(count, 1))


def places_to_read(size: int) -> np.ndarray:
    return fixed_places(size, size if size <= MAX_READ_SAMPLES else READ_OF_A_LARGER_SPLIT)


def keys_of(columns: Sequence[np.ndarray]) -> Keys:
    """Of all rows of a table's columns, with floats in float32 as the model gets them."""
    keys = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        if column.dtype.kind == "f":  # One NaN and one zero.
            with np.errstate(over="ignore"):
                column = column.astype(np.float32) + np.float32(0)
            column = np.where(np.isnan(column), np.uint32(2**32 - 1), column.view(np.uint32))
        keys ^= column.astype(np.uint64, copy=False)
        keys *= _ODD
        keys ^= keys >> np.uint64(32)
    return Keys(keys, lambda places: list(np.stack([column[places] for column in columns], 1)))


def survey_tensors(samples: TensorSamples) -> Survey:
    columns = [samples.inputs.numpy(), samples.targets.numpy()]
    return Survey(len(samples), keys={"samples": _row_keys(columns, np.arange(len(samples)))})


def survey_files(paths: Sequence[Path]) -> Survey:
    places, read, nbytes = places_to_read(len(paths)), [], 0
    for place in places.tolist():
        read.append(paths[place])
        nbytes += paths[place].stat().st_size
        if nbytes >= 2 * MAX_READ_BYTES:  # Files are hashed without being decoded.
            break
    checksum = _checksum(_file_keys(read, file_sha256))
    is_whole = len(places) == len(paths)
    keys = _file_keys(paths if is_whole else [paths[place] for place in places], _pieces_sha256)

    def numbers(places: np.ndarray) -> list[np.ndarray]:
        # Two files are never equal by chance, which their checksums' bytes show as well as pixels.
        return list(keys[places].view(np.uint8).reshape(-1, 8))

    found = Keys(keys, numbers, None if is_whole else lambda: _file_keys(paths, _pieces_sha256))
    return Survey(len(paths), {"files": checksum}, {"samples": found})


def _file_keys(paths: Sequence[Path], sha256: Callable[[Path], str]) -> np.ndarray:
    try:
        return np.array([int(sha256(path)[:16], 16) for path in paths], np.uint64)
    except OSError as error:
        raise UserError(
            f"The image {error.filename} cannot be read: {error.strerror}.\nReplace or remove it."
        ) from error


def _pieces_sha256(path: Path) -> str:
    """Of its size and of spaced pieces, so that large photographs cost as little as small ones."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        starts = range(0, size, max(size // 4, _PIECE_BYTES))
        pieces = [os.pread(file.fileno(), _PIECE_BYTES, start) for start in starts]
    return hashlib.sha256(b"".join([size.to_bytes(8), *pieces])).hexdigest()


def survey_dataset(samples: DatasetSamples, key: int, repeats: bool) -> Survey:
    """`key` seeds the dataset's draws. Without `repeats`, it draws from elsewhere too."""
    # Samples are compared before the transforms, which differ between the splits.
    samples, survey = replace(samples, transform=None, is_lazy=False), Survey(len(samples))
    _add_columns(survey, samples, key)
    _add_samples(survey, samples, key, repeats)
    return survey


def _add_columns(survey: Survey, samples: DatasetSamples, key: int) -> None:
    dataset, indices = unwrapped(samples.dataset, cast(np.ndarray, samples.indices))
    columns, probes = columns_of(dataset), fixed_places(len(samples), _PROBES)
    # Copied before reading, so that a cache which reading fills is not taken for the data.
    entries = {name: [_copy(c[i]) for i in indices[probes]] for name, c in columns.items()}
    (probed,) = peek(replace(samples, collate=_leaves), [probes], key)
    # For each column, which parts of the samples are its entries.
    shown = {
        name: set.intersection(*map(_places_in, copies, probed)) for name, copies in entries.items()
    }
    for name, column in columns.items():
        if shown[name] or name.rpartition(".")[2] in _TARGET_NAMES:
            rows = _rows_within_budget([column], indices, len(indices))
            survey.checksums[f"column {name}"] = _checksum(row_keys(column, rows))

    rows_are_samples = len(set().union(*shown.values())) == len(probed[0]) > 0
    usable = [c for name, c in columns.items() if shown[name] or isinstance(c, np.ndarray)]
    if rows_are_samples or any(map(_may_be_inputs, usable)):
        survey.keys["arrays"] = _row_keys(usable, indices)
    if rows_are_samples:  # Without other columns, such as ids, in which copies may differ.
        parts = [column for name, column in columns.items() if shown[name]]
        is_all = len(parts) == len(usable)
        survey.keys["rows"] = survey.keys["arrays"] if is_all else _row_keys(parts, indices)
    if (files := replace(samples, dataset=dataset).files) and os.path.isfile(path_in(files[0])):

        def name_keys(rows: np.ndarray) -> np.ndarray:
            return row_keys([str(files[i]) for i in rows], np.arange(len(rows)))

        rows = _rows_within_budget([], indices, MAX_COMPARED_ROWS)
        read_all = None if len(rows) == len(indices) else lambda: name_keys(np.asarray(indices))
        survey.keys["files"] = Keys(name_keys(rows), None, read_all)


def _add_samples(survey: Survey, samples: DatasetSamples, key: int, repeats: bool) -> None:
    """One reading gives the checksum, and the keys by which other splits are compared."""
    places = places_to_read(len(samples))
    read = _hashed_once(samples, places, key)
    if repeats:
        survey.checksums["samples"] = _checksum([sample.content for sample in read])
    elif [first[2:] for first in read] == [second[2:] for second in _hashed(samples, places, key)]:
        survey.checksums["targets"] = _checksum([sample.targets for sample in read])
    again = list(_hashed(samples, places[: min(len(read), _SAMPLES_PER_REQUEST)], key + 1))
    survey.is_augmented = again != read[: len(again)]
    if any(sample.identity is None for sample in read):
        return
    in_order = np.argsort(places[: len(read)])

    def numbers(chosen: np.ndarray) -> list[np.ndarray]:
        return list(peek(replace(samples, collate=_numbers), [places[in_order[chosen]]], key)[0])

    def read_all() -> np.ndarray:
        hashed = _hashed(samples, np.arange(len(samples)), key, math.inf)
        # One whose content cannot be seen is nobody's copy.
        return np.fromiter((sample.identity or n for n, sample in enumerate(hashed)), np.uint64)

    keys = np.array([sample.identity for sample in read], np.uint64)[in_order]
    survey.keys["samples"] = Keys(keys, numbers, read_all if len(read) < len(samples) else None)


def _hashed_once(samples: DatasetSamples, places: np.ndarray, key: int) -> list[Hashed]:
    """A training set that was read whole in order to cut val is not read again."""
    names = [(id(samples.dataset), key, index) for index in samples.indices[places].tolist()]
    if not all(name in samples.hashes for name in names):
        read = list(_hashed(samples, places, key))
        if len(read) == len(samples) and sum(h.nbytes for h in read) < MAX_READ_BYTES:
            samples.hashes.update(zip(names, read, strict=True))
        return read
    return [samples.hashes[name] for name in names]


def _hashed(
    samples: DatasetSamples, places: np.ndarray, key: int, budget: float | None = None
) -> Iterator[Hashed]:
    nbytes = 0
    requests = np.split(places, range(_SAMPLES_PER_REQUEST, len(places), _SAMPLES_PER_REQUEST))
    with closing(peek_lazily(replace(samples, collate=hash_samples), requests, key)) as fetched:
        for hashed in fetched:
            yield from hashed
            nbytes += sum(sample.nbytes for sample in hashed)
            if nbytes >= (budget or MAX_READ_BYTES):
                break


def _places_in(entry: Any, leaves: list[Any]) -> set[int]:
    return {number for number, leaf in enumerate(leaves) if is_same(entry, leaf)}


def _leaves(samples: list[Any]) -> list[Any]:
    return [list(leaves_of(sample)) for sample in samples]


def _numbers(samples: list[Any]) -> list[np.ndarray]:
    return [numbers_in(sample) for sample in samples]


def _copy(entry: Any) -> Any:
    return entry if isinstance(entry, str) else np.array(entry)


def _may_be_inputs(column: Column) -> bool:
    """Measurements or pixels, as opposed to indices and positions, which splits may share."""
    if not isinstance(column, np.ndarray):
        return False
    return column[0].size >= 4 and (column.dtype.kind == "f" or column.dtype == np.uint8)


def _rows_within_budget(columns: list[Column], indices: np.ndarray, most: int) -> np.ndarray:
    for column in columns:
        if isinstance(column, np.ndarray):
            budget = MAX_READ_BYTES if isinstance(column, np.memmap) else MAX_COLUMN_BYTES
            most = min(most, budget // column[:1].nbytes)
        else:
            some = column[:: len(column) // 1000 + 1]
            most = min(most, MAX_COLUMN_BYTES * len(some) // (1 + sum(map(len, some))))
    if most >= len(indices):
        return np.asarray(indices)
    return np.sort(indices[fixed_places(len(indices), most)])


def _row_keys(columns: list[Any], indices: np.ndarray) -> Keys:
    def keys_at(rows: np.ndarray) -> np.ndarray:
        keys = np.zeros(len(rows), np.uint64)
        for column in columns:
            keys = derive_each(0, keys ^ row_keys(column, rows, as_trained=True))
        return keys

    def numbers(places: np.ndarray) -> list[np.ndarray]:
        return [numbers_in([column[row] for column in columns]) for row in rows[places]]

    rows = _rows_within_budget(columns, indices, MAX_COMPARED_ROWS)
    read_all = None if len(rows) == len(indices) else lambda: keys_at(np.asarray(indices))
    return Keys(keys_at(rows), numbers, read_all)


def _checksum(keys: Any) -> str:
    return hashlib.sha256(np.asarray(keys, np.uint64).tobytes()).hexdigest()[:32]
