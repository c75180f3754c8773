"""data=synthetic, which needs no files. Integer arithmetic makes it the same on every machine."""

import numpy as np
import torch

from ...general_util import UserError
from ...general_util.seeding import Stream, derive, derive_each
from ..read_samples import TensorSamples
from ..splits import DataInfo, Splits
from .transforms import ImageSource

_CELL, _MAX_SHIFT, _CHUNK_BYTES, _MAX_GIB = 4, 2, 2**20, 16


class Synthetic(ImageSource):
    def load(self) -> tuple[Splits, DataInfo]:
        data, side, classes = self.data, self.data.image_size or 28, self.data.num_classes or 10
        sizes = [data.train_size or 2048, data.test_size or 512]
        pixels = 0 if data.kind == "regression" else side * side * data.channels
        if (sum(sizes) + classes) * (pixels + 64) > _MAX_GIB * 2**30:  # With what making one takes.
            raise UserError(
                f"that synthetic data would be over the limit of {_MAX_GIB} GiB.\n"
                "Lower data.train_size, data.test_size or data.image_size."
            )
        if data.kind == "regression":
            train, test = (regression(size, split) for split, size in enumerate(sizes))
            return {"train": train, "test": test}, DataInfo([2], 1, fingerprint="regression")
        train, test = (images(sizes[n], n, side, data.channels, classes) for n in (0, 1))
        info = self.describe([data.channels, side, side], list(map(str, range(classes))), "images")
        return {"train": train, "test": test}, info


def regression(count: int, split: int) -> TensorSamples:
    """Two inputs, uniform in [0, 1); the target is the first plus one."""
    bits = derive_each(derive(0, Stream.SYNTHETIC, 0, split), np.arange(2 * count))
    inputs = torch.from_numpy((bits >> 40).astype(np.float32) / 2**24).view(count, 2)
    return TensorSamples(inputs, inputs[:, :1] + 1)


def images(count: int, split: int, size: int, channels: int, classes: int) -> TensorSamples:
    """A blocky pattern for each class, shifted by up to two pixels, under heavy noise."""
    cells = (size + 2 * _MAX_SHIFT) // _CELL + 1
    bits = derive_each(derive(0, Stream.SYNTHETIC, 1), np.arange(classes * cells**2 * channels))
    patterns = ((bits >> 63) * 64).astype(np.uint8).reshape(classes, cells, cells, channels)
    patterns = patterns.repeat(_CELL, axis=1).repeat(_CELL, axis=2)
    views = np.lib.stride_tricks.sliding_window_view(patterns, (size, size), axis=(1, 2))

    labels = np.arange(count) % classes
    shifts = derive_each(derive(0, Stream.SYNTHETIC, 2, split), np.arange(2 * count))
    top, left = (shifts % (2 * _MAX_SHIFT + 1)).astype(np.intp).reshape(count, 2).T
    result = np.ascontiguousarray(views[labels, top, left].transpose(0, 2, 3, 1))
    flat, key = result.reshape(-1), derive(0, Stream.SYNTHETIC, 3, split)
    for start in range(0, flat.size, _CHUNK_BYTES):
        chunk = flat[start : start + _CHUNK_BYTES]
        words = derive_each(key, np.arange(start // 8, (start + chunk.size + 7) // 8))
        noise = words.view(np.uint8)[: chunk.size]
        chunk += (noise >> 1) + (noise >> 2)
    return TensorSamples(torch.from_numpy(result), torch.from_numpy(labels))
