"""`anyrank status`: a line for each job. It writes no file, and loads neither torch nor Hydra."""

import json
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ...general_util.distributed import slurm
from ...general_util.errors import UserError
from ...general_util.terminal import MISSING, printable, speed, table_lines
from ..runs.record import Record
from ..runs.run_folder import LOCK, RECORD, is_claimed, read_queued
from ..runs.stored_run import read_record
from .history import Line, last_lines
from .runs import find_runs

# How far each job is, from its run.json, its lock and SLURM's queue. Reads no config.


_MAX_NOTE_LENGTH = 200
AskSlurm = Callable[[str, str | None], tuple[str, str] | None]


@dataclass
class JobState:
    path: Path
    status: str
    """That of run.json, or queued, paused, dead or unreadable."""
    step: int = 0
    total_steps: int | None = None
    samples_per_s: float | None = None
    seconds_left: float | None = None
    metric: tuple[str, float] | None = None
    slurm_job: str | None = None
    note: str = ""


def states_of(folders: list[Path]) -> list[JobState]:
    @cache
    def jobs_on(cluster: str | None) -> dict[str, tuple[str, str]] | None:
        with suppress(slurm.SlurmError):
            return slurm.list_jobs(cluster)
        return None

    def ask_slurm(job_id: str, cluster: str | None) -> tuple[str, str] | None:
        """The job's state and reason. None if SLURM does not answer."""
        return None if (jobs := jobs_on(cluster)) is None else jobs.get(job_id, ("", ""))

    states = []
    for folder in folders:
        try:
            states.append(_state_of(folder, ask_slurm))
        except Exception as error:  # One folder must not hide the others.
            reason = " ".join(str(error).replace(f"{folder}{os.sep}", "").split())
            states.append(JobState(folder, "unreadable", note=reason[:_MAX_NOTE_LENGTH]))
    return states


def _state_of(folder: Path, ask_slurm: AskSlurm) -> JobState:
    # A starting job writes run.json before it removes queued.json, so this order finds either.
    queued = read_queued(folder)
    record = None if queued and not (folder / RECORD).exists() else read_record(folder)
    state = _as_recorded(folder, record) if record else JobState(folder, "queued")
    if not queued and state.status in ("finished", "failed", "pruned"):
        return state
    is_alive = not (folder / LOCK).is_fifo() and is_claimed(folder)
    if state.status == "running" and not is_alive:  # It may have ended between the two looks.
        state = _as_recorded(folder, record := read_record(folder))
    submitted = queued.slurm_job if queued else None
    state.slurm_job, listed = submitted or state.slurm_job, None
    if state.slurm_job and not is_alive:
        listed = ask_slurm(state.slurm_job, queued.cluster if queued else None)
    in_slurm, reason = listed or ("", "")
    # Nodes may not share locks. But a script of the user's own may outlive one of its runs.
    is_alive |= in_slurm == "RUNNING" and (folder / "slurm").is_dir()
    is_pending = in_slurm not in ("", "RUNNING", "COMPLETING") and not slurm.has_ended(in_slurm)
    is_dropped = queued and (listed is not None if submitted else queued.has_lost_its_sweep)

    if is_alive:
        state.status = "running" if queued else state.status
    elif is_pending:
        state.status, state.note = "queued", "" if reason == "None" else reason
    elif queued and not is_dropped:
        state.status, state.note = "queued", ""
    elif state.status == "running":
        state.status = "dead"
    elif not record and submitted:
        state.status, state.note = "dead", "its SLURM job ended before it began"
    elif not record:
        state.note = "its sweep has ended"
    if record and record.status == "running" and state.status != "queued":
        _catch_up(state, record)
    return state


def _as_recorded(folder: Path, record: Record) -> JobState:
    state = JobState(folder, record.status, record.step, record.total_steps or None)
    metrics, name = record.metrics, record.optimized_metric
    if rung := record.rung_at(record.step):
        metrics, name = rung["metrics"], rung["metric"]
    if record.is_paused:
        state.status = "paused"
    for key in (name or "", "test/acc", "test/loss", *metrics):
        if metrics.get(key) is not None:
            state.metric = key, float(metrics[key])
            break
    if record.attempts and (job_id := record.attempts[-1].get("slurm_job")):
        state.slurm_job = str(job_id)
    if record.error:
        state.note = record.error.strip().partition("\n")[0][:_MAX_NOTE_LENGTH]
    return state


def _catch_up(state: JobState, record: Record) -> None:
    """run.json is written only every few seconds, so the log is ahead of it."""
    latest: Line = {}
    for line in last_lines(state.path):
        latest |= line
    state.step = max(state.step, int(latest.get("step", 0)))
    for key in (state.metric[0] if state.metric else record.optimized_metric, "train/loss"):
        if isinstance(value := latest.get(key or ""), int | float):
            state.metric = str(key), value
        if state.metric:
            break
    if state.status == "running" and (speed := latest.get("samples_per_s")):
        state.samples_per_s = float(speed)
        with suppress(LookupError, TypeError):
            state.seconds_left = (record.total_steps - state.step) * _seconds_a_step(record, speed)


def _seconds_a_step(record: Record, speed: float) -> float:
    """With evaluations and checkpoints, once the attempt has recorded some steps."""
    attempt = record.attempts[-1]
    if attempt.get("seconds") and (steps := record.step - attempt["start_step"]) > 0:
        return attempt["seconds"] / steps
    return attempt["settings"]["trainer"]["batch_size"] / speed


_WATCH_INTERVAL_S, _INTERVAL_WITH_SLURM_S = 1.0, 5.0
_LIVELIEST_FIRST = ("running", "dead", "failed", "unreadable", "paused", "queued", "interrupted")


def status(folders: Sequence[Path], watch: bool = False, as_json: bool = False) -> int:
    states = states_of(find_runs(folders))
    # A sweep makes its folder before it has checked its configs.
    if not (states or watch or any(map(_is_new_sweep, folders))):
        raise UserError(
            f"found no runs in {printable(', '.join(map(str, folders)))}.\n"
            "Name a run's folder, a sweep's, or one above them."
        )
    if not watch:
        print(_as_json(states) if as_json else "\n".join(_lines(states)))
        return 0
    drawn = 0
    with suppress(KeyboardInterrupt):
        while True:
            if sys.stdout.isatty() and not as_json:
                drawn = _redraw(states, drawn)
            else:
                print(_as_json(states) if as_json else "\n".join([*_lines(states), ""]), flush=True)
            uses_slurm = any(s.slurm_job and s.status in ("running", "queued") for s in states)
            time.sleep(_INTERVAL_WITH_SLURM_S if uses_slurm else _WATCH_INTERVAL_S)
            states = states_of(find_runs(folders))
    return 0


def _is_new_sweep(folder: Path) -> bool:
    return (folder / "multirun.yaml").exists()


def _as_json(states: list[JobState]) -> str:
    return json.dumps(
        [
            {
                "path": os.path.abspath(state.path),
                "status": state.status,
                "step": state.step,
                "total_steps": state.total_steps,
            }
            for state in states
        ]
    )


def _redraw(states: list[JobState], drawn: int) -> int:
    """Over the last `drawn` lines. A line that wrapped or scrolled off could not be replaced."""
    width, height = shutil.get_terminal_size()
    if len(lines := _lines(states)) >= height:
        order = {name: place for place, name in enumerate(_LIVELIEST_FIRST)}
        lines = _lines(sorted(states, key=lambda state: order.get(state.status, len(order))))
        kept = max(height - 2, 1)
        lines[kept:] = [f"and {len(lines) - kept:,} more"]
    up = f"\x1b[{drawn}F" if drawn else ""
    text = "".join(f"{line[: width - 1]}\x1b[K\n" for line in lines)
    print(f"{up}{text}\x1b[J", end="", flush=True)
    return len(lines)


def _lines(states: list[JobState]) -> list[str]:
    counts = Counter(state.status for state in states).most_common()
    headline = f"{len(states):,} job{'s' * (len(states) != 1)}"
    if not states:
        return [headline]
    base = os.path.commonpath({os.path.dirname(os.path.abspath(s.path)) for s in states})
    cells: dict[str, Callable[[JobState], str | None]] = {
        "job": lambda s: os.path.abspath(s.path).removeprefix(base).lstrip(os.sep),
        "status": lambda s: s.status,
        "progress": _progress,
        "samples/s": lambda s: speed(s.samples_per_s) if s.samples_per_s else None,
        "left": lambda s: None if s.seconds_left is None else _duration(s.seconds_left),
        "metric": lambda s: f"{s.metric[0]} {s.metric[1]:.4g}" if s.metric else None,
        "SLURM job": lambda s: s.slurm_job,
        "note": lambda s: s.note,
    }
    columns = [
        [heading, *(MISSING if value is None else value for value in values)]
        for heading, cell in cells.items()
        if any(values := list(map(cell, states)))
    ]
    summary = ", ".join(f"{count:,} {name}" for name, count in counts)
    return [f"{headline}: {summary}", "", *table_lines(columns)]


def _progress(state: JobState) -> str | None:
    if not state.total_steps:
        return None
    return f"{state.step}/{state.total_steps} {100 * state.step // state.total_steps}%"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(max(seconds, 0)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
