"""Which device a rank gets, and which GPUs this build of torch can run on."""

import re

import torch

from ..errors import UserError
from ..logger import get_child_logger
from .topology import Topology

log = get_child_logger("devices")


def find_device(asked: str, topology: Topology, backend: str | None = None) -> torch.device:
    if asked == "mps" and not torch.backends.mps.is_available():
        raise UserError("trainer.device=mps, but torch sees no Apple GPU.\nUse auto or cpu.")
    if asked == "mps" and topology.world_size > 1:
        raise UserError(
            f"trainer.device=mps has no collectives, and this job has {topology.world_size} "
            "ranks.\nStart one process, or use trainer.device=cpu."
        )
    if asked in ("cpu", "mps"):
        return torch.device(asked)
    problems = [_lack_of_kernels(index) for index in range(torch.cuda.device_count())]
    usable = [index for index, problem in enumerate(problems) if not problem]
    # Other nodes may have better GPUs, and all ranks need the same backend.
    gives_up = not usable and topology.local_world_size == topology.world_size
    if asked == "auto" and (gives_up or not problems):
        if problems:
            log.warning(f"this runs on the CPU, because {problems[0]}.")
        return torch.device("cpu")
    index = _choose_gpu(asked, topology, usable or list(range(len(problems))), backend)
    if problems[index]:
        fix = "Install a torch build that suits the GPU and its driver, or use trainer.device=cpu"
        raise UserError(f"{problems[index]}.\n{fix}.")
    return torch.device("cuda", index)


def _choose_gpu(asked: str, topology: Topology, usable: list[int], backend: str | None) -> int:
    if not (gpus := torch.cuda.device_count()):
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


def mention_idle_gpus(asked: str, device: torch.device, topology: Topology) -> None:
    """Say so if `auto` or `cuda` leaves hardware unused."""
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    if asked in ("auto", "cuda") and (used := topology.local_world_size) < gpus:
        is_ours = topology.launcher in ("none", "anyrank")
        how = f"dist.nproc={gpus}" if is_ours else f"{gpus} processes per node"
        log.info(f"This uses {used} of the node's {gpus} GPUs. To use all, start it with {how}.")
    elif asked == "auto" and topology.world_size == 1 and torch.backends.mps.is_available():
        log.info("This Mac's GPU is idle; trainer.device=mps uses it.")


def usable_gpus() -> list[int]:
    """This starts CUDA."""
    return [index for index in range(torch.cuda.device_count()) if not _lack_of_kernels(index)]


def _lack_of_kernels(index: int) -> str | None:
    if torch.version.hip:  # ROCm names its architectures otherwise, and users override them.
        return None
    try:
        gpu = torch.cuda.get_device_properties(index)
    except RuntimeError as error:  # NVML also counts the GPUs of a driver that is too old.
        return f"CUDA cannot start: {str(error).partition('. ')[0]}"
    if has_kernels((gpu.major, gpu.minor), built_for := torch.cuda.get_arch_list()):
        return None
    return (
        f"torch {torch.__version__} has no kernels for GPU {index} ({gpu.name}, "
        f"sm_{gpu.major}{gpu.minor}), only for {' '.join(built_for)}"
    )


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
