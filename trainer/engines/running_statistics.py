"""The running statistics of norms, when the ranks each take some of a step's micro-batches."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from ...general_util.distributed.world import World


class RunningStatistics:
    """Makes them those of one rank that takes the micro-batches in order.

    Each micro-batch starts from the step's statistics. An update is affine, so what the
    micro-batches changed, and how often each called the layer, is enough to chain them afterwards.
    """

    def __init__(self, model: nn.Module, world: World, in_order: bool = True) -> None:
        """Without `in_order`, it gives InstanceNorm alone the statistics of the whole batch."""
        self._world, self._in_order = world, in_order
        self._norms: list[Any] = [
            module
            for module in model.modules()
            if isinstance(module, _NormBase)
            and (in_order or not isinstance(module, _BatchNorm))
            and module.running_mean is not None
            and module.running_mean.numel()  # It may be another stage's.
        ]
        sizes = torch.tensor([2 * norm.num_features for norm in self._norms], dtype=torch.int64)
        self._layer_of = torch.arange(len(sizes)).repeat_interleave(sizes).to(world.device)

    def __bool__(self) -> bool:
        return bool(self._norms)

    def _note_call(self, place: int, norm: Any, _inputs: Any) -> None:
        self._uncounted_calls[place] += norm.training and bool(norm.momentum)

    def _read(self) -> tuple[Tensor, Tensor]:
        return torch.cat(self._statistics), torch.stack(self._counters)

    @torch.no_grad()
    def _write(self, statistics: Tensor, counters: Tensor) -> None:
        pieces = statistics.split([len(tensor) for tensor in self._statistics])
        torch._foreach_copy_(self._statistics, pieces)
        torch._foreach_copy_(self._counters, counters.unbind())

    def begin_step(self) -> None:
        # Through `data`, since a pipeline's earlier micro-batches still have them in their graphs.
        pairs = [(norm.running_mean, norm.running_var) for norm in self._norms]
        self._statistics = [tensor.data for pair in pairs for tensor in pair]
        self._counters = [norm.num_batches_tracked.data for norm in self._norms]
        self._start = self._read()
        self._changes: dict[int, Tensor] = {}

    @contextmanager
    def micro_batch(self, number: int) -> Iterator[None]:
        self._uncounted_calls = [0] * len(self._norms)
        with ExitStack() as hooks:
            for place, norm in enumerate(self._norms):
                if not isinstance(norm, _BatchNorm):  # InstanceNorm leaves its counter at zero.
                    hook = partial(self._note_call, place)
                    hooks.enter_context(norm.register_forward_pre_hook(hook))
            yield
        (statistics, counters), (first, counted) = self._read(), self._start
        exact = torch.promote_types(first.dtype, torch.float32)
        calls = counters - counted
        if any(self._uncounted_calls):
            calls += _uploaded(self._uncounted_calls, calls)
        self._changes[number] = torch.cat([statistics.to(exact) - first, calls.to(exact)])
        self._write(first, counted)

    def end_step(self, sizes: list[int]) -> None:
        """`sizes` are those of the whole batch's micro-batches."""
        count = len(sizes)
        (first, counted), ranks = self._start, self._world.mesh.data
        exact = torch.promote_types(first.dtype, torch.float32)
        nothing = first.new_zeros(len(first) + len(counted), dtype=exact)
        numbers = range(self._world.mesh.data_rank, -(-count // ranks) * ranks, ranks)
        changes = torch.stack([self._changes.get(number, nothing) for number in numbers])
        if ranks > 1:
            by_rank = [torch.empty_like(changes) for _ in range(ranks)]
            dist.all_gather(by_rank, changes, self._world.data_group)
            changes = torch.stack(by_rank, 1).flatten(0, 1)
        changes, calls = changes[:count].split([len(first), len(counted)], 1)
        if not self._in_order:  # They are means over the samples.
            shares = _uploaded([size / sum(sizes) for size in sizes], nothing)
            self._write(first + (shares[:, None] * changes).sum(0), counted)
            return
        momenta = [-1.0 if norm.momentum is None else norm.momentum for norm in self._norms]
        momentum, before = _uploaded(momenta, nothing), counted.to(exact)
        # Without a momentum, the statistics are the mean over all calls so far.
        is_mean, after = momentum < 0, before + calls.sum(0)
        kept = torch.where(is_mean, 1.0, (1 - momentum) ** calls)[:, self._layer_of]
        weights = torch.where(is_mean, (before + calls) / after.clamp(min=1), 1.0)
        total = torch.zeros_like(changes[0])
        for factor, change in zip(kept, changes * weights[:, self._layer_of], strict=True):
            total = total * factor + change
        is_counted = _uploaded([isinstance(norm, _BatchNorm) for norm in self._norms], counted)
        self._write(first + total, counted + calls.sum(0).long() * is_counted)


def _uploaded(values: list[Any], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)
