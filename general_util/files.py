"""Writing files whole or not at all."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

_CHUNK_BYTES = 2**20
_HASHING_THREADS = 8
_listeners: list[Callable[[], None]] = []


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
                shutil.rmtree(folder / entry, ignore_errors=True)
                (folder / entry).unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds."""
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    remove_abandoned(path.parent, path.name)
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
        sync(path.parent)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


@contextmanager
def reporting_progress(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` after each chunk that `file_sha256` reads, from whichever thread."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
            for listener in _listeners:
                listener()
    return digest.hexdigest()


def files_sha256(paths: Iterable[Path]) -> list[str]:
    """Several at a time, since one thread hashes more slowly than a cluster's disks deliver."""
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return list(pool.map(file_sha256, paths))


def json_sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
