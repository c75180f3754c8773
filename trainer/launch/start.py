"""Deciding how a job starts: here, as several ranks, as an srun step, or through the queue."""

import os
import uuid
from dataclasses import replace

from ...general_util import slurm
from ...general_util.errors import UserError
from ...general_util.hostlist import expand_task_counts
from ...general_util.logger import get_child_logger
from ...general_util.processes import launcher_pids
from ...general_util.topology import (
    INHERITED,
    Environment,
    Mesh,
    Topology,
    detect_launcher,
    read_topology,
)
from .. import resuming
from ..config.schema import DistSettings, Settings
from ..job import Job
from .children import run_children
from .worker import run_rank

log = get_child_logger("launch")


def locate(dist: DistSettings) -> Topology:
    """This process's place among those that were started for the same command."""
    by_hand = dist.name != "slurm"  # Under dist=slurm, the node count is a request.
    topology = read_topology(
        os.environ,
        nnodes=dist.nnodes if by_hand else None,
        node_rank=dist.node_rank if by_hand else None,
        init_method=dist.init_method,
        launcher_pid=next(iter(launcher_pids()), None),
    )
    if topology.world_size == 1 and INHERITED not in os.environ:
        return replace(topology, job_key=uuid.uuid4().hex)
    return topology


def is_alone(topology: Topology) -> bool:
    return topology.launcher == "none" and topology.world_size == 1


def wants_slurm(job: Job) -> bool:
    """Whether SLURM has yet to start the job's tasks."""
    return job.settings.dist.name == "slurm" and detect_launcher(os.environ) == "none"


def start(job: Job, *, raises: bool = False) -> int:
    """Run the job to its end, and return the exit status."""
    topology = locate(job.settings.dist)
    if job.settings.dist.dry_run:
        from .submit import print_script

        return print_script(job) if topology.rank == 0 else 0
    if job.kind == "train" and is_alone(topology):
        run = resuming.earlier_run(job)
        if run and resuming.is_complete(run, job):
            log.info(resuming.describe_complete(run))
            return 0
    if wants_slurm(job) and (status := hand_to_slurm([job])) is not None:
        return status[0]
    return run_here(job, topology, raises=raises)


def hand_to_slurm(jobs: list[Job]) -> list[int] | None:
    """Each job's status, or None where there is no SLURM."""
    if "SLURM_JOB_ID" in os.environ:
        from .srun import run_steps

        return run_steps(jobs)
    if (partitions := slurm.list_partitions()) is not None:
        from .submit import submit_and_follow

        return submit_and_follow(jobs, partitions)
    log.info("There is no SLURM cluster here, so this runs on this machine.")
    return None


def run_here(job: Job, topology: Topology, *, isolated: bool = False, raises: bool = False) -> int:
    """`isolated` gives even one rank a process of its own, whose crash this one survives."""
    settings, count = job.settings, 1
    if INHERITED not in os.environ:
        count = ranks_to_start(settings, topology, os.environ, _count_gpus(settings, topology))
    check_ranks(settings, topology.world_size * count)
    if count == 1 and not isolated:
        return run_rank(job, topology, raises=raises)
    return run_children(job, topology.fanned_out(count))


def ranks_to_start(settings: Settings, topology: Topology, env: Environment, gpus: int) -> int:
    """How many ranks this process stands for: more than one only if it has a node to itself."""
    nproc, nnodes, here = settings.dist.nproc, settings.dist.nnodes, topology.local_world_size
    is_rank = here > 1 or topology.launcher in ("torchrun", "deepspeed", "environment")
    if is_rank and nproc not in (None, here):
        raise UserError(
            f"dist.nproc={nproc}, but the launcher ({topology.launcher}) started {here} on this "
            "node.\nLeave dist.nproc out: the launcher decides."
        )
    if topology.launcher != "none" and nnodes and nnodes * here != topology.world_size:
        raise UserError(
            f"dist.nnodes={nnodes} does not fit the {topology.world_size} processes that the "
            f"launcher ({topology.launcher}) started.\nLeave dist.nnodes out: the launcher decides."
        )
    if is_rank or nproc:
        return 1 if is_rank else nproc or 1
    if settings.engine_name == "data_parallel":
        return 1
    if topology.launcher == "pods":
        asked = env.get("PET_NPROC_PER_NODE") or env.get("NPROC_PER_NODE") or "1"
        return int(asked) if asked.isdigit() and int(asked) > 0 else max(gpus, 1)
    if topology.launcher == "slurm" and settings.dist.name == "slurm":
        all_alone = max(expand_task_counts(env.get("SLURM_STEP_TASKS_PER_NODE", "1"))) == 1
        return max(gpus, 1) if all_alone else 1
    return 1


def check_ranks(settings: Settings, world_size: int) -> None:
    dist = settings.dist
    Mesh.of(0, world_size, tensor=dist.tensor_parallel, pipeline=dist.pipeline_parallel)
    if settings.engine_name == "data_parallel" and world_size > 1:
        raise UserError(
            f"engine=data_parallel is one process with several GPUs, and this job has "
            f"{world_size} ranks.\nStart one process, or use engine=ddp."
        )


def _count_gpus(settings: Settings, topology: Topology) -> int:
    may_matter = topology.launcher in ("slurm", "pods") and topology.local_world_size == 1
    if not may_matter or settings.dist.nproc or settings.trainer.device not in ("auto", "cuda"):
        return 0
    import torch

    return torch.cuda.device_count()
