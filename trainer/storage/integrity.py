"""Checking a finished run's weights against their recorded checksums. Imports no torch."""

import shlex
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ...general_util.files import file_sha256
from .run_folder import Run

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
