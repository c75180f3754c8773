"""The two ways to run a sweep's jobs: by anyrank itself, or through a Hydra launcher plugin."""

import itertools
import os
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from ...general_util.distributed import slurm
from ...general_util.distributed.failure import FAILED, INTERRUPTED, MISTAKE
from ...general_util.distributed.processes import environment
from ...general_util.distributed.rendezvous import meet
from ...general_util.distributed.topology import Topology
from ...general_util.errors import RunError, UserError, print_error
from ...general_util.logger import get_child_logger
from ..config.job import Job
from ..config.sweep_secrets import handed_to_plugin, with_handed_secrets
from ..launch.children import Result, StopSignals
from ..launch.fork_server import ForkServer
from ..launch.parallel import ParallelJobs
from ..launch.ranks import PACKAGE_PARENT, current_topology
from ..runs import code
from ..runs.resuming import has_reached_target
from .start import hand_to_slurm, is_slurm_here, run_here, start, wants_slurm
from .sweep_jobs import FrozenInputs

log = get_child_logger("sweep")


class DirectRunner:
    """Under a launcher, the first process runs Hydra's sweeper, and the others follow it."""

    def __init__(self, topology: Topology, timeout_s: float) -> None:
        self.only_submits, self.signals = False, StopSignals()
        self._topology, self._parallel = topology, ParallelJobs(topology, self.signals)
        self._channels = meet(topology, timeout_s)[0]
        self._jobs_run, self._logged_plan = 0, ""

    def expect(self, job: Job, count: int) -> None:
        """Lets torch be imported for `count` such jobs meanwhile, if they will run here."""
        if not (wants_slurm(job) or job.settings.dist.dry_run):
            self._parallel.begin_importing(job, min(count, job.settings.sweep.parallel or 1))

    def plan(self, batch: list[Job]) -> None:
        """Settles how many of these run at a time. Those that are finished are among them."""
        asked = batch[0].settings.sweep.parallel
        here = [job for job in batch if not job.settings.dist.dry_run]
        if any(map(wants_slurm, here)) and is_slurm_here():
            here = [job for job in here if not wants_slurm(job)]
        with self.signals.listening():
            self._parallel.plan(here, asked)
        slots, lines = self._parallel.slots, []
        if slots:
            gpus = f"{len(slots[0].gpus)} GPU(s) and " if slots[0].gpus else ""
            lines.append(f"{len(slots)} jobs at a time, each with {gpus}{slots[0].cores} core(s).")
        if max(len(slots), 1) < min(asked or 1, len(batch)):
            reason = "no more of them fit on this machine's GPUs or cores."
            if not (here and self._parallel.is_possible):
                reason = "SLURM or the launcher decides where jobs run."
            lines.append(f"sweep.parallel={asked} is not reached, since {reason}")
        if lines and self._logged_plan != (plan := " ".join(lines)):
            log.info(plan)
            self._logged_plan = plan

    def run(self, jobs: list[Job]) -> list[int]:
        statuses: list[int] = []
        with self.signals.listening():
            for for_slurm, group in itertools.groupby(jobs, wants_slurm):
                alike = list(group)
                if any(job.settings.dist.dry_run for job in alike):
                    self.only_submits = True
                    statuses += map(start, alike)
                elif for_slurm and (handed := hand_to_slurm(alike)) is not None:
                    queued = "SLURM_JOB_ID" not in os.environ
                    self.only_submits = queued and not alike[0].settings.dist.wait
                    statuses += handed
                elif self._parallel.slots:
                    statuses += self._parallel.run(alike)
                else:
                    for job in alike:
                        if not (self.signals.is_cancelled() or INTERRUPTED in statuses):
                            log.info(f"\nJob {len(statuses) + 1} of {len(jobs)}: {job.folder.name}")
                            statuses.append(self._lead(job))
                if self.signals.is_cancelled() or INTERRUPTED in statuses:
                    break
        return statuses + [INTERRUPTED] * (len(jobs) - len(statuses))

    def _lead(self, job: Job) -> int:
        for channel in self._channels.values():
            channel.send({"job": job.to_json()})
        statuses = [self._run_here(job)]
        for rank, channel in self._channels.items():
            if (answer := channel.receive()) is None:
                raise RunError(f"process {rank} of this sweep has died.\nRun the command again.")
            statuses.append(answer["status"])
        return INTERRUPTED if INTERRUPTED in statuses else max(statuses)

    def follow(self) -> int:
        """Run the leader's jobs, and return its exit status. A signal does not end the sweep."""
        leader = self._channels[0]
        with self.signals.listening(), tempfile.TemporaryDirectory() as scratch:
            frozen = FrozenInputs(Path(scratch))
            while (order := leader.receive()) and "job" in order:
                job = Job.from_json(order["job"])
                if not code.can_see_snapshot(job):  # A node with a disk of its own.
                    job = frozen.with_code([job])[0]
                leader.send({"status": self._run_here(job)})
        return order["status"] if order else FAILED

    def _run_here(self, job: Job) -> int:
        self._jobs_run += 1
        key = f"{self._topology.job_key}:job {self._jobs_run}"
        return _run_isolated(job, replace(self._topology, job_key=key), self._parallel.server())

    def close(self, status: int) -> None:
        """The leader gives the followers its exit status."""
        self._parallel.close()
        for channel in self._channels.values():
            if self._topology.rank == 0:
                channel.send({"status": status})
            channel.close()


def _run_isolated(job: Job, topology: Topology, server: ForkServer | None = None) -> int:
    """In child processes, so that a crash or a hang cannot affect the next job."""
    try:
        return run_here(job, topology, isolated=True, server=server)
    except UserError as error:
        if not topology.has_own_terminal:
            return MISTAKE
        return Result.of_death(job, str(error), MISTAKE).report()


@dataclass
class RemoteTask:
    """What a launcher plugin runs on each of a job's tasks."""

    jobs: dict[int, Job] = field(default_factory=dict)

    def __call__(self, _cfg: DictConfig) -> tuple[int, str | None]:
        number = int(HydraConfig.get().job.num)
        job = with_handed_secrets(self.jobs[number], number)
        status = _run_isolated(job, current_topology(job.settings.dist))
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
        return [0 if has_reached_target(job) else FAILED for job in jobs.values()]
    statuses = []
    for job, returned in zip(jobs.values(), returns, strict=True):
        status, job_id = returned.return_value
        # A job that has requeued itself has returned, but is not done.
        since = time.monotonic()
        while status and job_id and (state := slurm.job_state(job_id)) and not state.has_ended:
            time.sleep(slurm.poll_interval(time.monotonic() - since))
        # A mistake is final, and a finished run may be what it refused.
        statuses.append(0 if status != MISTAKE and has_reached_target(job) else status)
    return statuses
