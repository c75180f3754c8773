"""BatchNorm in training: quick on a CPU, and over a batch that several processes share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Total = Callable[[Tensor], Tensor]
"""Adds a tensor up over the processes that share a batch."""

_PIXELS_PER_ROW = 16
# Below this many values, the extra calls cost more than they save.
_MIN_VALUES = 2**16
_TORCHS_OWN = F.batch_norm


class BatchNorm2d(nn.BatchNorm2d):
    """torch's channels-last kernel is slow on rows of a few channels. This gives it long rows."""

    def forward(self, input: Tensor) -> Tensor:
        if (
            not self.training
            or torch.compiler.is_compiling()
            or self.momentum is None
            or _pixels_per_row(input) is None
            or F.batch_norm is not _TORCHS_OWN  # An engine has put its own there.
        ):
            return super().forward(input)
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        running = self.running_mean, self.running_var
        return normalize_batch(input, *running, self.weight, self.bias, self.momentum, self.eps)


def normalize_batch(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    total: Total | None = None,
) -> Tensor:
    """F.batch_norm in training. With `total`, `input` is this process's part of the batch."""
    exact = torch.promote_types(input.dtype, torch.float32)
    weight = input.new_ones(input.shape[1], dtype=exact) if weight is None else weight.to(exact)
    bias = torch.zeros_like(weight) if bias is None else bias.to(exact)
    output, mean, variance = _Normalize.apply(input, weight, bias, eps, total)
    if running_mean is not None and running_var is not None:
        # Through `data`, as torch's kernels do it: autograd has no use for these versions.
        running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.data.lerp_(variance.to(running_var.dtype), momentum)
    return output


def _pixels_per_row(input: Tensor) -> int | None:
    """None where torch's kernels are quick on the input as it is."""
    is_large = input.is_cpu and input.dim() == 4 and input.numel() >= _MIN_VALUES
    if is_large and input.is_contiguous(memory_format=torch.channels_last):
        return math.gcd(input.numel() // input.shape[1], _PIXELS_PER_ROW)
    return None


def _as_rows(images: Tensor, pixels: int | None) -> Tensor:
    """Channels-last images as a matrix with several pixels in each row."""
    return images.permute(0, 2, 3, 1).reshape(-1, pixels * images.shape[1]) if pixels else images


def _as_images(rows: Tensor, like: Tensor, pixels: int | None) -> Tensor:
    if not pixels:
        return rows
    _, channels, height, width = like.shape
    # In place, since autograd lets nothing overwrite a view that a Function returns.
    return rows.as_strided_(like.shape, (height * width * channels, 1, width * channels, channels))


def _per_column(pixels: int | None, *vectors: Tensor) -> list[Tensor]:
    return [torch.cat([vector] * pixels) if pixels else vector for vector in vectors]


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - 2))


def _normalized(rows: Tensor, columns: list[Tensor], eps: float) -> Tensor:
    weight, bias, mean, variance = columns
    if not rows.numel():
        return rows.clone()
    return torch.native_batch_norm(rows, weight, bias, mean, variance, False, 0.0, eps)[0]


def _pooled(mean: Tensor, variance: Tensor, count: int, total: Total) -> tuple[Tensor, ...]:
    """The whole batch's mean, variance and count. Only float64 can subtract such squares."""
    own = mean.double()
    moments = torch.stack([own, variance.addcmul(own, own), torch.ones_like(own)])
    moments = total(moments * count)
    first, second = moments[:2] / moments[2]
    spread = second.addcmul(first, first, value=-1).clamp(min=0)
    return torch.stack([first, spread, moments[2]]).to(mean.dtype).unbind()


class _Normalize(torch.autograd.Function):
    """torch's kernels take each column for a channel; the columns' results are pooled here.

    They read and write bf16 or fp16 rows while computing in the weight's precision.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, eps: float, total: Total | None
    ) -> Any:
        pixels, count = _pixels_per_row(input), input.numel() // input.shape[1]
        rows = _as_rows(input, pixels)
        # This running mean is thrown away: its type sets that of the results.
        mean = variance = weight.new_zeros(rows.shape[1])
        if count:
            mean, variance = torch.batch_norm_update_stats(rows, mean, None, 0.0)
        if pixels:
            between, mean = torch.var_mean(mean.view(pixels, -1), 0, correction=0)
            variance = between + variance.view(pixels, -1).mean(0)
        ctx.pixels, ctx.eps, ctx.total, ctx.count = pixels, eps, total, count
        if total:
            mean, variance, ctx.count = _pooled(mean, variance, count, total)
        columns = _per_column(pixels, weight, bias, mean, variance)
        output = _as_images(_normalized(rows, columns, eps), input, pixels)
        ctx.save_for_backward(input, weight, (variance + eps).rsqrt_(), *columns[2:])
        mean, unbiased = mean.clone(), variance * (ctx.count / (ctx.count - 1))
        ctx.mark_non_differentiable(mean, unbiased)
        return output, mean, unbiased

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> Any:
        input, weight, inverse_std, *statistics = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_differentiable_gradients(gradient, input, weight, ctx), None, None
        pixels, eps = ctx.pixels, ctx.eps
        rows, grad_rows = _as_rows(input, pixels), _as_rows(gradient, pixels)
        own = [torch.zeros_like(weight)] * 2
        if rows.numel():
            saved = statistics[0], *_per_column(pixels, inverse_std)  # CUDA's kernel wants both.
            ones = torch.ones_like(statistics[0])
            sums = torch.ops.aten.native_batch_norm_backward.default(
                grad_rows, rows, ones, *statistics, *saved, False, eps, [False, True, True]
            )
            own = [column.view(pixels or 1, -1).sum(0) for column in sums[1:]]
        grad_weight, grad_bias = ctx.total(torch.stack(own)) if ctx.total else own
        # grad_input = scale * (gradient - (grad_weight * normalised + grad_bias) / count).
        # Both terms take the one rounded scale, so that they cancel where they should.
        scale = (weight * inverse_std).to(input.dtype)
        share = scale.to(grad_bias.dtype) / -ctx.count
        factor, offset, scales = _per_column(pixels, share * grad_weight, share * grad_bias, scale)
        result = _normalized(rows, [factor, offset, *statistics], eps)
        result.addcmul_(grad_rows, _per_channel(scales, rows))
        return _as_images(result, input, pixels), *own, None, None


def _differentiable_gradients(
    gradient: Tensor, input: Tensor, weight: Tensor, ctx: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """For a second derivative, as in a gradient penalty."""
    axes = [0, *range(2, input.dim())]

    def mean_of(values: Tensor) -> Tensor:
        sums = _DifferentiableTotal.apply(values.sum(axes), ctx.total or torch.clone)
        return _per_channel(sums / ctx.count, input)

    values, gradient = input.to(weight.dtype), gradient.to(weight.dtype)
    centred = values - mean_of(values)
    inverse_std = (mean_of(centred.square()) + ctx.eps).rsqrt()
    normalised = centred * inverse_std
    products = gradient * normalised
    result = gradient - mean_of(gradient) - normalised * mean_of(products)
    result = result * inverse_std * _per_channel(weight, input)
    return result.to(input.dtype), products.sum(axes), gradient.sum(axes)


class _DifferentiableTotal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, total: Total) -> Tensor:
        ctx.total = total
        return total(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _DifferentiableTotal.apply(gradient, ctx.total), None
