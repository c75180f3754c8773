"""Building the splits that the data settings name."""

import math
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...data.samples import DatasetSamples, TensorSamples
from ...data.sources import synthetic
from ...data.splits import DataInfo, Splits, cut_splits
from ...general_util.errors import UserError
from ...general_util.files import json_sha256
from ...general_util.seeding import Stream, derive, seed_everything
from ...general_util.tensors import digest
from ..config.schema import PUBLISHED, DataSettings
from .targets import build

_LARGEST_DEFAULT_SIDE = 224
_MAX_SCANNED_TARGETS = 200_000
_FINGERPRINTED_SAMPLES = 32


def data_root(settings: DataSettings) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "anyrank"
    return Path(settings.root or os.environ.get("ANYRANK_DATA") or cache).expanduser()


def load_data(settings: DataSettings, known: DataInfo | None = None) -> tuple[Splits, DataInfo]:
    """`known` describes a stored run to evaluate. Its classes and image size then hold."""
    if settings.name == "image_folder":
        splits, info = _image_folder(settings, known)
    elif settings.name == "custom":
        splits, info = _custom(settings, known)
    else:
        splits, info = (_published if settings.name in PUBLISHED else _synthetic)(settings)
    splits = cut_splits(splits, settings.train_size, settings.test_size, settings.val_fraction)
    sizes = {name: len(samples) for name, samples in splits.items()}
    if known:
        # A plain folder of classes has no held-out part, and is evaluated whole.
        splits = {k: v for k, v in splits.items() if k != "train"} or {"test": splits["train"]}
    if settings.name == "image_folder":
        splits = _cached(splits, info, settings.cache_mb)
    return splits, replace(info, fingerprint=json_sha256([info.fingerprint, sizes]))


def _image_info(settings: DataSettings, shape: list[int], classes: Any, mark: str) -> DataInfo:
    for key, values in (("mean", settings.mean), ("std", settings.std)):
        if len(values) not in (1, shape[0]):
            raise UserError(
                f"data.{key} has {len(values)} values, and the images have {shape[0]} channels.\n"
                "Give one value, or one per channel."
            )
    return DataInfo(shape, len(classes), list(classes), settings.mean, settings.std, mark)


def _synthetic(settings: DataSettings) -> tuple[Splits, DataInfo]:
    sizes = {"train": settings.train_size or 2048, "test": settings.test_size or 512}
    if settings.kind == "regression":
        made = [synthetic.regression(size, index) for index, size in enumerate(sizes.values())]
        return dict(zip(sizes, made, strict=True)), DataInfo([2], 1, None, None, None, "regression")
    side, classes = settings.image_size or 28, settings.num_classes or 10
    splits: Splits = {
        name: synthetic.images(size, index, side, settings.channels, classes)
        for index, (name, size) in enumerate(sizes.items())
    }
    names = [str(number) for number in range(classes)]
    return splits, _image_info(settings, [settings.channels, side, side], names, "images")


def _published(settings: DataSettings) -> tuple[Splits, DataInfo]:
    from ...data.sources.published import load_published

    data = load_published(
        settings.name,
        data_root(settings),
        download=settings.download,
        mirror=settings.mirror,
        timeout_s=settings.download_timeout_s,
    )
    train, test = (
        TensorSamples(torch.from_numpy(split.images), torch.from_numpy(split.labels))
        for split in (data.train, data.test)
    )
    height, width, channels = train.inputs.shape[1:]
    mark = digest(train.inputs, train.targets, test.inputs, test.targets)
    info = _image_info(settings, [channels, height, width], data.classes, mark)
    return {"train": train, "test": test}, info


def _image_folder(settings: DataSettings, known: DataInfo | None) -> tuple[Splits, DataInfo]:
    from ...data.images import DecodedImages, image_size
    from ...data.sources.image_folder import fingerprint_listing, scan_image_folder

    if settings.root is None:
        raise UserError("data=image_folder needs the folder.\nAdd data.root=FOLDER.")
    root = Path(settings.root)
    folder = scan_image_folder(root, known.classes if known else None)
    found = {"train": folder.train, "val": folder.val, "test": folder.test}
    listings = {name: listing for name, listing in found.items() if listing and listing.paths}
    if known and known.mean and known.input_shape:
        shape = known.input_shape
    else:
        paths = next(iter(listings.values())).paths[:64]
        usual = Counter(min(image_size(path)) for path in paths).most_common(1)[0][0]
        side = settings.image_size or min(usual, _LARGEST_DEFAULT_SIDE)
        shape = [settings.channels, side, side]
    splits: Splits = {
        name: DatasetSamples(
            DecodedImages(listing.paths, listing.labels, (shape[1], shape[2]), shape[0]),
            np.arange(len(listing.paths)),
            settings.num_workers,
        )
        for name, listing in listings.items()
    }
    mark = json_sha256([fingerprint_listing(listing, root) for listing in listings.values()])
    return splits, _image_info(settings, shape, folder.classes, mark)


def _cached(splits: Splits, info: DataInfo, cache_mb: float) -> Splits:
    channels, height, width = info.input_shape or []
    if sum(map(len, splits.values())) * channels * height * width > cache_mb * 2**20:
        return splits

    def decoded(samples: Any) -> TensorSamples:
        pixels = np.empty((len(samples), height, width, channels), dtype=np.uint8)

        def fill(places: range) -> None:
            for place in places:
                pixels[place] = samples.dataset[samples.indices[place]][0]

        # Pillow decodes without the interpreter lock, which pays only for larger images.
        threads = torch.get_num_threads() if height * width > 64 * 64 else 1
        chunks = [range(at, min(at + 64, len(samples))) for at in range(0, len(samples), 64)]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, chunks))
        labels = samples.dataset.labels[samples.indices]
        return TensorSamples(torch.from_numpy(pixels), torch.from_numpy(labels))

    return {name: decoded(samples) for name, samples in splits.items()}


def _custom(settings: DataSettings, known: DataInfo | None) -> tuple[Splits, DataInfo]:
    splits: dict[str, DatasetSamples] = {}
    nodes = {name: getattr(settings, name) or {} for name in ("train", "val", "test")}
    nodes = {name: node for name, node in nodes.items() if node.get("_target_")}
    if "train" not in nodes:
        raise UserError("data.train._target_ is not set.\nName your Dataset class.")
    if known and len(nodes) > 1 and not settings.val_fraction:
        del nodes["train"]
    for name, node in nodes.items():
        # A dataset that makes or splits its samples at random must do so alike everywhere.
        seed_everything(derive(0, Stream.SPLIT, len(name)), torch.device("cpu"))
        dataset = build(node, f"data.{name}")
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise UserError(
                f"data.{name} is no map-style dataset.\nGive it __len__ and __getitem__."
            )
        if len(dataset) == 0:
            raise UserError(f"data.{name} ({node['_target_']}) has no samples.")
        splits[name] = DatasetSamples(dataset, np.arange(len(dataset)), settings.num_workers)
    spaced = {name: _spaced(samples) for name, samples in splits.items()}
    inputs, targets = next(iter(spaced.values()))[0]
    shape = list(inputs.shape[1:]) if isinstance(inputs, torch.Tensor) else None
    classes, outputs = None, None
    if isinstance(targets, torch.Tensor) and targets.is_floating_point():
        outputs = math.prod(targets.shape[1:])
    elif isinstance(targets, torch.Tensor):
        classes = (known and known.classes) or _class_names(
            next(iter(splits.values())), settings.num_classes
        )
        outputs = len(classes)
        _check_labels(splits, spaced, classes)
    dtype = str(getattr(inputs, "dtype", torch.float32)).removeprefix("torch.")
    return dict(splits), DataInfo(shape, outputs, classes, None, None, digest(spaced), dtype)


def _check_labels(
    splits: dict[str, DatasetSamples], spaced: dict[str, list[Any]], classes: list[str]
) -> None:
    for name, samples in splits.items():
        own = getattr(samples.dataset, "classes", None)
        are_named = classes != [str(number) for number in range(len(classes))]
        if are_named and isinstance(own, list | tuple) and list(map(str, own)) != classes:
            raise UserError(
                f"data.{name} has other classes than data.train, so their numbers differ.\n"
                "Give both the same list; for folders of images, data=image_folder does that."
            )
        labels = {int(n) for _, targets in spaced[name] for n in targets.long().unique()} - {-100}
        if stray := labels - set(range(len(classes))):
            raise UserError(
                f"data.{name} has the label {min(stray)}, and classes run from 0 to "
                f"{len(classes) - 1}.\nNumber them from 0, and check data.num_classes."
            )


def _spaced(samples: DatasetSamples) -> list[Any]:
    places = np.unique(np.linspace(0, len(samples) - 1, _FINGERPRINTED_SAMPLES).astype(np.int64))
    return list(replace(samples, workers=0).fetch(torch.from_numpy(places).split(1), key=0))


def _class_names(samples: DatasetSamples, count: int | None) -> list[str]:
    names = getattr(samples.dataset, "classes", None)
    if isinstance(names, list | tuple) and count in (None, len(names)):
        return [str(name) for name in names]
    if count is None:
        if len(samples) > _MAX_SCANNED_TARGETS:
            raise UserError(
                f"the dataset is too large to count its classes (over {_MAX_SCANNED_TARGETS:,} "
                "samples).\nSet data.num_classes, or give it a `classes` list."
            )
        batches = samples.fetch(torch.arange(len(samples)).split(64), key=0)
        count = max(int(targets.max()) for _, targets in batches) + 1
        if count > 10**6:
            raise UserError(
                f"whole-number targets are taken for classes, and these reach {count - 1:,}.\n"
                "Return floats for a regression, or set data.num_classes."
            )
    return [str(number) for number in range(count)]
