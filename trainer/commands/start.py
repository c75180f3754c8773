"""Deciding how a job starts: here, as several ranks, as an srun step, or through the queue."""

import os
from dataclasses import replace

from ...general_util.distributed import slurm
from ...general_util.distributed.topology import INHERITED, Topology, detect_launcher
from ...general_util.logger import get_child_logger, tolerating_closed_output
from ..config.job import Job
from ..launch.children import run_children
from ..launch.fork_server import ForkServer
from ..launch.ranks import count_local_ranks, current_topology
from ..launch.srun import run_steps
from ..runs import code, pinning, resuming
from .worker import run_rank

log = get_child_logger("launch")


def wants_slurm(job: Job) -> bool:
    """Whether SLURM has yet to start the job's tasks."""
    return job.settings.dist.name == "slurm" and detect_launcher(os.environ) == "none"


@tolerating_closed_output()
def start(job: Job, *, raises: bool = False) -> int:
    """Run the job to its end, and return the exit status."""
    topology = current_topology(job.settings.dist)
    if job.settings.dist.dry_run:
        from ..launch.slurm_submit import print_script

        return print_script(job) if topology.rank == 0 else 0
    job = resuming.as_before_requeue(job)
    if job.kind == "train" and job.is_composed and not is_submitted(job):
        job = replace(job, config=pinning.with_commits(job.config, {}))
    if job.kind == "train" and topology.launcher == "none" and topology.world_size == 1:
        run = resuming.earlier_run(job)
        if run and resuming.is_complete(run, job):
            log.info(resuming.describe_complete(run))
            return 0
    if wants_slurm(job) and (status := hand_to_slurm([job])) is not None:
        return status[0]
    return run_here(job, topology, raises=raises)


def is_submitted(job: Job) -> bool:
    """Such a job asks the Hub itself: its nodes may have nothing but their cache."""
    return wants_slurm(job) and is_slurm_here()


def is_slurm_here() -> bool:
    return "SLURM_JOB_ID" in os.environ or slurm.list_partitions() is not None


def hand_to_slurm(jobs: list[Job]) -> list[int] | None:
    """Each job's status, or None where there is no SLURM."""
    if "SLURM_JOB_ID" in os.environ:
        return run_steps(jobs)
    if (partitions := slurm.list_partitions()) is not None:
        from ..launch.slurm_submit import submit_and_follow

        return submit_and_follow(jobs, partitions)
    log.info("There is no SLURM cluster here, so this runs on this machine.")
    return None


def run_here(
    job: Job,
    topology: Topology,
    *,
    isolated: bool = False,
    raises: bool = False,
    server: ForkServer | None = None,
) -> int:
    """`isolated` gives even one rank a process of its own, whose crash this one survives."""
    count = count_local_ranks(job.settings, topology)
    job = resuming.as_before_requeue(job)
    # A module that registers something cannot be imported twice in one process.
    isolated = isolated or (INHERITED not in os.environ and code.has_imported_other_code(job))
    if count == 1 and not isolated:
        with code.importing_from(job):
            return run_rank(job, topology, raises=raises)
    return run_children(job, topology.fanned_out(count), server).report()
