"""Giving norm layers the batch and running statistics that they would have on one rank."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from ...data.batch import Batch
from ...general_util import UserError, patched
from ...general_util.compat import not_compiled
from ...general_util.distributed.world import World
from ...models.batch_norm import Ranks, normalize_batch
from .collectives import CollectiveOrderCheck, gathered, new_data_group
from .inputs import EngineInputs

_BATCH_NORM, _torch_batch_norm = "torch.nn.functional.batch_norm", F.batch_norm


class BatchNorms:
    """Takes the place of F.batch_norm, so that users' own subclasses and calls are covered too."""

    def __init__(
        self, model: nn.Module, inputs: EngineInputs, order_check: CollectiveOrderCheck | None
    ) -> None:
        self._cut, self._order_check, self._mesh = inputs.cut, order_check, inputs.world.mesh
        self.see_batch = False
        """Whether this step's statistics are taken over all ranks."""
        self._norms = {n: m for n, m in model.named_modules() if isinstance(m, _BatchNorm)}
        pools = inputs.cut.norms_see_batch and order_check
        # A separate group, since DDP reduces gradients while the statistics are added up.
        self._group = new_data_group(inputs.world) if pools else None
        self.has_work = bool(self._norms or pools)
        self._channels_per_sample: set[int] = set()
        self._rehearsed_calls: list[Counter[str]] = []

    def _begin_pass(self, size: int) -> None:
        self._size, self._calls = size, Counter[str]()
        means = {name: norm.running_mean for name, norm in self._norms.items()}
        # By running mean. A hook would tell the layer too, and would keep it from being copied.
        self._names = {id(mean): name for name, mean in means.items() if mean is not None}

    def _is_per_sample(self, input: Tensor, running_mean: Tensor | None) -> bool:
        """Whether the samples lie along the channels, as in adaptive instance normalisation."""
        if len(input) != 1 or id(running_mean) in self._names:
            return False
        channels = input.shape[1]
        untracked = {n.num_features for n in self._norms.values() if n.running_mean is None}
        if self._size > 1 and channels % self._size == 0 and channels not in untracked:
            self._channels_per_sample.add(channels // self._size)
        return channels / self._size in self._channels_per_sample

    @contextmanager
    def rehearsing(self, size: int) -> Iterator[None]:
        """For a pass in which samples must not see each other, as far as the engine can help."""
        self._begin_pass(size)
        with _without_sync_batch_norm(), patched(_BATCH_NORM, partial(self._batch_norm, False)):
            yield

    def remember_calls(self) -> None:
        """The next real pass must call each layer as often as the last rehearsed one has."""
        if self._group:
            self._rehearsed_calls.append(self._calls)

    def check_calls(self) -> None:
        """After a forward pass. Ghost BatchNorm calls its layer once for each group of samples."""
        rehearsed, self._rehearsed_calls = self._rehearsed_calls, []
        for name in filter(None, self._calls) if rehearsed and self.see_batch else ():
            if len({calls[name] for calls in (self._calls, *rehearsed)} - {0}) > 1:
                raise UserError(
                    f"{name} is called more often for more samples, so it normalises groups of "
                    "them, which the ranks would join.\nSet trainer.micro_batch_size to a multiple "
                    "of the groups' size."
                )

    @contextmanager
    def step(self, batch: Batch) -> Iterator[None]:
        """Around the backward passes too, since those may run layers again."""
        self.see_batch = self._group is not None and self._cut.micro_batches_in(batch) > 1
        with _without_sync_batch_norm(), ExitStack() as stack:
            if self.see_batch:
                self._begin_pass(batch.parts[0].size)
                self._is_filler = batch.parts[0].span.is_filler
                stack.enter_context(patched(_BATCH_NORM, partial(self._batch_norm, True)))
            elif any(part.size < 2 for part in batch.parts):
                for norm in (norm for norm in self._norms.values() if norm.training):
                    stack.callback(norm.train)
                    stack.enter_context(norm.register_forward_pre_hook(_tolerate_lone_sample))
            yield

    @not_compiled
    def _batch_norm(
        self,
        pools: bool,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """If it `pools`, the statistics are those of all ranks, and else the running ones."""
        layer, mean, variance = self._names.get(id(running_mean), ""), running_mean, running_var
        is_handled = training if pools else self._norms or self._cut.micro_batch_size_is_set
        if is_handled and not self._is_per_sample(input, running_mean):
            self._calls[layer] += training
            if pools:
                total = partial(self._total, layer or "F.batch_norm", input.shape[1])
                ranks = Ranks(total, self._mesh.data_rank, self._mesh.data, self._is_filler)
                return normalize_batch(input, mean, variance, weight, bias, momentum, eps, ranks)
            training = False
            if mean is None or variance is None:
                mean = (input if weight is None else weight).new_zeros(input.shape[1])
                variance = mean + 1
        return _torch_batch_norm(input, mean, variance, weight, bias, training, momentum, eps)

    def _total(self, layer: str, channels: int, values: Tensor) -> Tensor:
        assert self._order_check
        self._order_check.announce(f"{layer} ({channels} channels)")
        dist.all_reduce(total := values.clone(), group=self._group)
        return total


def _tolerate_lone_sample(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """BatchNorm cannot take statistics of one value per channel, so it uses its running ones."""
    norm.training = inputs[0].numel() > inputs[0].shape[1]


def _without_sync_batch_norm() -> AbstractContextManager[None]:
    """SyncBatchNorm runs as BatchNorm. Its synchronisation would count fillers, and needs GPUs."""
    return patched("torch.nn.SyncBatchNorm.forward", _BatchNorm.forward)


def unpooled_batch_norm() -> AbstractContextManager[None]:
    return patched(_BATCH_NORM, _torch_batch_norm)


class RunningStatistics:
    """Makes them those of one rank that takes the micro-batches in order.

    Each micro-batch starts from the step's statistics. An update is affine, so what the
    micro-batches changed, and how often each called the layer, is enough to chain them afterwards.
    """

    def __init__(self, model: nn.Module, world: World, in_order: bool = True) -> None:
        """Without `in_order`, it gives InstanceNorm alone the statistics of the whole batch."""
        self._world, self._in_order = world, in_order
        self.norms: list[Any] = [
            module
            for module in model.modules()
            if isinstance(module, _NormBase)
            and (in_order or not isinstance(module, _BatchNorm))
            and module.running_mean is not None
            and module.running_mean.numel()  # It may be another stage's.
        ]
        sizes = torch.tensor([2 * norm.num_features for norm in self.norms], dtype=torch.int64)
        self._layer_of = torch.arange(len(sizes)).repeat_interleave(sizes).to(world.device)

    def _read(self) -> tuple[Tensor, Tensor]:
        return torch.cat(self._statistics), torch.stack(self._counters)

    @torch.no_grad()
    def _write(self, statistics: Tensor, counters: Tensor) -> None:
        pieces = statistics.split([len(tensor) for tensor in self._statistics])
        torch._foreach_copy_(self._statistics, pieces)
        torch._foreach_copy_(self._counters, counters.unbind())

    def begin_step(self, count: int) -> None:
        """Of `count` micro-batches on each rank, with the fillers."""
        # Through `data`, since a pipeline's earlier micro-batches still have them in their graphs.
        pairs = [(norm.running_mean, norm.running_var) for norm in self.norms]
        self._statistics = [tensor.data for pair in pairs for tensor in pair]
        self._counters = [norm.num_batches_tracked.data for norm in self.norms]
        first, counted = self._start = self._read()
        exact = torch.promote_types(first.dtype, torch.float32)
        self._changes = first.new_zeros(count, len(first) + len(counted), dtype=exact)

    @contextmanager
    def micro_batch(self, number: int) -> Iterator[None]:
        with ExitStack() as hooks:
            for norm in self.norms:
                if not isinstance(norm, _BatchNorm):
                    hooks.push(norm.register_forward_pre_hook(_count_call))
            yield
        (statistics, counters), (first, counted) = self._read(), self._start
        row = self._changes[number // self._world.mesh.data]
        torch.cat([statistics.to(row) - first, (counters - counted).to(row)], out=row)
        self._write(first, counted)

    def end_step(self, sizes: list[int]) -> None:
        """`sizes` are those of the whole batch's micro-batches."""
        (first, counted), changes = self._start, self._changes
        if self._world.mesh.data > 1:
            changes = torch.stack(gathered(changes, self._world.data_group), 1).flatten(0, 1)
        changes, calls = changes[: len(sizes)].split([len(first), len(counted)], 1)
        if not self._in_order:  # They are means over the samples.
            shares = _uploaded([size / sum(sizes) for size in sizes], changes)
            self._write(first + (shares[:, None] * changes).sum(0), counted)
            return
        momenta = [-1.0 if norm.momentum is None else norm.momentum for norm in self.norms]
        momentum, before = _uploaded(momenta, changes), counted.to(changes)
        # Without a momentum, the statistics are the mean over all calls so far.
        is_mean, after = momentum < 0, before + calls.sum(0)
        kept = torch.where(is_mean, 1.0, (1 - momentum) ** calls)[:, self._layer_of]
        weights = torch.where(is_mean, (before + calls) / after.clamp(min=1), 1.0)
        total = torch.zeros_like(changes[0])
        for factor, change in zip(kept, changes * weights[:, self._layer_of], strict=True):
            total = total * factor + change
        is_counted = _uploaded([isinstance(norm, _BatchNorm) for norm in self.norms], counted)
        self._write(first + total, counted + calls.sum(0).long() * is_counted)


def _count_call(norm: Any, _inputs: Any) -> None:
    """InstanceNorm leaves its counter at zero, so it can be borrowed for one micro-batch."""
    if norm.training and norm.momentum:
        norm.num_batches_tracked.add_(1)


def _uploaded(values: list[Any], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)
