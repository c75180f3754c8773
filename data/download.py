"""Downloading a published set through torchvision: once, in limited time, whole or not at all."""

import logging
import os
import shutil
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

from filelock import FileLock, Timeout

from ..general_util.errors import UserError
from ..general_util.files import sync, write_text
from .cifar import CifarSet
from .idx import IdxSet

log = logging.getLogger("anyrank.data")

# A firewall that drops packets looks like a slow host, so a host gets this long to answer.
ANSWER_S = 6.0
# Once it has answered, it may pause for this long.
STALL_S = 60.0

_POLL_S = 0.05


class DownloadError(Exception):
    """Why the files were not fetched, in a sentence. The caller adds what to do instead."""


class _NoHostError(DownloadError):
    """Every host failed, as it would for any other process."""


class _Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds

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
        if latest != earlier and latest[1:2] == [str(mirror)]:
            raise DownloadError(latest[-1])
        yield
    except _NoHostError as error:
        write_text(note, f"{uuid.uuid4()}\n{mirror}\n{error}")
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
    from torchvision import datasets

    if isinstance(dataset, IdxSet):
        source = datasets.MNIST if dataset.name == "mnist" else datasets.FashionMNIST
        hosts = [mirror] if mirror else list(source.mirrors)
        folder = root / dataset.folders[0]
        for name, md5 in source.resources:
            if not (folder / name).exists():
                _publish(_fetch_from_any(hosts, name, md5, scratch, deadline), folder)
    else:
        source = datasets.CIFAR10 if dataset.name == "cifar10" else datasets.CIFAR100
        hosts = [mirror or source.url.rpartition("/")[0]]
        archive = _fetch_from_any(hosts, source.filename, source.tgz_md5, scratch, deadline)
        datasets.utils.extract_archive(archive, scratch)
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
        # A folder for each attempt: an abandoned one may still be writing.
        path = Path(tempfile.mkdtemp(dir=scratch)) / name
        fault = _fetch(url, path, md5, deadline)
        if fault is None:
            return path
        faults.append(f"{url} ({fault})")
        del hosts[0]
    raise _NoHostError(f"Downloading failed: {'; '.join(faults)}.")


def _fetch(url: str, path: Path, md5: str, deadline: _Deadline) -> str | None:
    """Return what went wrong, if anything did.

    torchvision has no time-out, and a socket's would cover neither name lookup nor a trickle.
    So the transfer runs in a thread, and this one watches the file grow.
    """
    transfer = _Transfer(url, path, md5)
    transfer.start()
    size, changed = None, time.monotonic()
    try:
        while transfer.is_alive():
            deadline.check(f"downloading {url}")
            latest = path.stat().st_size if path.exists() else None
            if latest != size:
                size, changed = latest, time.monotonic()
            patience = ANSWER_S if size is None else STALL_S
            if time.monotonic() - changed > patience:
                return f"no answer for {patience:g} s"
            transfer.join(_POLL_S)
    finally:
        transfer.abandoned = True
    return transfer.fault


class _Transfer(threading.Thread):
    """A daemon, so that a silent host cannot keep the process from ending."""

    def __init__(self, url: str, path: Path, md5: str) -> None:
        super().__init__(name="anyrank-download", daemon=True)
        self.url, self.path, self.md5 = url, path, md5
        self.fault: str | None = None
        self.abandoned = False

    def run(self) -> None:
        from torchvision.datasets.utils import download_url

        sys.setprofile(self._stop_if_abandoned)
        try:
            download_url(self.url, self.path.parent, self.path.name, self.md5)
        except RuntimeError as error:
            corrupt = self.path.exists()
            self.fault = "its MD5 is not the official one" if corrupt else str(error)
        except Exception as error:
            self.fault = str(error).strip() or type(error).__name__

    def _stop_if_abandoned(self, frame: FrameType, event: str, argument: object) -> None:
        # A thread cannot be killed, but its profile hook can raise. Only on entering a
        # socket's read, where torchvision's progress bar holds no lock.
        if self.abandoned and event == "call" and frame.f_code.co_name == "readinto":
            raise DownloadError("abandoned")
