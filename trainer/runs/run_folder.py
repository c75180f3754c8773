"""A run folder: the names of its files, the content of run.json, its lock, and queued.json.

Imports no torch, so that a supervisor can read a run and record its death.
"""

import errno
import fcntl
import json
import math
import os
import shlex
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any

import yaml

from ...general_util import UserError, log, redacted, write_json, write_text
from ...general_util.distributed.processes import is_alive
from ...general_util.files import LEASE_S, is_on_network
from ..config import Node
from ..config.limits import MAX_VALUES, TOO_DEEP, load_yaml
from ..config.secrets import hidden

FORMAT_VERSION = 4
RECORD = "run.json"
RECORD_COPY = ".run-copy.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
WEIGHTS = "model.safetensors"
EMA_WEIGHTS = "ema.safetensors"
STATE = "state.safetensors"
TRAINED_SAMPLES = "trained-samples.safetensors"
CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"
FROZEN = "frozen"
"""The folder in checkpoints/ that holds the frozen weights of them all."""
LOCK = ".lock"
MIRROR = ".mirror"
QUEUED = "queued.json"
RESULTS = (WEIGHTS, EMA_WEIGHTS, STATE, METRICS, CHECKPOINTS)
RESERVED_NAMES = {*RESULTS, RECORD, RECORD_COPY, CONFIG, LOCK, TRAINED_SAMPLES}
"""A run may write these at any time, so they are not free even where they are missing."""
_STATUSES = ("running", "interrupted", "pruned", "finished", "failed")


class NewerFormat(UserError):
    """It is no damage, so no copy or earlier checkpoint may stand in."""


def read_mapping(path: Path, max_bytes: int = 64 * 2**20) -> Node:
    """A run's JSON or YAML file. Whatever is wrong with it raises a UserError."""
    try:
        if path.stat().st_size > max_bytes:
            raise ValueError(f"it is over {max_bytes // 2**20} MiB")
        text, is_json = path.read_text(encoding="utf-8-sig"), path.suffix == ".json"
        # A stored config may be larger than a new one may.
        content = json.loads(text) if is_json else load_yaml(text, max_values=10 * MAX_VALUES)
        if not isinstance(content, dict):
            raise ValueError("it holds no mapping.")
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        cause = f"{TOO_DEEP}." if isinstance(error, RecursionError) else error
        raise UserError(f"cannot read {path}: {cause}") from error
    version = content.get("format_version") if is_json else None
    if type(version) is int and version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this anyrank reads up to version "
            f"{FORMAT_VERSION}.\nUpgrade anyrank."
        )
    return content


@dataclass
class Record:
    """The content of run.json. docs/reference/formats.md explains each key."""

    format_version: int = FORMAT_VERSION
    status: str = "running"
    step: int = 0
    epoch: int = 0
    world_size: int | None = None
    engine: str | None = None
    parameters: int | None = None
    metrics: dict = field(default_factory=dict)
    baseline: dict = field(default_factory=dict)
    error: str | None = None
    attempts: list = field(default_factory=list)
    steps_per_epoch: int = 0
    total_steps: int = 0
    checkpoint_step: int | None = None
    optimized_metric: str | None = None
    optimized_mode: str | None = None
    best_step: int | None = None
    final_step: int | None = None
    best_value: float | int | None = None
    stale_evaluations: int = 0
    stopped_early: bool = False
    stopped_by_callback: bool = False
    out_of_time: bool = False
    sweep_keys: list = field(default_factory=list)
    rungs: list = field(default_factory=list)
    choices: dict = field(default_factory=dict)
    data: dict | None = None
    checksums: dict = field(default_factory=dict)
    parent: dict | None = None
    files: dict = field(default_factory=dict)

    @property
    def has_started(self) -> bool:
        """A run that failed before its first step holds nothing, and binds no later attempt."""
        return self.data is not None

    def seconds_left(self, max_minutes: float | None) -> float:
        """Of trainer.max_minutes, towards which all attempts count."""
        spent = sum(attempt.get("seconds", 0) for attempt in self.attempts)
        return 60 * (max_minutes or math.inf) - spent

    def steps_kept_with(self, progress: Node) -> set[int]:
        """With a checkpoint: the best by then, and the one that a fork's steps are rebuilt from."""
        return set(filter(None, [progress["best_step"], (self.parent or {}).get("step")]))

    def rung_at(self, step: int) -> dict[str, Any] | None:
        return next((rung for rung in self.rungs if rung["step"] == step), None)

    @property
    def is_paused(self) -> bool:
        """At a rung of successive halving."""
        return self.status == "interrupted" and self.rung_at(self.step) is not None

    @classmethod
    def read(cls, path: Path) -> "Record":
        """Refuses content that anyrank cannot have written."""
        content = read_mapping(path)
        types: dict[str, Any] = {key.name: key.type for key in fields(cls) if key.name in content}
        if content.get("status") not in _STATUSES or "metrics" not in content:
            cause = "it lacks a status or metrics"
        elif wrong := [name for name in types if not isinstance(content[name], types[name])]:
            cause = f"{wrong[0]} has the wrong type"
        elif wrong := [k for k, v in content["metrics"].items() if not isinstance(v or 0, Real)]:
            cause = f"the metric {wrong[0]} is not a number"
        else:
            return cls(**{name: content[name] for name in types})
        raise UserError(f"{path} is damaged: {cause}.")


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


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        raise UserError(
            f"cannot write to the run folder {folder}: {error.strerror}.\nChoose another run_dir."
        ) from error


def holds_run(path: Path) -> bool:
    """Also one that has lost its run.json."""
    checkpoints = (path / CHECKPOINTS).glob(f"step-*/{MANIFEST}")
    return (path / RECORD).is_file() or ((path / CONFIG).is_file() and any(checkpoints))


def resume_command(folder: Path) -> str:
    return shlex.join(["anyrank", "resume", str(folder)])


def read_history(folder: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl. One that a kill tore is left out."""
    history, path = [], folder / METRICS
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, RecursionError):
            if isinstance(entry := json.loads(line), dict) and "step" in entry:
                history.append(entry)
    return history


def logged_losses(folder: Path) -> dict[int, float]:
    """The finite training losses, by step."""
    lines = read_history(folder)
    return {line["step"]: loss for line in lines if (loss := line.get("train/loss")) is not None}


@contextmanager
def claim(folder: Path, patience_s: float = 3.0) -> Iterator[None]:
    """Hold the folder for one live run.

    A POSIX lock ends with its process, however that dies, and forked loader workers do not
    inherit it. The patience covers a run that is just exiting, and a passing `is_claimed`.
    A file server keeps a dead node's lock until its lease ends, so there the wait is longer.
    """
    deadline, may_be_leased = time.monotonic() + patience_s, True
    with (folder / LOCK).open("a") as file:
        while not _try_lock(file.fileno(), fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                if not (may_be_leased and is_on_network(folder)):
                    raise UserError(
                        f"another run is using {folder}.\nStop it first, or choose another run_dir."
                    )
                log.info(f"{folder} is locked. Waiting {LEASE_S} s, in case a dead node holds it.")
                deadline, may_be_leased = time.monotonic() + LEASE_S, False
            time.sleep(0.1)
        yield


def is_claimed(folder: Path) -> bool:
    """Whether another process is running in the folder. Never call it while holding the claim."""
    with suppress(OSError), (folder / LOCK).open() as file:
        return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.lockf(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error is a file system without locks, where running unguarded beats not running.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


@dataclass(frozen=True)
class Queued:
    """The content of queued.json, which is there while a job waits for its sweep or for SLURM."""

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


def record_queued(
    folder: Path, config: Node, slurm_job: str | None = None, cluster: str | None = None
) -> None:
    make_folder(folder)
    queued = Queued(hidden(config), slurm_job, cluster)
    with suppress(OSError):  # It is only for show, and the job will explain a full disk.
        scratch = folder / f".partial-{os.getpid()}-{QUEUED}"  # Syncing would slow a large sweep.
        scratch.write_text(json.dumps(asdict(queued), default=str) + "\n")
        scratch.replace(folder / QUEUED)


def read_queued(folder: Path) -> Queued | None:
    with suppress(OSError, UserError, TypeError):
        if (folder / QUEUED).is_file():
            queued = Queued(**read_mapping(folder / QUEUED))
            is_sound = isinstance(queued.config, dict) and type(queued.pid) is int
            return queued if is_sound and queued.pid > 0 else None
    return None


def remove_queued(folder: Path) -> None:
    with suppress(OSError):
        (folder / QUEUED).unlink()
