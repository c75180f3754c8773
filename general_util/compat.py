"""What differs between the supported versions of torch.

Where it can, a function asks torch what it has, since vendors' builds have their own numbers.
"""

import inspect
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.distributed import TCPStore, distributed_c10d

from .patches import patched, until_run_ends

_uncounted: WeakSet[dist.ProcessGroup] = WeakSet()
not_compiled: Any = torch._disable_dynamo
"""As torch.compiler.disable, but the slow import of the compiler waits for the first call."""


def _takes(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def pipeline_step_options() -> dict[str, Any]:
    """The keywords that stop a schedule's `step` from keeping its outputs, from torch 2.10."""
    from torch.distributed.pipelining import ScheduleGPipe

    return {"return_outputs": False} if _takes(ScheduleGPipe.step, "return_outputs") else {}


def pipeline_can_interleave() -> bool:
    """Whether 1F1B works. In torch 2.7 it drops a send that is under way, and gloo then hangs."""
    from torch.distributed.pipelining import schedules

    return hasattr(schedules, "_wait_batch_p2p") or dist.get_backend() == "nccl"


def pipeline_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """`contiguous` leaves the strides of dimensions of size 1, which torch 2.7's stages compare."""
    return tensor.flatten().contiguous().view(tensor.shape)


def fix_gloo_averages() -> None:
    """In torch 2.7, gloo's reduce-scatter sums when asked to average, as FSDP asks it to.

    Gradients then silently grow with the number of ranks. torch 2.11 is known to be right.
    """
    if torch.__version__ < "2.11":
        until_run_ends(patched("torch.distributed.reduce_scatter_tensor", _reduce_scatter))


def _reduce_scatter(
    output: torch.Tensor,
    input: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    if op == dist.ReduceOp.AVG and dist.get_backend(group) == "gloo":
        input, op = input / dist.get_world_size(group), dist.ReduceOp.SUM
    return distributed_c10d.reduce_scatter_tensor(output, input, op, group, async_op)


def cpu_has_bf16() -> bool:
    """Whether the processor has instructions that multiply in bf16."""
    if hasattr(torch.cpu, "get_capabilities"):  # From torch 2.11.
        return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _precision_flags() -> list[Any]:
    """The operators that have an `fp32_precision`, which torch 2.9 added to `allow_tf32`."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    if not hasattr(cudnn, "conv"):
        return []
    return [backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv]


@contextmanager
def tf32(is_allowed: bool) -> Iterator[None]:
    """For CUDA's convolutions and matrix products.

    Once code has set `fp32_precision`, reading the old switches raises. Setting those sets both.
    """
    backends: Any = torch.backends
    with ExitStack() as stack:
        for flags in _precision_flags():
            stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        for flags in (backends.cuda.matmul, backends.cudnn):
            with suppress(RuntimeError):
                stack.callback(setattr, flags, "allow_tf32", flags.allow_tf32)
            flags.allow_tf32 = is_allowed
        yield


@contextmanager
def exact_fp32() -> Iterator[None]:
    """No product rounds to TF32 or bf16, whichever of torch's old and new switches are on."""
    with tf32(False):
        for flags in _precision_flags():
            flags.fp32_precision = "ieee"
        yield


def serve_store(address: str, listening: socket.socket, timeout: timedelta) -> TCPStore:
    """A store that takes over a listening socket, so that nobody can take its port first."""
    return TCPStore(
        address,
        listening.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listening.detach(),
        # The libuv server cannot in torch 2.7, and is known to in 2.11. Trying prints an error.
        use_libuv=torch.__version__ >= "2.11",
    )


@contextmanager
def default_group_timeout(timeout: timedelta) -> Iterator[None]:
    """For groups that are made without one, as DeepSpeed, fairscale and device meshes make theirs.

    torch 2.7 has no public way to change a group's time-out afterwards.
    """
    with (
        patched("torch.distributed.distributed_c10d.default_pg_timeout", timeout),
        patched("torch.distributed.distributed_c10d.default_pg_nccl_timeout", timeout),
    ):
        yield


def leave_uncounted(group: dist.ProcessGroup) -> None:
    """For a group that sends and receives: gloo counts those too, so its ranks' counts differ."""
    _uncounted.add(group)


def count_collectives() -> dict[str, int]:
    """How many collectives this rank has started in each of its groups. Any thread may ask."""
    counts: dict[str, int] = {}
    for group, name in distributed_c10d._world.pg_names.copy().items():
        with suppress(RuntimeError):  # Backends other than gloo and NCCL do not count.
            if group not in _uncounted:
                counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts
