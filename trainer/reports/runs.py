"""Finding run folders and reading them, for `status`, `report` and `diff` alike."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...general_util import UserError, file_sha256, json_sha256, printable, write_json
from ...general_util.distributed import slurm
from ..config import Node, flatten
from ..config.identity import LABEL
from ..config.schema import SchedulerSettings
from ..runs import (
    MetricKey,
    Record,
    StoredRun,
    fetch,
    find_run,
    finite_or_none,
    open_run,
    read_record,
    run_folder,
)
from ..runs.lease import is_leased
from ..runs.metrics import mode_of
from ..runs.pinning import Inputs, data_checksums
from ..runs.run_folder import CONFIG, LOCK, QUEUED, RECORD, Queued, holds_run, is_claimed
from ..runs.stored_run import checksums_of_code
from .history import all_lines, last_lines

EXTENDED = "extended"
ADDED_METRICS = "evaluation.json"
_MAX_DETAIL_LENGTH = 1000
_MAX_GENERATIONS = 8


@dataclass
class RunSummary:
    path: Path
    name: str
    status: str = "not started"
    """That of run.json, or queued, paused, dead, killed, unreadable or not started."""
    detail: str = ""
    """Why it waits or cannot be read. With its results, how far it got and what went wrong."""
    step: int = 0
    record: Record = field(default_factory=Record)
    latest: dict[str, float] = field(default_factory=dict)
    """The newest value of each metric."""
    slurm_job: str | None = None

    # Its results. They need its config, whose parsing takes longest, so `status` does without.
    settings: dict[str, str] = field(default_factory=dict)
    """The config as dotted keys and text. Empty if there is none to read."""
    variants: dict[str, str] = field(default_factory=dict)
    """The options that it chose in the user's own config groups."""
    fold: dict[str, str | None] = field(default_factory=dict)
    """Its seed, and its values of the other keys that the report averages over."""
    metrics: dict[str, float] = field(default_factory=dict)
    added: dict[str, float] = field(default_factory=dict)
    """Those of `metrics` that `anyrank evaluate` has added."""
    goal: tuple[str, str] | None = None
    """The metric, without its split, and the direction by which it asks to be judged."""
    best_step: int | None = None
    """Set if `metrics` are those of the best validation step rather than the last."""
    ancestors: list[tuple[int, dict[str, str]]] = field(default_factory=list)
    """For a fork, the step and the settings that it branched from, then the same for that run."""
    inputs: Inputs = field(default_factory=Inputs)

    @property
    def seed(self) -> str:
        return self.fold.get("seed") or ""

    @property
    def error(self) -> str:
        return (self.record.error or "").strip().partition("\n")[0][:_MAX_DETAIL_LENGTH]

    @property
    def optimized_metric(self) -> str:
        rung = self.record.rung_at(self.step)
        return rung["metric"] if rung else self.record.optimized_metric or ""


def find_runs(folders: Sequence[Path], needed: str = "record") -> list[Path]:
    """Each job's folder at or below `folders` once, and each folder that cannot be searched.

    Of a URL, it fetches what is `needed`.
    """
    folders = [fetch(folder, needed) for folder in folders]
    if wrong := [folder for folder in folders if not os.path.isdir(folder)]:
        raise UserError(f"{wrong[0]} is not a folder.\nName a run's folder, or one above it.")
    found, seen, pending = [], set(), list(reversed(folders))
    while pending:
        if (real := os.path.realpath(folder := pending.pop())) in seen:
            continue
        seen.add(real)
        is_run = any(os.path.lexists(folder / name) for name in (RECORD, QUEUED))
        if is_run or not os.access(folder, os.R_OK | os.X_OK):
            found.append(folder)
        else:
            pending += sorted(filter(os.path.isdir, folder.glob("[!.]*")), reverse=True)
    return found


def no_runs_in(folders: Sequence[Path]) -> UserError:
    listed = printable(", ".join(map(str, folders)))
    return UserError(f"found no runs in {listed}.\nName a run's folder, or one above it.")


def runs_of_sweep(folder: Path) -> list[Path]:
    """Empty for a run's own folder."""
    folder = fetch(folder, "record")
    marks = (path for name in (RECORD, QUEUED) for path in folder.glob(f"[!.]*/{name}"))
    return [] if holds_run(folder) else sorted({path.parent.absolute() for path in marks})


def read_runs(folders: Iterable[Path], at: str | None) -> list[RunSummary]:
    """One for each folder, named by its path below the folder that they all share.

    `at` is the evaluation that scores a run, "last" or "best". None is for `status`, which reads
    no results, and asks SLURM about jobs that hold no lock.
    """
    _slurm_queue.cache_clear()
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    base = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return [read_run(path, str(path.relative_to(base)), at) for path in paths]


@cache
def _slurm_queue(cluster: str | None) -> dict[str, tuple[str, str]] | None:
    with suppress(slurm.SlurmError):
        return slurm.list_jobs(cluster)
    return None


def read_run(path: Path, name: str, at: str | None) -> RunSummary:
    """Never raises: whatever is wrong with one folder must not hide the others."""
    run = RunSummary(path, name)
    try:
        if pipes := [file for file in (CONFIG, LOCK) if (path / file).is_fifo()]:
            raise UserError(f"{pipes[0]} is a pipe, not a file.")
        # A job takes the lock, writes run.json and removes queued.json. This order misses none.
        queued, is_alive, stored = run_folder.read_queued(path), is_claimed(path), None
        if path.exists() and RECORD in os.listdir(path):
            stored = open_run(path) if at else None
            _add_progress(run, stored.stored if stored else read_record(path))
        if queued or run.status not in ("finished", "failed", "pruned"):
            is_alive = is_alive or is_claimed(path) or is_leased(path)
            _update_status(run, queued, is_alive, asks=not at)
        if stored:
            _add_results(run, stored, at == "best")
        elif queued and at:
            run.settings, run.variants = _as_texts(flatten(queued.config)), _variants(queued.config)
        return run
    except Exception as error:
        reason = " ".join(str(error).replace(f"{path}{os.sep}", "").split())
        return RunSummary(path, name, "unreadable", reason[:_MAX_DETAIL_LENGTH])


def _add_progress(run: RunSummary, record: Record) -> None:
    record.attempts = [attempt for attempt in record.attempts if isinstance(attempt, dict)]
    run.record, run.status = record, "paused" if record.is_paused else record.status
    latest = dict(record.metrics)
    # run.json is written only every few seconds, so the log of a live run is ahead of it.
    with suppress(OSError):
        for line in last_lines(run.path) if record.status in ("running", "interrupted") else ():
            latest |= line
    run.step = max(record.step, int(latest.get("step", 0)))
    if rung := record.rung_at(run.step):
        latest |= rung["metrics"]
    run.latest = {name: float(v) for name, v in latest.items() if isinstance(v, int | float)}
    run.slurm_job = record.attempts[-1].get("slurm_job") if record.attempts else None


def _update_status(run: RunSummary, queued: Queued | None, is_alive: bool, asks: bool) -> None:
    """For a job that may not have ended: by its lock, its queued.json and, if it `asks`, SLURM."""
    submitted = queued.slurm_job if queued else None
    run.slurm_job = submitted or run.slurm_job
    cluster = queued.cluster if queued else None
    listed = _slurm_queue(cluster) if asks and run.slurm_job and not is_alive else None
    in_slurm, reason = (listed or {}).get(run.slurm_job or "", ("", ""))
    is_dropped = queued and (listed is not None if submitted else queued.has_lost_its_sweep)
    # Nodes may not share locks. But a script of the user's own may outlive one of its runs.
    if is_alive or (in_slurm == "RUNNING" and (run.path / "slurm").is_dir()):
        run.status = "running" if queued else run.status
    elif in_slurm not in ("", "RUNNING", "COMPLETING") and not slurm.has_ended(in_slurm):
        run.status, run.detail = "queued", "" if reason == "None" else reason
    elif queued and not is_dropped:
        run.status = "queued"
    elif run.status == "running":
        run.status = "dead" if asks else "killed"  # The reports' word for it.
    elif submitted and run.status == "not started":
        run.status, run.detail = "dead", "its SLURM job ended before it began"
    elif queued and run.status == "not started":
        run.status, run.detail = "queued", "its sweep has ended"


def _add_results(run: RunSummary, stored: StoredRun, at_best: bool) -> None:
    metrics, details = stored.metrics, [_progress(run)]
    if stored.status == "finished":  # Its results count, even if a sweep has queued it again.
        run.status = "finished"
        if at_best and (best := _best_evaluation(stored)):
            run.best_step, metrics = best
            details.append(f"best at step {run.best_step}")
        if run.best_step in (None, stored.stored.final_step):
            run.added = _added_metrics(stored)
    if parent := run.record.parent:
        details.append(f"forked from {Path(parent['path']).name} at step {parent['step']}")
    run.ancestors, run.detail = _ancestors(stored), "; ".join(filter(None, details))
    run.settings, run.variants = _as_texts(settings_of(stored)), _variants(stored.config)
    run.metrics = {k: math.nan if v is None else float(v) for k, v in (run.added | metrics).items()}
    run.goal = _goal_of(metrics, stored)
    files = {key: {"sha256": str(file["sha256"])} for key, file in run.record.files.items()}
    run.inputs = Inputs(files=files, data=data_checksums(run.record.data))


def _variants(config: Node) -> dict[str, str]:
    return dict(line.split("=", 1) for line in config.get(LABEL) or ())


def add_metrics(run: StoredRun, metrics: dict[str, float]) -> None:
    """Keeps, for reports, further metrics of the run's final weights on its own data."""
    new = {name: finite_or_none(metrics[name]) for name in metrics if name not in run.metrics}
    content = {"weights": _final_weights(run), "metrics": _added_metrics(run) | new}
    write_json(run.path / ADDED_METRICS, content)


def _added_metrics(run: StoredRun) -> dict[str, Any]:
    """They lapse when the run is trained further."""
    content = run_folder.read_mapping(path) if (path := run.path / ADDED_METRICS).is_file() else {}
    return content["metrics"] if content.get("weights") == _final_weights(run) else {}


def _final_weights(run: StoredRun) -> Node:
    return {"step": run.stored.final_step, "checksums": run.stored.checksums}


def _progress(run: RunSummary) -> str:
    total = run.record.total_steps
    position = f"at step {run.step}" + (f" of {total}" if total else "")
    if run.record.status == "finished":
        cause = "out of time" if run.record.out_of_time else "stopped early"
        return f"{cause} {position}" if run.record.stopped_early else ""
    names = [name for name in ("train/loss", run.optimized_metric) if name in run.latest]
    share = [f"{100 * run.step // total}%"] if total else []
    scores = ", ".join([position, *share, *(f"{name} {run.latest[name]:.4g}" for name in names)])
    return f"{position}: {run.error}" if run.error else scores


def count_by_status(runs: Iterable[RunSummary]) -> str:
    counts = Counter(run.status for run in runs).most_common()
    return ", ".join(f"{count:,} {status}" for status, count in counts)


def counted(items: Sequence[object], noun: str) -> str:
    return f"{len(items):,} {noun}{'s' * (len(items) != 1)}"


def as_cost(score: float, mode: str) -> float:
    """Less is better."""
    return -score if mode == "max" else score


def _goal_of(metrics: Iterable[str], run: StoredRun) -> tuple[str, str] | None:
    wanted = (run.stored.optimized_metric or "").split("/", 1)[-1]
    held_out = [key.name for key in map(MetricKey.parse, metrics) if key.is_held_out]
    of_sets = (name for last in ("/acc", "/loss") for name in held_out if name.endswith(last))
    if not (name := next((n for n in (wanted, "acc", "loss", *of_sets) if n in held_out), None)):
        return None
    asked = run.stored.optimized_mode if name == wanted else None
    return name, asked or mode_of(name.rpartition("/")[2]) or mode_of(name) or "max"


def _best_evaluation(run: StoredRun) -> tuple[int, dict[str, Any]] | None:
    """The step with the best validation score, and its metrics. Never chosen on the test set."""
    if not (goal := _goal_of([name for name in run.metrics if name.startswith("val/")], run)):
        return None
    metric, lines = f"val/{goal[0]}", all_lines(run.path, containing=b'"val/')
    scored = (line for line in lines if finite_or_none(line.get(metric)) is not None)
    if run.stored.optimized_metric == metric and run.stored.best_value is not None:
        # Lines from before a change of the held-out data or the task may score better.
        chosen = run.stored.best_step, run.stored.best_value
        scored = (line for line in scored if (line["step"], line[metric]) == chosen)
    best = min(scored, key=lambda line: as_cost(line[metric], goal[1]), default=None)
    return (best["step"], {key: best[key] for key in run.metrics if key in best}) if best else None


def _ancestors(run: StoredRun | None) -> list[tuple[int, dict[str, str]]]:
    """A fork outlives its parent's folder, whose path then stands for its settings."""
    found: list[tuple[int, dict[str, str]]] = []
    while run and (parent := run.stored.parent) and len(found) < _MAX_GENERATIONS:
        run = find_run(Path(parent["path"]))
        found.append((parent["step"], _as_texts(settings_of(run) if run else parent)))
    return found


def lasting_attempts(record: Record) -> list[Node]:
    """Those whose steps were not all trained again by the next one."""
    pairs = pairwise([*record.attempts, Node()])
    return [one for one, later in pairs if later.get("start_step", -1) != one.get("start_step")]


def settings_of(run: StoredRun) -> Node:
    """Its flat config. A changed length is one more setting, if the schedule depends on it."""
    changes = []
    with suppress(LookupError, TypeError, ValueError):  # The lengths may not be recorded.
        node = run.config["scheduler"]
        if SchedulerSettings(node["name"], milestones=node.get("milestones")).depends_on_length:
            changes = [
                f"from {before['total_steps']} steps, at step {after['start_step']}"
                for before, after in pairwise(lasting_attempts(run.stored))
                if before["total_steps"] != after["total_steps"]
            ]
    return flatten(run.config) | ({EXTENDED: ", then ".join(changes)} if changes else {})


def _as_texts(settings: Node) -> dict[str, str]:
    return {key: as_text(value) for key, value in settings.items()}


def as_text(value: Any) -> str:
    """Equal values give equal text: lr=1 and lr=1.0 are one experiment."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, list):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, dict):
        items = sorted(_as_texts(flatten(value)).items())
        return "{" + ", ".join(f"{key}: {text}" for key, text in items) + "}"
    return json.dumps(value) if isinstance(value, bool | None) else str(value)


def code_labels(runs: Sequence[tuple[Path, Record]]) -> list[str]:
    """For each run, the versions of the code that trained it, in terms that compare across them.

    The modules that they all imported decide, and without any, the checksum of all the source.
    Old runs have only git's word.
    """
    attempts = [(folder, lasting_attempts(record)) for folder, record in runs]
    every = [attempt for _, each in attempts for attempt in each]
    by_git = any(attempt.get("git_commit") and not attempt.get("code_sha256") for attempt in every)
    key = "git_commit" if by_git else "code_sha256"
    # An import that only some runs reached, such as a logger's, sets none of them apart.
    imported = [set(checksums_of_code(attempt)) for attempt in every if attempt.get(key)]
    shared = sorted(set.intersection(*imported or [set()]))

    def label(folder: Path, attempt: Node) -> str:
        if modules := [checksums_of_code(attempt)[name] for name in shared]:
            return json_sha256(modules)[:12]
        diff = folder / os.path.basename(attempt.get("git_diff") or "")
        changes = f" with changes {file_sha256(diff):.12}" if by_git and diff.is_file() else ""
        return f"{attempt[key]!s:.12}{changes}"

    labels = ([label(folder, a) for a in each if a.get(key)] for folder, each in attempts)
    return [", then ".join(dict.fromkeys(each)) for each in labels]
