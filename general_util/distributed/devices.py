"""Which device, which backend and how many threads a rank gets, as pure functions."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from ..errors import UserError
from .topology import Environment, Topology, expand_task_counts


def has_kernels(capability: tuple[int, int], built_for: list[str]) -> bool:
    """Whether a torch built for these architectures, such as sm_80 or compute_90, runs on a GPU."""
    for name in built_for:
        if not (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name)):
            return True  # Nothing is refused on a guess.
        kind, built, suffix = match[1], (int(match[2]), int(match[3])), match[4]
        # Binary code runs on later GPUs of its own generation, and PTX on all later ones.
        reaches = built[0] == capability[0] or (kind == "compute" and not suffix)
        if built == capability or (built < capability and reaches and suffix != "a"):
            return True
    return not built_for


def choose_device(
    asked: str,
    topology: Topology,
    gpus: int,
    backend: str | None = None,
    *,
    unusable: Mapping[int, str] | None = None,
    has_mps: bool = False,
) -> str:
    """`unusable` gives the reason for each GPU that this torch cannot run on."""
    if asked == "mps":
        return _choose_mps(topology, has_mps)
    unusable = unusable or {}
    usable = [index for index in range(gpus) if index not in unusable]
    # Other nodes may have better GPUs, and all ranks need the same backend.
    gives_up = not usable and topology.local_world_size == topology.world_size
    if asked == "cpu" or (asked == "auto" and (gpus == 0 or gives_up)):
        return "cpu"
    index = _choose_gpu(asked, topology, gpus, usable or list(range(gpus)), backend)
    if index in unusable:
        raise UserError(
            f"{unusable[index]}.\n"
            "Install a build of torch that suits the GPU and its driver, or use trainer.device=cpu."
        )
    return f"cuda:{index}"


def _choose_gpu(
    asked: str, topology: Topology, gpus: int, usable: list[int], backend: str | None
) -> int:
    if gpus == 0:
        raise UserError(
            f"trainer.device={asked}, but torch sees no CUDA device.\n"
            "Check the driver and CUDA_VISIBLE_DEVICES, or use trainer.device=cpu."
        )
    if asked.startswith("cuda:"):
        if (index := int(asked.removeprefix("cuda:"))) >= gpus or topology.local_world_size > 1:
            raise UserError(
                f"trainer.device={asked} needs that GPU and one rank on this node, which has "
                f"{gpus} GPUs and {topology.local_world_size} ranks.\n"
                "Use trainer.device=cuda, and choose GPUs with CUDA_VISIBLE_DEVICES."
            )
        return index
    # These launchers can show each process a GPU of its own, which is then number 0.
    bound = gpus == 1 and topology.launcher in ("slurm", "mpirun", "environment")
    if topology.local_world_size > len(usable) and not bound and backend != "gloo":
        raise UserError(
            f"this node has {topology.local_world_size} ranks and {len(usable)} GPUs that torch "
            "can use, and NCCL needs a GPU per rank.\n"
            "Start fewer ranks, or use trainer.device=cpu or dist.backend=gloo."
        )
    return usable[topology.local_rank % len(usable)]


def _choose_mps(topology: Topology, has_mps: bool) -> str:
    if not has_mps:
        raise UserError(
            "trainer.device=mps, but torch sees no Apple GPU.\nUse trainer.device=auto."
        )
    if topology.world_size > 1:
        raise UserError(
            f"trainer.device=mps has no collectives, and this job has {topology.world_size} "
            "ranks.\nStart one process, or use trainer.device=cpu."
        )
    return "mps"


def describe_idle_gpus(
    asked: str, device: str, topology: Topology, gpus: int, has_mps: bool
) -> str | None:
    """A line for the log if `auto` or `cuda` leaves hardware unused."""
    if asked == "auto" and device == "cpu" and has_mps and topology.world_size == 1:
        return "This Mac's GPU is idle; trainer.device=mps uses it."
    if asked in ("auto", "cuda") and device == "cuda" and topology.local_world_size < gpus:
        how = f"dist.nproc={gpus}"
        if topology.launcher not in ("none", "anyrank"):
            how = f"{gpus} processes per node"
        used = topology.local_world_size
        return f"This uses {used} of the node's {gpus} GPUs. To use all, start it with {how}."
    return None


def choose_backend(asked: str | None, device: str) -> str:
    if asked == "nccl" and device != "cuda":
        raise UserError(f"dist.backend=nccl needs CUDA, and this run is on {device}.\nUse gloo.")
    return asked or ("nccl" if device == "cuda" else "gloo")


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
        limit = usable_cores
        if launcher == "slurm":
            # A node's only task may have started several ranks on its cores.
            tasks_here = max(
                expand_task_counts(env.get("SLURM_STEP_TASKS_PER_NODE", str(ranks_here)))
            )
            limit = int(per_task) // max(ranks_here // tasks_here, 1)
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
