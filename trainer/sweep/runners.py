"""The two ways to run a sweep's jobs: by anyrank itself, or through a Hydra launcher plugin."""

import itertools
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from ...general_util.distributed import slurm
from ...general_util.distributed.failure import FAILED, INTERRUPTED, MISTAKE
from ...general_util.distributed.processes import environment, handling_stop_signals
from ...general_util.errors import UserError, print_error
from ...general_util.logger import get_child_logger
from ..config.job import Job
from ..config.sweep_secrets import handed_to_plugin, with_handed_secrets
from ..launch.fork_server import REQUEUE_SIGNALS
from ..launch.interpreter import PACKAGE_PARENT
from ..launch.ranks import own_topology
from ..launch.start import hand_to_slurm, run_here, start, wants_slurm
from ..storage.record_writer import record_death
from ..storage.run_folder import open_run
from .followers import Followers

log = get_child_logger("sweep")


class DirectRunner:
    def __init__(self, followers: Followers) -> None:
        self.only_submits = False
        self._followers = followers
        self._signals: list[signal.Signals] = []

    @property
    def was_told_to_stop(self) -> bool:
        """USR1 and USR2 do not count: after one of those, the next job must still requeue."""
        return any(received not in REQUEUE_SIGNALS for received in self._signals)

    def expect(self, job: Job) -> None:
        """Lets torch be imported for such jobs meanwhile, if they will run here."""
        if not (wants_slurm(job) or job.settings.dist.dry_run):
            self._followers.expect(job)

    def run(self, jobs: list[Job]) -> list[int]:
        statuses: list[int] = []
        with handling_stop_signals(self._signals.append):
            for for_slurm, group in itertools.groupby(jobs, wants_slurm):
                alike = list(group)
                if any(job.settings.dist.dry_run for job in alike):
                    self.only_submits = True
                    statuses += map(start, alike)
                elif for_slurm and (handed := hand_to_slurm(alike)) is not None:
                    queued = "SLURM_JOB_ID" not in os.environ
                    self.only_submits = queued and not alike[0].settings.dist.wait
                    statuses += handed
                else:
                    for job in alike:
                        if self.was_told_to_stop or INTERRUPTED in statuses:
                            statuses.append(INTERRUPTED)
                            continue
                        log.info(f"\nJob {len(statuses) + 1} of {len(jobs)}: {job.folder.name}")
                        statuses.append(self._followers.lead(job))
        return statuses


@dataclass
class RemoteTask:
    """What a launcher plugin runs on each of a job's tasks."""

    jobs: dict[int, Job] = field(default_factory=dict)

    def __call__(self, _cfg: DictConfig) -> tuple[int, str | None]:
        number = int(HydraConfig.get().job.num)
        job = with_handed_secrets(self.jobs[number], number)
        try:
            status = run_here(job, own_topology(job.settings.dist), isolated=True)
        except UserError as error:
            print_error(str(error))
            record_death(job.folder, str(error), job.config)
            status = MISTAKE
        return status, slurm.own_job_id(os.environ)


def run_through_plugin(launcher: Any, jobs: dict[int, Job], overrides: list[Any]) -> list[int]:
    """`jobs` go by Hydra's job numbers."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), PACKAGE_PARENT]))
    try:
        with environment({"PYTHONPATH": path}), handed_to_plugin(launcher, jobs) as handed:
            launcher.task_function.jobs = handed
            returns = launcher.launch(overrides, min(jobs))
    except RuntimeError as error:  # submitit raises it for a job that was refused or killed.
        print_error(f"Hydra's launcher gave up: {error}")
        return [0 if is_finished(job) else FAILED for job in jobs.values()]
    statuses = []
    for job, returned in zip(jobs.values(), returns, strict=True):
        status, job_id = returned.return_value
        # A job that has requeued itself has returned, but is not done.
        since = time.monotonic()
        while status and job_id and (state := slurm.job_state(job_id)) and not state.has_ended:
            time.sleep(slurm.poll_interval(time.monotonic() - since))
        # A mistake is final, and a finished run may be what it refused.
        statuses.append(0 if status != MISTAKE and is_finished(job) else status)
    return statuses


def is_finished(job: Job) -> bool:
    return holds_results(job.folder)


def holds_results(folder: Path) -> bool:
    with suppress(UserError):
        return open_run(folder).status == "finished"
    return False
