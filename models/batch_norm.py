"""BatchNorm in training: quick on a CPU, and over a batch that several processes share."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Total = Callable[[Tensor], Tensor]

_PIXELS_PER_ROW = 16
# Below this many values, the extra calls cost more than they save.
_MIN_VALUES = 2**16
# torch's kernel divides by the count that it has merged so far, which must not be zero.
_NEGLIGIBLE_COUNT = 1e-30
_UNPATCHED = F.batch_norm


class Ranks(NamedTuple):
    """The processes that share a batch."""

    total: Total
    """Adds a tensor up over them."""
    rank: int
    size: int
    is_filler: bool
    """Whether this one's samples only keep it in step with the others, and do not count."""

    def total_without_fillers(self, values: Tensor) -> Tensor:
        return self.total(torch.zeros_like(values) if self.is_filler else values)


class BatchNorm2d(nn.BatchNorm2d):
    """torch's channels-last kernel is slow on rows of a few channels. This gives it long rows."""

    def forward(self, input: Tensor) -> Tensor:
        if (
            not self.training
            or torch.compiler.is_compiling()
            or self.momentum is None
            or _pixels_per_row(input) is None
            or F.batch_norm is not _UNPATCHED  # An engine has put its own there.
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
    ranks: Ranks | None = None,
) -> Tensor:
    """F.batch_norm in training. With `ranks`, `input` is this process's part of the batch."""
    exact = torch.promote_types(input.dtype, torch.float32)
    weight = input.new_ones(input.shape[1], dtype=exact) if weight is None else weight.to(exact)
    bias = torch.zeros_like(weight) if bias is None else bias.to(exact)
    if ranks and _has_sync_kernels(input.device):
        dense = input.contiguous(memory_format=_layout_of(input)), weight.contiguous(), bias
        output, *statistics, count = _NormalizeOnGpus.apply(*dense, eps, ranks)
    else:
        total = ranks.total_without_fillers if ranks else None
        output, *statistics, count = _Normalize.apply(input, weight, bias, eps, total)
    if running_mean is not None and running_var is not None:
        for running, statistic in zip((running_mean, running_var), statistics, strict=True):
            if ranks and (ranks.is_filler or input.numel() <= input.shape[1]):
                # The layer may have got no samples on any rank, as an expert that none chose.
                statistic = statistic.where(count.sum() > 1, running)
            # Through `data`, as torch's kernels do it: autograd has no use for these versions.
            running.data.lerp_(statistic.to(running.dtype), momentum)
    return output


@cache
def _has_sync_kernels(device: torch.device) -> bool:
    """GPUs have SyncBatchNorm's kernels. The CPU has none, nor has a GPU that it emulates."""
    try:
        torch.batch_norm_stats(torch.ones(2, 1, device=device), 1e-5)
    except NotImplementedError:
        return False
    return True


def _layout_of(input: Tensor) -> torch.memory_format:
    layouts = torch.channels_last, torch.channels_last_3d
    return next(
        (f for f in layouts if input.is_contiguous(memory_format=f)), torch.contiguous_format
    )


class _NormalizeOnGpus(torch.autograd.Function):
    """The kernels of torch's SyncBatchNorm, in its order.

    Its own function would count fillers, has no second derivative, and waits for the GPU in each
    layer to drop the ranks without samples.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, eps: float, ranks: Ranks
    ) -> Any:
        channels = input.shape[1]
        by_rank = weight.new_zeros(ranks.size, 2 * channels + 1)
        if input.numel() and not ranks.is_filler:
            count = weight.new_full((1,), input.numel() // channels)
            torch.cat([*torch.batch_norm_stats(input, eps), count], out=by_rank[ranks.rank])
        else:
            by_rank[ranks.rank, channels:-1].fill_(1)
            by_rank[ranks.rank, -1:].fill_(_NEGLIGIBLE_COUNT)
        means, inverse_stds, counts = ranks.total(by_rank).split([channels, channels, 1], 1)
        # With a momentum of 1, these become the batch's mean and its unbiased variance.
        running = [row.detach() for row in weight.new_zeros(2, channels)]
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            input, means, inverse_stds, running[0], running[1], 1.0, eps, counts[:, 0]
        )
        ctx.eps, ctx.ranks, counts = eps, ranks, counts[:, 0].int()
        ctx.save_for_backward(input, weight, mean, inverse_std, counts)
        ctx.mark_non_differentiable(*running, counts)
        ctx.set_materialize_grads(False)
        if not input.numel():
            return torch.empty_like(input), *running, counts
        output = torch.batch_norm_elemt(input, weight, bias.contiguous(), mean, inverse_std, eps)
        return output, *running, counts

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: Any) -> Any:
        input, weight, mean, inverse_std, counts = ctx.saved_tensors
        total = ctx.ranks.total_without_fillers
        gradient = torch.zeros_like(input) if gradient is None else gradient
        if torch.is_grad_enabled():
            return _differentiable_gradients(gradient, input, weight, ctx.eps, total, counts.sum())
        if not input.numel():
            total(weight.new_zeros(2, len(weight)))
            return gradient, torch.zeros_like(weight), torch.zeros_like(weight), None, None
        gradient = gradient.contiguous(memory_format=_layout_of(input))
        given = gradient, input, mean, inverse_std, weight
        *sums, grad_weight, grad_bias = torch.batch_norm_backward_reduce(*given, True, True, True)
        sum_dy, sum_dy_xmu = total(torch.stack(sums))
        grad_input = torch.batch_norm_backward_elemt(*given, sum_dy, sum_dy_xmu, counts)
        return grad_input, grad_weight, grad_bias, None, None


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
    local = mean.double()
    moments = torch.stack([local, variance.addcmul(local, local), torch.ones_like(local)])
    moments = total(moments * count)
    first, second = moments[:2] / moments[2]
    spread = second.addcmul(first, first, value=-1).clamp(min=0)
    return first.to(mean.dtype), spread.to(mean.dtype), moments[2, 0].to(mean.dtype)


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
        # As running statistics these are thrown away: their type sets that of the results.
        mean, variance = weight.new_zeros(2, rows.shape[1])
        if count:
            mean, variance = torch.batch_norm_update_stats(rows, mean, variance, 0.0)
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
        return output, mean, unbiased, torch.as_tensor(ctx.count).long()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> Any:
        input, weight, inverse_std, *statistics = ctx.saved_tensors
        if torch.is_grad_enabled():
            total = ctx.total or torch.clone
            return _differentiable_gradients(gradient, input, weight, ctx.eps, total, ctx.count)
        pixels, eps = ctx.pixels, ctx.eps
        rows, grad_rows = _as_rows(input, pixels), _as_rows(gradient, pixels)
        local = [torch.zeros_like(weight)] * 2
        if rows.numel():
            saved = statistics[0], *_per_column(pixels, inverse_std)  # CUDA's kernel wants both.
            ones = torch.ones_like(statistics[0])
            sums = torch.ops.aten.native_batch_norm_backward.default(
                grad_rows, rows, ones, *statistics, *saved, False, eps, [False, True, True]
            )
            local = [column.view(pixels or 1, -1).sum(0) for column in sums[1:]]
        grad_weight, grad_bias = ctx.total(torch.stack(local)) if ctx.total else local
        # grad_input = scale * (gradient - (grad_weight * normalised + grad_bias) / count).
        # Both terms take the one rounded scale, so that they cancel where they should.
        scale = (weight * inverse_std).to(input.dtype)
        share = scale.to(grad_bias.dtype) / -ctx.count
        factor, offset, scales = _per_column(pixels, share * grad_weight, share * grad_bias, scale)
        result = _normalized(rows, [factor, offset, *statistics], eps)
        result.addcmul_(grad_rows, _per_channel(scales, rows))
        return _as_images(result, input, pixels), *local, None, None


def _differentiable_gradients(
    gradient: Tensor, input: Tensor, weight: Tensor, eps: float, total: Total, count: Tensor | int
) -> Any:
    """For a second derivative, as in a gradient penalty."""
    axes = [0, *range(2, input.dim())]

    def mean_of(values: Tensor) -> Tensor:
        return _per_channel(_DifferentiableTotal.apply(values.sum(axes), total) / count, input)

    values, gradient = input.to(weight.dtype), gradient.to(weight.dtype)
    centred = values - mean_of(values)
    inverse_std = (mean_of(centred.square()) + eps).rsqrt()
    normalised = centred * inverse_std
    products = gradient * normalised
    result = gradient - mean_of(gradient) - normalised * mean_of(products)
    result = result * inverse_std * _per_channel(weight, input)
    return result.to(input.dtype), products.sum(axes), gradient.sum(axes), None, None


class _DifferentiableTotal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, total: Total) -> Tensor:
        ctx.total = total
        return total(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _DifferentiableTotal.apply(gradient, ctx.total), None
