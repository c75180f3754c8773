"""data=image_folder: which files there are, in which split, and with which labels."""

import hashlib
import json
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...general_util import UserError, file_sha256, json_sha256, log
from ...trainer.config import Node
from ...trainer.runs.pinning import some_of
from ..cache import Cache
from ..hash_samples import MAX_READ_BYTES, Keys, Survey, checksum_of_keys, places_to_read
from ..held_out import Labels
from ..splits import DataInfo, Splits
from ..tables.targets import LabelFile, read_labels
from . import decoding
from .decoding import LabelledImages, list_folder, list_images, naming_image, normal_name
from .pixels import PixelStore, fitting_of, pieces_sha256
from .pretrained import timm_cfg
from .transforms import ImageSource

FINGERPRINT_FILES, _LARGEST_DEFAULT_SIDE = 2000, 224
_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Names of the one folder in which a competition's unlabelled images often lie.
_NOT_A_CLASS = {*_SPLIT_OF, "images", "unknown", "unlabeled", "unlabelled"}


class ImageFolder(ImageSource):
    def load(self) -> tuple[Splits, DataInfo]:
        data, root = self.data, Path(os.path.normpath(self.data.root or ""))
        if not (data.root and os.path.isdir(root)):
            raise UserError(
                f"There is no folder at data.root={data.root}.\nName one that holds train/, a "
                "folder for each class, or the files that data.labels names."
            )
        self._sha256 = cache(_image_sha256)
        self._first_seen: dict[Path, int] = {}
        if table := data.labels and read_labels(self, Path(data.labels), data.file or "file"):
            paths = _files_of_rows(root, table, data.labels)
            classes, listings = list[str](), {"train": LabelledImages(paths, table.labels.targets)}
            self.labels = table.labels
        else:
            classes, listings = scan_image_folder(root, self.known.classes if self.known else None)
            self.labels = Labels(listings["train"].labels if "train" in listings else None)
        fitting = self._fitting(next(iter(listings.values())).sources)
        decode = partial(decoding.decode_image, **fitting)
        samples_of = partial(self.samples_of, row_numbers=table.numbers if table else None)
        splits: Splits = {n: samples_of(replace(listings[n], decode=decode)) for n in listings}
        marks = [fingerprint_listing(listing, root, self._sha256) for listing in listings.values()]
        info = self.describe([fitting["channels"], *fitting["size"]], classes, json_sha256(marks))
        return splits, replace(table.described(info) if table else info, fitting=fitting)

    def _fitting(self, paths: Sequence[Path]) -> Node:
        """The arguments of `decode_image`: the user's, else the run's, the model's or the usual."""
        data, known, earlier = self.data, self.known, self.earlier
        if known and known.mean and len(known.input_shape or ()) == 3:
            return fitting_of(known)
        kept = earlier.fitting if earlier else None
        fitting = {"crop_ratio": 1.0, "interpolation": "bilinear", **(kept or {})}
        if not kept and (model := timm_cfg(self.settings.model)):
            fitting["size"] = list(model["input_size"][1:])
            fitting["crop_ratio"] = min(model.get("crop_pct") or 1.0, 1.0)
            if model.get("interpolation") != "bilinear":
                fitting["interpolation"] = "bicubic"
        if data.image_size or "size" not in fitting:
            usual = statistics.mode(min(decoding.image_size(path)) for path in paths[:64])
            fitting["size"] = [data.image_size or min(usual, _LARGEST_DEFAULT_SIDE)] * 2
        return fitting | {"channels": data.channels}

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        paths = [samples.dataset.sources[index] for index in np.asarray(samples.indices)]
        chosen = [paths[place] for place in places_to_read(len(paths))]
        # Stored runs have the checksum of the files within this budget.
        ends = np.cumsum([path.stat().st_size for path in chosen])
        read = chosen[: int(ends.searchsorted(2 * MAX_READ_BYTES)) + 1]

        def numbers(places: np.ndarray) -> list[np.ndarray]:
            # Two files are never equal by chance, which their hashes' bytes show as well as pixels.
            return list(found.keys[places].view(np.uint8).reshape(-1, 8))

        part = paths if len(chosen) == len(paths) else chosen
        found = Keys.of_part(partial(_file_keys, pieces_sha256), part, paths, numbers)
        self._first_seen.update(zip(part, found.keys.tolist(), strict=True))
        checksum = checksum_of_keys(_file_keys(self._sha256, read))
        groups = self.labels_of(samples).group_keys if self.data.labels else None
        return Survey(len(paths), {"files": checksum}, {"samples": found}).with_groups(groups)

    def prepare(self, splits: dict[str, Any], uncut: Splits, info: DataInfo) -> Splits:
        data, fitting = self.data, fitting_of(info)
        store = PixelStore(Cache.of(data), fitting, self._sha256, self._first_seen)
        decode = partial(decoding.open_picture, size=data.image_size, channels=fitting["channels"])
        for name, samples in splits.items():
            if transform := self.transform_for(name):
                pictures = replace(samples.dataset, decode=store.watched(decode))
                splits[name] = replace(samples, dataset=pictures, transform=transform)
            elif name == "train" and data.augment and not self.settings.trainer.overfit:
                splits[name] = store.random_crops(samples)
            else:
                splits[name] = store.centres(samples)
        return splits


def _file_keys(sha256: Callable[[Path], str], paths: Sequence[Path]) -> np.ndarray:
    return np.array([int(sha256(path)[:16], 16) for path in paths], np.uint64)


def _image_sha256(path: Path) -> str:
    with naming_image(path):
        return file_sha256(path)


def _files_of_rows(root: Path, table: LabelFile, name: str) -> list[Path]:
    """The image of each labelled row. Windows' separators and macOS' accents are understood."""
    present = {normal_name(str(path)): path for path in list_images(root)}
    rows: dict[Path, int] = {}
    for written, row in zip(table.keys, table.numbers + 1, strict=True):
        path = Path(os.path.normpath(root / written.strip().replace("\\", "/")))
        path = present.get(normal_name(str(path)), path) if not os.path.isfile(path) else path
        if not (path.is_relative_to(root) and os.path.isfile(path)) or path in rows:
            fault = f"as row {rows[path]:,} does" if path in rows else f"which is no file in {root}"
            raise UserError(
                f"row {row:,} of {name} names {written[:200]!r}, {fault}.\nGive each image one "
                "row, with its path below data.root and its ending. For several labels, give each "
                "a column, as in 'data.target=[cat,dog]'."
            )
        rows[path] = row
    if unused := [path for path in present.values() if path not in rows]:
        table.notes.append(
            f"Images without a label in {name} are left out: {len(unused):,}, such as {unused[0]}."
        )
    return list(rows)


def scan_image_folder(
    root: Path, classes: Sequence[str] | None = None
) -> tuple[list[str], dict[str, LabelledImages]]:
    """The classes, and the splits that have images. A stored run's `classes` fix the numbers."""
    splits = _split_folders(root)
    found = {name: _find_classes(folder) for name, folder in splits.items()}
    if classes is None:
        classes = sorted({normal_name(folder.name) for folder in found.get("train", ())})
        if len(classes) < 2:
            raise _unlabelled(root, f"fewer than two classes to train on: {classes}")
    numbers = {normal_name(name): number for number, name in enumerate(classes)}
    listings: dict[str, LabelledImages] = {}
    for split in (split for split in ("train", "val", "test") if split in splits):
        names = [normal_name(folder.name) for folder in found[split]]
        is_wrapper = len(names) == 1 and names[0].lower() in _NOT_A_CLASS
        if names and (split == "train" or not is_wrapper or names[0] in numbers):
            listings[split] = _interleave(found[split], numbers)
        elif split != "train":
            log.warning("Skipping %s: it has no images in class folders.", splits[split])
    if not listings:
        raise _unlabelled(root, "no images in class folders")
    return list(classes), listings


def fingerprint_listing(
    images: LabelledImages, root: Path, sha256: Callable[[Path], str] = _image_sha256
) -> str:
    """A hash of every name, label and size, and of the content of evenly spaced files."""
    count, digest = len(images), hashlib.sha256()
    # With fewer files than that, these are all of them.
    sampled = {number * count // FINGERPRINT_FILES for number in range(FINGERPRINT_FILES)}
    for index, (path, label) in enumerate(zip(images.sources, images.labels.tolist(), strict=True)):
        with naming_image(path):
            name, size = normal_name(path.relative_to(root).as_posix()), path.stat().st_size
        content = sha256(path) if index in sampled else None
        digest.update(json.dumps([name, label, size, content]).encode())
    return digest.hexdigest()


def _split_folders(root: Path) -> dict[str, Path]:
    folders, _ = list_folder(root)
    named = [folder for folder in folders if folder.name.lower() in _SPLIT_OF]
    others = [folder for folder in folders if folder not in named]
    # A train/ that holds only images, next to bus/ and car/, is a class.
    if not named or (len(named) == 1 and others and not list_folder(named[0])[0]):
        return {"train": root}
    splits: dict[str, Path] = {}
    for folder in named:
        if (split := _SPLIT_OF[folder.name.lower()]) in splits:
            raise UserError(
                f"Both {splits[split]} and {folder} could be the {split} split.\n"
                "Rename or move one of them."
            )
        splits[split] = folder
    if names := ", ".join(folder.name for folder in others):
        log.warning("Skipping %s in %s: only train, val and test are read.", names, root)
    return splits


def _find_classes(split: Path) -> dict[Path, list[Path]]:
    """The images in each class's folder."""
    folders, loose = list_folder(split)
    found = {folder: images for folder in folders if (images := list_images(folder))}
    if found and (skipped := [path.name for path in (*folders, *loose) if path not in found]):
        log.warning(f"Skipping empty folders and loose images in {split}: {some_of(skipped)}.")
    return found


def _unlabelled(root: Path, what: str) -> UserError:
    return UserError(
        f"{root} has {what}.\nLay the images out as train/CLASS/… or CLASS/… below data.root, or "
        f"name a table in data.labels. Their names end in {', '.join(decoding.SUFFIXES)}."
    )


def _interleave(found: dict[Path, list[Path]], numbers: dict[str, int]) -> LabelledImages:
    """One image of each class in turn, so that the first N samples cover the classes."""
    samples = []
    for folder, images in found.items():
        if (name := normal_name(folder.name)) not in numbers:
            raise UserError(
                f"{folder} holds the class {name}, which the training set does not have.\n"
                "Rename or remove the folder, or train with images of that class."
            )
        samples += [(turn, numbers[name], path) for turn, path in enumerate(images)]
    samples.sort(key=lambda sample: sample[:2])
    labels = np.array([label for _, label, _ in samples], np.int64)
    return LabelledImages([path for _, _, path in samples], labels)
