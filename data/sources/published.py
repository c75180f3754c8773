"""The published image sets: read from the data root, and downloaded when they are missing."""

import os
from pathlib import Path
from typing import NamedTuple

from ...general_util.errors import UserError
from .cifar import CIFAR10, CIFAR100
from .download import DownloadError, download_once
from .files import Labelled, PublishedSet
from .idx import FASHION_MNIST, MNIST

SETS = {dataset.name: dataset for dataset in (MNIST, FASHION_MNIST, CIFAR10, CIFAR100)}


class Published(NamedTuple):
    train: Labelled
    test: Labelled
    classes: tuple[str, ...]


def load_published(
    name: str, root: Path, *, download: bool, mirror: str | None, timeout_s: float
) -> Published:
    """Read a set from `root`. Nothing is locked or written unless files are missing."""
    dataset = SETS[name]
    if os.path.exists(root) and not os.path.isdir(root):
        raise UserError(f"{root} is not a folder.\nSet data.root to the folder of the data files.")
    if download and not dataset.find(root):
        try:
            download_once(dataset, root, mirror, timeout_s)
        except DownloadError as error:
            raise _missing(dataset, root, str(error)) from error
    if not (paths := dataset.find(root)):
        raise _missing(dataset, root, "data.download=false forbids downloading it.")
    return Published(*dataset.read(paths), dataset.classes)


def _missing(dataset: PublishedSet, root: Path, reason: str) -> UserError:
    what = f"{dataset.title} is not in {root}."
    if begun := [paths for paths in dataset.copies(root) if any(map(os.path.isfile, paths))]:
        lacking = ", ".join(path.name for path in begun[0] if not os.path.isfile(path))
        what = f"The copy of {dataset.title} in {begun[0][0].parent} lacks {lacking}."
    # Sets whose files have the same names cannot share the root.
    place = root / dataset.folder if len(dataset.downloads) > 1 else root
    return UserError(
        f"{what} {reason}\nPut {', '.join(dataset.downloads)}, unpacked or not, in {place}, or "
        "set data.root to the folder that holds a copy. data=synthetic needs no files."
    )
