"""Opening a run folder: its record, config, attempts and code, in today's form. No torch."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ...general_util import UserError, file_sha256, log
from ..config import Node
from . import run_folder
from .checkpoint import DamagedCheckpoint, checkpoint_path, open_checkpoint, saved_steps
from .migrate import migrate, needs_migration
from .project import Snapshot, snapshot_of
from .run_folder import CONFIG, MANIFEST, RECORD, WEIGHTS, Record, RecordWriter, read_mapping

_warn_once = cache(log.warning)


@dataclass(frozen=True)
class StoredRun:
    """A run folder as it was when opened."""

    path: Path
    stored: Record
    config: Node
    """The content of config.yaml."""
    is_recovered: bool = False
    """Whether run.json is damaged, so that `stored` was put together from the other files."""

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    def record(self) -> Node:
        """The content of run.json."""
        return asdict(self.stored)

    @property
    def status(self) -> str:
        return self.stored.status

    @property
    def metrics(self) -> dict[str, float]:
        """The last evaluation."""
        return self.stored.metrics

    def history(self) -> list[Node]:
        """The lines of metrics.jsonl. One that a kill tore is left out."""
        return run_folder.read_history(self.path)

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
        return snapshot_of(self.path, self.attempt(step))

    def is_intact(self, name: str) -> bool:
        """For a file of final weights. Without a checksum, its header still shows a truncation."""
        with suppress(OSError, SafetensorError):
            if name in self.stored.checksums:
                return file_sha256(self.path / name) == self.stored.checksums[name]
            with safe_open(self.path / name, framework="numpy"):
                return True
        return False


def checksums_of_code(attempt: Node, only: str | None = None) -> dict[str, str]:
    """Of the user's "modules" that an attempt recorded, and of a notebook's "definitions"."""
    parts = [attempt.get(key) for key in ("modules", "definitions") if only in (None, key)]
    return {name: part[name] for part in parts if isinstance(part, dict) for name in part}


def open_run(path: Path) -> StoredRun:
    if not run_folder.holds_run(path):
        advice = "Is it a sweep's? Name one of the runs in it."
        raise UserError(f"{path} is not a run folder: it has no {RECORD}.\n{advice}")
    try:
        record, is_recovered = Record.read(path / RECORD), False
    except UserError as error:
        if isinstance(error, run_folder.NewerFormat) or not (recovered := _recover_record(path)):
            raise
        _warn_once(f"{error} It is rebuilt from the checkpoints; anyrank resume writes it again.")
        record, is_recovered = recovered, True
    config = read_mapping(path / CONFIG)
    migrate(path, record, config)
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
    record = Record.read(folder / RECORD)
    if needs_migration(record) and (folder / CONFIG).is_file():
        migrate(folder, record, read_mapping(folder / CONFIG))
    return record


def _recover_record(folder: Path) -> Record | None:
    """From its copy, or else from the newest checkpoint, which does not know the data."""
    with suppress(UserError):
        return Record.read(folder / run_folder.RECORD_COPY)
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
            )
    return None


def record_death(folder: Path, message: str, config: Node | None = None) -> None:
    """Mark a run failed whose rank 0 could not. With `config`, also one that never started."""
    with suppress(UserError, OSError):
        if (folder / RECORD).exists():
            if (run := open_run(folder)).status == "running":
                RecordWriter(folder, run.stored).fail(message)
        elif config and not (folder / CONFIG).exists():
            run_folder.make_folder(folder)
            record = RecordWriter(folder)
            record.write_config(config)
            record.fail(message)
