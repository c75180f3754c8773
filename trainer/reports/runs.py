"""Reading run folders into checked values."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...general_util.errors import UserError
from ...general_util.files import file_sha256, json_sha256
from ..config.identity import flatten
from ..config.schema import Node, SchedulerSettings
from ..optim.schedules import depends_on_length
from ..runs.metrics import MetricKey, mode_of
from ..runs.pinning import Inputs, data_checksums
from ..runs.run_folder import CONFIG, LOCK, QUEUED, RECORD, is_claimed, read_queued
from ..runs.stored_run import StoredRun, open_run
from .history import all_lines, last_lines, lines_at

# Which evaluation stands for a run, and by which metric it asks to be judged.


def goal_of(metrics: Iterable[str], wanted: str | None, mode: str | None) -> tuple[str, str] | None:
    """The metric, without its split, and the direction by which a run asks to be judged."""
    wanted = MetricKey.parse(wanted or "").name or wanted or ""
    held_out = [key.name for key in map(MetricKey.parse, metrics) if key.is_held_out]
    of_sets = (name for last in ("/acc", "/loss") for name in held_out if name.endswith(last))
    for name in (wanted, "acc", "loss", *of_sets):
        if name in held_out:
            if name == wanted and mode in ("max", "min"):
                return name, str(mode)
            return name, mode_of(name.rpartition("/")[2]) or mode_of(name) or "max"
    return None


def best_evaluation(run: StoredRun) -> tuple[int, dict[str, Any]] | None:
    """The step with the best validation score, and its metrics. Never chosen on the test set."""
    record = run.stored
    validated = [name for name in run.metrics if MetricKey.parse(name).split == "val"]
    if not (goal := goal_of(validated, record.optimized_metric, record.optimized_mode)):
        return None
    metric, step = f"val/{goal[0]}", record.best_step
    if metric == record.optimized_metric and step is not None:
        # run.json has this much, even if metrics.jsonl has lost the line.
        values = {metric: record.best_value}
    elif (step := _best_step(run, metric, goal[1])) is not None:
        values = {}
    else:
        return None
    if step == record.step:
        return step, run.metrics
    for line in lines_at(run.path, [step]):
        values |= {name: line[name] for name in run.metrics if name in line}
    return step, values


def _best_step(run: StoredRun, metric: str, mode: str) -> int | None:
    sign = -1 if mode == "max" else 1
    scores = (
        (sign * line[metric], line["step"])
        for line in all_lines(run.path, containing=b'"val/')
        if isinstance(line.get(metric), int | float) and math.isfinite(line[metric])
    )
    return min(scores, default=(0, None))[1]


# Telling whether runs were trained by the same code.


_MAX_DIFF_BYTES = 16 * 2**20


@dataclass(frozen=True)
class CodeVersion:
    """What one attempt recorded of the user's code."""

    sha256: str | None
    commit: str | None
    diff_file: Path | None
    modules: dict[str, str] | None = None

    @cached_property
    def git_state(self) -> str | None:
        if not self.commit:
            return None
        if not self.diff_file:
            return f"commit {self.commit[:12]}"
        try:
            usable = self.diff_file.is_file() and self.diff_file.stat().st_size <= _MAX_DIFF_BYTES
            changes = file_sha256(self.diff_file)[:12] if usable else "(lost)"
        except OSError:
            changes = "(lost)"
        return f"commit {self.commit[:12]} with uncommitted changes {changes}"


def code_versions(run: StoredRun) -> list[CodeVersion]:
    versions = []
    for attempt in attempts_that_count(run):
        sha256, commit, diff = (
            value if isinstance(value := attempt.get(key), str) else None
            for key in ("code_sha256", "git_commit", "git_diff")
        )
        diff_file = run.path / os.path.basename(diff) if diff else None
        modules = attempt["modules"] if isinstance(attempt.get("modules"), dict) else None
        if modules is not None and isinstance(defined := attempt.get("definitions"), dict):
            modules = modules | defined
        versions.append(CodeVersion(sha256, commit, diff_file, modules))
    return versions


def attempts_that_count(run: StoredRun) -> list[dict]:
    """Leaves out an attempt whose steps were all trained again by the next one."""
    attempts = [attempt for attempt in run.stored.attempts if isinstance(attempt, dict)]
    return [
        attempt
        for attempt, later in zip(attempts, [*attempts[1:], {}], strict=False)
        if "start_step" not in later or later["start_step"] != attempt.get("start_step")
    ]


def code_labels(runs: Sequence[Sequence[CodeVersion]]) -> list[tuple[str, ...]]:
    """For each run, the versions that trained it, in terms that compare across these runs.

    The modules that they all imported decide. Without any, the checksum of all the source does,
    and runs from before there was one have only git's word.
    """
    have_checksums = all(version.sha256 for run in runs for version in run)

    imported = [version.modules for run in runs for version in run]
    # An import that only some runs reached, such as a logger's, sets none of them apart.
    everywhere = [set(modules or ()) for modules in imported] or [set()]
    shared = sorted(set.intersection(*everywhere))

    def label(version: CodeVersion) -> str | None:
        if shared and version.modules:
            return f"modules {json_sha256([version.modules[name] for name in shared])[:12]}"
        return f"source {str(version.sha256)[:12]}" if have_checksums else version.git_state

    return [tuple(dict.fromkeys(filter(None, map(label, run)))) for run in runs]


def differing_pair(runs: Sequence[Sequence[CodeVersion]]) -> tuple[int, int] | None:
    """The indices of two runs that are known to differ. One that recorded nothing never is."""
    with_checksums = [i for i, run in enumerate(runs) if all(version.sha256 for version in run)]
    for indices in (with_checksums, list(range(len(runs)))):
        labels = code_labels([runs[i] for i in indices]) if len(indices) > 1 else []
        examples = {label: i for i, label in zip(indices, labels, strict=False) if label}
        if len(examples) > 1:
            first, second, *_ = examples.values()
            return first, second
    return None


def edited_between(runs: Sequence[Sequence[CodeVersion]]) -> tuple[int, int] | None:
    """The indices of two runs that ended with one module in two versions, whatever they trained."""
    first: dict[str, tuple[int, str]] = {}
    for index, run in enumerate(runs):
        for name, checksum in ((run[-1].modules if run else None) or {}).items():
            other, expected = first.setdefault(name, (index, checksum))
            if checksum != expected:
                return other, index
    return None


# Finding the folders of runs, and of jobs that have yet to start.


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


# Telling a run whose length was changed on the way from one that always had its length.


EXTENDED = "extended"


def extension_of(run: StoredRun) -> Node:
    """As one more setting, where the schedule depends on the length: it made another experiment."""
    with suppress(LookupError, TypeError, ValueError):  # Format 1 did not record the lengths.
        node = run.config["scheduler"]
        if depends_on_length(SchedulerSettings(node["name"], milestones=node.get("milestones"))):
            lengths = [(_length(run, a), a["start_step"]) for a in attempts_that_count(run)]
            changes = [
                f"from {before} steps, at step {step}"
                for (before, _), (after, step) in pairwise(lengths)
                if before != after
            ]
            return {EXTENDED: ", then ".join(changes)} if changes else {}
    return {}


def _length(run: StoredRun, attempt: Node) -> int:
    if "total_steps" in attempt:
        return attempt["total_steps"]
    trainer = attempt["settings"]["trainer"]
    by_epochs = (trainer["max_epochs"] or 0) * run.stored.steps_per_epoch
    return min(limit for limit in (trainer["max_steps"], by_epochs) if limit)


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


def _entry_of(run: StoredRun, name: str, status: str, at: str) -> RunSummary:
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


def _badness_at_rung(run: StoredRun) -> float:
    rung = run.stored.rung_at(run.stored.step)
    if not rung or (value := rung["metrics"].get(rung["metric"])) is None:
        return math.inf
    return -value if rung["mode"] == "max" else value


def _parent_of(run: StoredRun, generations: int) -> Parent | None:
    if not (stored := run.stored.parent):
        return None
    path, step = Path(stored["path"]), int(stored["step"])
    # A fork outlives its parent's folder.
    with suppress(Exception):
        if generations and (path / CONFIG).is_file():
            parent = open_run(path)
            return Parent(path, step, _settings_of(parent), _parent_of(parent, generations - 1))
    return Parent(path, step)


def _progress(run: StoredRun) -> str:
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


def _settings_of(run: StoredRun) -> dict[str, str]:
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
