"""What is settled before a job starts: this process's place, its ranks, and the job's folder."""

import os
import sys
import uuid
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

import anyrank

from ...general_util import UserError, json_sha256, write_text
from ...general_util.distributed.processes import launcher_pids
from ...general_util.distributed.slurm import current_job_id
from ...general_util.distributed.topology import (
    INHERITED,
    Mesh,
    Topology,
    place_only,
    read_topology,
    tasks_per_node,
)
from ..config import DistSettings, Settings
from ..config.compose import absolute
from ..config.overrides import hidden_words
from ..engines import traits_of
from ..runs.run_folder import make_folder

JOB_VARIABLE = "ANYRANK_JOB"
_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
PACKAGE_PARENT = str(Path(anyrank.__file__).resolve().parents[1])


def current_topology(dist: DistSettings) -> Topology:
    """This process's place among those that were started for the same command."""
    # Under dist=slurm, the node count is a request.
    nnodes, node_rank = (None, None) if dist.name == "slurm" else (dist.nnodes, dist.node_rank)
    topology = read_topology(os.environ, nnodes, node_rank, dist.init_method, *launcher_pids()[:1])
    if topology.world_size == 1 and INHERITED not in os.environ:
        return replace(topology, job_key=uuid.uuid4().hex)
    return topology


def count_local_ranks(settings: Settings, topology: Topology) -> int:
    """How many ranks this process has to run. Refuses a number that does not suit the job."""
    count = 1 if INHERITED in os.environ else _ranks_to_start(settings, topology)
    check_ranks(settings, topology.world_size * count)
    return count


def _ranks_to_start(settings: Settings, topology: Topology) -> int:
    """More than one only if this process has a node to itself."""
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
    if is_rank:
        return 1
    if nproc or traits_of(settings).drives_all_gpus:
        return nproc or 1
    is_slurm = topology.launcher == settings.dist.name == "slurm"
    if topology.launcher == "pods":
        asked = os.environ.get("PET_NPROC_PER_NODE") or os.environ.get("NPROC_PER_NODE") or "1"
        if asked.isdigit() and int(asked) > 0:
            return int(asked)
    elif not is_slurm or max(tasks_per_node(os.environ, 1)) > 1:
        return 1
    if settings.trainer.device not in ("auto", "cuda"):
        return 1
    import torch

    return max(torch.cuda.device_count(), 1)


def check_ranks(settings: Settings, world_size: int) -> None:
    dist = settings.dist
    Mesh.of(0, world_size, tensor=dist.tensor_parallel, pipeline=dist.pipeline_parallel)
    if traits_of(settings).drives_all_gpus and world_size > 1:
        raise UserError(
            f"engine=data_parallel is one process with several GPUs, and this job has "
            f"{world_size} ranks.\nStart one process, or use engine=ddp."
        )


def child_command(call: str = "run_handed_job()") -> list[str]:
    """Starts a Python process for a job. It works where anyrank is a bare checkout, too."""
    program = (
        f"import sys; sys.path[0] = {PACKAGE_PARENT!r}; import anyrank; del sys.path[0]; "
        f"from anyrank.trainer.cli import run_handed_job; {call}"
    )
    return [sys.executable, "-c", program]


def choose_folder(cfg: DictConfig, asked: Any, title: str, overrides: list[str]) -> Path:
    """The folder asked for, or a new one under outputs/. A restarted job gets the one it had."""
    env, key = os.environ, None  # The key stays the same when SLURM or torchrun restarts the job.
    if job_id := current_job_id(env):
        key = f"slurm {job_id}"
    elif run_id := env.get("TORCHELASTIC_RUN_ID"):
        key = f"torchrun {run_id} {env.get('MASTER_PORT') if run_id == 'none' else ''}"
    restarted = key and any(env.get(name, "0") != "0" for name in _RESTART_COUNTS)
    mark = json_sha256([key, hidden_words(overrides)])[:6] if key else os.urandom(3).hex()
    outputs = absolute("outputs")
    if not asked:
        earlier = sorted(outputs.glob(f"*_{title}_{mark}")) if restarted else []
        return max(earlier, default=outputs / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{title}_{mark}")
    if key and "${now:" in repr(cfg):
        note = outputs / f".folder-{mark}"
        if restarted and note.exists():
            return Path(note.read_text(encoding="utf-8"))
        if place_only(os.environ).rank == 0:
            make_folder(outputs)
            write_text(note, str(absolute(asked)))
    return absolute(asked)
