"""A run folder: the names of its files, its lock, and its mark while queued. Imports no torch."""

import errno
import fcntl
import json
import os
import shlex
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...general_util.distributed.processes import is_alive
from ...general_util.errors import UserError
from ...general_util.files import LEASE_S, is_on_network, write_text
from ...general_util.logger import get_child_logger
from ..config.schema import Node
from ..config.secrets import hidden

log = get_child_logger("storage")
RECORD = "run.json"
RECORD_COPY = ".run-copy.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
WEIGHTS = "model.safetensors"
EMA_WEIGHTS = "ema.safetensors"
STATE = "state.safetensors"
TRAINED_SAMPLES = "trained-samples.safetensors"
CHECKPOINTS = "checkpoints"
LOCK = ".lock"
QUEUED = "queued.json"
RESULTS = (WEIGHTS, EMA_WEIGHTS, STATE, METRICS, CHECKPOINTS)
RESERVED_NAMES = {*RESULTS, RECORD, RECORD_COPY, CONFIG, LOCK, TRAINED_SAMPLES}
"""A run may write these at any time, so they are not free even where they are missing."""
MAX_TEXT_BYTES = 64 * 2**20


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
    if (path / RECORD).is_file():
        return True
    return (path / CONFIG).is_file() and any((path / CHECKPOINTS).glob("step-*/manifest.json"))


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
    try:
        with (folder / LOCK).open() as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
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
        write_text(folder / QUEUED, json.dumps(asdict(queued), default=str) + "\n")


def read_queued(folder: Path) -> Queued | None:
    path = folder / QUEUED
    with suppress(OSError, ValueError, TypeError, RecursionError):
        if path.is_file() and path.stat().st_size <= MAX_TEXT_BYTES:
            queued = Queued(**json.loads(path.read_bytes()))
            is_sound = isinstance(queued.config, dict) and type(queued.pid) is int
            return queued if is_sound and queued.pid > 0 else None
    return None


def remove_queued(folder: Path) -> None:
    with suppress(OSError):
        (folder / QUEUED).unlink()
