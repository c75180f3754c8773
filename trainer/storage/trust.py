"""Which runs this account has made, or has said that it trusts. Imports no torch.

Nothing in a run folder can prove that, so the account keeps an empty file for each checksum that
it trusts: a run's config.yaml, and each attempt with its snapshot. These have no path in them, so
a run may be moved or copied. They are separate, so going on in a stranger's folder does not vouch
for the attempts that were there.
"""

import json
import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from ...general_util.files import file_sha256, json_sha256
from ..config.schema import Node
from .code_files import MANIFEST
from .run_folder import CONFIG, RECORD, WEIGHTS, Run

_WRITING_S = 3


def _ledger() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "anyrank", "trusted")


def _checksum(path: Path) -> str | None:
    with suppress(OSError):
        return file_sha256(path) if path.is_file() else None
    return None


def _config_mark(folder: Path) -> Path:
    return _ledger() / json_sha256(["config", _checksum(folder / CONFIG)])


def _attempt_mark(folder: Path, attempt: Node) -> Path:
    """Over all of an attempt that says what to import. A manifest has its files' checksums."""
    manifest = folder / os.path.basename(str(attempt.get("code_dir"))) / MANIFEST
    settings = json.loads(json.dumps(attempt.get("settings")))  # As run.json gives them back.
    return _ledger() / json_sha256([attempt.get("working_dir"), _checksum(manifest), settings])


def remember(folder: Path, attempts: list[Node]) -> None:
    """The folder's config and these attempts. Without a home to write in, the next command asks."""
    with suppress(OSError):
        _ledger().mkdir(mode=0o700, parents=True, exist_ok=True)
        for mark in (_config_mark(folder), *(_attempt_mark(folder, each) for each in attempts)):
            mark.touch()


def trusts_config(run: Run) -> bool:
    return os.path.exists(_config_mark(run.path))


def trusts_attempt(run: Run, attempt: Node) -> bool:
    return os.path.exists(_attempt_mark(run.path, attempt))


def was_written_here(run: Run) -> bool:
    """For a run from before the ledger: whether its files are still those that it wrote.

    No download, archive or copy can set the time at which a file's inode last changed.
    """
    with suppress(OSError, LookupError, TypeError, ValueError):
        last, config = run.stored.attempts[-1], (run.path / CONFIG).lstat()
        started = datetime.fromisoformat(last["started"]).timestamp()
        manifests = [path.lstat() for path in run.path.glob(f"code-*/{MANIFEST}")]
        written = [RECORD, WEIGHTS] if run.status == "finished" else [RECORD]
        later = [(run.path / name).lstat() for name in written]
        return (
            "modules" not in last
            and config.st_uid == os.stat(last["working_dir"]).st_uid == os.getuid()
            and started <= config.st_ctime <= started + _WRITING_S
            and 0 <= config.st_ctime - config.st_mtime < 1
            and all(manifest.st_ctime_ns <= config.st_ctime_ns for manifest in manifests)
            and all(config.st_ctime_ns <= file.st_ctime_ns for file in later)
        )
    return False
