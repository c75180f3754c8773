"""The one cache on disk: tokens, decoded pixels, and a frozen body's outputs.

An entry is a folder of flat arrays, named by a checksum of all that decides them. It appears whole
or not at all, and never changes. Whoever uses it holds its files open, and a shared lock on its
summary: deleting it then takes nothing away, and eviction passes it by.
"""

import errno
import fcntl
import json
import os
import re
import shutil
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import psutil
import torch

from ..general_util import json_sha256, log
from ..general_util.files import cache_folder, memory_file
from ..trainer.config import DataSettings

Files = Mapping[str, IO[bytes]]
Fill = Callable[[Files], dict[str, Any] | None]
"""Appends to each array's file, and may return a summary for JSON. A failed one is called again."""
_SUMMARY = "summary.json"
# Nothing else is ever deleted. A name with an ending is that of an entry which is being filled.
_ENTRY_NAME = re.compile(r"[a-z]+-[0-9a-f]{32}(\.[0-9a-f]{32})?")
_STALLED_AFTER_S, _POLL_S = 300, 0.05


def data_homes(root: str | None) -> list[Path]:
    """The folders for downloads and for the cache, in the order of preference."""
    folders = root, os.getenv("ANYRANK_DATA"), cache_folder("")
    return [Path(os.path.expanduser(folder)) for folder in folders if folder]


class Entry:
    def __init__(self, files: Files, types: Mapping[str, str]) -> None:
        self._files, self._types = files, types
        files[_SUMMARY].seek(0)
        sizes, self.summary = json.load(files[_SUMMARY])
        if any(files[name].seek(0, os.SEEK_END) != sizes[name] for name in types):
            raise ValueError("an array is cut short")
        self.arrays = mapped(files, types)

    def tensor(self, name: str) -> torch.Tensor:
        """The flat array, without a copy. It must not be written to."""
        with warnings.catch_warnings(action="ignore"):
            return torch.from_numpy(self.arrays[name])

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's worker maps the files that this process holds, which may have no name."""
        paths = {name: f"/proc/{os.getpid()}/fd/{f.fileno()}" for name, f in self._files.items()}
        return _opened, (paths, self._types)

    def __del__(self) -> None:
        for file in self._files.values():
            file.close()


def mapped(files: Files, types: Mapping[str, str]) -> dict[str, np.ndarray]:
    """What has been written so far. An empty file cannot be mapped."""
    return {
        name: np.asarray(np.memmap(files[name], dtype, "r"))
        if files[name].seek(0, os.SEEK_END)
        else np.zeros(0, dtype)
        for name, dtype in types.items()
    }


class Cache(NamedTuple):
    folders: tuple[Path, ...]
    """A new entry goes into the first that takes it."""
    limit: float
    """In bytes, for each folder. Entries that are in use stay, even beyond it."""

    @classmethod
    def of(cls, data: DataSettings) -> "Cache":
        # Other sources' data.root is the user's own folder of samples.
        homes = data_homes(data.root if data.source.is_text else None)
        return cls(tuple(home / "cache" for home in homes if data.cache_mb), data.cache_mb * 2**20)

    def entry(
        self, kind: str, key: Any, types: Mapping[str, str], fill: Fill, nbytes: int = 0
    ) -> Entry:
        """The arrays of these names and NumPy types, from the cache or else from `fill`.

        `key` holds, as JSON values, the checksums, settings and versions that decide them. `nbytes`
        is their size, if it is known. Without a usable folder, the entry lies in a temporary file,
        or else in memory. OSError says that there is no room there either.
        """
        paths = [folder / f"{kind}-{json_sha256([key, types])[:32]}" for folder in self.folders]
        if found := next(filter(None, (_found(path, types) for path in paths)), None):
            return found
        for path in paths:
            try:
                return self._shared(path, types, fill, nbytes)
            except OSError as error:
                log.warning(
                    f"cannot keep the {kind} in {path.parent}: {error.strerror}. ANYRANK_DATA can "
                    "name another folder."
                )
        with suppress(OSError):
            _require(nbytes, shutil.disk_usage(tempfile.gettempdir()).free)
            return _filled(lambda _: tempfile.TemporaryFile(), types, fill)
        _require(nbytes, psutil.virtual_memory().available // 4)
        return _filled(lambda name: os.fdopen(memory_file(name), "w+b"), types, fill)

    def _shared(self, path: Path, types: Mapping[str, str], fill: Fill, nbytes: int) -> Entry:
        """One process fills it, and the others wait. If two do, they only waste time."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("ab") as lock:
            if not _lock(lock, fcntl.LOCK_EX):
                log.info(f"Waiting for another process to fill {path}")
                _wait_for(lock, path)
            if found := _found(path, types):
                return found
            shutil.rmtree(path, ignore_errors=True)  # If it is there, it is damaged.
            _evict(path.parent, self.limit - nbytes)
            _require(nbytes, shutil.disk_usage(path.parent).free)
            # Process ids would not do for a name: nodes may share the folder.
            (scratch := path.with_suffix(f".{uuid.uuid4().hex}")).mkdir()
            try:
                entry = _filled(lambda name: _held(scratch / name, "w+b"), types, fill)
                with suppress(OSError):  # Another was quicker, or the cache has been deleted.
                    scratch.rename(path)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
                _lock(lock, fcntl.LOCK_UN)  # A worker that `fill` has forked would keep it.
        _evict(path.parent, self.limit)
        return entry


def _require(nbytes: int, free: int) -> None:
    """Half of what is free stays so, for checkpoints."""
    if nbytes > free // 2:
        raise OSError(errno.ENOSPC, f"there is no room for {nbytes / 2**20:,.0f} MiB")


def _lock(file: IO[bytes], kind: int) -> bool:
    """False if another holds it. The system releases a lock whose holder dies."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:  # Some file systems have no locks.
        return not isinstance(error, BlockingIOError)
    return True


def _wait_for(lock: IO[bytes], path: Path) -> None:
    """Until its holder is done, or has written nothing for long, as a suspended job would."""
    written, since = 0, time.monotonic()
    while not _lock(lock, fcntl.LOCK_EX) and time.monotonic() - since < _STALLED_AFTER_S:
        time.sleep(_POLL_S)
        if time.monotonic() - since > _STALLED_AFTER_S / 2:
            with suppress(OSError):  # It has just been renamed.
                size = sum(map(os.path.getsize, path.parent.glob(f"{path.name}.*/*")))
                written, since = size, since if size == written else time.monotonic()


def _held(path: Path, mode: str) -> IO[bytes]:
    _lock(file := path.open(mode), fcntl.LOCK_SH)
    return file


def _opened(paths: Mapping[str, Any], types: Mapping[str, str]) -> Entry:
    return Entry({name: _held(Path(path), "rb") for name, path in paths.items()}, types)


def _found(path: Path, types: Mapping[str, str]) -> Entry | None:
    with suppress(OSError):
        os.utime(path)  # For eviction, it has been used now.
    with suppress(OSError, ValueError, LookupError, TypeError):
        return _opened({name: path / name for name in (_SUMMARY, *types)}, types)
    return None


def _filled(create: Callable[[str], IO[bytes]], types: Mapping[str, str], fill: Fill) -> Entry:
    with ExitStack() as unless_whole:
        files = {name: unless_whole.enter_context(create(name)) for name in (_SUMMARY, *types)}
        summary = fill(files)
        sizes = {name: files[name].seek(0, os.SEEK_END) for name in types}
        files[_SUMMARY].write(json.dumps([sizes, summary]).encode())
        for file in files.values():
            file.flush()
            os.fsync(file)
        unless_whole.pop_all()
    return Entry(files, types)


def _evict(folder: Path, limit: float) -> None:
    """Deletes what killed jobs left, and, beyond the limit, what was used longest ago."""
    with suppress(OSError):  # Another job is changing the folder, and evicts when it is done.
        entries = [path for path in folder.iterdir() if _ENTRY_NAME.fullmatch(path.name)]
        sizes = {path: sum(map(os.path.getsize, path.iterdir())) for path in entries}
        excess = sum(sizes.values()) - limit
        for path in sorted(entries, key=os.path.getmtime):
            with suppress(OSError), (path / _SUMMARY).open("r+b") as summary:
                if (excess > 0 or path.suffix) and _lock(summary, fcntl.LOCK_EX):
                    shutil.rmtree(path)
                    excess -= sizes[path]
                    path.with_name(f"{path.name}.lock").unlink()
