"""Reading a run folder, and claiming it. Imports no torch; docs/formats.md has the format."""

import errno
import fcntl
import json
import re
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

from ...general_util.errors import UserError
from ...general_util.files import LEASE_S, file_sha256, is_on_network, json_sha256
from ...general_util.logger import get_child_logger
from ...general_util.redaction import is_secret, may_hold_secret, redacted
from ..config.limits import MAX_VALUES, TOO_DEEP, load_yaml
from ..config.overrides import hidden_words
from ..config.schema import Node
from ..config.secrets import Rules, hidden, leaves
from .migrate import migrate
from .record import FORMAT_VERSION, Record

log = get_child_logger("storage")
RECORD = "run.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
WEIGHTS = "model.safetensors"
TRAINED_SAMPLES = "trained-samples.safetensors"
CHECKPOINTS = "checkpoints"
LOCK = ".lock"
RECORD_COPY = ".run-copy.json"

_MAX_TEXT_BYTES = 64 * 2**20
_MAX_CONFIG_VALUES = 10 * MAX_VALUES  # Earlier releases stored larger configs.


@dataclass(frozen=True)
class Run:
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


def open_run(path: Path) -> Run:

    if not holds_run(path):
        raise UserError(f"{path} is not a run folder: it has no {RECORD}.")
    try:
        record, is_recovered = _read_record(path / RECORD), False
    except NewerFormat:
        raise
    except UserError as error:
        if not (recovered := _recover_record(path)):
            raise
        _warn_once(f"{error} It is rebuilt from the checkpoints; anyrank resume writes it again.")
        record, is_recovered = recovered, True
    config = _read_mapping(path / CONFIG)
    hide_stored_secrets(record, config)
    migrate(record, config)
    return Run(path, record, config, is_recovered)


def read_record(folder: Path) -> Record:
    """Much quicker than `open_run`, but an old run's commands and errors may show secrets."""
    if not (folder / RECORD).is_file():
        raise UserError(f"{folder} is not a run folder: it has no {RECORD}.")
    return _read_record(folder / RECORD)


def holds_run(path: Path) -> bool:
    if (path / RECORD).is_file():
        return True
    return (path / CONFIG).is_file() and any((path / CHECKPOINTS).glob("step-*/manifest.json"))


def _read_record(path: Path) -> Record:
    content = _read_mapping(path)
    check_format_version(content, path)
    try:
        return Record.parse(content)
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error


def _recover_record(folder: Path) -> Record | None:
    """From its copy, or else from the newest checkpoint, which does not know the data."""
    with suppress(UserError):
        return _read_record(folder / RECORD_COPY)
    for path in sorted((folder / CHECKPOINTS).glob("step-*/manifest.json"), reverse=True):
        with suppress(UserError, OSError):
            manifest = _read_mapping(path)
            if manifest.pop("sha256", None) != json_sha256(manifest):
                continue
            known = ("step", "metrics", "best_step", "best_value", "stale_evaluations")
            record = Record(**{key: manifest["progress"][key] for key in known}, data={})
            record.format_version = manifest["format_version"]
            record.choices = manifest.get("choices", {})
            weights = folder / WEIGHTS
            is_final = weights.exists() and weights.stat().st_mtime >= path.stat().st_mtime
            return replace(record, status="finished" if is_final else "interrupted")
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


class NewerFormat(UserError):
    pass


def check_format_version(content: dict[str, Any], path: Path) -> None:
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormat(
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


# Keeping the secrets that earlier releases stored in a run from spreading.


_FROM_VARIABLE = re.compile(r"[\s'+]([\w.]{1,250})=[^=$]{0,256}\$\{oc\.env:(\w+)")


def hide_stored_secrets(record: Record, config: Node) -> None:
    """Changes both as they were read. The config keeps its values, since the run may need them."""
    attempts = [attempt for attempt in record.attempts if isinstance(attempt, dict)]
    for attempt in attempts:
        if isinstance(command := attempt.get("command"), str) and may_hold_secret(command):
            if keys := _keys_read_from_secrets(command, config):
                config["secret_keys"] = list(dict.fromkeys([*Rules.of(config).secret, *keys]))
            with suppress(ValueError):
                words = shlex.split(command)
                if (shown := hidden_words(words, Rules.of(config))) != words:
                    attempt["command"] = shlex.join(shown)
        settings = attempt.get("settings")
        if isinstance(settings, dict) and may_hold_secret(str(settings.get("engine"))):
            shown_config = hidden(settings | {"plain_keys": config.get("plain_keys")})
            settings["engine"] = shown_config["engine"]
    if record.error:
        hidden(config)  # Learns which texts to leave out.
        record.error = redacted(record.error)


def _keys_read_from_secrets(command: str, config: Node) -> list[str]:
    """Only the command tells of a secret under an innocent key. URLs give theirs away."""
    variables = dict(_FROM_VARIABLE.findall(command))
    return [
        key
        for key, value in (leaves(config) if variables else ())
        if is_secret(variables.get(key, ""), value) and not re.search("<secret|://", str(value))
    ]


# Checking a finished run's weights against their recorded checksums. Imports no torch.


EMA_WEIGHTS = "ema.safetensors"
STATE = "state.safetensors"


def is_intact(run: Run, name: str) -> bool:
    path = run.path / name
    try:
        if name in run.stored.checksums:
            return file_sha256(path) == run.stored.checksums[name]
        # Format 1 recorded no checksum, but a truncated file still shows in its header.
        with safe_open(path, framework="numpy"):
            return True
    except (OSError, SafetensorError):
        return False


def resume_command(folder: Path) -> str:
    return shlex.join(["anyrank", "resume", str(folder)])
