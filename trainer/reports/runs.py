"""Finding the folders of jobs, and how far each one is. `status`, reports and diffs share this."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...general_util.distributed import slurm
from ...general_util.errors import UserError
from ..config.schema import Node
from ..runs.record import Record
from ..runs.run_folder import CONFIG, LOCK, QUEUED, RECORD, is_claimed, read_queued
from ..runs.stored_run import StoredRun, open_run, read_record
from .history import Line, last_lines

FINISHED, PRUNED = "finished", "pruned"
_MAX_NOTE_LENGTH = 1000

SlurmQueue = Callable[[str | None], dict[str, tuple[str, str]] | None]
"""From a cluster to the state and reason of each job id. None if SLURM does not answer."""


@dataclass
class JobState:
    path: Path
    status: str
    """That of run.json, or queued, paused, dead, unreadable or not started."""
    note: str = ""
    """Why it waits, or cannot be read."""
    record: Record = field(default_factory=Record)
    latest: Line = field(default_factory=dict)
    """The newest value of each metric."""
    slurm_job: str | None = None
    queued_config: Node | None = None
    run: StoredRun | None = None

    @classmethod
    def unreadable(cls, folder: Path, error: Exception) -> "JobState":
        reason = " ".join(str(error).replace(f"{folder}{os.sep}", "").split())
        return cls(folder, "unreadable", reason[:_MAX_NOTE_LENGTH])

    @property
    def step(self) -> int:
        return max(self.record.step, int(self.latest.get("step", 0)))

    @property
    def error(self) -> str:
        return (self.record.error or "").strip().partition("\n")[0][:_MAX_NOTE_LENGTH]

    @property
    def optimized_metric(self) -> str | None:
        rung = self.record.rung_at(self.step)
        return rung["metric"] if rung else self.record.optimized_metric


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Each job's folder at or below `folders` once, and each folder that cannot be searched."""
    for folder in folders:
        if not os.path.isdir(folder):
            raise UserError(f"{folder} is not a folder.\nName a run's folder, or one above it.")
    found, seen, pending = [], set(), list(reversed(folders))
    while pending:
        if (real := os.path.realpath(folder := pending.pop())) in seen:
            continue
        seen.add(real)
        try:
            names = sorted(os.listdir(folder), reverse=True)
        except OSError:
            found.append(folder)
            continue
        if RECORD in names or QUEUED in names:
            found.append(folder)
        else:
            pending += filter(os.path.isdir, (folder / name for name in names if name[0] != "."))
    return found


def read_state(
    folder: Path, slurm_queue: SlurmQueue = lambda _: None, with_config: bool = False
) -> JobState:
    """From the job's files, its lock and SLURM's queue. Parsing the config takes longest."""
    if pipes := [name for name in (CONFIG, LOCK) if (folder / name).is_fifo()]:
        raise UserError(f"{pipes[0]} is a pipe, not a file.")
    # A job takes the lock, writes run.json and removes queued.json. This order misses none of it.
    queued, is_alive = read_queued(folder), is_claimed(folder)
    state = JobState(folder, "not started", queued_config=queued.config if queued else None)
    if has_record := folder.exists() and RECORD in os.listdir(folder):
        _read_progress(state, with_config)
    if not queued and state.status in (FINISHED, "failed", PRUNED):
        return state

    submitted = queued.slurm_job if queued else None
    state.slurm_job, listed = submitted or state.slurm_job, None
    is_alive = is_alive or is_claimed(folder)
    if state.slurm_job and not is_alive:
        listed = slurm_queue(queued.cluster if queued else None)
    in_slurm, reason = (listed or {}).get(state.slurm_job or "", ("", ""))
    # Nodes may not share locks. But a script of the user's own may outlive one of its runs.
    is_alive |= in_slurm == "RUNNING" and (folder / "slurm").is_dir()
    is_pending = in_slurm not in ("", "RUNNING", "COMPLETING") and not slurm.has_ended(in_slurm)
    is_dropped = queued and (listed is not None if submitted else queued.has_lost_its_sweep)

    if is_alive:
        state.status = "running" if queued else state.status
    elif is_pending:
        state.status, state.note = "queued", "" if reason == "None" else reason
    elif queued and not is_dropped:
        state.status = "queued"
    elif state.status == "running":
        state.status = "dead"
    elif submitted and not has_record:
        state.status, state.note = "dead", "its SLURM job ended before it began"
    elif queued and not has_record:
        state.status, state.note = "queued", "its sweep has ended"
    return state


def _read_progress(state: JobState, with_config: bool) -> None:
    state.run = open_run(state.path) if with_config else None
    state.record = record = state.run.stored if state.run else read_record(state.path)
    record.attempts = [attempt for attempt in record.attempts if isinstance(attempt, dict)]
    state.status = "paused" if record.is_paused else record.status
    state.latest = dict(record.metrics)
    # run.json is written only every few seconds, so the log of a live run is ahead of it.
    if record.status in ("running", "interrupted"):
        with suppress(OSError):
            for line in last_lines(state.path):
                state.latest |= line
    if rung := record.rung_at(state.step):
        state.latest |= rung["metrics"]
    if record.attempts and (job_id := record.attempts[-1].get("slurm_job")):
        state.slurm_job = str(job_id)
