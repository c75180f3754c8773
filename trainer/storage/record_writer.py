"""Writing run.json and config.yaml. Imports no torch, so that a supervisor can record a death."""

import os
import threading
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from ...general_util.errors import UserError
from ...general_util.files import write_json, write_text
from ...general_util.redaction import redacted
from ..config.schema import Node
from ..config.secrets import hidden
from .queued import Queued, remove_queued, write_queued
from .record import Record
from .run_folder import CONFIG, RECORD, RECORD_COPY, open_run


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        raise UserError(
            f"cannot write to the run folder {folder}: {error.strerror}.\nChoose another run_dir."
        ) from error


def record_queued(
    folder: Path, config: Node, slurm_job: str | None = None, cluster: str | None = None
) -> None:
    make_folder(folder)
    with suppress(OSError):  # It is only for show, and the job will explain a full disk.
        write_queued(folder, Queued(hidden(config), slurm_job, cluster))


class RecordWriter:
    """The first failure is final: it may come from another thread, while training goes on."""

    def __init__(self, folder: Path, stored: Record | None = None) -> None:
        self.folder, self.record = folder, stored or Record()
        self._lock = threading.RLock()
        self._has_failed = False

    def write_config(self, config: Node) -> None:
        text = yaml.safe_dump(hidden(config), sort_keys=False, allow_unicode=True)
        write_text(self.folder / CONFIG, text)

    def update(self, **fields: Any) -> None:
        with self._lock:
            if not self._has_failed:
                self.record = replace(self.record, **fields)
                write_json(self.folder / RECORD, asdict(self.record))
                if fields.keys() & {"status", "checkpoint_step"} and self.record.has_started:
                    write_json(self.folder / RECORD_COPY, asdict(self.record))

    def fail(self, message: str, status: str = "failed") -> None:
        with self._lock, suppress(OSError):  # The failure may be a full disk.
            try:
                self.update(status=status, error=redacted(message) if status == "failed" else None)
            finally:
                self._has_failed = True
                remove_queued(self.folder)


def record_death(folder: Path, message: str, config: Node | None = None) -> None:
    """Mark a run failed whose rank 0 could not. With `config`, also one that never started."""
    with suppress(UserError, OSError):
        if (folder / RECORD).exists():
            if (run := open_run(folder)).status == "running":
                RecordWriter(folder, run.stored).fail(message)
        elif config and not (folder / CONFIG).exists():
            make_folder(folder)
            record = RecordWriter(folder)
            record.write_config(config)
            record.fail(message)
