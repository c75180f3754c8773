"""The checkpoint format of docs/formats.md: written whole or not at all, and checksummed."""

import json
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from ...general_util.errors import RunError, UserError
from ...general_util.files import file_sha256, json_sha256, sync
from ...general_util.logger import get_child_logger
from .record import FORMAT_VERSION
from .run_folder import CHECKPOINTS, check_format_version
from .weights import save_tensors

log = get_child_logger("checkpoints")
MANIFEST = "manifest.json"
_FILE_BYTES = 32 * 2**20
_MAX_MANIFEST_BYTES = 256 * 2**20


class DamagedCheckpoint(RunError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def progress(self) -> dict[str, Any]:
        return self.manifest["progress"]

    def parts(self, *, weights: bool) -> Iterator[dict[str, Any]]:
        """The model's entries or all others, a file's worth at a time."""

        def wanted(keys: Iterable[str]) -> list[str]:
            return [key for key in keys if key.startswith("model/") == weights]

        for name in self.manifest["files"]:
            with safe_open(self.path / name, framework="pt") as file:
                yield {key: file.get_tensor(key) for key in wanted(file.keys())}
        yield {key: self.manifest["values"][key] for key in wanted(self.manifest["values"])}


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:09d}"


def saved_steps(run: Path) -> list[int]:
    """Oldest first."""
    names = (path.name for path in (run / CHECKPOINTS).glob("step-*"))
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{9,}", name))


def write_checkpoint(
    run: Path, entries: Iterable[tuple[str, Any]], progress: dict[str, Any]
) -> None:
    final = checkpoint_path(run, progress["step"])
    scratch = final.with_name(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
        manifest = {"format_version": FORMAT_VERSION, "progress": progress}
        manifest |= _write_entries(scratch, entries)
        _write_manifest(scratch / MANIFEST, manifest)
        sync(scratch)
        scratch.rename(final)
        sync(final.parent)
        sync(run)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def update_progress(run: Path, progress: dict[str, Any]) -> None:
    """An evaluation after a resume changes the progress of a step, but not its tensors."""
    folder = checkpoint_path(run, progress["step"])
    manifest = json.loads((folder / MANIFEST).read_bytes())
    del manifest["sha256"]
    _write_manifest(folder / ".partial", {**manifest, "progress": progress})
    (folder / ".partial").replace(folder / MANIFEST)
    sync(folder)


def remove_checkpoint(run: Path, step: int) -> None:
    # Renamed first, so that a kill leaves no half of one.
    doomed = run / CHECKPOINTS / ".removed"
    shutil.rmtree(doomed, ignore_errors=True)
    checkpoint_path(run, step).rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def _write_manifest(path: Path, manifest: dict[str, Any]) -> None:
    path.write_text(json.dumps({**manifest, "sha256": json_sha256(manifest)}, indent=1))
    sync(path)


def _write_entries(folder: Path, entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    files: dict[str, Any] = {}
    values: dict[str, Any] = {}
    waiting: dict[str, Tensor] = {}

    def flush() -> None:
        path = folder / f"tensors-{len(files):05d}.safetensors"
        save_tensors(waiting, path)
        sync(path)
        files[path.name] = {"bytes": path.stat().st_size, "sha256": file_sha256(path)}
        waiting.clear()

    size = 0
    for key, value in entries:
        if isinstance(value, Tensor):
            waiting[key] = value
            if (size := size + value.nbytes) >= _FILE_BYTES:
                flush()
                size = 0
        else:
            try:
                values[key] = json.loads(json.dumps(value))
            except TypeError as error:
                raise RunError(f"cannot save {key}: it is neither a tensor nor JSON.") from error
    if waiting:
        flush()
    return {"files": files, "values": values}


def open_checkpoint(path: Path) -> Checkpoint:
    """Verifies every byte."""
    try:
        if (path / MANIFEST).stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError(f"{MANIFEST} is too large")
        manifest = json.loads((path / MANIFEST).read_bytes())
        if not isinstance(manifest, dict):
            raise ValueError(f"{MANIFEST} holds no object")
        check_format_version(manifest, path / MANIFEST)
        if manifest.pop("sha256", None) != json_sha256(manifest):
            raise ValueError(f"{MANIFEST} does not match its checksum")
        for name, expected in manifest["files"].items():
            if Path(name).name != name or file_sha256(path / name) != expected["sha256"]:
                raise ValueError(f"{name} does not match its checksum")
    except (OSError, ValueError) as error:
        raise DamagedCheckpoint(f"the checkpoint {path} is damaged: {error}.") from error
    return Checkpoint(path, manifest)


def newest_usable(folder: Path, expected_step: int | None) -> Checkpoint | None:
    """None only for a run that never saved one. Changes nothing in the folder."""
    problems = []
    for step in reversed(saved_steps(folder)):
        try:
            checkpoint = open_checkpoint(checkpoint_path(folder, step))
        except DamagedCheckpoint as error:
            problems.append(str(error))
            continue
        if expected_step and step < expected_step and not problems:
            problems.append(f"the checkpoint of step {expected_step} is missing.")
        for problem in problems:
            log.warning(f"{problem} Using the one of step {step}.")
        return checkpoint
    if problems or expected_step:
        raise UserError(
            f"{folder} has no usable checkpoint: {' '.join(problems) or 'they are missing.'}\n"
            "Restore one from a backup, or start again in another run_dir."
        )
    return None


def set_aside_later(folder: Path, step: int) -> None:
    """Whatever lies beyond the checkpoint being resumed is damaged, and in the way."""
    for later in saved_steps(folder):
        if later > step:
            path = checkpoint_path(folder, later)
            path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
