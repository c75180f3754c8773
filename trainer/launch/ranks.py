"""Where this process stands among the ranks, and how many ranks it has to start."""

import os
import uuid
from dataclasses import replace

from ...general_util.distributed.hostlist import expand_task_counts
from ...general_util.distributed.processes import launcher_pids
from ...general_util.distributed.topology import (
    INHERITED,
    Environment,
    Mesh,
    Topology,
    read_topology,
)
from ...general_util.errors import UserError
from ..config.schema import DistSettings, Settings


def own_topology(dist: DistSettings) -> Topology:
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


def count_gpus(settings: Settings, topology: Topology) -> int:
    may_matter = topology.launcher in ("slurm", "pods") and topology.local_world_size == 1
    if not may_matter or settings.dist.nproc or settings.trainer.device not in ("auto", "cuda"):
        return 0
    import torch

    return torch.cuda.device_count()
