"""queued.json, which stands in a job's folder while the job waits for its sweep or for SLURM."""

import json
import os
import socket
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...general_util.distributed.processes import is_alive
from ...general_util.files import write_text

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
