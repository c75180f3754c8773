"""Letting BatchNorm see the whole of a batch that the ranks share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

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


@contextmanager
def without_own_synchronisation() -> Iterator[None]:
    """SyncBatchNorm is BatchNorm on one device. Its own way would count fillers, and needs GPUs."""
    with replaced(nn.SyncBatchNorm, "forward", _BatchNorm.forward):
        yield
