"""data=image_folder: which files there are, in which split, and with which labels."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...general_util.errors import UserError, suggestion
from ...general_util.files import file_sha256, json_sha256
from ...trainer.config.data_sources import SPELLING_KEYS
from ...trainer.config.schema import Node
from .. import log
from ..cache import Cache
from ..hash_samples import MAX_READ_BYTES, Keys, Survey, checksum_of_keys, places_to_read
from ..held_out import Labels
from ..splits import DataInfo, Splits
from ..tables.targets import LabelFile, read_labels
from . import decoding
from .decoding import SUFFIXES, LabelledImages, list_folder, list_images, normal_name
from .pixels import PixelStore, fitting_of
from .pretrained import timm_cfg
from .transforms import ImageSource

FINGERPRINT_FILES = 2000
_LARGEST_DEFAULT_SIDE, _PIECE_BYTES = 224, 4096
_TABLE_KEYS = ("target", "file", "group", "time", *SPELLING_KEYS)
_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Names of the one folder in which a competition's unlabelled images often lie.
_NOT_A_CLASS = {*_SPLIT_OF, "images", "unknown", "unlabeled", "unlabelled"}


class ImageFolder(ImageSource):
    def load(self) -> tuple[Splits, DataInfo]:
        if (data := self.data).root is None:
            raise UserError("data=image_folder needs the folder.\nAdd data.root=FOLDER.")
        root, self._sha256 = Path(os.path.normpath(data.root)), cache(file_sha256)
        if not os.path.isdir(root):
            raise UserError(
                f"There is no folder {root}.\nSet data.root to a folder that holds train/, a "
                "folder for each class, or the files that data.labels names."
            )
        if table := data.labels and read_labels(self, Path(data.labels), data.file or "file"):
            paths = _files_of_rows(root, table, data.labels)
            classes, listings = list[str](), {"train": LabelledImages(paths, table.labels.targets)}
            self.labels = table.labels
        else:
            self._refuse_keys_of_a_table()
            classes, listings = scan_image_folder(root, self.known.classes if self.known else None)
            self.labels = Labels(listings["train"].labels if "train" in listings else None)
        fitting = self._fitting(next(iter(listings.values())).sources)
        decode = partial(decoding.decode_image, **fitting)
        samples_of = partial(self.samples_of, row_numbers=table.numbers if table else None)
        splits: Splits = {n: samples_of(replace(listings[n], decode=decode)) for n in listings}
        marks = [fingerprint_listing(listing, root, self._sha256) for listing in listings.values()]
        info = self.describe([fitting["channels"], *fitting["size"]], classes, json_sha256(marks))
        return splits, replace(table.described(info) if table else info, fitting=fitting)

    def _refuse_keys_of_a_table(self) -> None:
        """An evaluation on class folders may leave those of its run as they are."""
        given = [key for key in _TABLE_KEYS if getattr(self.data, key) is not None]
        if given and not (self.known and self.known.classes):
            raise UserError(
                f"data.{given[0]} needs a table of labels.\nName one in data.labels=FILE, or leave "
                "the key out to take the classes from the folders' names."
            )

    def _fitting(self, paths: Sequence[Path]) -> Node:
        """The arguments of `decode_image`: the user's, else the run's, the model's or the usual."""
        data, known, earlier = self.data, self.known, self.earlier
        if known and known.mean and len(known.input_shape or ()) == 3:
            return fitting_of(known)
        fitting = dict(earlier.fitting or {}) if earlier else {}
        if not fitting and (model := timm_cfg(self.settings.model)):
            fitting["size"] = list(model["input_size"][1:])
            fitting["crop_ratio"] = min(model.get("crop_pct") or 1.0, 1.0)
            if model.get("interpolation") != "bilinear":
                fitting["interpolation"] = "bicubic"
        if data.image_size or not fitting:
            usual = Counter(min(decoding.image_size(path)) for path in paths[:64]).most_common(1)
            fitting["size"] = [data.image_size or min(usual[0][0], _LARGEST_DEFAULT_SIDE)] * 2
        return {
            "crop_ratio": 1.0,
            "interpolation": "bilinear",
            **fitting,
            "channels": data.channels,
        }

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        paths = [samples.dataset.sources[index] for index in np.asarray(samples.indices)]
        chosen = [paths[place] for place in places_to_read(len(paths))]
        # Files are hashed without being decoded, so they get a larger budget.
        ends = np.cumsum([path.stat().st_size for path in chosen])
        read = chosen[: int(ends.searchsorted(2 * MAX_READ_BYTES)) + 1]

        def numbers(places: np.ndarray) -> list[np.ndarray]:
            # Two files are never equal by chance, which their hashes' bytes show as well as pixels.
            return list(found.keys[places].view(np.uint8).reshape(-1, 8))

        part = paths if len(chosen) == len(paths) else chosen
        found = Keys.of_part(partial(_file_keys, _pieces_sha256), part, paths, numbers)
        checksum = checksum_of_keys(_file_keys(self._sha256, read))
        return Survey(len(paths), {"files": checksum}, {"samples": found})

    def prepare(self, splits: dict[str, Any], uncut: Splits, info: DataInfo) -> Splits:
        data, fitting = self.data, fitting_of(info)
        store = PixelStore(Cache.of(data), fitting, self._sha256)
        decode = partial(decoding.open_picture, size=data.image_size, channels=fitting["channels"])
        for name, samples in splits.items():
            if transform := self.transform_for(name):
                pictures = replace(samples.dataset, decode=decode)
                splits[name] = replace(samples, dataset=pictures, transform=transform)
            elif name == "train" and data.augment and not self.settings.trainer.overfit:
                splits[name] = store.random_crops(samples)
            else:
                splits[name] = store.centres(samples)
        return splits


def _file_keys(sha256: Callable[[Path], str], paths: Sequence[Path]) -> np.ndarray:
    try:
        return np.array([int(sha256(path)[:16], 16) for path in paths], np.uint64)
    except OSError as error:
        raise decoding.unreadable_image(error.filename, error) from error


def _pieces_sha256(path: Path) -> str:
    """Of its size and of spaced pieces, so that large photographs cost as little as small ones."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        starts = range(0, size, max(size // 4, _PIECE_BYTES))
        pieces = [os.pread(file.fileno(), _PIECE_BYTES, start) for start in starts]
    return hashlib.sha256(b"".join([size.to_bytes(8), *pieces])).hexdigest()


def _files_of_rows(root: Path, table: LabelFile, name: str) -> list[Path]:
    """The image of each labelled row. Windows' separators and macOS' accents are understood."""
    present = {normal_name(str(path)): path for path in list_images(root)}
    rows: dict[Path, int] = {}
    for written, row in zip(table.keys, table.numbers + 1, strict=True):
        path = Path(os.path.normpath(root / written.strip().replace("\\", "/")))
        place = f"row {row:,} of {name} names {written[:200]!r}"
        if not path.is_relative_to(root):
            raise UserError(f"{place}, which is outside {root}.\nGive paths below data.root.")
        if not os.path.isfile(path):
            path = present.get(normal_name(str(path)), path)
        if not os.path.isfile(path):
            raise UserError(
                f"{place}, and {root} has no such file.\nGive each file's path below data.root, "
                "with its ending, or remove the row."
            )
        if rows.setdefault(path, row) != row:
            raise UserError(
                f"{place}, as row {rows[path]:,} does.\nGive each image one row. For several "
                "labels, give each a column, as in 'data.target=[cat,dog]'."
            )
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
        if "train" not in splits:
            raise UserError(
                f"{root} has held-out images but no train folder.\n"
                f"Put the training images in {root / 'train'}, in a folder for each class."
            )
        if not found["train"]:
            raise _no_labelled_images(splits["train"])
        if len(classes := sorted({normal_name(folder.name) for folder in found["train"]})) == 1:
            raise UserError(
                f"{splits['train']} holds only one class, {classes[0]}.\nAdd a folder for another "
                f"class or, if the classes are inside {min(found['train'])}, set data.root to that."
            )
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
        raise _no_labelled_images(root)
    return list(classes), listings


def fingerprint_listing(
    images: LabelledImages, root: Path, sha256: Callable[[Path], str] = file_sha256
) -> str:
    """A hash of every name, label and size, and of the content of evenly spaced files."""
    count, digest = len(images), hashlib.sha256()
    # With fewer files than that, these are all of them.
    sampled = {number * count // FINGERPRINT_FILES for number in range(FINGERPRINT_FILES)}
    for index, (path, label) in enumerate(zip(images.sources, images.labels.tolist(), strict=True)):
        try:
            size, content = path.stat().st_size, sha256(path) if index in sampled else None
        except OSError as error:
            raise decoding.unreadable_image(path, error) from error
        name = normal_name(path.relative_to(root).as_posix())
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
    if others:
        names = ", ".join(folder.name for folder in others)
        log.warning("Skipping %s in %s: only train, val and test are read.", names, root)
    return splits


def _find_classes(split: Path) -> dict[Path, list[Path]]:
    """The images in each class's folder."""
    folders, loose = list_folder(split)
    found = {folder: images for folder in folders if (images := list_images(folder))}
    if found and loose:
        log.warning("Skipping %d images outside any class folder, like %s.", len(loose), loose[0])
    if found and (empty := [folder.name for folder in folders if folder not in found]):
        log.warning("Skipping folders without images in %s: %s.", split, ", ".join(empty))
    return found


def _no_labelled_images(folder: Path) -> UserError:
    if images := list_images(folder):
        return UserError(
            f"The images in {folder} are not in class folders, so they have no labels.\n"
            f"Move each into a folder named for its class, like {Path('cat', images[0].name)}."
        )
    return UserError(
        f"There are no images in {folder}.\n"
        f"Give each class a folder of files that end in {', '.join(SUFFIXES)}."
    )


def _interleave(found: dict[Path, list[Path]], numbers: dict[str, int]) -> LabelledImages:
    """One image of each class in turn, so that the first N samples cover the classes."""
    samples = []
    for folder, images in found.items():
        if (name := normal_name(folder.name)) not in numbers:
            # A thousand class names would bury the message.
            hint = f" {hint}" if len(hint := suggestion(name, numbers)) < 300 else ""
            raise UserError(
                f"{folder} holds the class {name}, which the training set does not have.\n"
                f"Rename or remove the folder, or train with images of that class.{hint}"
            )
        samples += [(turn, numbers[name], path) for turn, path in enumerate(images)]
    samples.sort(key=lambda sample: sample[:2])
    labels = np.array([label for _, label, _ in samples], np.int64)
    return LabelledImages([path for _, _, path in samples], labels)
