"""Writing run.json and config.yaml. Imports no torch, so that a supervisor can record a death."""

import json
import os
import platform
import shlex
import socket
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from ...general_util.distributed.processes import is_alive
from ...general_util.errors import UserError
from ...general_util.files import replacing, write_json, write_text
from ...general_util.redaction import redacted
from ..config.job import Job
from ..config.schema import Node
from ..config.secrets import hidden
from . import code, code_files
from .modules import ImportedModules
from .record import Record
from .run_folder import CONFIG, RECORD, RECORD_COPY, open_run

# queued.json, which stands in a job's folder while the job waits for its sweep or for SLURM.


QUEUED = "queued.json"
_MAX_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Queued:
    config: dict[str, Any]
    slurm_job: str | None = None
    cluster: str | None = None
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    """With `host`, the sweep that will start the job, unless SLURM will."""

    @property
    def has_lost_its_sweep(self) -> bool:
        """Nothing is known of a process on another machine."""
        return not self.slurm_job and self.host == socket.gethostname() and not is_alive(self.pid)


def write_queued(folder: Path, queued: Queued) -> None:
    write_text(folder / QUEUED, json.dumps(asdict(queued), default=str) + "\n")


def read_queued(folder: Path) -> Queued | None:
    path = folder / QUEUED
    with suppress(OSError, ValueError, TypeError, RecursionError):
        if path.is_file() and path.stat().st_size <= _MAX_BYTES:
            queued = Queued(**json.loads(path.read_bytes()))
            is_sound = isinstance(queued.config, dict) and type(queued.pid) is int
            return queued if is_sound and queued.pid > 0 else None
    return None


def remove_queued(folder: Path) -> None:
    with suppress(OSError):
        (folder / QUEUED).unlink()


# What a run records of the code and the machines that ran it.


_PACKAGES = "anyrank torch torchvision numpy hydra-core omegaconf deepspeed fairscale submitit"
_GIT_STATE = ".git-state"
"""In a snapshot: a line with the commit, then the uncommitted changes."""


def describe_attempt(job: Job, number: int, imported: ImportedModules) -> Node:
    """Also writes the user's code and its uncommitted changes into the run folder."""
    modules = imported.so_far()
    snapshot = keep_code(job, imported.sources)
    # What the repository holds by now says nothing about a job that runs from a snapshot.
    in_use = code.snapshot_in_use(job)
    commit, diff = (
        _kept_git_state(in_use) if in_use else code_files.state(job.working_dir, snapshot.configs)
    )
    _keep_git_state(snapshot, commit, diff)
    diff_file = f"uncommitted-{number}.diff" if diff else None
    if diff_file:
        with replacing(job.folder / diff_file) as scratch:
            scratch.write_bytes(diff)
    return {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(job.command),
        "working_dir": job.working_dir,
        "code_sha256": snapshot.sha256,
        "code_dir": snapshot.path.name if snapshot.files else None,
        "modules": modules,
        "definitions": imported.definitions.checksums,
        "git_commit": commit,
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


def keep_code(job: Job, imported: dict[Path, bytes]) -> code.Snapshot:
    earlier = None
    with suppress(UserError):
        earlier = code.snapshot_of(open_run(job.folder))
    return code.take_snapshot(job, earlier, imported)


def frozen(job: Job) -> Job:
    """The job with its code as it is now, for running later."""
    return job if code.snapshot_in_use(job) else code.with_snapshot(job, freeze_code(job))


def freeze_code(job: Job) -> code.Snapshot:
    snapshot = keep_code(job, {})
    _keep_git_state(snapshot, *code_files.state(job.working_dir, snapshot.configs))
    return snapshot


def _keep_git_state(snapshot: code.Snapshot, commit: str | None, diff: bytes) -> None:
    if snapshot.files and commit:
        with replacing(snapshot.path / _GIT_STATE) as scratch:
            scratch.write_bytes(f"{commit}\n".encode() + diff)


def _kept_git_state(snapshot: code.Snapshot) -> tuple[str | None, bytes]:
    with suppress(OSError):
        commit, _, diff = (snapshot.path / _GIT_STATE).read_bytes().partition(b"\n")
        return commit.decode(errors="replace"), diff
    return None, b""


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
