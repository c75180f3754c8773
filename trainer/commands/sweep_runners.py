"""The two ways to run a sweep's jobs: by anyrank itself, or through a Hydra launcher plugin."""

import itertools
import os
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from ...general_util.distributed import slurm
from ...general_util.distributed.failure import FAILED, INTERRUPTED, MISTAKE
from ...general_util.distributed.processes import environment, handling_stop_signals
from ...general_util.distributed.rendezvous import meet
from ...general_util.distributed.topology import Topology
from ...general_util.errors import RunError, UserError, print_error
from ...general_util.logger import get_child_logger
from ..config.job import Job
from ..config.sweep_secrets import handed_to_plugin, with_handed_secrets
from ..launch.fork_server import REQUEUE_SIGNALS, ForkServer
from ..launch.ranks import PACKAGE_PARENT, own_topology
from ..runs import code
from ..runs.record_writer import record_death
from ..runs.resuming import has_reached_target
from ..runs.stored_run import open_run
from .start import hand_to_slurm, is_slurm_here, run_here, start, wants_slurm
from .sweep_inputs import FrozenInputs
from .sweep_parallel import ParallelJobs

# A sweep under a launcher: its first process runs Hydra's sweeper, and the others follow.
#
# Each job runs in its own child processes, so a crash or a hang cannot affect the next job.


class Followers:
    def __init__(self, topology: Topology, timeout_s: float) -> None:
        self.topology, self.server = topology, ForkServer()
        self._channels = meet(topology, timeout_s)[0]
        self._jobs_run = 0

    def lead(self, job: Job) -> int:
        for channel in self._channels.values():
            channel.send({"job": job.to_json()})
        statuses = [self._run(job)]
        for rank, channel in self._channels.items():
            if (answer := channel.receive()) is None:
                raise RunError(f"process {rank} of this sweep has died.\nRun the command again.")
            statuses.append(answer["status"])
        return INTERRUPTED if INTERRUPTED in statuses else max(statuses)

    def dismiss(self, status: int) -> None:
        self.server.close()
        for channel in self._channels.values():
            channel.send({"status": status})
            channel.close()

    def follow(self) -> int:
        """Run the leader's jobs, and return its exit status."""
        leader = self._channels[0]
        with tempfile.TemporaryDirectory(prefix="anyrank-sweep-") as scratch:
            frozen = FrozenInputs(Path(scratch))
            while (order := leader.receive()) and "job" in order:
                job = Job.from_json(order["job"])
                if not code.can_see_snapshot(job):  # A node with a disk of its own.
                    job = frozen.with_code([job])[0]
                leader.send({"status": self._run(job)})
        leader.close()
        self.server.close()
        return order["status"] if order else 1

    def _run(self, job: Job) -> int:
        self._jobs_run += 1
        key = f"{self.topology.job_key}:job {self._jobs_run}"
        try:
            topology = replace(self.topology, job_key=key)
            return run_here(job, topology, isolated=True, server=self.server)
        except UserError as error:
            if self.topology.has_own_terminal:
                print_error(str(error))
            if self.topology.rank == 0:
                record_death(job.folder, str(error), job.config)
            return MISTAKE


log = get_child_logger("sweep")


class DirectRunner:
    def __init__(self, followers: Followers) -> None:
        self.only_submits = False
        self._followers = followers
        self._parallel = ParallelJobs(followers.topology, followers.server)
        self._signals: list[signal.Signals] = []
        self._said = ""

    @property
    def was_told_to_stop(self) -> bool:
        """USR1 and USR2 do not count: after one of those, the next job must still requeue."""
        return any(received not in REQUEUE_SIGNALS for received in self._signals)

    def expect(self, job: Job, count: int) -> None:
        """Lets torch be imported for `count` such jobs meanwhile, if they will run here."""
        if not (wants_slurm(job) or job.settings.dist.dry_run):
            self._followers.server.begin_importing(job)
            self._parallel.expect(job, min(count, job.settings.sweep.parallel or 1))

    def plan(self, batch: list[Job]) -> None:
        """Settles how many of these run at a time. Those that are finished are among them."""
        asked = batch[0].settings.sweep.parallel
        here = [job for job in batch if not job.settings.dist.dry_run]
        if any(map(wants_slurm, here)) and is_slurm_here():
            here = [job for job in here if not wants_slurm(job)]
        with handling_stop_signals(self._signals.append):
            self._parallel.plan(here, asked, lambda: self.was_told_to_stop)
        slots, words = self._parallel.slots, []
        if slots:
            gpus = f"{len(slots[0].gpus)} GPU(s) and " if slots[0].gpus else ""
            words.append(f"{len(slots)} jobs at a time, each with {gpus}{slots[0].cores} core(s).")
        if max(len(slots), 1) < min(asked or 1, len(batch)):
            reason = "no more of them fit on this machine's GPUs or cores."
            if not (here and self._parallel.is_possible):
                reason = "SLURM or the launcher decides where jobs run."
            words.append(f"sweep.parallel={asked} is not reached, since {reason}")
        if words and self._said != (said := " ".join(words)):
            log.info(said)
            self._said = said

    def close(self) -> None:
        self._parallel.close()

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
                elif self._parallel.slots and INTERRUPTED not in statuses:
                    statuses += self._parallel.run(alike, lambda: self.was_told_to_stop)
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
        return [0 if is_done(job) else FAILED for job in jobs.values()]
    statuses = []
    for job, returned in zip(jobs.values(), returns, strict=True):
        status, job_id = returned.return_value
        # A job that has requeued itself has returned, but is not done.
        since = time.monotonic()
        while status and job_id and (state := slurm.job_state(job_id)) and not state.has_ended:
            time.sleep(slurm.poll_interval(time.monotonic() - since))
        # A mistake is final, and a finished run may be what it refused.
        statuses.append(0 if status != MISTAKE and is_done(job) else status)
    return statuses


def is_done(job: Job) -> bool:
    return has_reached_target(job)


def holds_results(folder: Path) -> bool:
    with suppress(UserError):
        return open_run(folder).status == "finished"
    return False
