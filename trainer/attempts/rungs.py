"""The rungs of successive halving: where a run pauses, and what it has measured there."""

from ..config.job import Job
from ..config.schema import Settings
from ..storage.record import Record

RUNG = "rung"
"""In a job's options: N, for a job that pauses after 1/N of its steps."""


def step_of_rung(total_steps: int, divisor: int) -> int:
    return max(total_steps // divisor, 1)


def pause_step(job: Job, total_steps: int) -> int | None:
    if RUNG in job.options:
        return step_of_rung(total_steps, job.options[RUNG])
    return job.options.get("pause_at")


def asked_by(settings: Settings) -> list[str | None]:
    """An evaluation that was judged under other values of these says nothing for this job."""
    return [settings.optimized_metric, settings.optimized_mode]


def has_arrived(record: Record, job: Job) -> bool:
    """Whether the run has come as far as the job was to take it."""
    if record.status == "finished":
        return True
    if RUNG in job.options and record.status == "interrupted":
        return record.step >= step_of_rung(record.total_steps, job.options[RUNG])
    return record.status == "interrupted" and "pause_at" in job.options
