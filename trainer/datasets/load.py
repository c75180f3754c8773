"""Building the splits that the data settings name."""

import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...data.images import Pictures
from ...data.overlap import overlap_of
from ...data.samples import DatasetSamples, TensorSamples
from ...data.sources import synthetic
from ...data.splits import RULES, DataInfo, Splits, cut_splits
from ...data.survey import survey_files, survey_tensors
from ...general_util.errors import UserError
from ...general_util.files import json_sha256
from ...general_util.tensors import digest
from ..config.schema import PUBLISHED, DataSettings, Settings
from ..storage.record import Record
from ..tasks.kinds import task_kind
from .checks import held_out_splits
from .keys import check_data_keys, check_lone_transform
from .own import as_lazy_as_possible, callable_for, own_datasets, peek, survey_split

_DEFAULT_VAL_FRACTION = 0.1
_LARGEST_DEFAULT_SIDE = 224


def data_root(settings: DataSettings) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "anyrank"
    return Path(settings.root or os.environ.get("ANYRANK_DATA") or cache).expanduser()


def load_data(
    settings: Settings,
    known: DataInfo | None = None,
    stored: Record | None = None,
    *,
    is_other: bool = False,
) -> tuple[Splits, DataInfo]:
    """`known` describes a stored run to evaluate. Its classes and image size then hold.

    `stored` is the record of a run that goes on, which keeps its splits. `is_other` says that the
    user has named another folder of images than the run's.
    """
    data, rules = settings.data, known.rules if known else _rules_of(stored, settings.data)
    if rules == RULES:
        check_data_keys(settings, is_training=known is None)
    transforms = {key: callable_for(data, key) for key in ("transform", "eval_transform")}
    if data.name == "image_folder":
        splits, info = _image_folder(data, known)
    elif data.name == "custom":
        splits, info = own_datasets(settings, known, transforms, rules)
    else:
        splits, info = (_published if data.name in PUBLISHED else _synthetic)(data)
    uncut, fraction, is_users = splits, data.val_fraction, data.name in ("custom", "image_folder")
    if list(splits) == ["train"] and fraction is None and (data.name != "custom" or rules == 1):
        fraction = _DEFAULT_VAL_FRACTION
    if is_other and len(splits.get("train", ())) < 2:
        fraction = 0
    splits = cut_splits(splits, data.train_size, data.test_size, fraction, is_users and rules > 1)
    info = replace(info, rules=rules, val_is_cut_out="val" in splits and "val" not in uncut)
    info = _surveyed(info, splits, uncut, data, is_training=known is None)
    if known:
        splits = held_out_splits(splits, uncut, data, info, known, is_other)
    for name, samples in splits.items():
        if transform := transforms["transform" if name == "train" else "eval_transform"]:
            splits[name] = _transformed(
                samples, uncut.get(name, uncut.get("train")), transform, data, info
            )
        elif isinstance(samples, DatasetSamples):  # A val_fraction began as training samples.
            splits[name] = replace(samples, transform=None)
    if data.name == "image_folder":
        splits = _cached(splits, info, data.cache_mb)
    if transforms["eval_transform"] and data.name != "custom":
        inputs = peek([*splits.values()][-1], [[0]])[0][0]
        info = replace(
            info, input_shape=list(inputs.shape[1:]) if hasattr(inputs, "shape") else None
        )
    if info.is_strict and bool(transforms["transform"]) != bool(transforms["eval_transform"]):
        check_lone_transform(splits, known or info, is_for_training=bool(transforms["transform"]))
    if task_kind(settings.task) == "binary" and data.name != "custom":
        info = replace(info, num_outputs=1)
    return splits, info


def _rules_of(stored: Record | None, data: DataSettings) -> int:
    if stored and stored.data:
        return DataInfo(**stored.data).rules
    # Where run.json was lost, a val split that nothing asks for shows the earlier rules.
    is_alone = data.name == "custom" and not (data.val_fraction or (data.val or {}).get("_target_"))
    return 1 if stored and is_alone and "val/count" in stored.metrics else RULES


def _surveyed(
    info: DataInfo, splits: Splits, uncut: Splits, data: DataSettings, is_training: bool
) -> DataInfo:
    """With the sizes, the checksums and, for training, the overlap."""
    sizes = {name: len(samples) for name, samples in splits.items()}
    fingerprint = json_sha256([info.fingerprint, sizes])
    checksums, surveys = {"all: spaced": fingerprint}, {}
    if "train" in uncut:
        checksums["train: source size"] = str(len(uncut["train"]))
    if info.val_is_cut_out:
        places = splits["val"].dataset_indices(np.arange(sizes["val"]))
        checksums["val: places"] = digest(torch.from_numpy(places))
    for name, samples in splits.items():
        if name == "val" and isinstance(samples, TensorSamples):
            checksums["val: source"] = json_sha256(info.fingerprint)
        if name == "train" and not is_training:
            continue
        if isinstance(samples, TensorSamples):
            if is_training and data.name in PUBLISHED:  # Synthetic samples are all drawn anew.
                surveys[name] = survey_tensors(samples)
        elif data.name == "custom":
            surveys[name] = survey_split(name, samples, info.repeats)
        else:
            surveys[name] = survey_files([samples.dataset.paths[i] for i in samples.indices])
    for name, survey in surveys.items():
        checksums |= {f"{name}: {what}": value for what, value in survey.checksums.items()}
    if data.name == "custom" and info.is_strict:
        fingerprint = json_sha256(checksums)
    train = surveys.pop("train", None)
    found = {name: overlap_of(survey, train) for name, survey in surveys.items() if train}
    overlap = {name: own._asdict() for name, own in found.items() if own}
    return replace(info, fingerprint=fingerprint, sizes=sizes, checksums=checksums, overlap=overlap)


def _transformed(
    samples: Any, whole: Any, transform: Callable[[Any], Any], data: DataSettings, info: DataInfo
) -> DatasetSamples:
    if data.name == "custom":
        if samples.transform is transform or not samples.is_lazy:
            return replace(samples, transform=transform)
        return as_lazy_as_possible(replace(samples, transform=transform))
    if data.name == "image_folder":
        files = samples.dataset
        pictures = Pictures(files.paths, files.labels, data.image_size, files.channels)
        return replace(samples, dataset=pictures, transform=transform)
    dataset: Any = torch.utils.data.TensorDataset(whole.inputs, whole.targets)
    if info.mean:
        dataset = Pictures(whole.inputs.numpy(), whole.targets.numpy())
    indices = samples.dataset_indices(np.arange(len(samples)))
    return DatasetSamples(dataset, indices, data.num_workers, transform)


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
    if known and known.mean and known.input_shape and len(known.input_shape) == 3:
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
    plain = {name: own for name, own in splits.items() if not getattr(own, "transform", None)}
    if sum(map(len, plain.values())) * channels * height * width > cache_mb * 2**20:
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
        return TensorSamples(
            torch.from_numpy(pixels), torch.from_numpy(labels), samples.indices, samples.files
        )

    return splits | {name: decoded(samples) for name, samples in plain.items()}
