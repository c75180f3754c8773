"""Which device a rank gets, and what differs between kinds of device."""

import ctypes
import platform
import random
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import compat
from .distributed.topology import Topology
from .errors import UserError
from .logger import log
from .patches import replaced
from .tensors import in_single_precision, map_tensors, moved_to

# cuDNN tunes its kernels anew for each shape, which costs more than it saves where shapes vary.
_MOST_TUNED_SHAPES = 8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # From glibc's malloc.h.
_MAX_PARAMETERS_TO_KEEP_MEMORY, _MAX_ALONE_ON_CPU = 2**25, 2**28


@dataclass(frozen=True)
class Accelerator:
    """The CPU. Other kinds of device change the parts that differ."""

    device: torch.device
    wants_filters_in_layout = False
    """Whether convolutions' weights should be stored channels-last where the images are."""

    def __str__(self) -> str:
        return str(self.device)

    def seed_torch(self, key: int) -> None:
        """Like torch.manual_seed for this device and the CPU, and a hundred times quicker."""
        torch.default_generator.manual_seed(key)

    def seed_everything(self, key: int) -> None:
        self.seed_torch(key)
        np.random.seed(key % 2**32)
        random.seed(key)

    def upload(self, batches: Iterable[Any], ahead: int = 0) -> Iterator[tuple[Any, Any]]:
        """Each batch on the device, and on the host. It may take `ahead` batches in advance."""
        for data in batches:
            yield moved_to(self.device, map_tensors(in_single_precision, data)), data

    def free_memory(self) -> int | None:
        """In bytes. None for a device that has no memory apart from the host's."""
        return None

    def fast_half_precision(self) -> str | None:
        """The half precision that the hardware multiplies in: "bf16", "fp16" or None."""
        return "bf16" if compat.cpu_has_bf16() else None

    def gains_from_channels_last(self, precision: str) -> bool:
        return True

    def as_current(self) -> AbstractContextManager[Any]:
        """Make this the device that libraries use where none is named."""
        return nullcontext()

    def choosing_kernels(self, precision: str, deterministic: bool) -> AbstractContextManager[None]:
        return nullcontext()


class Mps(Accelerator):
    def seed_torch(self, key: int) -> None:
        super().seed_torch(key)
        torch.mps.manual_seed(key)

    def fast_half_precision(self) -> None:
        return None

    def gains_from_channels_last(self, precision: str) -> bool:
        return False


class Cuda(Accelerator):
    wants_filters_in_layout = True  # Otherwise cuDNN transposes each filter in each pass.

    def __str__(self) -> str:
        return f"{self.device} ({torch.cuda.get_device_name(self.device)})"

    def seed_torch(self, key: int) -> None:
        super().seed_torch(key)
        torch.cuda.default_generators[self.device.index].manual_seed(key)

    def upload(self, batches: Iterable[Any], ahead: int = 0) -> Iterator[tuple[Any, Any]]:
        """The copies have a stream of their own, so that they overlap with computing."""
        copying, computing = torch.cuda.Stream(self.device), torch.cuda.current_stream(self.device)
        image_shapes: set[torch.Size] = set()

        def copy(tensor: Tensor) -> Tensor:
            if tensor.dim() > 2 and not tensor.is_nested:
                image_shapes.add(tensor.shape[1:])
            if not _can_be_pinned(tensor):
                return tensor.to(self.device)
            with torch.cuda.stream(copying):
                moved = tensor.to(self.device, non_blocking=True)
            moved.record_stream(computing)
            return moved

        pinned = (map_tensors(_pin, data) for data in batches)
        for data in self._pinned_ahead(batches, ahead) if ahead else pinned:
            moved = moved_to(self.device, data, copy)
            computing.wait_stream(copying)
            if len(image_shapes) > _MOST_TUNED_SHAPES:
                torch.backends.cudnn.benchmark = False
                image_shapes.clear()
            yield moved, data

    def _pinned_ahead(self, batches: Iterable[Any], ahead: int) -> Iterator[Any]:
        """Pinning copies each batch, so a thread does that while the earlier ones train."""
        waiting: deque[Future[Any]] = deque()
        with ThreadPoolExecutor(1, "anyrank-pin", torch.cuda.set_device, (self.device,)) as thread:
            for data in batches:
                waiting.append(thread.submit(map_tensors, _pin, data))
                if len(waiting) > ahead:
                    yield waiting.popleft().result()
            yield from (pinning.result() for pinning in waiting)

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def fast_half_precision(self) -> str | None:
        major, _ = torch.cuda.get_device_capability(self.device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else None

    def gains_from_channels_last(self, precision: str) -> bool:
        return precision != "fp32"  # cuDNN gains only on tensor cores.

    def as_current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    @contextmanager
    def choosing_kernels(self, precision: str, deterministic: bool) -> Iterator[None]:
        # On ROCm this flag starts an exhaustive search for each new shape.
        tunes = not deterministic and not torch.version.hip
        # Otherwise TF32 stays as plain PyTorch has it, or as the user's code has set it.
        sets_tf32 = precision == "tf32" or deterministic
        with (
            replaced(torch.backends.cudnn, "benchmark", tunes),
            compat.tf32(precision == "tf32") if sets_tf32 else nullcontext(),
        ):
            yield


def _can_be_pinned(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _pin(tensor: Tensor) -> Tensor:
    if not _can_be_pinned(tensor):
        return tensor
    is_expanded = 0 in tensor.stride()
    return (tensor.contiguous() if is_expanded else tensor).pin_memory()


CPU = Accelerator(torch.device("cpu"))


def accelerator_of(device: torch.device) -> Accelerator:
    return {"cuda": Cuda, "mps": Mps}.get(device.type, Accelerator)(device)


def tune_allocator(parameters: int, is_alone_on_cpu: bool = False) -> None:
    """Tell glibc whether speed or size matters. It cannot be undone.

    Memory that is returned to the kernel must be zeroed anew in each step, which can double its
    time. Memory that is kept fragments, which costs a large model more than sharding saves.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    most = _MAX_ALONE_ON_CPU if is_alone_on_cpu else _MAX_PARAMETERS_TO_KEEP_MEMORY
    libc, keep = ctypes.CDLL(None), parameters <= most
    libc.mallopt(_M_MMAP_MAX, 0 if keep else 2**16)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if keep else 2**24)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**21)
    libc.malloc_trim(0)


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
    gpus, usable = torch.cuda.device_count(), usable_gpus()
    # Other nodes may have better GPUs, and all ranks need the same backend.
    gives_up = not usable and topology.local_world_size == topology.world_size
    if asked == "auto" and (gives_up or not gpus):
        if gpus:
            log.warning(f"this runs on the CPU, because {_lack_of_kernels(0)}.")
        return torch.device("cpu")
    index = _choose_gpu(asked, topology, usable or list(range(gpus)), backend)
    if index not in usable:
        fix = "Install a torch build that suits the GPU and its driver, or use trainer.device=cpu"
        raise UserError(f"{_lack_of_kernels(index)}.\n{fix}.")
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
        how = f"start {gpus} ranks per node, as with dist.nproc={gpus}"
        log.info(f"This uses {used} of the node's {gpus} GPUs. To use all, {how}.")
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
