"""Keeping each job's queued.json true, so that `status` and reports show it before it starts."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...general_util.distributed.failure import INTERRUPTED
from ...general_util.errors import UserError
from ..attempts.resuming import planned_steps
from ..config.job import Job
from ..storage.queued import Queued, read_queued, remove_queued
from ..storage.record_writer import record_death, record_queued
from ..storage.run_folder import holds_run, open_run


def enter(job: Job) -> None:
    if not (job.settings.dist.dry_run or _only_compares_data(job)):
        earlier = read_queued(job.folder)
        # Whether an earlier SLURM job still waits is found out on submitting.
        is_submitted = earlier and earlier.slurm_job and job.settings.dist.name == "slurm"
        if not (is_submitted or (earlier and earlier == Queued(earlier.config))):
            record_queued(job.folder, job.config)


def _only_compares_data(job: Job) -> bool:
    with suppress(UserError):
        run = open_run(job.folder)
        return run.status == "finished" and planned_steps(run, job) == run.stored.total_steps
    return False


def leave(job: Job, status: int) -> None:
    """For a job that has had its turn, or has lost it to an interruption."""
    if status not in (0, INTERRUPTED) and not holds_run(job.folder):
        record_death(job.folder, "the job failed before it could write to its folder.", job.config)
    if status != INTERRUPTED:
        remove_queued(job.folder)


def dissolve(folders: Iterable[Path]) -> None:
    """At the sweep's end. A job that never started has nothing else to show that it exists."""
    for folder in folders:
        if (queued := read_queued(folder)) and not queued.slurm_job and holds_run(folder):
            remove_queued(folder)
