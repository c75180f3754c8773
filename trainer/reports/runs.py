"""Finding run folders, and reading each into checked values."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...general_util.errors import UserError
from ..config.identity import flatten
from ..storage.record import Record
from ..storage.run_folder import RECORD, Run, is_claimed, open_run

FINISHED = "finished"


@dataclass(frozen=True)
class RunSummary:
    """What a report knows of one folder."""

    path: Path
    name: str
    status: str
    """That of run.json, or killed, unreadable or not started."""
    detail: str = ""
    """How far the run got, and what went wrong."""
    settings: dict[str, str] | None = None
    """The config as dotted keys and text. None if there is no run to read."""
    metrics: dict[str, float] = field(default_factory=dict)
    optimized_metric: str | None = None
    optimized_mode: str | None = None

    @property
    def seed(self) -> str:
        return (self.settings or {}).get("seed", "")


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Each run folder at or below `folders` once, and each folder that cannot be searched."""
    for folder in folders:
        if not os.path.isdir(folder):
            raise UserError(f"{folder} is not a folder.\nName a run's folder, or one above it.")
    found, seen, pending = [], set(), list(reversed(folders))
    while pending:
        folder = pending.pop()
        real = os.path.realpath(folder)
        if real in seen:
            continue
        seen.add(real)
        try:
            names = os.listdir(folder)
        except OSError:
            found.append(folder)
            continue
        if RECORD in names:
            found.append(folder)
        else:
            below = (folder / name for name in sorted(names, reverse=True) if name[0] != ".")
            pending.extend(path for path in below if os.path.isdir(path))
    return found


def read_entries(folders: Iterable[Path]) -> list[RunSummary]:
    """One entry per folder, named by its path below the folder that they all share."""
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    if not paths:
        return []
    base = os.path.commonpath([path.parent for path in paths])
    return [_read_entry(path, str(path.relative_to(base))) for path in paths]


def _read_entry(path: Path, name: str) -> RunSummary:
    try:
        if not path.exists() or RECORD not in os.listdir(path):
            return RunSummary(path, name, "not started")
        # Asked first, so that a run which ends between the two looks is not taken for killed.
        alive = is_claimed(path)
        run = open_run(path)
        killed = run.status == "running" and not alive and not is_claimed(path)
        return _entry_of(run, name, "killed" if killed else run.status)
    except RecursionError:
        reason = "its config or record is nested without end."
    except (UserError, OSError, ValueError, OverflowError) as error:
        reason = " ".join(str(error).replace(f"{path}{os.sep}", "").split())
    return RunSummary(path, name, "unreadable", reason)


def _entry_of(run: Run, name: str, status: str) -> RunSummary:
    return RunSummary(
        path=run.path,
        name=name,
        status=status,
        detail=_detail(run.stored),
        settings=_as_texts(run.config),
        metrics={k: math.nan if v is None else float(v) for k, v in run.metrics.items()},
        optimized_metric=run.stored.optimized_metric,
        optimized_mode=run.stored.optimized_mode,
    )


def _detail(record: Record) -> str:
    progress = f"step {record.step}" + (f" of {record.total_steps}" if record.total_steps else "")
    if record.status == FINISHED:
        return f"stopped early at {progress}" if record.stopped_early else ""
    error = (record.error or "").strip()
    return f"at {progress}: {error.splitlines()[0]}" if error else f"at {progress}"


def _as_texts(config: dict[Any, Any]) -> dict[str, str]:
    return {key: _as_text(value) for key, value in flatten(config).items()}


def _as_text(value: Any) -> str:
    """Equal values give equal text: lr=1 and lr=1.0 are one experiment."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{key}: {text}" for key, text in sorted(_as_texts(value).items()))
            + "}"
        )
    return str(value)
