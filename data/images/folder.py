"""A folder of images, with a folder for each class: which files, in which split, of which class."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...general_util.errors import UserError, suggestion
from ...general_util.files import file_sha256
from .decoding import SUFFIXES, list_folder, list_images, normal_name

log = logging.getLogger("anyrank.data")

FINGERPRINT_FILES = 2000

_SPLIT_OF = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# Names of the one folder in which a competition's unlabelled images often lie.
_NOT_A_CLASS = {*_SPLIT_OF, "images", "unknown", "unlabeled", "unlabelled"}

# A class's images, by its folder.
_Found = dict[Path, list[Path]]


class Listing(NamedTuple):
    paths: list[Path]
    labels: np.ndarray  # int64


def scan_image_folder(
    root: Path, classes: Sequence[str] | None = None
) -> tuple[Sequence[str], dict[str, Listing]]:
    """The classes, and the splits that have images. A stored run's `classes` fix the numbers."""
    if not os.path.isdir(root):
        raise UserError(
            f"There is no folder {root}.\n"
            "Set data.root to a folder that holds train/, or a folder for each class."
        )
    splits = _split_folders(root)
    found = {name: _find_classes(folder) for name, folder in splits.items()}
    if classes is None:
        classes = _training_classes(root, splits.get("train"), found.get("train", {}))
    numbers = {normal_name(name): number for number, name in enumerate(classes)}
    listings: dict[str, Listing] = {}
    for split in (split for split in ("train", "val", "test") if split in splits):
        names = [normal_name(folder.name) for folder in found[split]]
        is_wrapper = len(names) == 1 and names[0].lower() in _NOT_A_CLASS
        if names and (split == "train" or not is_wrapper or names[0] in numbers):
            listings[split] = _interleave(found[split], numbers)
        elif split != "train":
            log.warning("Skipping %s: it has no images in class folders.", splits[split])
    if not listings:
        raise _no_labelled_images(root)
    return classes, listings


def fingerprint_listing(listing: Listing, root: Path) -> str:
    """A hash of every name, label and size, and of the content of evenly spaced files."""
    count = len(listing.paths)
    read = min(count, FINGERPRINT_FILES)
    sampled = {index * count // read for index in range(read)}
    digest = hashlib.sha256()
    for index, (path, label) in enumerate(zip(listing.paths, listing.labels.tolist(), strict=True)):
        try:
            size = path.stat().st_size
            content = file_sha256(path) if index in sampled else None
        except OSError as error:
            raise UserError(
                f"The image {path} cannot be read: {error.strerror}.\nReplace it or remove it."
            ) from error
        name = normal_name(path.relative_to(root).as_posix())
        digest.update(json.dumps([name, label, size, content]).encode())
    return digest.hexdigest()


def _split_folders(root: Path) -> dict[str, Path]:
    folders, _ = list_folder(root)
    named = [folder for folder in folders if folder.name.lower() in _SPLIT_OF]
    others = [folder for folder in folders if folder not in named]
    # A train/ that holds only images, beside bus/ and car/, is a class.
    if not named or (len(named) == 1 and others and not list_folder(named[0])[0]):
        return {"train": root}
    splits: dict[str, Path] = {}
    for folder in named:
        split = _SPLIT_OF[folder.name.lower()]
        if split in splits:
            raise UserError(
                f"Both {splits[split]} and {folder} could be the {split} split.\n"
                "Rename or move one of them."
            )
        splits[split] = folder
    if others:
        names = ", ".join(folder.name for folder in others)
        log.warning("Skipping %s in %s: only train, val and test are read.", names, root)
    return splits


def _find_classes(split: Path) -> _Found:
    folders, loose = list_folder(split)
    listed = {folder: list_images(folder) for folder in folders}
    found = {folder: images for folder, images in listed.items() if images}
    if found and loose:
        log.warning("Skipping %d images outside any class folder, like %s.", len(loose), loose[0])
    if found and (empty := [folder.name for folder in folders if folder not in found]):
        log.warning("Skipping folders without images in %s: %s.", split, ", ".join(empty))
    return found


def _training_classes(root: Path, split: Path | None, found: _Found) -> list[str]:
    if split is None:
        raise UserError(
            f"{root} has held-out images but no train folder.\n"
            f"Put the training images in {root / 'train'}, in a folder for each class."
        )
    if not found:
        raise _no_labelled_images(split)
    names = sorted({normal_name(folder.name) for folder in found})
    if len(names) == 1:
        raise UserError(
            f"{split} holds only one class, {names[0]}.\n"
            f"Add a folder for another class or, if the classes are inside {next(iter(found))}, "
            "set data.root to that."
        )
    return names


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


def _interleave(found: _Found, numbers: dict[str, int]) -> Listing:
    """One image of each class in turn, so that the first N samples cover the classes."""
    samples = []
    for folder, images in found.items():
        name = normal_name(folder.name)
        if name not in numbers:
            hint = suggestion(name, numbers)
            # A thousand class names would bury the message.
            hint = f" {hint}" if len(hint) < 300 else ""
            raise UserError(
                f"{folder} holds the class {name}, which the training set does not have.\n"
                f"Rename or remove the folder, or train with images of that class.{hint}"
            )
        samples += [(turn, numbers[name], path) for turn, path in enumerate(images)]
    samples.sort(key=lambda sample: sample[:2])
    labels = np.array([label for _, label, _ in samples], np.int64)
    return Listing([path for _, _, path in samples], labels)
