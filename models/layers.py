"""Drop-in layers that compute what torch's own do, in less time on a CPU."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

_PIXELS_PER_ROW = 16
# Below this many values, the extra calls cost more than they save.
_MIN_VALUES = 2**16
_CPU = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}  # From 2.11.
# MKL leaves AVX-512 unused on AMD's processors, and oneDNN does not.
_ONEDNN_MULTIPLIES_FASTER = (
    torch.backends.mkldnn.is_available()
    and "AMD" in _CPU.get("cpu_name", "")
    and _CPU.get("avx512_f", False)
)


def _trains_on_cpu(layer: nn.Module, input: Tensor) -> bool:
    return layer.training and input.device.type == "cpu" and not torch.compiler.is_compiling()


class Dropout(nn.Dropout):
    """Draws eight mask values from each random number, where the rate is a multiple of 1/256."""

    def forward(self, input: Tensor) -> Tensor:
        levels = self.p * 256
        if not (_trains_on_cpu(self, input) and 0 < levels < 256 and levels == int(levels)):
            return super().forward(input)
        words = torch.empty((input.numel() + 7) // 8, dtype=torch.int64).random_(-(2**63), None)
        noise = words.view(torch.uint8)[: input.numel()].view(input.shape)
        return input * noise.ge_(int(levels)).to(input.dtype).mul_(1 / (1 - self.p))


class Linear(nn.Linear):
    """Multiplies fp32 matrices with oneDNN instead of MKL, where that is faster."""

    def forward(self, input: Tensor) -> Tensor:
        if not (
            _ONEDNN_MULTIPLIES_FASTER
            and _trains_on_cpu(self, input)
            and input.dtype == self.weight.dtype == torch.float32
            and input.numel() >= _MIN_VALUES
            and not torch.is_autocast_enabled("cpu")
        ):
            return super().forward(input)
        return torch._C._nn.mkldnn_linear(input.to_mkldnn(), self.weight, self.bias).to_dense()


class BatchNorm2d(nn.BatchNorm2d):
    """torch's channels-last kernel is slow on rows of a few channels. This gives it long rows."""

    def forward(self, input: Tensor) -> Tensor:
        if not (
            _trains_on_cpu(self, input)
            and self.affine
            and self.momentum is not None
            and input.numel() >= _MIN_VALUES
            and input.is_contiguous(memory_format=torch.channels_last)
        ):
            return super().forward(input)
        output, mean, variance = _WideBatchNorm.apply(input, self.weight, self.bias, self.eps)
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        if self.running_mean is not None and self.running_var is not None:
            count = input.numel() // input.shape[1]
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * (count / (count - 1)), self.momentum)
        return output


def _as_rows(images: Tensor, pixels: int) -> Tensor:
    """Channels-last images as a matrix with several pixels in each row."""
    return images.permute(0, 2, 3, 1).reshape(-1, pixels * images.shape[1])


def _as_images(rows: Tensor, like: Tensor) -> Tensor:
    _, channels, height, width = like.shape
    # In place, since autograd lets nothing overwrite a view that a Function returns.
    return rows.as_strided_(like.shape, (height * width * channels, 1, width * channels, channels))


def _per_column(pixels: int, *vectors: Tensor) -> list[Tensor]:
    return [torch.cat([vector] * pixels) for vector in vectors]


def _normalized(rows: Tensor, columns: list[Tensor], eps: float) -> Tensor:
    weight, bias, mean, variance = columns
    return torch.native_batch_norm(rows, weight, bias, mean, variance, False, 0.0, eps)[0]


class _WideBatchNorm(torch.autograd.Function):
    """torch's kernels take each column for a channel; the columns' results are pooled here.

    They read and write bf16 or fp16 rows while computing in the weight's precision.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        pixels = math.gcd(input.numel() // input.shape[1], _PIXELS_PER_ROW)
        rows = _as_rows(input, pixels)
        # This running mean is thrown away: its type sets that of the results.
        scratch = weight.new_zeros(rows.shape[1])
        means, variances = torch.batch_norm_update_stats(rows, scratch, None, 0.0)
        variance, mean = torch.var_mean(means.view(pixels, -1), 0, correction=0)
        variance += variances.view(pixels, -1).mean(0)
        columns = _per_column(pixels, weight, bias, mean, variance)
        output = _normalized(rows, columns, eps)
        ctx.pixels, ctx.eps = pixels, eps
        ctx.save_for_backward(input, weight * (variance + eps).rsqrt_(), *columns[2:])
        ctx.mark_non_differentiable(mean, variance)
        return _as_images(output, input), mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> Any:
        (input, scale, *statistics), pixels, eps = ctx.saved_tensors, ctx.pixels, ctx.eps
        rows, grad_rows = _as_rows(input, pixels), _as_rows(gradient, pixels)
        sums = torch.ops.aten.native_batch_norm_backward.default(
            grad_rows, rows, None, *statistics, None, None, False, eps, [False, True, True]
        )
        grad_weight, grad_bias = (column.view(pixels, -1).sum(0) for column in sums[1:])
        # grad_input = scale * (gradient - (grad_weight * normalised + grad_bias) / count).
        # Both terms take the one rounded scale, so that they cancel where they should.
        scale = scale.to(input.dtype)
        share = scale.to(grad_bias.dtype) / -(len(rows) * pixels)
        factor, offset, scales = _per_column(pixels, share * grad_weight, share * grad_bias, scale)
        result = _normalized(rows, [factor, offset, *statistics], eps)
        return _as_images(result.addcmul_(grad_rows, scales), input), grad_weight, grad_bias, None


class WideningSum(nn.Module):
    """`wide` plus `narrow` with zero channels appended. It may overwrite `wide`."""

    def forward(self, wide: Tensor, narrow: Tensor) -> Tensor:
        # In bf16, adding to a slice takes ten times as long as padding does.
        if _trains_on_cpu(self, wide) and wide.dtype == torch.float32:
            return _AddToFirstChannels.apply(wide, narrow)
        return wide.add_(F.pad(narrow, (0, 0, 0, 0, 0, wide.shape[1] - narrow.shape[1])))


class _AddToFirstChannels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wide: Tensor, narrow: Tensor) -> Tensor:
        ctx.channels = narrow.shape[1]
        ctx.mark_dirty(wide)
        wide[:, : ctx.channels].add_(narrow)
        return wide

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, gradient[:, : ctx.channels]


class Flatten(nn.Flatten):
    """Returns gradients in the input's layout; max-pooling's backward pass is slow in any other."""

    def forward(self, input: Tensor) -> Tensor:
        if _trains_on_cpu(self, input) and input.requires_grad and not input.is_contiguous():
            input.register_hook(lambda grad: grad.contiguous(memory_format=torch.channels_last))
        return super().forward(input)
