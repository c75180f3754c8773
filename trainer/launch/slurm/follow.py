"""Following submitted jobs: their state, their logs and their results.

submitit's own waiting needs accounting; without it, it waits for ever on a job that was killed.
"""

import shlex
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ....general_util.distributed import slurm
from ....general_util.distributed.failure import FAILED, INTERRUPTED
from ....general_util.distributed.processes import handling_stop_signals
from ....general_util.errors import UserError, print_error
from ...attempts.rungs import has_arrived
from ...config.job import Job
from ...storage.queued import remove_queued
from ...storage.record_writer import record_death
from ...storage.run_folder import is_claimed, open_run

_LONGEST_SILENCE_S = 600


@dataclass
class Submitted:
    id: str
    job: Job
    log_folder: Path
    cluster: str | None = None
    """None is the login node's own."""
    shown_state: str = ""
    shown_bytes: dict[Path, int] = field(default_factory=dict)
    status: int | None = None

    def show_log(self, labelled: bool) -> None:
        prefix = f"[{self.id}] " if labelled else ""
        for path in sorted(self.log_folder.glob(f"{self.id}_*_log.out")):
            with path.open("rb") as file:
                file.seek(self.shown_bytes.get(path, 0))
                new = file.read()
            new = new[: new.rfind(b"\n") + 1]
            self.shown_bytes[path] = self.shown_bytes.get(path, 0) + len(new)
            for line in new.decode(errors="replace").splitlines():
                if not line.startswith("submitit INFO"):
                    print(prefix + line, flush=True)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def cancel_command(submitted: list[Submitted]) -> str:
    return "; ".join(
        shlex.join(["scancel", *slurm.on_cluster(cluster), *(entry.id for entry in entries)])
        for cluster, entries in _by_cluster(submitted).items()
    )


def _by_cluster(submitted: list[Submitted]) -> dict[str | None, list[Submitted]]:
    groups = defaultdict(list)
    for entry in submitted:
        groups[entry.cluster].append(entry)
    return groups


def follow(submitted: list[Submitted]) -> list[int]:
    """Each job's exit status. A signal ends the following, and leaves the jobs running."""
    started = answered = ask_at = time.monotonic()
    signalled: list[object] = []
    labelled = len(submitted) > 1
    with handling_stop_signals(signalled.append):
        while (waiting := [entry for entry in submitted if entry.status is None]) and not signalled:
            if time.monotonic() < ask_at:
                # Logs are files, so they can be read far more often than the controller is asked.
                running = [entry for entry in waiting if "PENDING" not in entry.shown_state]
                for entry in running:
                    entry.show_log(labelled)
                until = min(ask_at, time.monotonic() + max(len(running) / 20, 0.5))
                while time.monotonic() < until and not signalled:
                    time.sleep(0.1)
                continue
            try:
                for cluster, entries in _by_cluster(waiting).items():
                    listed = slurm.list_jobs(cluster)
                    for entry in entries:
                        _update(entry, listed.get(entry.id), labelled)
                answered = time.monotonic()
            except slurm.SlurmError as error:
                if time.monotonic() - answered > _LONGEST_SILENCE_S:
                    print_error(str(error))
                    break
            ask_at = time.monotonic() + slurm.poll_interval(time.monotonic() - started)
    if waiting:
        ids = " ".join(entry.id for entry in waiting)
        _say(f"Stopped following; these jobs go on: {ids}. Cancel with: {cancel_command(waiting)}")
        raise SystemExit(INTERRUPTED)
    return [entry.status or 0 for entry in submitted]


def _update(entry: Submitted, listed: tuple[str, str] | None, labelled: bool) -> None:
    name, reason = listed or (None, "")
    state = None
    # Only scontrol gives an exit status in one form across versions, or a colleague's job.
    if name is None or (slurm.has_ended(name) and name != "COMPLETED"):
        state = slurm.job_state(entry.id, entry.cluster)
        name, reason = (state.state, state.reason) if state else (None, "")
    if name != "PENDING" or "PENDING" not in entry.shown_state:
        entry.show_log(labelled)
    shown = f"{name} ({reason})" if name == "PENDING" else name or "no longer known to SLURM"
    if shown != entry.shown_state and name != "COMPLETING":
        _say(f"Job {entry.id}: {shown.removesuffix(' (None)')}")
        entry.shown_state = shown
    if name is None or slurm.has_ended(name):
        entry.status = 0 if name == "COMPLETED" else _status_of(entry, state)
        if entry.job.kind == "train":
            remove_queued(entry.job.folder)


def _status_of(entry: Submitted, state: slurm.JobState | None) -> int:
    job = entry.job
    if job.kind == "train" and not is_claimed(job.folder):
        ending = f"SLURM job {entry.id} ended as {state.state if state else 'unknown'}."
        record_death(job.folder, ending, job.config if job.in_sweep else None)
        with suppress(UserError):
            record = open_run(job.folder).stored
            if state is None and has_arrived(record, job):
                return 0
            # A paused run keeps its status through an attempt that fails before its first step.
            has_failed = state and state.state == "FAILED" and state.exit_status != INTERRUPTED
            if record.status == "interrupted" and not (has_failed and record.is_paused):
                return INTERRUPTED
    return state.exit_status if state and 0 < state.exit_status < 128 else FAILED
