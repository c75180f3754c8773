"""Reading a run folder, and claiming it. Imports no torch; docs/formats.md has the format."""

import errno
import fcntl
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...general_util.mounts import LEASE_S, is_on_network
from ..config.limits import MAX_VALUES, TOO_DEEP, load_yaml
from .record import FORMAT_VERSION, Record

log = get_child_logger("storage")
RECORD = "run.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
WEIGHTS = "model.safetensors"
CHECKPOINTS = "checkpoints"
LOCK = ".lock"

_MAX_TEXT_BYTES = 64 * 2**20
_MAX_CONFIG_VALUES = 10 * MAX_VALUES  # Earlier releases stored larger configs.


@dataclass(frozen=True)
class Run:
    """A run folder as it was when opened."""

    path: Path
    stored: Record
    config: dict[str, Any]
    """The content of config.yaml."""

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


def open_run(path: Path) -> Run:
    if not (path / RECORD).is_file():
        raise UserError(f"{path} is not a run folder: it has no {RECORD}.")
    record = _read_mapping(path / RECORD)
    check_format_version(record, path / RECORD)
    try:
        return Run(path, Record.parse(record), _read_mapping(path / CONFIG))
    except ValueError as error:
        raise UserError(f"{path / RECORD} is damaged: {error}.") from error


def check_format_version(content: dict[str, Any], path: Path) -> None:
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this anyrank reads up to version "
            f"{FORMAT_VERSION}.\nUpgrade anyrank."
        )


def read_history(folder: Path) -> list[dict[str, Any]]:
    try:
        lines = (folder / METRICS).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    history = []
    for line in lines:
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(entry, dict) and "step" in entry:
            history.append(entry)
    return history


def _read_mapping(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_TEXT_BYTES:
            raise ValueError(f"it is over {_MAX_TEXT_BYTES // 2**20} MiB")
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
