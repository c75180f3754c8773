"""Opening a run folder: its record, config, attempts and code, in today's form. No torch."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

from ...general_util.errors import UserError
from ...general_util.files import file_sha256
from ...general_util.logger import get_child_logger
from ..config.limits import MAX_VALUES, TOO_DEEP, load_yaml
from ..config.schema import Node
from .checkpoint import MANIFEST, DamagedCheckpoint, checkpoint_path, open_checkpoint, saved_steps
from .migrate import migrate, needs_migration
from .modules import Modules, checksums, file_in, reachable
from .project import Snapshot, open_snapshot
from .record import NewerFormat, Record, check_format_version
from .run_folder import (
    CONFIG,
    MAX_TEXT_BYTES,
    RECORD,
    RECORD_COPY,
    WEIGHTS,
    holds_run,
    read_history,
)

log = get_child_logger("storage")
_warn_once = cache(log.warning)
_MAX_CONFIG_VALUES = 10 * MAX_VALUES  # A stored config may be larger than a new one may.


@dataclass(frozen=True)
class StoredRun:
    """A run folder as it was when opened."""

    path: Path
    stored: Record
    config: dict[str, Any]
    """The content of config.yaml."""
    is_recovered: bool = False
    """Whether run.json is damaged, so that `stored` was put together from the other files."""

    @cached_property
    def record(self) -> dict[str, Any]:
        """The content of run.json."""
        return asdict(self.stored)

    @property
    def status(self) -> str:
        return self.stored.status

    @property
    def metrics(self) -> dict[str, float]:
        """The last evaluation."""
        return self.stored.metrics

    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl. One that a kill tore is left out."""
        return read_history(self.path)

    def attempts_before(self, step: int) -> list[Node]:
        """The attempts that trained the steps up to `step`, and at least the first."""
        attempts = self.stored.attempts
        return [each for each in attempts if each.get("start_step", 0) < step] or attempts[:1]

    def attempt(self, step: int | None = None) -> Node:
        """The attempt that trained `step`, or else the last.

        A later attempt repeats the steps that a killed one had done since its last checkpoint.
        """
        attempts = self.stored.attempts if step is None else self.attempts_before(step)
        return attempts[-1] if attempts else {}

    def snapshot(self, step: int | None = None) -> Snapshot | None:
        """That attempt's code. None if it was not kept."""
        if "code_sha256" not in (attempt := self.attempt(step)):
            return None
        if not (name := attempt.get("code_dir")):
            return Snapshot(self.path, [], [], [])
        with suppress(UserError):
            return open_snapshot(self.path / os.path.basename(name))
        return None

    def modules(self, step: int | None = None) -> Modules:
        """The user's modules that it imported. If they are not recorded, its snapshot tells."""
        if isinstance(recorded := self.attempt(step).get("modules"), dict):
            return recorded
        folders = snapshot.copied_import_paths if (snapshot := self.snapshot(step)) else []
        return checksums(reachable(self.config, partial(file_in, folders))[0])

    def is_intact(self, name: str) -> bool:
        """For a file of final weights. Without a checksum, its header still shows a truncation."""
        with suppress(OSError, SafetensorError):
            if name in self.stored.checksums:
                return file_sha256(self.path / name) == self.stored.checksums[name]
            with safe_open(self.path / name, framework="numpy"):
                return True
        return False


def checksums_of_code(attempt: Node) -> dict[str, str]:
    """Of the user's modules that an attempt recorded, and of a notebook's definitions."""
    parts = (attempt.get("modules"), attempt.get("definitions"))
    return {name: part[name] for part in parts if isinstance(part, dict) for name in part}


def open_run(path: Path) -> StoredRun:
    if not holds_run(path):
        raise UserError(f"{path} is not a run folder: it has no {RECORD}.")
    try:
        (record, content), is_recovered = _read_record(path / RECORD), False
    except UserError as error:
        if isinstance(error, NewerFormat) or not (recovered := _recover_record(path)):
            raise
        _warn_once(f"{error} It is rebuilt from the checkpoints; anyrank resume writes it again.")
        (record, content), is_recovered = recovered, True
    config = _read_mapping(path / CONFIG)
    migrate(record, config, content)
    return StoredRun(path, record, config, is_recovered)


def find_run(path: Path) -> StoredRun | None:
    """None if the folder holds no run that can be read."""
    with suppress(UserError):
        return open_run(path)
    return None


def read_record(folder: Path) -> Record:
    """Much quicker than `open_run`, since it mostly need not parse the config."""
    if not (folder / RECORD).is_file():
        raise UserError(f"{folder} is not a run folder: it has no {RECORD}.")
    record, content = _read_record(folder / RECORD)
    if needs_migration(record) and (folder / CONFIG).is_file():
        migrate(record, _read_mapping(folder / CONFIG), content)
    return record


def _read_record(path: Path) -> tuple[Record, Node]:
    """The record, and all that its file holds."""
    content = _read_mapping(path)
    check_format_version(content, path)
    try:
        return Record.parse(content), content
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error


def _recover_record(folder: Path) -> tuple[Record, Node] | None:
    """From its copy, or else from the newest checkpoint, which does not know the data."""
    with suppress(UserError):
        return _read_record(folder / RECORD_COPY)
    for step in reversed(saved_steps(folder)):
        with suppress(UserError, DamagedCheckpoint):
            path = checkpoint_path(folder, step)
            manifest = open_checkpoint(path, verifies_tensors=False).manifest
            known = ("step", "metrics", "best_step", "best_value", "stale_evaluations")
            weights, saved_at = folder / WEIGHTS, (path / MANIFEST).stat().st_mtime
            is_final = weights.exists() and weights.stat().st_mtime >= saved_at
            return Record(
                format_version=manifest["format_version"],
                status="finished" if is_final else "interrupted",
                choices=manifest.get("choices", {}),
                data={},
                **{key: manifest["progress"][key] for key in known},
            ), {}
    return None


def _read_mapping(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ValueError(f"it is over {MAX_TEXT_BYTES // 2**20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        is_json = path.suffix == ".json"
        content = json.loads(text) if is_json else load_yaml(text, max_values=_MAX_CONFIG_VALUES)
    except RecursionError:
        raise UserError(f"cannot read {path}: {TOO_DEEP}.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"cannot read {path}: it holds no mapping.")
    return content
