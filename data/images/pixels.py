"""An image folder's pixels: decoded once into the cache, and cropped at random for training."""

import hashlib
import math
import os
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL.features
import torch
from torch.nn import functional as F

from ...general_util import UserError, file_sha256, log
from ...trainer.config import Node
from ..cache import Cache, Entry, Files
from ..hash_samples import fixed_places
from ..read_samples import DatasetSamples, Samples, TensorSamples
from ..splits import DataInfo
from .decoding import decode_image, decode_whole, image_size, naming_image, on_all_cores

_VERSION, _LIBRARIES = 2, ("pil", "libjpeg_turbo", "jpg", "jpg_2000", "libtiff", "webp")
_ARRAYS = {"pixels": "u1", "places": "i8"}  # Each image has a start and a shape.
# As in torchvision's RandomResizedCrop, whose smallest area of 8% suits long runs, not fine-tuning.
_SMALLEST_AREA, _WIDEST_RATIO, _TRIES = 0.35, 4 / 3, 10
# An image is kept with this many times the input's pixels, so that every crop has enough detail.
_KEPT_AREA = 3
_PIECE_BYTES = 4096


def fitting_of(info: DataInfo) -> Node:
    """The arguments with which `decode_image` gives a run's evaluated pixels."""
    channels, *size = info.input_shape or [0]
    plain = {"size": size, "channels": channels, "crop_ratio": 1.0, "interpolation": "bilinear"}
    return info.fitting or plain


def evaluation_pixels(sources: Sequence[Any], info: DataInfo) -> np.ndarray:
    """Paths or PIL images as the N×H×W×C bytes that evaluation has for them."""
    return np.stack(list(on_all_cores(partial(decode_image, **fitting_of(info)), sources)))


def pieces_sha256(path: Path) -> str:
    """Of its size and of spaced pieces, so that large photographs cost as little as small ones."""
    with naming_image(path), path.open("rb", buffering=0) as file:
        size = path.stat().st_size
        starts = range(0, size, max(size // 4, _PIECE_BYTES))
        pieces = [os.pread(file.fileno(), _PIECE_BYTES, start) for start in starts]
    return hashlib.sha256(b"".join([size.to_bytes(8), *pieces])).hexdigest()


@dataclass
class PixelStore:
    """A split that the cache has no room for is decoded at each reading, to the same pixels."""

    cache: Cache
    fitting: Node
    sha256: Callable[[Path], str]
    """Of a file, as the run first saw it."""
    first_seen: dict[Path, int]
    """How `pieces_sha256` began, for the files that were hashed at the run's start."""
    taken: int = 0
    """The bytes of the earlier splits."""

    def watched(self, decode: Callable[[Path], Any]) -> Any:
        """For files that are read again during the run."""
        return partial(_unless_changed, self.first_seen, decode)

    def centres(self, samples: DatasetSamples) -> Samples:
        dataset, indices = samples.dataset, np.asarray(samples.indices)
        shape = len(indices), *self.fitting["size"], self.fitting["channels"]
        paths = [dataset.sources[index] for index in indices]
        if not (entry := self._entry(paths, dataset.decode, math.prod(shape))):
            return replace(samples, dataset=replace(dataset, decode=self.watched(dataset.decode)))
        pixels = entry.tensor("pixels").view(shape)
        labels = torch.from_numpy(dataset.labels[indices])
        return TensorSamples(pixels, labels, indices, dataset.sources, samples.row_numbers, entry)

    def random_crops(self, samples: DatasetSamples) -> DatasetSamples:
        most, channels = _KEPT_AREA * math.prod(self.fitting["size"]), self.fitting["channels"]
        read = partial(decode_whole, most_pixels=most, channels=channels)
        paths = [samples.dataset.sources[index] for index in np.asarray(samples.indices)]
        areas = [min(math.prod(image_size(paths[n])), most) for n in fixed_places(len(paths), 64)]
        if entry := self._entry(paths, read, int(np.mean(areas) * channels * len(paths))):
            read = partial(_stored, entry, {path: n for n, path in enumerate(paths)}, read)
        else:
            read = self.watched(read)
        dataset = replace(samples.dataset, decode=partial(random_crop, self.fitting, read))
        return replace(
            samples, dataset=dataset, workers=0 if entry else samples.workers, is_lazy=True
        )

    def _entry(self, paths: list[Path], decode: partial[np.ndarray], nbytes: int) -> Entry | None:
        def checked(path: Path) -> np.ndarray:
            pixels = decode(path)
            if file_sha256(path) != self.sha256(path):
                raise UserError(f"{path} changed while it was read.\nStart again once it is whole.")
            return pixels

        def fill(files: Files) -> None:
            log.info(f"Decoding images: {len(paths):,}.")
            for pixels in on_all_cores(checked, paths):
                files["places"].write(np.array([files["pixels"].tell(), *pixels.shape]).data)
                files["pixels"].write(pixels.data)

        if self.taken + nbytes <= self.cache.limit:
            self.taken += nbytes
            versions = [_VERSION, *map(PIL.features.version, _LIBRARIES)]
            key = [list(on_all_cores(self.sha256, paths)), decode.keywords, versions]
            with suppress(OSError):
                return self.cache.entry("pixels", key, _ARRAYS, fill, nbytes)
        log.info(
            f"{len(paths):,} images are decoded at each use: data.cache_mb or the disk leaves no "
            f"room for {nbytes / 2**20:,.0f} MiB."
        )
        return None


def _unless_changed(first_seen: dict[Path, int], decode: Any, path: Path) -> Any:
    image = decode(path)
    if path in first_seen and first_seen[path] != int(pieces_sha256(path)[:16], 16):
        raise UserError(
            f"{path} has changed while the run was reading it.\nRestore it and resume the run, or "
            "start a new one."
        )
    return image


def _stored(entry: Entry, numbers: dict[Path, int], decode: Any, path: Path) -> np.ndarray:
    if path not in numbers:  # A sampler may read the whole dataset, val's images too.
        return decode(path)
    start, *shape = entry.arrays["places"].reshape(-1, 4)[numbers[path]]
    return entry.arrays["pixels"][start : start + math.prod(shape)].reshape(shape)


def random_crop(fitting: Node, read: Callable[[Path], np.ndarray], path: Path) -> torch.Tensor:
    """Draws from `random`, which the reader seeds by the run's seed, the epoch and the sample."""
    image = read(path)
    crop = torch.from_numpy(image[_drawn_window(*image.shape[:2])].copy())[None].permute(0, 3, 1, 2)
    # Bytes are resized in whole numbers, so the result is the same in any batch and process.
    resized = F.interpolate(crop, fitting["size"], mode=fitting["interpolation"], antialias=True)
    return resized[0].permute(1, 2, 0)


def _drawn_window(height: int, width: int) -> tuple[slice, slice]:
    for _ in range(_TRIES):
        area = height * width * random.uniform(_SMALLEST_AREA, 1)
        ratio = _WIDEST_RATIO ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = random.randint(0, height - rows), random.randint(0, width - columns)
            break
    else:  # Such as in a panorama.
        rows = min(height, round(width * _WIDEST_RATIO))
        columns = min(width, round(height * _WIDEST_RATIO))
        top, left = (height - rows) // 2, (width - columns) // 2
    return slice(top, top + rows), slice(left, left + columns)
