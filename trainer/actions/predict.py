"""`anyrank predict`: one row of a CSV file for each input, in order."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.images import decode_image, list_images
from ...data.splits import DataInfo
from ...general_util.distributed.devices import choose_device
from ...general_util.distributed.topology import Topology
from ...general_util.errors import UserError
from ...general_util.files import replacing
from ...general_util.tensors import to_channels_last
from ..builders.feeds import normalizer_for
from ..builders.stored_model import load_model, stored_info
from ..storage.run_folder import Run

Batches = Iterator[tuple[list[Any], Tensor]]
"""Names, and either N×H×W×C bytes or inputs that are ready for the model."""


def predict(run: Run, source: Path, output: Path, weights: str, device_name: str) -> int:
    """Returns the number of rows."""
    info, size = stored_info(run), run.config["trainer"]["eval_batch_size"]
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    reader = _arrays if source.suffix.lower() == ".npy" and source.is_file() else _images
    batches = reader(source, info, size)
    device = torch.device(choose_device(device_name, Topology(), torch.cuda.device_count()))
    model = load_model(run, weights).to(device)
    # The layout of training, so that the rows agree with `evaluate` to the last bit.
    channels_last = run.stored.choices["layout"] == "channels_last"
    normalizer, count = normalizer_for(info, device, channels_last), 0
    with (
        replacing(output) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
        torch.no_grad(),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        writer = csv.writer(file)
        for names, inputs in batches:
            inputs = inputs.to(device)
            if normalizer and inputs.dtype == torch.uint8:
                inputs = normalizer(inputs)
            elif channels_last:
                inputs = to_channels_last(inputs)
            header, rows = _rows(model(inputs), info.classes)
            if count == 0:
                writer.writerow(["input", *header])
            writer.writerows([name, *row] for name, row in zip(names, rows, strict=True))
            count += len(names)
    return count


def _rows(outputs: Any, classes: list[str] | None) -> tuple[list[str], list[Any]]:
    if not isinstance(outputs, Tensor):
        raise UserError("predict needs a model that gives one tensor.\nUse anyrank.load_model.")
    if classes and outputs.dim() == 2 and outputs.shape[1] >= len(classes):
        numbers = outputs.argmax(1, keepdim=True)
        probabilities = outputs.softmax(1).gather(1, numbers).flatten().tolist()
        labels = [classes[n] if n < len(classes) else n for n in numbers.flatten().tolist()]
        return ["label", "probability"], [
            (label, f"{probability:.7g}")
            for label, probability in zip(labels, probabilities, strict=True)
        ]
    values = outputs.reshape(len(outputs), -1)
    header = [f"output_{index}" for index in range(values.shape[1])]
    return header, [[f"{value:.9g}" for value in row] for row in values.tolist()]


def _images(source: Path, info: DataInfo, size: int) -> Batches:
    if info.mean is None or info.input_shape is None:
        raise UserError(
            "anyrank does not know how this run's data was prepared from images.\n"
            f"Give a .npy array of inputs, each of shape {info.input_shape}."
        )
    channels, height, width = info.input_shape
    paths = list_images(source) if source.is_dir() else [source]
    if not paths:
        raise UserError(f"{source} holds no images.")
    for start in range(0, len(paths), size):
        chunk = paths[start : start + size]
        pixels = np.stack([decode_image(path, (height, width), channels) for path in chunk])
        yield chunk, torch.from_numpy(pixels)


def _arrays(source: Path, info: DataInfo, size: int) -> Batches:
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
