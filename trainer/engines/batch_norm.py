"""BatchNorm when the ranks share a batch: it sees all of it, or each micro-batch in order."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from ...data.batch import Batch
from ...general_util.distributed.world import World
from ...models.batch_norm import normalize_batch
from .cut import Cut
from .model.modules import replaced, tolerating_lone_samples
from .roll_call import RollCall
from .small_sums import SmallSums

_TORCHS_OWN = F.batch_norm


class BatchNorms:
    """Takes the place of F.batch_norm, so that users' own subclasses and calls are covered too."""

    def __init__(
        self, model: nn.Module, world: World, cut: Cut, roll_call: RollCall | None, timeout_s: float
    ) -> None:
        self._model, self._cut, self._roll_call = model, cut, roll_call
        self.see_batch = False
        """Whether this step's statistics are taken over all ranks."""
        self._is_filler, self._layer = False, "F.batch_norm"
        norms = {n: m for n, m in model.named_modules() if isinstance(m, _BatchNorm)}
        self._has_norms = bool(norms)
        self._has_own_sync = any(isinstance(norm, nn.SyncBatchNorm) for norm in norms.values())
        self._sum = SmallSums(world, timeout_s) if cut.norms_see_batch and roll_call else None
        for name, norm in norms.items() if self._sum else ():
            norm.register_forward_pre_hook(partial(self._enter, name))

    @torch.compiler.disable
    def _enter(self, name: str, *_: Any) -> None:
        self._layer = name

    def enter_step(self, batch: Batch, stack: ExitStack) -> None:
        """For the backward passes too, since those may run layers again."""
        self.see_batch = self._sum is not None and self._cut.micro_batches_in(batch) > 1
        if self._has_own_sync:
            stack.enter_context(without_own_synchronisation())
        if self.see_batch:
            self._is_filler = batch.parts[0].span.is_filler
            stack.enter_context(replaced(F, "batch_norm", self._batch_norm))
        elif self._has_norms and any(part.size < 2 for part in batch.parts):
            stack.enter_context(tolerating_lone_samples(self._model))

    @torch.compiler.disable
    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        layer, self._layer = self._layer, "F.batch_norm"
        if not training:
            return _TORCHS_OWN(input, running_mean, running_var, weight, bias, False, momentum, eps)
        total = partial(self._total, f"{layer} ({input.shape[1]} channels)")
        return normalize_batch(input, running_mean, running_var, weight, bias, momentum, eps, total)

    def _total(self, layer: str, values: Tensor) -> Tensor:
        assert self._roll_call and self._sum
        self._roll_call.announce(layer)
        return self._sum(torch.zeros_like(values) if self._is_filler else values)


class RunningStatistics:
    """Makes them those of one rank that takes the micro-batches in order.

    Each micro-batch starts from the step's statistics. An update is affine, so what the
    micro-batches changed, and how often each called the layer, is enough to chain them afterwards.
    """

    def __init__(self, model: nn.Module, world: World) -> None:
        self._world = world
        self._norms: list[Any] = [
            module
            for module in model.modules()
            if isinstance(module, _NormBase)
            and module.running_mean is not None
            and module.running_mean.numel()  # It may be another stage's.
        ]
        self._uncounted_calls = [0] * len(self._norms)
        for place, norm in enumerate(self._norms):
            if not isinstance(norm, _BatchNorm):  # InstanceNorm leaves its counter at zero.
                norm.register_forward_pre_hook(partial(self._note_call, place))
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
        yield
        (statistics, counters), (first, counted) = self._read(), self._start
        exact = torch.promote_types(first.dtype, torch.float32)
        calls = counters - counted
        if any(self._uncounted_calls):
            calls += _uploaded(self._uncounted_calls, calls)
        self._changes[number] = torch.cat([statistics.to(exact) - first, calls.to(exact)])
        self._write(first, counted)

    def end_step(self, count: int) -> None:
        """`count` is the number of the whole batch's micro-batches."""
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


@contextmanager
def without_own_synchronisation() -> Iterator[None]:
    """SyncBatchNorm is BatchNorm on one device. Its own way would count fillers, and needs GPUs."""
    with replaced(nn.SyncBatchNorm, "forward", _BatchNorm.forward):
        yield
