"""Finding run folders, and reading each into checked values."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...general_util.errors import UserError
from ..run_folder import RECORD, Run, is_claimed, open_run

FINISHED = "finished"


@dataclass(frozen=True)
class Entry:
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


def read_entries(folders: Iterable[Path]) -> list[Entry]:
    """An entry a folder, named by its path below the folder that they all share."""
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    if not paths:
        return []
    base = os.path.commonpath([path.parent for path in paths])
    return [_read_entry(path, str(path.relative_to(base))) for path in paths]


def _read_entry(path: Path, name: str) -> Entry:
    try:
        if not path.exists() or RECORD not in os.listdir(path):
            return Entry(path, name, "not started")
        # Asked first, so that a run which ends between the two looks is not taken for killed.
        alive = is_claimed(path)
        run = open_run(path)
        killed = run.status == "running" and not alive and not is_claimed(path)
        return _checked(run, name, "killed" if killed else run.status)
    except RecursionError:
        reason = "its config or record is nested without end."
    except (UserError, OSError, ValueError, OverflowError) as error:
        reason = " ".join(str(error).replace(f"{path}{os.sep}", "").split())
    return Entry(path, name, "unreadable", reason)


def _checked(run: Run, name: str, status: str) -> Entry:
    metrics = {}
    for key, value in run.metrics.items():
        if value is not None and type(value) not in (int, float):
            raise ValueError(f"{RECORD} is damaged: the metric {key} is not a number.")
        metrics[key] = math.nan if value is None else float(value)
    return Entry(
        path=run.path,
        name=name,
        status=status,
        detail=_detail(run),
        settings=dict(_flatten(run.config)),
        metrics=metrics,
        optimized_metric=_field(run, "optimized_metric", str),
        optimized_mode=_field(run, "optimized_mode", str),
    )


def _field(run: Run, key: str, kind: type) -> Any:
    value = run.record.get(key)
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{RECORD} is damaged: {key} is not of type {kind.__name__}.")
    return value


def _detail(run: Run) -> str:
    step, total = _field(run, "step", int), _field(run, "total_steps", int)
    error = (_field(run, "error", str) or "").strip()
    progress = f"step {step or 0} of {total}" if total else f"step {step or 0}"
    if run.status == FINISHED:
        return f"stopped early at {progress}" if run.record.get("stopped_early") else ""
    return f"at {progress}: {error.splitlines()[0]}" if error else f"at {progress}"


def _flatten(config: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _as_text(value)


def _as_text(value: Any) -> str:
    """Equal values give equal text: lr=1 and lr=1.0 are one experiment."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {text}" for key, text in sorted(_flatten(value))) + "}"
    return str(value)
