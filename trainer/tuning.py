"""What `auto` chooses. Pure functions of the model, the batch size and the hardware.

Nothing is timed at run time, because precision and layout change the bits of the result.
docs/performance.md has the measurements behind the rules.
"""

import math
from dataclasses import dataclass

from .config.schema import Settings

# Below this much arithmetic a step, casting costs more than the narrower type saves.
_MIN_WORK_FOR_HALF = 3 * 10**7
_BITWISE_MICRO_BATCHES = 4


@dataclass(frozen=True)
class Hardware:
    device: str
    cuda_major: int = 0
    cpu_has_bf16: bool = False


@dataclass(frozen=True)
class Workload:
    multiply_adds: int
    """In one sample's forward pass."""
    takes_channels_last: bool
    """It has convolutions, and runs on images in that layout."""
    takes_half: bool
    """It runs under autocast, and classifies: bf16 would round a regression's 2003 to 2000."""


def choose_precision(hardware: Hardware, workload: Workload, batch_size: int) -> str:
    if not workload.takes_half or workload.multiply_adds * batch_size < _MIN_WORK_FOR_HALF:
        return "fp32"
    if hardware.device == "cuda":
        return (
            "bf16" if hardware.cuda_major >= 8 else "fp16" if hardware.cuda_major == 7 else "fp32"
        )
    return "bf16" if hardware.cpu_has_bf16 else "fp32"


def choose_layout(hardware: Hardware, workload: Workload, precision: str) -> str:
    # cuDNN gains from channels-last only on tensor cores, which plain fp32 does not use.
    pays = hardware.device == "cpu" or precision != "fp32"
    return "channels_last" if workload.takes_channels_last and pays else "contiguous"


def default_micro_batch_size(settings: Settings, data_ranks: int) -> int:
    if settings.trainer.bitwise:
        return math.ceil(settings.trainer.batch_size / _BITWISE_MICRO_BATCHES)
    stages = settings.dist.pipeline_parallel
    return math.ceil(settings.trainer.batch_size / (data_ranks * (2 * stages if stages > 1 else 1)))
