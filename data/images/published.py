"""The published image sets: read from the data root, and downloaded when they are missing."""

import hashlib
import logging
import multiprocessing.pool
import os
import shutil
import socket
import sys
import time
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

import torch.hub
from filelock import FileLock, Timeout

from ...general_util.errors import UserError
from ...general_util.files import replacing
from .formats import (
    CIFAR10,
    CIFAR100,
    FASHION_MNIST,
    MNIST,
    Labelled,
    PublishedSet,
    files_in_archive,
)

log = logging.getLogger("anyrank.data")
SETS = {dataset.name: dataset for dataset in (MNIST, FASHION_MNIST, CIFAR10, CIFAR100)}
# A firewall that drops packets looks like a slow host, so a host may be silent for this long.
SILENCE_S = 20.0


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


class DownloadError(Exception):
    """Why the files were not fetched, in a sentence. The caller adds what to do instead."""


def download_once(dataset: PublishedSet, root: Path, mirror: str | None, timeout_s: float) -> None:
    """Fetch the set into torchvision's layout, unless another process gets there first."""
    if mirror and not mirror.lower().startswith(("http://", "https://", "file://")):
        raise UserError(
            f"data.mirror={mirror} is not a URL.\n"
            "Start it with https://, http:// or file://. For a folder of files, set data.root."
        )
    base, deadline = (mirror or dataset.url).rstrip("/"), time.monotonic() + timeout_s
    folder, scratch = root / dataset.folder, root / f".anyrank-{dataset.name}.partial"
    log.info("Downloading %s from %s to %s.", dataset.title, base, folder)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".anyrank-{dataset.name}.lock", timeout=timeout_s):
            try:
                if dataset.find(root):
                    return
                for name, md5 in dataset.downloads.items():
                    _fetch(f"{base}/{name}", scratch / name, md5, deadline - time.monotonic())
                    _publish(scratch / name, folder)
            finally:  # Along with whatever a killed download has left there.
                shutil.rmtree(scratch, ignore_errors=True)
    except Timeout as error:
        raise DownloadError(f"Another process still downloads it after {timeout_s:g} s.") from error
    except multiprocessing.TimeoutError as error:
        raise DownloadError(f"The download exceeded its time limit of {timeout_s:g} s.") from error
    except (OSError, HTTPException) as error:
        raise DownloadError(f"Downloading it from {base} failed: {error}.") from error


def _fetch(url: str, path: Path, md5: str, seconds: float) -> None:
    """torch's download has no time limit of its own, and takes no MD5."""
    path.parent.mkdir(exist_ok=True)
    usual = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SILENCE_S)
    try:
        with multiprocessing.pool.ThreadPool(1) as pool:
            options = {"progress": sys.stderr.isatty()}
            pool.apply_async(torch.hub.download_url_to_file, (url, str(path)), options).get(seconds)
    finally:
        socket.setdefaulttimeout(usual)
    if hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() != md5:
        raise DownloadError(f"{url} does not have the official MD5.")


def _publish(path: Path, folder: Path) -> None:
    """Readers take no lock, so a file gets its real name only when it is whole."""
    is_archive = path.name.endswith(".tar.gz")
    files = files_in_archive(path) if is_archive else {path.name: path.read_bytes()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if not (folder / name).exists():
            with replacing(folder / name) as unfinished:
                unfinished.write_bytes(content)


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
