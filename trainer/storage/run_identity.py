"""What makes a run the one that it is, and how two differ. Imports no torch."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ...general_util.errors import UserError
from ...general_util.files import file_sha256
from ..config import identity as keys
from ..config.schema import Node
from .checkpoint import MANIFEST
from .code import modules_of
from .modules import Modules
from .run_folder import CHECKPOINTS, WEIGHTS, Run, open_run


@dataclass(frozen=True)
class Identity:
    """A part that is not known, on either side, makes no difference."""

    config: Node
    """The dotted keys that define the experiment."""
    code: Modules = field(default_factory=dict)
    data: Node | None = None
    """Its description in run.json. `checked_data` compares that with a job's loaded data."""
    starting_weights: str | None = None

    @classmethod
    def of(cls, run: Run, step: int | None = None) -> "Identity":
        """With the code that trained `step`, or else the last attempt's."""
        stored = run.stored
        return cls(
            keys.identity(run.config), modules_of(run, step), stored.data, stored.init_sha256
        )


@dataclass(frozen=True)
class Differences:
    config: list[str]
    """A line for each key."""
    code: list[str]
    """The modules that both import, with other content."""
    data: bool
    starting_weights: bool


def differences(a: Identity, b: Identity) -> Differences:
    def differ(ours: object, theirs: object) -> bool:
        return bool(ours and theirs and ours != theirs)

    return Differences(
        keys.differences(a.config, b.config),
        sorted(name for name in a.code if differ(a.code[name], b.code.get(name))),
        differ(a.data, b.data),
        differ(a.starting_weights, b.starting_weights),
    )


def some_of(names: list[str], most: int = 5) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")


def weights_checksum(source: Path) -> str | None:
    """Of what `init_from` names. None if that cannot be read, which loading it will explain."""
    with suppress(OSError, UserError, ValueError):
        if (source / MANIFEST).exists():  # It holds its files' checksums.
            source /= MANIFEST
        elif source.is_dir():
            if (run := open_run(source)).status != "finished":
                source = max((source / CHECKPOINTS).glob(f"step-*/{MANIFEST}"))
            elif WEIGHTS in run.stored.checksums:
                return run.stored.checksums[WEIGHTS]
            else:
                source /= WEIGHTS
        status = os.stat(source)
        return _checksum(source, status.st_ino, status.st_size, status.st_ctime_ns)
    return None


@cache
def _checksum(path: Path, *_version: int) -> str:
    """All jobs of a sweep may start from one large file."""
    return file_sha256(path)
