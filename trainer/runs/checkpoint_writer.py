"""Writing a checkpoint whole or not at all, maybe on a thread, and removing old ones."""

import hashlib
import itertools
import json
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from safetensors.torch import save
from torch import Tensor

from ...general_util.files import file_sha256, json_sha256, replacing, sync
from ...general_util.tensors import is_sparse
from .checkpoint import FROZEN, MANIFEST, NESTED, Checkpoint, checkpoint_path
from .record import FORMAT_VERSION
from .run_folder import CHECKPOINTS
from .weights import encode, save_tensors, standalone

_FILE_BYTES = 32 * 2**20
# By the controller of each cgroup version: the file of the limit, and what cannot be evicted.
_CGROUPS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


@dataclass(frozen=True)
class Draft:
    """An unfinished checkpoint. One rank begins and commits it, and any may write its files."""

    run: Path
    progress: dict[str, Any]
    folder: Path
    prefix: str

    @classmethod
    def begin(cls, run: Path, progress: dict[str, Any]) -> "Draft":
        final, mark = checkpoint_path(run, progress["step"]), uuid.uuid4().hex[:8]
        final.parent.mkdir(exist_ok=True)
        for abandoned in final.parent.glob(".partial*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # Over NFS, a name that was used before could still lead other nodes to the renamed folder.
        folder = final.with_name(f".partial-{mark}")
        folder.mkdir()
        # An evaluation after a resume rewrites its step, whose files must last until it is done.
        return cls(run, progress, folder, f"tensors-{mark}" if final.exists() else "tensors")

    def write(
        self, entries: Iterable[tuple[str, Any]], frozen: Container[str], rank: int = 0
    ) -> dict[str, Any]:
        """Returns this rank's part of the manifest. Only rank 0 may have nested state.

        The entries named in `frozen` go into files that all of the run's checkpoints share.
        """
        prefix = f"{self.prefix}-rank{rank}" if rank else self.prefix
        names = (f"{prefix}-{number:05d}.safetensors" for number in itertools.count())
        nested_keys = (f"{NESTED}{number}" for number in itertools.count())
        files = _Files(lambda tensors: _write_file(tensors, self.folder / next(names)))
        shared = _Files(lambda tensors: _write_frozen(tensors, self.folder.parent / FROZEN))
        values = {}
        for key, value in entries:
            if isinstance(value, Tensor) and not is_sparse(value):
                (shared if key in frozen else files).add(key, value)
            else:
                values[key] = encode(value, key, lambda part: files.add(next(nested_keys), part))
        return {"files": files.flush(), "frozen_files": shared.flush(), "values": values}

    def commit(self, parts: list[dict[str, Any]], **notes: Any) -> None:
        """`notes` go into the manifest as they are."""
        final = checkpoint_path(self.run, self.progress["step"])
        manifest = {"format_version": FORMAT_VERSION, "progress": self.progress, **notes}
        for key in parts[0]:
            manifest[key] = {name: entry for part in parts for name, entry in part[key].items()}
        for path in Checkpoint(self.folder, manifest).files:
            path.stat()  # Another rank's file has to be here, and not just on its own disk.
        text = json.dumps({**manifest, "sha256": json_sha256(manifest)}, indent=1)
        (self.folder / MANIFEST).write_text(text)
        sync(self.folder / MANIFEST)
        sync(self.folder)
        if final.exists():
            _replace_content(final, self.folder)
        else:
            self.folder.rename(final)
        sync(final.parent)
        sync(self.run)

    def close(self) -> None:
        """Removes whatever was not committed."""
        shutil.rmtree(self.folder, ignore_errors=True)


def _replace_content(folder: Path, new: Path) -> None:
    """The manifest goes last, so a kill leaves either the old checkpoint or the new."""
    names = sorted(os.listdir(new), key=lambda name: name == MANIFEST)
    for name in names:
        (new / name).replace(folder / name)
        sync(folder)
    for stale in set(os.listdir(folder)) - set(names):
        (folder / stale).unlink()


class _Files:
    """Collects tensors, and writes them whenever they fill a file."""

    def __init__(self, write: Callable[[dict[str, Tensor]], tuple[Path, str]]) -> None:
        self._write, self._listing = write, dict[str, Any]()
        self._waiting, self._bytes = dict[str, Tensor](), 0

    def add(self, key: str, tensor: Tensor) -> str:
        self._waiting[key] = tensor
        self._bytes += tensor.nbytes
        if self._bytes >= _FILE_BYTES:
            self.flush()
        return key

    def flush(self) -> dict[str, Any]:
        """Returns the manifest's listing of all files so far."""
        if self._waiting:
            path, checksum = self._write(self._waiting)
            self._listing[path.name] = {"bytes": path.stat().st_size, "sha256": checksum}
        self._waiting, self._bytes = {}, 0
        return self._listing


def _write_file(tensors: dict[str, Tensor], path: Path) -> tuple[Path, str]:
    save_tensors(tensors, path)
    sync(path)
    return path, file_sha256(path)


def _write_frozen(tensors: dict[str, Tensor], folder: Path) -> tuple[Path, str]:
    """Named by content, since weights without gradients can still change, as a teacher's do."""
    content = save(standalone(tensors), metadata={"format": "pt"})
    checksum = hashlib.sha256(content).hexdigest()
    path = folder / f"{checksum[:24]}.safetensors"
    if not path.exists() or file_sha256(path) != checksum:
        folder.mkdir(exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(content)
    return path, checksum


def remove_checkpoints(run: Path, steps: Iterable[int]) -> None:
    """Also removes the frozen weights that no checkpoint uses any more."""
    doomed = run / CHECKPOINTS / ".removed"
    for step in steps:
        # Renamed first, so that a kill leaves no half of one.
        shutil.rmtree(doomed, ignore_errors=True)
        checkpoint_path(run, step).rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)
    with suppress(OSError, ValueError, AttributeError):  # If in doubt, all stay.
        unused = {path.name for path in (run / CHECKPOINTS / FROZEN).glob("*")}
        for manifest in (run / CHECKPOINTS).glob(f"*/{MANIFEST}") if unused else ():
            unused -= set(json.loads(manifest.read_bytes()).get("frozen_files", ()))
        for name in unused:
            (run / CHECKPOINTS / FROZEN / name).unlink()


class BackgroundWrite(threading.Thread):
    """Writes while training goes on. `finish` raises what went wrong."""

    def __init__(self, write: Callable[[], None]) -> None:
        super().__init__(name="anyrank-checkpoint", daemon=True)
        self._writes, self._error = [write], list[BaseException]()
        self.start()

    def run(self) -> None:
        try:
            self._writes.pop()()  # Popped, so that the snapshot is freed once it is written.
        except BaseException as error:
            self._error.append(error)

    def finish(self) -> None:
        self.join()
        if self._error:
            raise self._error.pop()


def _wait_for_writes() -> None:
    for thread in threading.enumerate():
        if isinstance(thread, BackgroundWrite) and thread is not threading.current_thread():
            thread.join()


# A forked loader would keep the snapshot for its whole life, and any lock that the thread held.
os.register_at_fork(before=_wait_for_writes)


def free_memory(root: Path = Path("/")) -> int:
    """In bytes, within the limits of a SLURM job or a container."""
    free, lines = psutil.virtual_memory().available, []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in _CGROUPS:
            continue
        limit, kinds = _CGROUPS[controller]
        innermost = Path(path.lstrip("/"))
        for group in (innermost, *innermost.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError):  # Without a limit, the file says "max".
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = sum(int(usage.get(kind, 0)) for kind in kinds)
                free = min(free, int((folder / limit).read_text()) - used)
    return max(free, 0)
