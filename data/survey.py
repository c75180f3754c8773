"""One look at a split's content, for its checksums and to find its samples in other splits.

The budgets are counts and bytes, never time, so every attempt and every rank looks at the same.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from ..general_util.errors import UserError
from ..general_util.files import file_sha256
from ..general_util.seeding import Stream, derive, derive_each, keeping_generators, permutation
from .columns import TARGET_NAMES, Column, columns_of, is_same, unwrapped
from .content import Hashed, hash_samples, leaves_of, numbers_in, row_keys
from .samples import DatasetSamples, TensorSamples, path_in

# For each split.
MAX_READ_SAMPLES, MAX_READ_BYTES = 20_000, 64 * 2**20
READ_OF_A_LARGER_SPLIT = 5_000
MAX_COLUMN_BYTES, MAX_COMPARED_ROWS = 512 * 2**20, 2_000_000
_PROBES, _SAMPLES_PER_REQUEST = 8, 32


@dataclass(frozen=True)
class Keys:
    """A key for each sample that was looked at. Copies of a sample have the same one."""

    keys: np.ndarray
    numbers: Callable[[np.ndarray], list[np.ndarray]] | None = None
    """The samples at some places of `keys`, as vectors."""


@dataclass
class Survey:
    size: int
    checksums: dict[str, str] = field(default_factory=dict)
    keys: dict[str, Keys] = field(default_factory=dict)
    """By what was hashed: "samples" as they are read, the "rows" of arrays, or "files"."""
    rows_are_samples: bool = False
    is_augmented: bool = False


def fixed_places(size: int, count: int) -> np.ndarray:
    """Drawn at random, since even steps could miss a pattern, and the same each time."""
    return permutation(derive(0, Stream.SPLIT, 0, size), size, 0, max(count, 1))


def places_to_read(size: int) -> np.ndarray:
    return fixed_places(size, size if size <= MAX_READ_SAMPLES else READ_OF_A_LARGER_SPLIT)


def survey_tensors(samples: TensorSamples) -> Survey:
    columns = [samples.inputs.numpy(), samples.targets.numpy()]
    return Survey(len(samples), keys={"samples": _row_keys(columns, np.arange(len(samples)))})


def survey_files(paths: Sequence[Path]) -> Survey:
    read, nbytes = [], 0
    for place in places_to_read(len(paths)).tolist():
        read.append(paths[place])
        nbytes += paths[place].stat().st_size
        if nbytes >= 2 * MAX_READ_BYTES:  # Files are hashed without being decoded.
            break
    try:
        keys = np.array([int(file_sha256(path)[:16], 16) for path in read], np.uint64)
    except OSError as error:
        raise UserError(
            f"The image {error.filename} cannot be read: {error.strerror}.\nReplace or remove it."
        ) from error

    def numbers(places: np.ndarray) -> list[np.ndarray]:
        # Two files are never equal by chance, which their checksums' parts show as well as pixels.
        return list(keys[places].view(np.uint32).reshape(-1, 2))

    return Survey(len(paths), {"files": _checksum(keys)}, {"samples": Keys(keys, numbers)})


def survey_dataset(samples: DatasetSamples, key: int, repeats: bool) -> Survey:
    """`key` seeds the dataset's draws. Without `repeats`, it draws from elsewhere too."""
    # Samples are compared before the transforms, which differ between the splits.
    samples = replace(samples, transform=None, is_lazy=False, workers=min(samples.workers, 1))
    dataset, indices = unwrapped(samples.dataset, cast(np.ndarray, samples.indices))
    columns, probes = columns_of(dataset), fixed_places(len(samples), _PROBES)
    # Copied before reading, so that a cache which reading fills is not taken for the data.
    entries = {name: [_copy(own[i]) for i in indices[probes]] for name, own in columns.items()}
    probed = _read(samples, probes, key, _leaves)
    shown = {
        name: set.intersection(
            *(
                {number for number, leaf in enumerate(leaves) if is_same(entry, leaf)}
                for entry, leaves in zip(own, probed, strict=True)
            )
        )
        for name, own in entries.items()
    }
    survey = Survey(len(samples))
    for name, column in columns.items():
        if shown[name] or name.rpartition(".")[2] in TARGET_NAMES:
            rows = _rows_within_budget([column], indices, len(indices))
            survey.checksums[f"column {name}"] = _checksum(row_keys(column, rows))

    survey.rows_are_samples = len(set().union(*shown.values())) == len(probed[0]) > 0
    usable = [own for name, own in columns.items() if shown[name] or isinstance(own, np.ndarray)]
    if survey.rows_are_samples or any(map(_may_be_inputs, usable)):
        survey.keys["rows"] = _row_keys(usable, indices)
    if (files := replace(samples, dataset=dataset).files) and os.path.isfile(path_in(files[0])):
        names = [str(files[i]) for i in indices[fixed_places(len(indices), MAX_COMPARED_ROWS)]]
        survey.keys["files"] = Keys(row_keys(names, np.arange(len(names))))
    _add_readings(survey, samples, key, repeats)
    return survey


def _add_readings(survey: Survey, samples: DatasetSamples, key: int, repeats: bool) -> None:
    places = places_to_read(len(samples))
    read = _hashed(samples, places, key)
    if repeats:
        survey.checksums["samples"] = _checksum([own.content for own in read])
    elif [own[2:] for own in read] == [own[2:] for own in _hashed(samples, places, key)]:
        survey.checksums["targets"] = _checksum([own.targets for own in read])
    again = _hashed(samples, places[: min(len(read), _SAMPLES_PER_REQUEST)], key + 1)
    survey.is_augmented = again != read[: len(again)]

    def numbers(chosen: np.ndarray) -> list[np.ndarray]:
        return _read(samples, places[chosen], key, _numbers)

    if all(own.identity is not None for own in read):
        survey.keys["samples"] = Keys(np.array([own.identity for own in read], np.uint64), numbers)


def _hashed(samples: DatasetSamples, places: np.ndarray, key: int) -> list[Hashed]:
    read: list[Hashed] = []
    nbytes = 0
    requests = ((own, key) for own in torch.from_numpy(places).split(_SAMPLES_PER_REQUEST))
    fetched = replace(samples, collate=hash_samples).fetch(requests)
    with keeping_generators(), closing(fetched):
        for hashed in fetched:
            read += hashed
            nbytes += sum(own.nbytes for own in hashed)
            if nbytes >= MAX_READ_BYTES:
                break
    return read


def _read(samples: DatasetSamples, places: np.ndarray, key: int, collate: Any) -> list[Any]:
    with keeping_generators():
        (read,) = replace(samples, collate=collate).fetch([(torch.from_numpy(places), key)])
    return list(read)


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
    rows = _rows_within_budget(columns, indices, MAX_COMPARED_ROWS)
    keys = np.zeros(len(rows), np.uint64)
    for column in columns:
        keys = derive_each(0, keys ^ row_keys(column, rows))
    return Keys(keys, lambda places: [numbers_in([c[i] for c in columns]) for i in rows[places]])


def _checksum(keys: Any) -> str:
    return hashlib.sha256(np.asarray(keys, np.uint64).tobytes()).hexdigest()[:32]
