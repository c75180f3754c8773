"""Which device, backend and how many threads per rank gets. The decisions are pure functions."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from ..errors import UserError
from .topology import Environment, Topology


def choose_device(asked: str, topology: Topology, gpus: int, backend: str | None = None) -> str:
    if asked == "cpu" or (asked == "auto" and gpus == 0):
        return "cpu"
    if gpus == 0:
        raise UserError(
            f"trainer.device={asked}, but torch sees no CUDA device.\n"
            "Check the driver and CUDA_VISIBLE_DEVICES, or use trainer.device=cpu."
        )
    if asked.startswith("cuda:"):
        if int(asked.removeprefix("cuda:")) >= gpus or topology.local_world_size > 1:
            raise UserError(
                f"trainer.device={asked} needs that GPU and one rank on this node, which has "
                f"{gpus} GPUs and {topology.local_world_size} ranks.\n"
                "Use trainer.device=cuda, and choose GPUs with CUDA_VISIBLE_DEVICES."
            )
        return asked
    # These launchers can show each process a GPU of its own, which is then number 0.
    bound = gpus == 1 and topology.launcher in ("slurm", "mpirun", "environment")
    if topology.local_world_size > gpus and not bound and backend != "gloo":
        raise UserError(
            f"this node has {topology.local_world_size} ranks and {gpus} GPUs, and NCCL needs a "
            "GPU per rank.\nStart fewer ranks, or use trainer.device=cpu or dist.backend=gloo."
        )
    return f"cuda:{topology.local_rank % gpus}"


def choose_backend(asked: str | None, device: str) -> str:
    if asked == "nccl" and device == "cpu":
        raise UserError("dist.backend=nccl needs CUDA, and this run is on the CPU.\nUse gloo.")
    return asked or ("gloo" if device == "cpu" else "nccl")


def choose_threads(
    env: Environment, launcher: str, ranks_here: int, usable_cores: int, node_cores: int
) -> int:
    """Share the node's cores out among its ranks."""
    asked = env.get("OMP_NUM_THREADS", "")
    # torchrun sets 1 wherever the user set nothing.
    if asked.isdigit() and int(asked) > 0 and not (launcher == "torchrun" and asked == "1"):
        return int(asked)
    per_task = env.get("SLURM_CPUS_PER_TASK", "")
    # These launchers pin each task to cores of its own, which are not to be divided again.
    if launcher == "mpirun" or (launcher == "slurm" and per_task.isdigit()):
        limit = int(per_task) if launcher == "slurm" else usable_cores
        return max(1, min(limit, usable_cores, node_cores // ranks_here))
    return max(1, min(usable_cores, node_cores) // ranks_here)


def count_cores() -> tuple[int, int]:
    """The cores that this process may use, and the node's physical cores."""
    usable = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        usable = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        usable = min(usable, max(1, int(quota) // int(period)))
    return usable, psutil.cpu_count(logical=False) or usable
