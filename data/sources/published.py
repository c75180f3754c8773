"""The published image sets: read from the data root, and downloaded when they are missing."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...general_util.errors import UserError, suggestion
from .cifar import CIFAR10, CIFAR100, CifarSet
from .download import DownloadError, download_once
from .idx import FASHION_MNIST, FILES, MNIST, IdxSet

SETS: dict[str, IdxSet | CifarSet] = {
    "mnist": MNIST,
    "fashion_mnist": FASHION_MNIST,
    "cifar10": CIFAR10,
    "cifar100": CIFAR100,
}


@dataclass(frozen=True)
class Labelled:
    images: np.ndarray  # uint8, N×H×W×C, C-contiguous and writable
    labels: np.ndarray  # int64


@dataclass(frozen=True)
class Published:
    train: Labelled
    test: Labelled
    classes: tuple[str, ...]


def load_published(
    name: str, root: Path, *, download: bool, mirror: str | None, timeout_s: float
) -> Published:
    """Read a set from `root`. Nothing is locked or written unless files are missing."""
    if name not in SETS:
        raise UserError(f"There is no published dataset named {name}.\n{suggestion(name, SETS)}")
    dataset = SETS[name]
    if os.path.exists(root) and not os.path.isdir(root):
        raise UserError(f"{root} is not a folder.\nSet data.root to the folder of the data files.")

    paths = _locate(dataset, root)
    reason = "data.download=false forbids downloading it."
    if not paths and download:
        try:
            download_once(dataset, root, mirror, timeout_s, lambda: bool(_locate(dataset, root)))
            reason = "The download did not supply all of its files."
        except DownloadError as error:
            reason = str(error)
        paths = _locate(dataset, root)
    if not paths:
        raise UserError(f"{_what_is_missing(dataset, root)} {reason}\n{_how_to_fix(dataset, root)}")

    train, test = dataset.read(paths)
    return Published(Labelled(*train), Labelled(*test), dataset.classes)


def _locate(dataset: IdxSet | CifarSet, root: Path) -> list[Path]:
    """The files of the first complete copy, or none."""
    for files in dataset.candidates(root):
        if all(files.values()):
            return [path for path in files.values() if path]
    return []


def _what_is_missing(dataset: IdxSet | CifarSet, root: Path) -> str:
    for files in dataset.candidates(root):
        if found := [path for path in files.values() if path]:
            missing = ", ".join(name for name, path in files.items() if not path)
            return f"The copy of {dataset.title} in {found[0].parent} lacks {missing}."
    return f"{dataset.title} is not in {root}."


def _how_to_fix(dataset: IdxSet | CifarSet, root: Path) -> str:
    if isinstance(dataset, IdxSet):
        files = f"{', '.join(name + '.gz' for name in FILES)} in {root / dataset.folders[0]}"
    else:
        stem = dataset.title.lower()
        files = f"{stem}-python.tar.gz or {stem}-binary.tar.gz, extracted or not, in {root}"
    return f"Put {files}, or set data.root to a copy. data=synthetic needs no files."
