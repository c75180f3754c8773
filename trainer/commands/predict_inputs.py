"""Reading what `anyrank predict` is given: images, arrays or a table."""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.images.decoding import decode_image, list_images, open_picture
from ...data.rows import is_table
from ...data.source import callable_for
from ...data.splits import DataInfo
from ...data.tables.encoding import Encoding
from ...general_util.errors import UserError
from ..config.schema import DataSettings

Batches = Iterator[tuple[list[Any], list[Tensor]]]
"""Names, and each of the model's inputs: either N×H×W×C bytes, or ready for it."""


def read_inputs(
    source: Path, info: DataInfo, size: int, data: DataSettings, parameters: Sequence[str]
) -> Batches:
    """`parameters` are those of the model's forward."""
    if not source.exists():
        raise UserError(
            f"{source} does not exist.\nName a file, a folder, or a split such as test."
        )
    if info.table:
        return _read_table(source, Encoding.of(info.table), size, data)
    if is_table(source):
        raise UserError(
            f"{source} is a table, and this run was not trained with data=table, so anyrank does "
            "not know its columns.\nGive a split's name, such as test, or a .npy array."
        )
    if info.several_inputs:
        return _read_archive(source, info, size, parameters)
    if source.suffix.lower() == ".npy" and source.is_file():
        return _in_batches([_as_inputs(_load(source), info, str(source))], size)
    return _read_images(source, info, size, data)


def _read_table(source: Path, encoding: Encoding, size: int, data: DataSettings) -> Batches:
    numbers, inputs = encoding.encode(encoding.open(source, data), data)
    for start in range(0, len(numbers), size):
        rows = slice(start, start + size)
        yield numbers[rows].tolist(), [torch.from_numpy(inputs[rows])]


def _read_images(source: Path, info: DataInfo, size: int, data: DataSettings) -> Batches:
    transform = callable_for(data, "eval_transform")
    if info.mean is None or info.input_shape is None:
        raise UserError(
            "anyrank does not know how this run's data was prepared from images.\n"
            "Give a split's name, such as test, or a .npy array of shape [N, …]."
        )
    channels, height, width = info.input_shape
    paths = list_images(source) if source.is_dir() else [source]
    if not paths:
        raise UserError(f"{source} holds no images.")
    for start in range(0, len(paths), size):
        chunk = paths[start : start + size]
        if transform:
            pictures = (open_picture(path, data.image_size, data.channels) for path in chunk)
            yield chunk, [torch.stack([transform(picture) for picture in pictures])]
        else:
            pixels = np.stack([decode_image(path, (height, width), channels) for path in chunk])
            yield chunk, [torch.from_numpy(pixels)]


def _read_archive(source: Path, info: DataInfo, size: int, parameters: Sequence[str]) -> Batches:
    inputs = info.several_inputs or []
    arrays = _load(source) if source.suffix.lower() == ".npz" else {}
    # As np.savez names them, with and without keywords.
    names, by_place = list(parameters[: len(inputs)]), [f"arr_{n}" for n in range(len(inputs))]
    if len(names) < len(inputs) or not set(names) <= set(arrays):
        names = by_place
    if not set(names) <= set(arrays):
        raise UserError(
            f"the model takes {len(inputs)} inputs.\nSave them with np.savez(FILE.npz, a, b), in "
            "that order or under forward's names for them, or give a split's name, such as test."
        )
    batches = []
    for name, entry in zip(names, inputs, strict=True):
        of_input = replace(info, input_shape=entry["shape"], input_dtype=entry["dtype"])
        batches.append(_as_inputs(arrays[name], of_input, f"{name} in {source}"))
    if len({len(array) for array, _ in batches}) > 1:
        raise UserError(f"the arrays in {source} differ in length.\nGive each a row per sample.")
    return _in_batches(batches, size)


def _load(source: Path) -> Any:
    """An array, or a dict of an archive's."""
    try:
        loaded = np.load(source, mmap_mode="r", allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"cannot read {source} as an array of numbers: {error}") from error


def _in_batches(arrays: list[tuple[np.ndarray, Any]], size: int) -> Batches:
    """Each array gets its type only here, since it may be larger than the memory."""
    for start in range(0, len(arrays[0][0]), size):
        rows = [np.array(array[start : start + size], dtype, order="C") for array, dtype in arrays]
        yield list(range(start, start + len(rows[0]))), [*map(torch.from_numpy, rows)]


def _as_inputs(array: Any, info: DataInfo, source: str) -> tuple[np.ndarray, Any]:
    """The array in the model's shape, or as N×H×W×C pixels, and the type that it must get."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or array.size == 0:
        raise UserError(f"{source} holds no numbers.")
    array = _as_batch(array, info, source)
    if info.mean is not None and array.dtype.kind != "f":
        if array.dtype != np.uint8 and not 0 <= array.min() <= array.max() <= 255:
            raise UserError(f"{source} holds whole numbers that are no pixels, from 0 to 255.")
        return array.transpose(0, 2, 3, 1), np.uint8
    is_float = info.mean is not None or info.input_dtype.startswith("float")
    return array, np.float32 if is_float else info.input_dtype


def _as_batch(array: np.ndarray, info: DataInfo, source: str) -> np.ndarray:
    """With a first axis of samples, and images as C×H×W."""
    shape = tuple(array.shape[1:] if info.input_shape is None else info.input_shape)
    for batch in (array, array[np.newaxis]):
        if batch.shape[1:] == shape and batch.ndim > 0:
            return batch
        if info.mean is not None and batch.shape[1:] == (*shape[1:], shape[0]):
            return batch.transpose(0, 3, 1, 2)
        if shape[:1] == (1,) and batch.ndim and batch.shape[1:] == shape[1:]:
            return batch.reshape(len(batch), *shape)
    raise UserError(
        f"{source} has shape {list(array.shape)}, and the model takes {list(shape)} per sample.\n"
        f"Save an array of shape [N, {', '.join(map(str, shape))}]."
    )
