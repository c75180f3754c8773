"""Reading run folders into checked values."""

import json
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...general_util.errors import UserError
from ..config.identity import flatten
from ..storage.inputs import Inputs, data_checksums
from ..storage.queued import read_queued
from ..storage.run_folder import CONFIG, LOCK, RECORD, Run, is_claimed, open_run
from .code_versions import CodeVersion, code_versions
from .extensions import extension_of
from .history import last_lines
from .scoring import best_evaluation, goal_of

FINISHED, PRUNED = "finished", "pruned"
_MAX_DETAIL_LENGTH = 1000
_MAX_GENERATIONS = 8


@dataclass(frozen=True)
class Parent:
    """The run that a fork branched from."""

    path: Path
    step: int
    settings: dict[str, str] | None = None
    """None if its folder is gone."""
    parent: "Parent | None" = None


@dataclass(frozen=True)
class RunSummary:
    """What a report knows of one folder."""

    path: Path
    name: str
    status: str
    """That of run.json, or queued, paused, killed, unreadable or not started."""
    detail: str = ""
    """How far the run got, and what went wrong."""
    settings: dict[str, str] | None = None
    """The config as dotted keys and text. None if there is no run to read."""
    metrics: dict[str, float] = field(default_factory=dict)
    goal: tuple[str, str] | None = None
    """The metric, without its split, and the direction by which it asks to be judged."""
    best_step: int | None = None
    """Set if `metrics` are those of the best validation step rather than the last."""
    parent: Parent | None = None
    code: list[CodeVersion] = field(default_factory=list)
    inputs: Inputs = field(default_factory=Inputs)
    """Its data, and the files that its config names."""
    step: int = 0
    badness_at_rung: float = math.inf
    """Of a pruned run: its score there, with the sign that makes less better."""

    @property
    def seed(self) -> str:
        return (self.settings or {}).get("seed", "")


def read_entries(folders: Iterable[Path], at: str = "last") -> list[RunSummary]:
    """One entry per folder, named by its path below the folder that they all share."""
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    if not paths:
        return []
    base = os.path.commonpath([path.parent for path in paths])
    return [summarize(path, str(path.relative_to(base)), at) for path in paths]


def summarize(path: Path, name: str, at: str = "last") -> RunSummary:
    """Never raises: whatever is wrong with one folder must not keep the others from a report."""
    try:
        queued = read_queued(path)
        if not path.exists() or RECORD not in os.listdir(path):
            if not queued:
                return RunSummary(path, name, "not started")
            detail = "its sweep has ended" if queued.has_lost_its_sweep else ""
            return RunSummary(path, name, "queued", detail, _as_texts(flatten(queued.config)))
        if special := [file for file in (CONFIG, LOCK) if (path / file).is_fifo()]:
            raise UserError(f"{special[0]} is a pipe, not a file.")
        # Asked first, so that a run which ends between the two looks is not taken for killed.
        alive = is_claimed(path)
        run = open_run(path)
        status = "paused" if run.stored.is_paused else run.status
        if status == "running" and not alive and not is_claimed(path):
            status = "killed"
        if queued and not queued.has_lost_its_sweep and status not in (FINISHED, "running"):
            status = "queued"
        return _entry_of(run, name, status, at)
    except RecursionError:
        reason = "its config or record is nested without end."
    except Exception as error:
        reason = " ".join(str(error).replace(f"{path}{os.sep}", "").split())
    return RunSummary(path, name, "unreadable", reason[:_MAX_DETAIL_LENGTH])


def _entry_of(run: Run, name: str, status: str, at: str) -> RunSummary:
    best = best_evaluation(run) if at == "best" and status == FINISHED else None
    metrics = best[1] if best else run.metrics
    parent = _parent_of(run, _MAX_GENERATIONS)
    details = [
        _progress(run),
        f"best at step {best[0]}" if best else "",
        f"forked from {parent.path.name} at step {parent.step}" if parent else "",
    ]
    files = {key: {"sha256": str(file["sha256"])} for key, file in run.stored.files.items()}
    return RunSummary(
        path=run.path,
        name=name,
        status=status,
        detail="; ".join(filter(None, details)),
        settings=_settings_of(run),
        metrics={k: math.nan if v is None else float(v) for k, v in metrics.items()},
        goal=goal_of(metrics, run.stored.optimized_metric, run.stored.optimized_mode),
        best_step=best[0] if best else None,
        parent=parent,
        code=code_versions(run),
        inputs=Inputs(files=files, data=data_checksums(run.stored.data)),
        step=run.stored.step,
        badness_at_rung=_badness_at_rung(run) if status == PRUNED else math.inf,
    )


def _badness_at_rung(run: Run) -> float:
    rung = run.stored.rung_at(run.stored.step)
    if not rung or (value := rung["metrics"].get(rung["metric"])) is None:
        return math.inf
    return -value if rung["mode"] == "max" else value


def _parent_of(run: Run, generations: int) -> Parent | None:
    if not (stored := run.stored.parent):
        return None
    path, step = Path(stored["path"]), int(stored["step"])
    # A fork outlives its parent's folder.
    with suppress(Exception):
        if generations and (path / CONFIG).is_file():
            parent = open_run(path)
            return Parent(path, step, _settings_of(parent), _parent_of(parent, generations - 1))
    return Parent(path, step)


def _progress(run: Run) -> str:
    record, total = run.stored, run.stored.total_steps
    step, latest = record.step, dict(run.metrics)
    # run.json is written only every few seconds, so the log of a live run is ahead of it.
    if record.status in ("running", "interrupted"):
        with suppress(OSError):
            for line in last_lines(run.path):
                step, latest = max(step, line["step"]), latest | line
    position = f"step {step}" + (f" of {total}" if total else "")
    if record.status == FINISHED:
        return f"stopped early at {position}" if record.stopped_early else ""
    if error := (record.error or "").strip():
        return f"at {position}: {error.splitlines()[0][:_MAX_DETAIL_LENGTH]}"
    parts = [f"at {position}", *([f"{100 * step // total}%"] if total else [])]
    metric = record.optimized_metric
    if rung := record.rung_at(step):
        metric, latest = rung["metric"], latest | rung["metrics"]
    for name in ("train/loss", metric):
        if isinstance(value := latest.get(name or ""), int | float):
            parts.append(f"{name} {value:.4g}")
    return ", ".join(parts)


def _settings_of(run: Run) -> dict[str, str]:
    return _as_texts(flatten(run.config) | extension_of(run))


def _as_texts(settings: dict[str, Any]) -> dict[str, str]:
    return {key: as_text(value) for key, value in settings.items()}


def as_text(value: Any) -> str:
    """Equal values give equal text: lr=1 and lr=1.0 are one experiment."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, list):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, dict):
        items = sorted((key, as_text(item)) for key, item in flatten(value).items())
        return "{" + ", ".join(f"{key}: {text}" for key, text in items) + "}"
    return str(value)
