"""The two ways to run a sweep's jobs: by anyrank itself, or through a Hydra launcher plugin."""

import copy
import itertools
import json
import os
import time
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus

from ...general_util import RunError, UserError, in_notebook, log, patched, print_error
from ...general_util.distributed import slurm
from ...general_util.distributed.failure import FAILED, INTERRUPTED, MISTAKE
from ...general_util.distributed.processes import StopSignals, count_cores, environment
from ...general_util.distributed.rendezvous import meet
from ...general_util.distributed.topology import Topology
from ...general_util.logger import showing_only_warnings
from ..config import Job
from ..config.secrets import for_shell, split_secrets
from ..launch.fork_server import ForkServer, Result
from ..launch.parallel import Slot, divide_machine, run_side_by_side, stays_in_process
from ..launch.ranks import PACKAGE_PARENT, count_local_ranks, current_topology
from ..runs import code, resuming
from .start import NO_SLURM, destination_of, run_here, start_on_slurm, wants_slurm

_SECRETS = "ANYRANK_SWEEP_SECRETS"


class DirectRunner:
    """Under a launcher, the first process runs Hydra's sweeper, and the others follow it."""

    def __init__(self, topology: Topology, timeout_s: float) -> None:
        self.only_submits, self.signals = False, StopSignals()
        self._topology, self._channels = topology, meet(topology, timeout_s)[0]
        # Otherwise a launcher has given this process one place among a job's ranks.
        may_fan_out = topology.launcher in ("none", "slurm", "pods")
        self._has_machine = topology.world_size == 1 and may_fan_out
        self._servers: dict[int, ForkServer] = defaultdict(ForkServer)  # By slot.
        self._slots: list[Slot] = []
        self._gpus: list[int] | None = None
        self._numbers, self._log_once = itertools.count(1), cache(log.info)

    def begin_importing(self, job: Job, count: int) -> None:
        """Lets torch be imported meanwhile, for as many of `count` such jobs as may run at once."""
        at_once = min(count, job.settings.sweep.parallel or 1, count_cores()[0])
        for slot in range(0 if stays_in_process(job) else at_once if self._has_machine else 1):
            self._servers[slot].begin_importing(job)

    def plan(self, batch: list[Job]) -> None:
        """Settles how many of these run at a time.

        Finished jobs count too, so that a job's threads do not depend on when it runs.
        """
        asked = batch[0].settings.sweep.parallel
        here = [job for job in batch if destination_of(job.settings.dist) == "here"]
        if any(wants_slurm(job.settings.dist) for job in here):
            self._log_once(NO_SLURM)
        self._slots = []
        if self._has_machine and len(here) > 1 and asked != 1 and not stays_in_process(here[0]):
            needs = [(j.settings, count_local_ranks(j.settings, self._topology)) for j in here]
            if self._gpus is None and {j.settings.trainer.device for j in here} - {"cpu", "mps"}:
                with self.signals.listening():
                    self._gpus = self._servers[0].usable_gpus(here[0], self.signals)
            self._slots = divide_machine(needs, asked, self._gpus or [])
        if (count := len(self._slots) or 1) > 1:
            cores, gpus = self._slots[0].cores, len(self._slots[0].gpus)
            self._log_once(f"{count} jobs at a time, each with {gpus} GPU(s) and {cores} core(s).")
        if count < min(asked or 1, len(batch)):
            self._log_once(
                f"sweep.parallel={asked} is not reached. It is limited by this machine's GPUs and "
                "cores, and does not apply under SLURM, a launcher, or to objects passed in Python."
            )

    def run(self, jobs: list[Job]) -> list[int]:
        """Each job's exit status. Once one is interrupted, no other starts."""
        statuses: list[int] = []
        with self.signals.listening():
            while len(statuses) < len(jobs) and not self.is_interrupted(statuses):
                statuses += self._run_next(jobs, done=len(statuses))
        return statuses + [INTERRUPTED] * (len(jobs) - len(statuses))

    def is_interrupted(self, statuses: list[int]) -> bool:
        return self.signals.is_cancelled() or INTERRUPTED in statuses

    def _run_next(self, jobs: list[Job], done: int) -> list[int]:
        """The statuses of the next job, and of those after it that can go along."""
        job = jobs[done]
        where = destination_of(job.settings.dist)
        alike = itertools.takewhile(lambda j: destination_of(j.settings.dist) == where, jobs[done:])
        self.only_submits |= where == "dry run" or (where == "queue" and not job.settings.dist.wait)
        if where in ("queue", "dry run"):
            return start_on_slurm(list(alike))
        if where == "here" and len(self._slots) > 1:
            slots = [(slot, self._servers[index]) for index, slot in enumerate(self._slots)]
            return run_side_by_side(list(alike), slots, self._topology, self.signals)
        log.info(f"\nJob {done + 1} of {len(jobs)}: {job.folder.name}")
        if where == "step":
            return start_on_slurm([job])
        for channel in self._channels.values():
            channel.send({"job": job.to_json()})
        with showing_only_warnings() if in_notebook() else nullcontext():  # Its bar is enough.
            statuses = [self._run_here(job)]
        for rank, channel in self._channels.items():
            if (answer := channel.receive()) is None:
                raise RunError(f"process {rank} of this sweep has died.\nRun the command again.")
            statuses.append(answer["status"])
        return [INTERRUPTED if INTERRUPTED in statuses else max(statuses)]

    def follow(self) -> int:
        """Run the leader's jobs, and return its exit status. A signal does not end the sweep."""
        leader = self._channels[0]
        with self.signals.listening():
            while (order := leader.receive()) and "job" in order:
                job = Job.from_json(order["job"])
                # A node with a disk of its own runs its own copy, which the ranks then compare.
                job = job if code.can_see_snapshot(job) else replace(job, snapshot=None)
                leader.send({"status": self._run_here(job)})
        return order["status"] if order else FAILED

    def _run_here(self, job: Job) -> int:
        key = f"{self._topology.job_key}:job {next(self._numbers)}"
        return _run_isolated(job, replace(self._topology, job_key=key), self._servers[0])

    def close(self, status: int) -> None:
        """The leader gives the followers its exit status."""
        for server in self._servers.values():
            server.close()
        for channel in self._channels.values():
            if self._topology.rank == 0:
                channel.send({"status": status})
            channel.close()


def _run_isolated(job: Job, topology: Topology, server: ForkServer | None = None) -> int:
    """In child processes where it can be, so that a crash or a hang cannot affect the next job."""
    try:
        return run_here(job, topology, isolated=not stays_in_process(job), server=server)
    except UserError as error:
        if topology.shows_errors:
            Result.of_death(job, str(error)).report()
        return MISTAKE


class RemoteTask:
    """What a launcher plugin runs on each of a job's tasks."""

    jobs: list[Job]

    def __call__(self, _cfg: object) -> tuple[int, str | None]:
        job = self.jobs[int(HydraConfig.get().job.num)]
        secrets = json.loads(os.environ.get(_SECRETS, "{}")).get(job.folder.name, {})
        status = _run_isolated(replace(job, secrets=secrets), current_topology(job.settings.dist))
        return status, slurm.current_job_id(os.environ)


def _waiting_for_all_jobs() -> AbstractContextManager[None]:
    """A killed job counts as failed. The others still run, and must not be taken for failed too."""
    import submitit

    results = submitit.Job.results

    def results_or_failure(queued: Any) -> list[Any]:
        try:
            return results(queued)
        except RuntimeError as error:
            print_error(f"Hydra's launcher has lost a job: {error}")
            return [JobReturn(status=JobStatus.COMPLETED, _return_value=(FAILED, None))]

    return patched("submitit.Job.results", results_or_failure)


def run_through_plugin(launcher: Any, jobs: list[Job], overrides: list[Any]) -> list[int]:
    """A plugin pickles the jobs and stores its script, so secrets travel in the environment."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), PACKAGE_PARENT]))
    secrets = json.dumps({job.folder.name: job.variables for job in jobs})
    variables, launcher = {"PYTHONPATH": path, _SECRETS: secrets}, copy.copy(launcher)
    launcher.task_function.jobs = [replace(job, secrets={}) for job in jobs]
    if isinstance(params := getattr(launcher, "params", None), dict) and params.get("setup"):
        shown, found = split_secrets({"launcher_setup": list(params["setup"])})
        variables |= found
        launcher.params = params | {"setup": list(map(for_shell, shown["launcher_setup"]))}
    HydraConfig.instance().set_config(launcher.config)  # submitit pickles Hydra's singletons.
    try:
        with environment(variables), _waiting_for_all_jobs():
            returns = launcher.launch(overrides, 0)
    except RuntimeError as error:  # submitit raises it if SLURM refuses the jobs.
        print_error(f"Hydra's launcher gave up: {error}")
        return [0 if resuming.has_reached_target(job) else FAILED for job in jobs]
    statuses = []
    for job, returned in zip(jobs, returns, strict=True):
        (status, job_id), since = returned.return_value, time.monotonic()
        # A job that has requeued itself has returned, but is not done.
        while status and job_id and slurm.state_unless_ended(job_id):
            time.sleep(slurm.poll_interval(time.monotonic() - since))
        # A mistake is final, and a finished run may be what it refused.
        statuses.append(0 if status != MISTAKE and resuming.has_reached_target(job) else status)
    return statuses
