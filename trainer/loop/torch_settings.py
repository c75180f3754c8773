"""The process-wide switches of torch, for the length of a job."""

import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ...general_util import log, replaced
from ...general_util.distributed.processes import choose_threads, count_cores, environment
from ...general_util.distributed.world import World
from ..config import TrainerSettings
from ..tasks.packing import adapting_kernels

# Below these, setting a product up costs more than its kernel saves.
_MIN_MULTIPLY_ADDS, _MIN_SIDE = 2**24, 32


def threads_for(trainer: TrainerSettings, world: World) -> int:
    if trainer.threads or trainer.bitwise:
        return trainer.threads or 1
    ranks_here = world.hosts.count(world.hosts[world.rank])
    return choose_threads(os.environ, world.topology.launcher, ranks_here, *count_cores())


@contextmanager
def torch_switches(trainer: TrainerSettings, world: World) -> Iterator[None]:
    deterministic = trainer.deterministic or trainer.bitwise
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads_for(trainer, world))
        if trainer.onednn_matmul:
            stack.enter_context(onednn_matmul(world.device))
        stack.enter_context(adapting_kernels())
        if deterministic:
            # cuBLAS reads this before its first call.
            workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.enter_context(environment({"CUBLAS_WORKSPACE_CONFIG": workspace}))
            before = torch.are_deterministic_algorithms_enabled()
            stack.callback(torch.use_deterministic_algorithms, before)
            torch.use_deterministic_algorithms(True)
            flags = torch.utils.deterministic
            stack.enter_context(replaced(flags, "fill_uninitialized_memory", False))
        stack.enter_context(world.accelerator.choosing_kernels(trainer.precision, deterministic))
        yield


@contextmanager
def onednn_matmul(device: torch.device) -> Iterator[None]:
    """Large fp32 matrix products go to oneDNN instead of MKL.

    The kernels are replaced below autograd, so backward passes, hooks and engines need no change.
    """
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    with torch.library._scoped_library("aten", "IMPL") as library:
        if device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available():
            with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
                library.impl("mm", _mm, "CPU")
                library.impl("addmm", _addmm, "CPU")
        else:  # No error, since a run may go on, or be evaluated, on another machine.
            log.warning("trainer.onednn_matmul has no effect here: the device is no x86 CPU.")
        yield


def _mm(left: Tensor, right: Tensor) -> Tensor:
    if not _suits(left, right):
        return torch.mm(left, right, out=left.new_empty(0))  # With `out`, it is torch's own kernel.
    # A weight's gradient has a transposed left side. The mirrored product may need less copying.
    if not left.is_contiguous() and left.numel() > right.numel() + len(left) * right.shape[1]:
        return _product(right.t(), left.t(), None).t().contiguous()
    return _product(left, right, None)


def _addmm(
    bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    is_linear = beta == alpha == 1 and bias.dtype == torch.float32 and bias.shape == right.shape[1:]
    if is_linear and _suits(left, right):
        return _product(left, right, bias.contiguous())
    return torch.addmm(bias, left, right, beta=beta, alpha=alpha, out=left.new_empty(0))


def _suits(left: Tensor, right: Tensor) -> bool:
    if not (left.dtype == right.dtype == torch.float32 and left.ndim == right.ndim == 2):
        return False
    (rows, depth), columns = left.shape, right.shape[1]
    return (
        depth == right.shape[0]
        and rows * depth * columns >= _MIN_MULTIPLY_ADDS
        and min(rows, depth, columns) >= _MIN_SIDE
    )


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    # The operator packs its input, but takes the weight's memory as it lies.
    weight = right.t() if right.is_contiguous() else right.t().contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, weight, bias, "none", [], "")
