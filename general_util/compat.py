"""What differs between the supported versions of torch.

Each function asks torch what it has, since vendors' builds have version numbers of their own.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def _takes(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def ddp_buffer_options() -> dict[str, Any]:
    """The keywords that stop DDP from syncing buffers in each forward pass.

    Before torch 2.13 they also stop it from doing so at the start, so the caller must.
    """
    if _takes(DistributedDataParallel.__init__, "forward_sync_buffers"):
        return {"forward_sync_buffers": False}
    return {"broadcast_buffers": False}


def pipeline_step_options() -> dict[str, Any]:
    """The keywords that stop a schedule's `step` from keeping its outputs, from torch 2.10."""
    from torch.distributed.pipelining import ScheduleGPipe

    return {"return_outputs": False} if _takes(ScheduleGPipe.step, "return_outputs") else {}


def cpu_has_bf16() -> bool:
    """Whether the processor has instructions that multiply in bf16."""
    if hasattr(torch.cpu, "get_capabilities"):  # From torch 2.11.
        return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
