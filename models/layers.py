"""Drop-in layers that compute what torch's own do, in less time on a CPU."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

_PIXELS_A_ROW = 16
# Below this many values, the extra calls cost more than they save.
_MIN_VALUES = 2**16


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


class BatchNorm2d(nn.BatchNorm2d):
    """torch's channels-last kernel crawls over rows of a few channels. This gives it long rows."""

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


def _per_column(values: Tensor, pixels: int) -> Tensor:
    return torch.cat([values] * pixels)


class _WideBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        pixels = ctx.pixels = math.gcd(input.numel() // input.shape[1], _PIXELS_A_ROW)
        rows = _as_rows(input, pixels).to(weight.dtype)
        means, variances = torch.batch_norm_update_stats(rows, None, None, 0.0)
        means, variances = means.view(pixels, -1), variances.view(pixels, -1)
        mean = means.mean(0)
        variance = (means - mean).square_().add_(variances).mean(0)
        inverse_std = (variance + eps).rsqrt_()
        scale = weight * inverse_std
        shift = _per_column(bias - mean * scale, pixels)
        output = torch.empty_like(input, memory_format=torch.channels_last)
        torch.addcmul(shift, rows, _per_column(scale, pixels), out=_as_rows(output, pixels))
        ctx.save_for_backward(input, mean, inverse_std, scale)
        ctx.mark_non_differentiable(mean, variance)
        return output, mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> Any:
        (input, mean, inverse_std, scale), pixels = ctx.saved_tensors, ctx.pixels
        rows, slopes = (_as_rows(tensor, pixels).to(mean.dtype) for tensor in (input, gradient))
        statistics = (_per_column(mean, pixels), _per_column(inverse_std, pixels))
        scales = _per_column(scale, pixels)
        sums = torch.ops.aten.native_batch_norm_backward(
            slopes, rows, scales, None, None, *statistics, True, 0.0, [False, True, True]
        )
        of_weight, of_bias = (column.view(pixels, -1).sum(0) for column in sums[1:])
        # The input's gradient is scale * gradient + factor * input + offset, channel by channel.
        share = scale / -(len(rows) * pixels)
        factor = share * of_weight * inverse_std
        offset = share * of_bias - factor * mean
        result = torch.addcmul(_per_column(offset, pixels), rows, _per_column(factor, pixels))
        result = result.addcmul_(slopes, scales).view(input.permute(0, 2, 3, 1).shape)
        return result.permute(0, 3, 1, 2).to(input.dtype), of_weight, of_bias, None


class WideningSum(nn.Module):
    """`wide` plus `narrow` with zero channels appended. It may overwrite `wide`."""

    def forward(self, wide: Tensor, narrow: Tensor) -> Tensor:
        if _trains_on_cpu(self, wide):
            return _AddToFirstChannels.apply(wide, narrow)
        return wide + F.pad(narrow, (0, 0, 0, 0, 0, wide.shape[1] - narrow.shape[1]))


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
            input.register_hook(lambda slope: slope.contiguous(memory_format=torch.channels_last))
        return super().forward(input)
