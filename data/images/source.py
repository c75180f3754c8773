"""The built-in sources: synthetic data, the published sets, and a folder of images."""

import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...general_util.errors import UserError
from ...general_util.files import json_sha256
from ...general_util.tensors import digest
from ...trainer.config.schema import Settings
from ...trainer.config.task_kinds import task_kind
from ..samples import DatasetSamples, TensorSamples
from ..source import Source
from ..splits import DataInfo, Splits
from ..survey import Survey, survey_files, survey_tensors
from . import synthetic
from .decoding import DecodedImages, Pictures, image_size
from .folder import fingerprint_listing, scan_image_folder
from .published import load_published

_LARGEST_DEFAULT_SIDE = 224


class _InMemory(Source):
    def prepare(self, splits: dict[str, Any], uncut: Splits, info: DataInfo) -> Splits:
        for name, samples in splits.items():
            if transform := self.transform_for(name):
                # A sample's draws are keyed by its index in the whole set.
                whole: Any = uncut.get(name, uncut["train"])
                dataset: Any = torch.utils.data.TensorDataset(whole.inputs, whole.targets)
                if info.mean:
                    dataset = Pictures(whole.inputs.numpy(), whole.targets.numpy())
                indices = samples.dataset_indices(np.arange(len(samples)))
                splits[name] = DatasetSamples(dataset, indices, self.data.num_workers, transform)
        return splits


class Synthetic(_InMemory):
    def load(self, known: DataInfo | None) -> tuple[Splits, DataInfo]:
        data = self.data
        sizes = (data.train_size or 2048, data.test_size or 512)
        if data.kind == "regression":
            train, test = (synthetic.regression(size, number) for number, size in enumerate(sizes))
            return {"train": train, "test": test}, DataInfo([2], 1, None, None, None, "regression")
        side, classes = data.image_size or 28, data.num_classes or 10
        train, test = (
            synthetic.images(size, number, side, data.channels, classes)
            for number, size in enumerate(sizes)
        )
        names = [str(number) for number in range(classes)]
        info = _image_info(self.settings, [data.channels, side, side], names, "images")
        return {"train": train, "test": test}, info


class PublishedImages(_InMemory):
    def load(self, known: DataInfo | None) -> tuple[Splits, DataInfo]:
        data, cache = self.data, Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "anyrank"
        found = load_published(
            data.name,
            Path(data.root or os.environ.get("ANYRANK_DATA") or cache).expanduser(),
            download=data.download,
            mirror=data.mirror,
            timeout_s=data.download_timeout_s,
        )
        train, test = (
            TensorSamples(torch.from_numpy(split.images), torch.from_numpy(split.labels))
            for split in (found.train, found.test)
        )
        height, width, channels = train.inputs.shape[1:]
        mark = digest(train.inputs, train.targets, test.inputs, test.targets)
        info = _image_info(self.settings, [channels, height, width], found.classes, mark)
        return {"train": train, "test": test}, info

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        return survey_tensors(samples)


class ImageFolder(Source):
    def load(self, known: DataInfo | None) -> tuple[Splits, DataInfo]:
        data = self.data
        if data.root is None:
            raise UserError("data=image_folder needs the folder.\nAdd data.root=FOLDER.")
        root = Path(data.root)
        classes, listings = scan_image_folder(root, known.classes if known else None)
        if known and known.mean and known.input_shape and len(known.input_shape) == 3:
            shape = known.input_shape
        else:
            paths = next(iter(listings.values())).paths[:64]
            usual = Counter(min(image_size(path)) for path in paths).most_common(1)[0][0]
            side = data.image_size or min(usual, _LARGEST_DEFAULT_SIDE)
            shape = [data.channels, side, side]
        splits: Splits = {
            name: DatasetSamples(
                DecodedImages(listing.paths, listing.labels, (shape[1], shape[2]), shape[0]),
                np.arange(len(listing.paths)),
                data.num_workers,
            )
            for name, listing in listings.items()
        }
        mark = json_sha256([fingerprint_listing(listing, root) for listing in listings.values()])
        return splits, _image_info(self.settings, shape, classes, mark)

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        return survey_files([samples.dataset.paths[index] for index in samples.indices])

    def prepare(self, splits: dict[str, Any], uncut: Splits, info: DataInfo) -> Splits:
        channels, height, width = info.input_shape or []
        plain = [samples for name, samples in splits.items() if not self.transform_for(name)]
        fits = sum(map(len, plain)) * channels * height * width <= self.data.cache_mb * 2**20
        for name, samples in splits.items():
            if transform := self.transform_for(name):
                files = samples.dataset
                pictures = Pictures(files.paths, files.labels, self.data.image_size, channels)
                splits[name] = replace(samples, dataset=pictures, transform=transform)
            elif fits:
                splits[name] = _decoded(samples, height, width, channels)
        return splits


def _decoded(samples: DatasetSamples, height: int, width: int, channels: int) -> TensorSamples:
    pixels = np.empty((len(samples), height, width, channels), dtype=np.uint8)

    def fill(places: np.ndarray) -> None:
        for place in places:
            pixels[place] = samples.dataset[samples.indices[place]][0]

    # Pillow decodes without the interpreter lock, which pays only for larger images.
    threads = torch.get_num_threads() if height * width > 64 * 64 else 1
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, np.array_split(np.arange(len(samples)), len(samples) // 64 + 1)))
    labels = torch.from_numpy(samples.dataset.labels[samples.indices])
    indices = np.asarray(samples.indices)
    return TensorSamples(torch.from_numpy(pixels), labels, indices, samples.files)


def _image_info(
    settings: Settings, shape: list[int], classes: Sequence[str], mark: str
) -> DataInfo:
    mean, std = settings.data.mean, settings.data.std
    for key, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, shape[0]):
            raise UserError(
                f"data.{key} has {len(values)} values, and the images have {shape[0]} channels.\n"
                "Give one value, or one per channel."
            )
    outputs = 1 if task_kind(settings.task) == "binary" else len(classes)
    return DataInfo(shape, outputs, list(classes), mean, std, mark)
