"""Writing run.json and config.yaml. Imports no torch, so that a supervisor can record a death."""

import platform
import shlex
import threading
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from ...general_util.errors import UserError
from ...general_util.files import replacing, write_json, write_text
from ...general_util.redaction import redacted
from ..config.job import Job
from ..config.schema import Node
from ..config.secrets import hidden
from .code import take_snapshot
from .modules import ImportedModules
from .record import Record
from .run_folder import CONFIG, RECORD, RECORD_COPY, make_folder, remove_queued
from .stored_run import open_run

_PACKAGES = "anyrank torch torchvision numpy hydra-core omegaconf deepspeed fairscale submitit"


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


def describe_attempt(job: Job, number: int, imported: ImportedModules) -> Node:
    """Also writes the user's code and its uncommitted changes into the run folder."""
    modules = imported.so_far()
    snapshot = take_snapshot(job, imported.sources)
    diff_file = f"uncommitted-{number}.diff" if snapshot.diff else None
    if diff_file:
        with replacing(job.folder / diff_file) as scratch:
            scratch.write_bytes(snapshot.diff)
    return {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(job.command),
        "working_dir": job.working_dir,
        "code_sha256": snapshot.sha256,
        "code_dir": snapshot.path.name if snapshot.files else None,
        "modules": modules,
        "definitions": imported.definitions.checksums,
        "git_commit": snapshot.commit,
        "git_diff": diff_file,
        "versions": dict(package_versions()),
    }


@cache
def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
