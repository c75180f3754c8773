"""Files: writing them whole or not at all, their checksums, and where they lie."""

import ctypes
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil

from .patches import replaced

_CHUNK_BYTES = 2**20
_hashing = SimpleNamespace(listener=lambda: None)
_CLOSE_ON_EXEC = 1
_NETWORK_TYPES = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs")
LEASE_S = 120
"""NFS keeps a dead client's locks for a lease, by default 90 seconds."""


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network file systems cannot sync a folder.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def remove_abandoned(folder: Path, name: str | None = None) -> None:
    """Remove the scratch files, of one name or of any, whose processes were killed."""
    with suppress(OSError):
        for entry in os.listdir(folder):
            match = entry.startswith(".partial-") and re.fullmatch(r".partial-(\d+)-(.+)", entry)
            if match and name in (None, match[2]) and not psutil.pid_exists(int(match[1])):
                _remove(folder / entry)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, for a file or a folder, that becomes `path` if the block succeeds."""
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    remove_abandoned(path.parent, path.name)
    try:
        yield scratch
        for written in (*filter(Path.is_file, scratch.rglob("*")), scratch):
            sync(written)
        scratch.replace(path)
        sync(path.parent)
    finally:
        _remove(scratch)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def reporting_progress(listener: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `listener` after each chunk that `file_sha256` reads, from whichever thread."""
    return replaced(_hashing, "listener", listener)


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
            _hashing.listener()
    return digest.hexdigest()


def json_sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def cache_folder(name: str) -> Path:
    return Path(os.path.expanduser(os.getenv("XDG_CACHE_HOME") or "~/.cache"), "anyrank", name)


def with_urls(text: str) -> str:
    """With the URL in place of each path that `fetch` has made of one in the cache."""
    copy = re.escape(str(cache_folder("fetched"))) + r"/([a-z][a-z\d]+)[^/]*/"
    return re.sub(copy, lambda path: "file:///" if path[1] == "file" else f"{path[1]}://", text)


def is_on_network(path: Path) -> bool:
    # Of two mounts at one place, such as an automounter's and the real one, the later counts.
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    kind = next((types[place] for place in (path, *path.parents) if place in types), "")
    return kind.removeprefix("fuse.").startswith(_NETWORK_TYPES)


def memory_file(name: str) -> int:
    """The descriptor of a new file in memory, which other processes can open through /proc.

    Unlike /dev/shm, containers leave memfd_create unlimited. It is taken from the C library, since
    a Python that was built for an old one, as conda-forge's is, lacks that call.
    """
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create and (descriptor := create(name.encode(), _CLOSE_ON_EXEC)) >= 0:
        return descriptor
    descriptor, path = tempfile.mkstemp(prefix=name)
    os.unlink(path)
    return descriptor
