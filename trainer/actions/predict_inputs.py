"""Reading what `anyrank predict` is given: images, or an array."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.images import decode_image, list_images, open_picture
from ...data.splits import DataInfo
from ...general_util.errors import UserError
from ..config.schema import DataSettings
from ..datasets.source import callable_for

Batches = Iterator[tuple[list[Any], Tensor]]
"""Names, and either N×H×W×C bytes or inputs that are ready for the model."""


def read_images(source: Path, info: DataInfo, size: int, data: DataSettings) -> Batches:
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
            yield chunk, torch.stack([transform(picture) for picture in pictures])
        else:
            pixels = np.stack([decode_image(path, (height, width), channels) for path in chunk])
            yield chunk, torch.from_numpy(pixels)


def read_arrays(source: Path, info: DataInfo, size: int) -> Batches:
    try:
        array = np.load(source, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"cannot read {source} as an array of numbers: {error}") from error
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or array.size == 0:
        raise UserError(f"{source} holds no numbers.")
    array = _as_batch(array, info, source)
    kind: Any = np.float32
    if info.mean is not None and array.dtype.kind != "f":
        if array.dtype != np.uint8 and not 0 <= array.min() <= array.max() <= 255:
            raise UserError(f"{source} holds whole numbers that are no pixels, from 0 to 255.")
        array, kind = array.transpose(0, 2, 3, 1), np.uint8
    elif not info.input_dtype.startswith("float") and info.mean is None:
        kind = info.input_dtype
    for start in range(0, len(array), size):
        chunk = np.array(array[start : start + size], dtype=kind, order="C")
        yield list(range(start, start + len(chunk))), torch.from_numpy(chunk)


def _as_batch(array: np.ndarray, info: DataInfo, source: Path) -> np.ndarray:
    """With a first axis of samples, and images as C×H×W."""
    shape = tuple(info.input_shape or array.shape[1:])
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
