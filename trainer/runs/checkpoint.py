"""Finding, verifying and reading the checkpoints that docs/reference/formats.md describes.

Only reading their tensors imports torch.
"""

import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...general_util import RunError, UserError, json_sha256, log
from . import frozen
from .migrate import migrate_progress
from .run_folder import CHECKPOINTS, FROZEN, MANIFEST, NewerFormat, read_mapping

NESTED = "nested/"


class DamagedCheckpoint(RunError):
    """It is missing or fails its checksums, so an earlier one may stand in."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def progress(self) -> dict[str, Any]:
        return self.manifest["progress"]

    @property
    def files(self) -> dict[Path, str]:
        """Each file of tensors, and its SHA-256."""
        places = {"files": self.path, "frozen_files": self.path.parent / FROZEN}
        return {
            folder / Path(name).name: entry["sha256"]  # No name leads out of the folder.
            for key, folder in places.items()
            for name, entry in self.manifest.get(key, {}).items()
        }

    def parts(self, *, weights: bool, only: tuple[str, ...] = ("",)) -> Iterator[dict[str, Any]]:
        """The model's entries or all others, one file's worth at a time. `only` has prefixes."""
        from safetensors.torch import load, load_file

        def is_wanted(key: str) -> bool:
            return key.startswith(only) and key.startswith("model/") == weights

        nested, values = dict[str, Any](), self.manifest["values"]
        for path in self.files:  # They are mapped, so only what is used is read.
            is_whole = not frozen.is_shortened(path)
            found = load_file(path) if is_whole else load(frozen.whole_content(path))
            nested |= {key: found.pop(key) for key in list(found) if key.startswith(NESTED)}
            yield {key: found[key] for key in sorted(filter(is_wanted, found))}
        wanted = filter(is_wanted, values)
        yield {key: decode(values[key], lambda name: nested[name].clone()) for key in wanted}

    def entries(self, *, weights: bool, only: tuple[str, ...] = ("",)) -> Iterator[tuple[str, Any]]:
        for part in self.parts(weights=weights, only=only):
            yield from part.items()


def decode(value: Any, fetch: Callable[[Any], Any]) -> Any:
    """What `weights.encode` was given. `fetch` finds a tensor by what `store` returned."""
    import torch

    match value:
        case list():
            return [decode(item, fetch) for item in value]
        case {"$type": "tensor" | "array" as kind, "content": content}:
            return fetch(content) if kind == "tensor" else fetch(content).numpy()
        case {"$type": "deque", "content": content}:
            return deque(*decode(content, fetch))
        case {"$type": "dict" | "tuple" | "set" as kind, "content": content}:
            return {"dict": dict, "tuple": tuple, "set": set}[kind](decode(content, fetch))
        case {"$type": "sparse" | "coalesced" as kind, "content": content}:
            parts, is_coalesced = decode(content, fetch), kind == "coalesced"
            return torch.sparse_coo_tensor(*parts, check_invariants=True, is_coalesced=is_coalesced)
        case {"$type": kind, "content": content}:
            parts, layout = decode(content, fetch), getattr(torch, kind)
            return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=True)
        case dict():
            return {key: decode(item, fetch) for key, item in value.items()}
    return value


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:09d}"


def saved_steps(run: Path) -> list[int]:
    """Oldest first."""
    names = (path.name for path in (run / CHECKPOINTS).glob("step-*"))
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{9,}", name))


def open_checkpoint(path: Path, *, verifies_tensors: bool = True) -> Checkpoint:
    """Verifies every byte, or else only the manifest."""
    try:
        manifest = read_mapping(path / MANIFEST, max_bytes=256 * 2**20)
        if manifest.pop("sha256", None) != json_sha256(manifest):
            raise ValueError(f"{MANIFEST} does not match its checksum")
        checkpoint = Checkpoint(path, manifest)
        files = checkpoint.files if verifies_tensors else {}
        with ThreadPoolExecutor(8) as pool:  # One thread hashes more slowly than disks deliver.
            for file, checksum in zip(files, pool.map(frozen.checksum_of, files), strict=True):
                if checksum != files[file]:
                    raise ValueError(f"{file.name} does not match its checksum")
    except NewerFormat:
        raise
    except (OSError, ValueError, RecursionError, UserError) as error:
        cause = str(error).removesuffix(".")
        raise DamagedCheckpoint(f"the checkpoint {path} is damaged: {cause}.") from error
    migrate_progress(manifest.get("progress", {}))
    return checkpoint


def newest_usable(folder: Path, expected_step: int | None) -> Checkpoint | None:
    """None only for a run that never saved one. Changes nothing in the folder."""
    steps = saved_steps(folder)
    if expected_step and max(steps, default=0) < expected_step:
        log.warning(f"the checkpoint {checkpoint_path(folder, expected_step)} is missing.")
    for step in reversed(steps):
        try:
            return open_checkpoint(checkpoint_path(folder, step))
        except DamagedCheckpoint as error:
            log.warning(f"{error} It is passed over.")
    if steps or expected_step:
        raise UserError(
            f"{folder} has no usable checkpoint.\nRestore one, or start again in another run_dir."
        )
    return None


def set_aside_later(folder: Path, step: int) -> None:
    """Whatever lies beyond the checkpoint being resumed is damaged, and in the way."""
    for later in saved_steps(folder):
        if later > step:
            path = checkpoint_path(folder, later)
            path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
