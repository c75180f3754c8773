"""Downloading a published set: once, in limited time, and whole or not at all."""

import hashlib
import logging
import os
import shutil
import tarfile
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from filelock import FileLock, Timeout

from ...general_util.errors import UserError
from ...general_util.files import sync, write_text
from ...general_util.redaction import redacted
from .cifar import CifarSet
from .idx import IdxSet
from .official import official_source

log = logging.getLogger("anyrank.data")

# A firewall that drops packets looks like a slow host, so a host gets this long to answer.
ANSWER_S = 6.0
# Once it has answered, it may pause for this long.
STALL_S = 60.0


class DownloadError(Exception):
    """Why the files were not fetched, in a sentence. The caller adds what to do instead."""


class _NoHostError(DownloadError):
    """Every host failed, as it would for any other process."""


class _Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return max(self._end - time.monotonic(), 0.001)

    def check(self, activity: str) -> None:
        if time.monotonic() >= self._end:
            raise DownloadError(f"The time limit of {self._seconds:g} s ran out while {activity}.")


def download_once(
    dataset: IdxSet | CifarSet,
    root: Path,
    mirror: str | None,
    timeout_s: float,
    is_there: Callable[[], bool],
) -> None:
    """Fetch the set into torchvision's layout, unless another process gets there first."""
    if mirror and not mirror.lower().startswith(("http://", "https://", "file://")):
        raise UserError(
            f"data.mirror={mirror} is not a URL.\n"
            "Start it with https://, http:// or file://. For a folder of files, set data.root."
        )
    deadline = _Deadline(timeout_s)
    prefix = f".anyrank-{dataset.name}"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with _turn(root / f"{prefix}.lock", root / f"{prefix}.failed", mirror, deadline):
            if is_there():
                return
            # Under the lock, any scratch folder was left by a download that was killed.
            for stale in root.glob(f"{prefix}.partial-*"):
                shutil.rmtree(stale, ignore_errors=True)
            with tempfile.TemporaryDirectory(
                prefix=f"{prefix}.partial-", dir=root, ignore_cleanup_errors=True
            ) as scratch:
                _download(dataset, root, mirror, Path(scratch), deadline)
    except OSError as error:
        raise DownloadError(f"It cannot be downloaded to there: {error}.") from error


@contextmanager
def _turn(path: Path, note: Path, mirror: str | None, deadline: _Deadline) -> Iterator[None]:
    """Hold the lock. Those who waited share a failure, or N ranks would take N times as long."""
    earlier = _read_note(note)
    lock = FileLock(path)
    if not _acquire(lock, 0):
        log.info("Waiting for another process to download to %s.", path.parent)
        while not _acquire(lock, 1):
            deadline.check(f"waiting for another process's download, which holds {path}")
    try:
        latest = _read_note(note)
        if latest != earlier and latest[1:2] == [redacted(str(mirror))]:
            raise DownloadError(latest[-1])
        yield
    except _NoHostError as error:
        write_text(note, redacted(f"{uuid.uuid4()}\n{mirror}\n{error}"))
        raise
    finally:
        lock.release()


def _acquire(lock: FileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        return False
    return True


def _read_note(note: Path) -> list[str]:
    with suppress(OSError):
        return note.read_text(encoding="utf-8", errors="replace").split("\n", 2)
    return []


def _download(
    dataset: IdxSet | CifarSet, root: Path, mirror: str | None, scratch: Path, deadline: _Deadline
) -> None:
    if isinstance(dataset, IdxSet):
        source = official_source("MNIST" if dataset.name == "mnist" else "FashionMNIST")
        hosts = [mirror] if mirror else list(source.mirrors)
        folder = root / dataset.folders[0]
        for name, md5 in source.resources:
            if not (folder / name).exists():
                _publish(_fetch_from_any(hosts, name, md5, scratch, deadline), folder)
    else:
        source = official_source(dataset.name.upper())
        hosts = [mirror or source.url.rpartition("/")[0]]
        archive = _fetch_from_any(hosts, source.filename, source.tgz_md5, scratch, deadline)
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
            tar.extractall(scratch)
        # Samples last: the set must not look complete before torchvision could read it too.
        extracted = (scratch / dataset.python_folder).iterdir()
        for file in sorted(extracted, key=lambda file: file.name in dataset.md5):
            _publish(file, root / dataset.python_folder)


def _publish(file: Path, folder: Path) -> None:
    """Readers take no lock, so a file gets its real name only when it is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / file.name).exists():
        sync(file)
        # The folder may be a link to another file system, where moving is copying.
        arrived = shutil.move(file, folder / f".partial-{file.name}")
        os.replace(arrived, folder / file.name)


def _fetch_from_any(
    hosts: list[str], name: str, md5: str, scratch: Path, deadline: _Deadline
) -> Path:
    """Try the hosts in turn. One that fails is dropped from `hosts`, to spare the next file."""
    faults = []
    while hosts:
        url = f"{hosts[0].rstrip('/')}/{name}"
        log.info("Downloading %s", url)
        path = scratch / name
        fault = _fetch(url, path, md5, deadline)
        if fault is None:
            return path
        faults.append(f"{url} ({fault})")
        del hosts[0]
    raise _NoHostError(f"Downloading failed: {'; '.join(faults)}.")


def _fetch(url: str, path: Path, md5: str, deadline: _Deadline) -> str | None:
    """Return what went wrong, if anything did. torchvision's own download has no time-out."""
    patience = ANSWER_S
    try:
        with urlopen(url, timeout=min(patience, deadline.seconds_left)) as response:
            patience = STALL_S
            with path.open("wb", buffering=0) as file:
                while chunk := _read_within(response, min(patience, deadline.seconds_left)):
                    file.write(chunk)
                    deadline.check(f"downloading {url}")
    except (OSError, HTTPException) as error:
        deadline.check(f"downloading {url}")
        timed_out = isinstance(getattr(error, "reason", error), TimeoutError)
        return f"no answer for {patience:g} s" if timed_out else str(error) or repr(error)
    with path.open("rb") as file:
        actual = hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False))
    return None if actual.hexdigest() == md5 else "its MD5 is not the official one"


def _read_within(response: Any, seconds: float) -> bytes:
    # urllib has one time-out for connecting and reading; a file:// mirror has no socket.
    with suppress(AttributeError):
        response.fp.raw._sock.settimeout(seconds)
    return response.read1(2**20)
