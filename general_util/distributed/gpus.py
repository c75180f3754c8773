"""Asking torch what this node has, for the decisions in devices.py."""

import torch

from ..logger import get_child_logger
from .devices import choose_device, describe_idle_gpus, has_kernels
from .topology import Topology

log = get_child_logger("devices")


def find_device(asked: str, topology: Topology, backend: str | None = None) -> torch.device:
    gpus = 0 if asked in ("cpu", "mps") else torch.cuda.device_count()
    unusable = {index: text for index in range(gpus) if (text := _lack_of_kernels(index))}
    has_mps = torch.backends.mps.is_available()
    device = choose_device(asked, topology, gpus, backend, unusable=unusable, has_mps=has_mps)
    if unusable and device == "cpu":
        log.warning(f"this runs on the CPU, because {next(iter(unusable.values()))}.")
    return torch.device(device)


def usable_gpus() -> list[int]:
    """This starts CUDA."""
    return [index for index in range(torch.cuda.device_count()) if not _lack_of_kernels(index)]


def mention_idle_gpus(asked: str, device: torch.device, topology: Topology) -> None:
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    has_mps = torch.backends.mps.is_available()
    if line := describe_idle_gpus(asked, device.type, topology, gpus, has_mps):
        log.info(line)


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
