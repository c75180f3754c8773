"""Following submitted jobs: their state, their logs and their results.

submitit's own waiting needs accounting; without it, it waits for ever on a job that was killed.
"""

import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from ....general_util.distributed import slurm
from ....general_util.distributed.lifeline import FAILED, INTERRUPTED, print_error
from ....general_util.distributed.processes import handling_stop_signals
from ....general_util.errors import UserError
from ...config.job import Job
from ...storage.record_writer import record_death
from ...storage.run_folder import is_claimed, open_run

_LONGEST_SILENCE_S = 600


@dataclass
class Submitted:
    id: str
    job: Job
    log_folder: Path
    shown_state: str = ""
    shown_bytes: dict[Path, int] = field(default_factory=dict)
    status: int | None = None

    def show_log(self, prefix: str) -> None:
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


def follow(submitted: list[Submitted]) -> list[int]:
    """Each job's exit status. A signal ends the following, and leaves the jobs running."""
    started = answered = time.monotonic()
    signalled: list[object] = []
    with handling_stop_signals(signalled.append):
        while (waiting := [entry for entry in submitted if entry.status is None]) and not signalled:
            try:
                for entry in waiting:
                    _look_at(entry, f"[{entry.id}] " if len(submitted) > 1 else "")
                answered = time.monotonic()
            except slurm.SlurmError as error:
                if time.monotonic() - answered > _LONGEST_SILENCE_S:
                    print_error(str(error))
                    break
            # Poll often at first, then less often, to spare the controller.
            pause = min(0.5 + (time.monotonic() - started) / 60, 15) * max(len(waiting) / 10, 1)
            until = time.monotonic() + pause
            while time.monotonic() < until and not signalled:
                time.sleep(0.1)
    if waiting:
        ids = " ".join(entry.id for entry in waiting)
        _say(f"Stopped following; these jobs go on: {ids}. Cancel with: scancel {ids}")
        raise SystemExit(INTERRUPTED)
    return [entry.status or 0 for entry in submitted]


def _look_at(entry: Submitted, prefix: str) -> None:
    state = slurm.job_state(entry.id)
    entry.show_log(prefix)
    name = state.state if state else "no longer known to SLURM"
    shown = f"{name} ({state.reason})" if state and name == "PENDING" else name
    if shown != entry.shown_state and name != "COMPLETING":
        _say(f"Job {entry.id}: {shown.removesuffix(' (None)')}")
        entry.shown_state = shown
    if state is None or state.has_ended:
        entry.status = _status_of(entry, state)


def _status_of(entry: Submitted, state: slurm.JobState | None) -> int:
    job = entry.job
    if state and state.state == "COMPLETED":
        return 0
    if job.kind == "train" and not is_claimed(job.folder):
        ending = f"SLURM job {entry.id} ended as {state.state if state else 'unknown'}."
        record_death(job.folder, ending)
        try:
            status = open_run(job.folder).status
        except UserError:
            status = "failed"
        if status == "interrupted" or (status == "finished" and state is None):
            return INTERRUPTED if status == "interrupted" else 0
    return state.exit_status if state and 0 < state.exit_status < 128 else FAILED
