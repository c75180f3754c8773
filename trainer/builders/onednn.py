"""trainer.onednn_matmul: large fp32 matrix products go to oneDNN instead of MKL.

The kernels are replaced below autograd, so backward passes, hooks and engines need no change.
"""

import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...general_util.logger import get_child_logger

log = get_child_logger("onednn")
# Below these, setting a product up costs more than its kernel saves.
_MIN_MULTIPLY_ADDS, _MIN_SIDE = 2**24, 32


@contextmanager
def onednn_matmul(is_wanted: bool, device: torch.device) -> Iterator[None]:
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    if is_wanted and not (device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()):
        # No error, since a run may go on, or be evaluated, on another machine.
        log.warning("trainer.onednn_matmul has no effect here: it needs an x86 CPU as the device.")
        is_wanted = False
    if not is_wanted:
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("mm", _mm, "CPU")
            library.impl("addmm", _addmm, "CPU")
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
