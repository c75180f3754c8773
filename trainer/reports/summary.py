"""What a report or a diff knows of one run: its settings, scores, parent and code."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ...general_util.files import file_sha256, json_sha256
from ..config.identity import flatten
from ..config.schema import Node, SchedulerSettings
from ..optim.schedules import depends_on_length
from ..runs.metrics import MetricKey, mode_of
from ..runs.pinning import Inputs, data_checksums
from ..runs.run_folder import CONFIG
from ..runs.stored_run import StoredRun, checksums_of_code, open_run
from .history import all_lines, lines_at
from .runs import FINISHED, JobState, read_state

EXTENDED = "extended"
_MAX_GENERATIONS = 8
_MAX_DIFF_BYTES = 16 * 2**20


class Parent(NamedTuple):
    """The run that a fork branched from."""

    path: Path
    step: int
    settings: dict[str, str] | None = None
    """None if its folder is gone."""
    parent: "Parent | None" = None


@dataclass
class RunSummary:
    path: Path
    name: str
    status: str
    """As in `JobState`, except that a dead job is called killed."""
    detail: str
    """How far the run got, and what went wrong."""
    step: int = 0
    settings: dict[str, str] = field(default_factory=dict)
    """The config as dotted keys and text. Empty if there is none to read."""
    seed: str = ""
    fold: dict[str, str | None] = field(default_factory=dict)
    """Its values of the keys that the report averages over."""
    metrics: dict[str, float] = field(default_factory=dict)
    goal: tuple[str, str] | None = None
    """The metric, without its split, and the direction by which it asks to be judged."""
    best_step: int | None = None
    """Set if `metrics` are those of the best validation step rather than the last."""
    cost_at_rung: float = math.inf
    """Its score where halving has stopped it, with the sign that makes less better."""
    parent: Parent | None = None
    attempts: list[Node] = field(default_factory=list)
    """Those whose steps were not all trained again by the next one."""
    inputs: Inputs = field(default_factory=Inputs)


def summarize_all(folders: Iterable[Path], at: str = "last") -> list[RunSummary]:
    """One for each folder, named by its path below the folder that they all share."""
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    base = os.path.commonpath([path.parent for path in paths])
    return [summarize(path, str(path.relative_to(base)), at) for path in paths]


def summarize(path: Path, name: str, at: str = "last") -> RunSummary:
    """Never raises: whatever is wrong with one folder must not keep the others from a report."""
    try:
        state = read_state(path, with_config=True)
        summary = RunSummary(path, name, state.status, state.note, state.step)
        if state.run:
            _add_results(summary, state, state.run, at)
        elif state.queued_config:
            summary.settings = _as_texts(flatten(state.queued_config))
        summary.seed = summary.settings.get("seed", "")
        return summary
    except Exception as error:
        state = JobState.unreadable(path, error)
        return RunSummary(path, name, state.status, state.note)


def _add_results(summary: RunSummary, state: JobState, run: StoredRun, at: str) -> None:
    record, metrics, details = run.stored, run.metrics, [_progress(state)]
    if run.status == FINISHED:  # Its results count, even if a sweep has queued it again.
        summary.status = FINISHED
        if at == "best" and (best := _best_evaluation(run)):
            summary.best_step, metrics = best
            details.append(f"best at step {summary.best_step}")
    elif state.status == "dead":
        summary.status = "killed"
    if (rung := record.rung_at(record.step)) and rung["metrics"].get(rung["metric"]) is not None:
        summary.cost_at_rung = as_cost(rung["metrics"][rung["metric"]], rung["mode"])
    if parent := _parent_of(run, _MAX_GENERATIONS):
        details.append(f"forked from {parent.path.name} at step {parent.step}")
    summary.parent, summary.detail = parent, "; ".join(filter(None, details))
    summary.settings = _as_texts(settings_of(run))
    summary.metrics = {key: math.nan if v is None else float(v) for key, v in metrics.items()}
    summary.goal = _goal_of(metrics, run)
    summary.attempts = _lasting_attempts(run)
    files = {key: {"sha256": str(file["sha256"])} for key, file in record.files.items()}
    code = checksums_of_code(run.attempt())
    summary.inputs = Inputs(code=code, files=files, data=data_checksums(record.data))


def _progress(state: JobState) -> str:
    total = state.record.total_steps
    position = f"step {state.step}" + (f" of {total}" if total else "")
    if state.record.status == FINISHED:
        return f"stopped early at {position}" if state.record.stopped_early else ""
    if state.error:
        return f"at {position}: {state.error}"
    parts = [f"at {position}", *([f"{100 * state.step // total}%"] if total else [])]
    for name in ("train/loss", state.optimized_metric or ""):
        if isinstance(value := state.latest.get(name), int | float):
            parts.append(f"{name} {value:.4g}")
    return ", ".join(parts)


def as_cost(score: float, mode: str) -> float:
    """Less is better."""
    return -score if mode == "max" else score


def _goal_of(metrics: Iterable[str], run: StoredRun) -> tuple[str, str] | None:
    wanted, mode = run.stored.optimized_metric or "", run.stored.optimized_mode
    wanted = MetricKey.parse(wanted).name or wanted
    held_out = [key.name for key in map(MetricKey.parse, metrics) if key.is_held_out]
    of_sets = (name for last in ("/acc", "/loss") for name in held_out if name.endswith(last))
    for name in (wanted, "acc", "loss", *of_sets):
        if name in held_out:
            if name == wanted and mode in ("max", "min"):
                return name, str(mode)
            return name, mode_of(name.rpartition("/")[2]) or mode_of(name) or "max"
    return None


def _best_evaluation(run: StoredRun) -> tuple[int, dict[str, Any]] | None:
    """The step with the best validation score, and its metrics. Never chosen on the test set."""
    if not (goal := _goal_of([name for name in run.metrics if name.startswith("val/")], run)):
        return None
    # run.json has this much, even if metrics.jsonl has lost the line.
    metric, step, score = f"val/{goal[0]}", run.stored.best_step, run.stored.best_value
    if metric != run.stored.optimized_metric or step is None:
        scores = (
            (as_cost(line[metric], goal[1]), line["step"], line[metric])
            for line in all_lines(run.path, containing=b'"val/')
            if isinstance(line.get(metric), int | float) and math.isfinite(line[metric])
        )
        _, step, score = min(scores, default=(0, None, None))
    if step is None:
        return None
    logged = {name: value for line in lines_at(run.path, [step]) for name, value in line.items()}
    values = {metric: score} | {name: logged[name] for name in run.metrics if name in logged}
    return step, run.metrics if step == run.stored.step else values


def _parent_of(run: StoredRun, generations: int) -> Parent | None:
    if not run.stored.parent:
        return None
    path, step = Path(run.stored.parent["path"]), int(run.stored.parent["step"])
    with suppress(Exception):  # A fork outlives its parent's folder.
        if generations and (path / CONFIG).is_file():
            settings = _as_texts(settings_of(parent := open_run(path)))
            return Parent(path, step, settings, _parent_of(parent, generations - 1))
    return Parent(path, step)


def _lasting_attempts(run: StoredRun) -> list[Node]:
    return [
        attempt
        for attempt, later in pairwise([*run.stored.attempts, Node()])
        if "start_step" not in later or later["start_step"] != attempt.get("start_step")
    ]


def settings_of(run: StoredRun) -> Node:
    """Its flat config. A changed length is one more setting, if the schedule depends on it."""
    changes = []
    with suppress(LookupError, TypeError, ValueError):  # The lengths may not be recorded.
        node = run.config["scheduler"]
        if depends_on_length(SchedulerSettings(node["name"], milestones=node.get("milestones"))):
            changes = [
                f"from {before['total_steps']} steps, at step {after['start_step']}"
                for before, after in pairwise(_lasting_attempts(run))
                if before["total_steps"] != after["total_steps"]
            ]
    return flatten(run.config) | ({EXTENDED: ", then ".join(changes)} if changes else {})


def _as_texts(settings: Node) -> dict[str, str]:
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
        items = sorted(_as_texts(flatten(value)).items())
        return "{" + ", ".join(f"{key}: {text}" for key, text in items) + "}"
    return str(value)


def code_labels(runs: Sequence[RunSummary]) -> list[tuple[str, ...]]:
    """For each run, the versions of the code that trained it, in terms that compare across them.

    The modules that they all imported decide. Without any, the checksum of all the source does,
    and runs without one have only git's word.
    """
    attempts = [attempt for run in runs for attempt in run.attempts]
    # An import that only some runs reached, such as a logger's, sets none of them apart.
    imported = [set(checksums_of_code(attempt)) for attempt in attempts] or [set()]
    shared = sorted(set.intersection(*imported))
    have_checksums = all(attempt.get("code_sha256") for attempt in attempts)

    def label(run: RunSummary, attempt: Node) -> str | None:
        if shared:
            modules = checksums_of_code(attempt)
            return f"modules {json_sha256([modules[name] for name in shared])[:12]}"
        if have_checksums:
            return f"source {attempt['code_sha256']!s:.12}"
        return git_state(run.path, attempt)

    labels = ([label(run, attempt) for attempt in run.attempts] for run in runs)
    return [tuple(dict.fromkeys(filter(None, versions))) for versions in labels]


def git_state(folder: Path, attempt: Node) -> str | None:
    if not (commit := attempt.get("git_commit")):
        return None
    if not (name := attempt.get("git_diff")):
        return f"commit {commit!s:.12}"
    path, changes = folder / os.path.basename(str(name)), "(lost)"
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= _MAX_DIFF_BYTES:
            changes = file_sha256(path)[:12]
    return f"commit {commit!s:.12} with uncommitted changes {changes}"
