"""Building the logger that the config names."""

from typing import Any

from ..config.job import Job
from .targets import build


def build_logger(job: Job, start_step: int) -> Any:
    """An object with `log(step, metrics)` and perhaps `close()`, or None. For rank 0 alone."""
    if not job.settings.logger:
        return None
    offered = {"run_dir": job.folder, "start_step": start_step, "config": job.config}
    return build(job.settings.logger, "logger", **offered)
