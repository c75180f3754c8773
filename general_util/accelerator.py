"""What differs between kinds of device: seeding, uploading, free memory and capabilities."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import compat
from .seeding import GlobalGenerator
from .tensors import in_single_precision, map_tensors, moved_to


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
        GlobalGenerator.NUMPY.seed(key)
        GlobalGenerator.PYTHON.seed(key)

    def upload(self, batches: Iterable[Any]) -> Iterator[Any]:
        for data in batches:
            yield moved_to(self.device, map_tensors(in_single_precision, data))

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

    def upload(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The copies have a stream of their own, so that they overlap with computing."""
        copying, computing = torch.cuda.Stream(self.device), torch.cuda.current_stream(self.device)

        def copy(tensor: Tensor) -> Tensor:
            with torch.cuda.stream(copying):
                moved = tensor.pin_memory().to(self.device, non_blocking=True)
            moved.record_stream(computing)
            return moved

        for data in batches:
            moved = moved_to(self.device, data, copy)
            computing.wait_stream(copying)
            yield moved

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
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        before = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
        # On ROCm this flag starts an exhaustive search for each new shape.
        cudnn.benchmark = not deterministic and not torch.version.hip
        # As in plain PyTorch, except for runs that are meant to be compared closely.
        cudnn.allow_tf32 = precision == "tf32" or not deterministic
        matmul.allow_tf32 = precision == "tf32"
        try:
            yield
        finally:
            cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = before


CPU = Accelerator(torch.device("cpu"))


def accelerator_of(device: torch.device) -> Accelerator:
    return {"cuda": Cuda, "mps": Mps}.get(device.type, Accelerator)(device)
