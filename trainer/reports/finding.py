"""Finding the folders of runs, and of jobs that have yet to start."""

import os
from collections.abc import Sequence
from pathlib import Path

from ...general_util.errors import UserError
from ..storage.queued import QUEUED
from ..storage.run_folder import RECORD


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Each run folder at or below `folders` once, and each folder that cannot be searched."""
    for folder in folders:
        if not os.path.isdir(folder):
            raise UserError(f"{folder} is not a folder.\nName a run's folder, or one above it.")
    found, seen = [], set()
    pending = [(folder, os.path.realpath(folder)) for folder in reversed(folders)]
    while pending:
        folder, real = pending.pop()
        if real in seen:
            continue
        seen.add(real)
        try:
            if os.path.lexists(f"{folder}/{RECORD}") or QUEUED in (names := os.listdir(folder)):
                found.append(folder)
                continue
        except OSError:
            found.append(folder)
            continue
        for name in sorted(names, reverse=True):
            if name[0] != "." and os.path.isdir(below := f"{real}/{name}"):
                is_link = os.path.islink(below)
                pending.append((folder / name, os.path.realpath(below) if is_link else below))
    return found
