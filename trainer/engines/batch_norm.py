"""Letting BatchNorm see the whole of a batch that the ranks share."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from ...data.batch import Batch
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...models.batch_norm import Ranks, normalize_batch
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
        self._model, self._cut, self._roll_call, self._mesh = model, cut, roll_call, world.mesh
        self.see_batch = False
        """Whether this step's statistics are taken over all ranks."""
        self._is_filler = False
        self._norms = {n: m for n, m in model.named_modules() if isinstance(m, _BatchNorm)}
        self._has_own_sync = any(isinstance(n, nn.SyncBatchNorm) for n in self._norms.values())
        self._sum = SmallSums(world, timeout_s) if cut.norms_see_batch and roll_call else None
        self._names: dict[int, str] = {}
        """By running mean. A hook would tell the layer too, and would keep it from being copied."""
        self._size = 0
        self._channels_per_sample: set[int] = set()
        self._calls: Counter[str] = Counter()
        self._rehearsed_calls: list[Counter[str]] = []

    def _find_layers(self) -> None:
        means = {name: norm.running_mean for name, norm in self._norms.items()}
        self._names = {id(mean): name for name, mean in means.items() if mean is not None}

    def _is_per_sample(self, input: Tensor, running_mean: Tensor | None) -> bool:
        """Whether the samples lie along the channels, as in adaptive instance normalisation."""
        if len(input) != 1 or id(running_mean) in self._names:
            return False
        if self._size > 1 and input.shape[1] % self._size == 0 and self._is_in_no_layer(input):
            self._channels_per_sample.add(input.shape[1] // self._size)
        return input.shape[1] / self._size in self._channels_per_sample

    def _is_in_no_layer(self, input: Tensor) -> bool:
        untracked = (norm for norm in self._norms.values() if norm.running_mean is None)
        return all(norm.num_features != input.shape[1] for norm in untracked)

    @contextmanager
    def rehearsing(self, size: int, is_compared: bool = True) -> Iterator[None]:
        """For a pass in which samples must not see each other, as far as the engine can help."""
        self._find_layers()
        self._size, self._calls = size, Counter()
        with without_own_synchronisation(), replaced(F, "batch_norm", self._of_single_samples):
            yield
        if self._sum and is_compared:
            self._rehearsed_calls.append(self._calls)

    def _of_single_samples(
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
        is_mended = self._norms or self._cut.is_users
        if is_mended and not self._is_per_sample(input, running_mean):
            self._calls[self._names.get(id(running_mean), "")] += training
            training = False
            if running_mean is None or running_var is None:
                running_mean = (input if weight is None else weight).new_zeros(input.shape[1])
                running_var = running_mean + 1
        return _TORCHS_OWN(input, running_mean, running_var, weight, bias, training, momentum, eps)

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

    def enter_step(self, batch: Batch, stack: ExitStack) -> None:
        """For the backward passes too, since those may run layers again."""
        self.see_batch = self._sum is not None and self._cut.micro_batches_in(batch) > 1
        if self._has_own_sync:
            stack.enter_context(without_own_synchronisation())
        if self.see_batch:
            self._find_layers()
            self._size, self._calls = batch.parts[0].size, Counter()
            self._is_filler = batch.parts[0].span.is_filler
            stack.enter_context(replaced(F, "batch_norm", self._batch_norm))
        elif self._norms and any(part.size < 2 for part in batch.parts):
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
        if not training or self._is_per_sample(input, running_mean):
            statistics = running_mean, running_var
            return _TORCHS_OWN(input, *statistics, weight, bias, training, momentum, eps)
        layer = self._names.get(id(running_mean), "")
        self._calls[layer] += 1
        total = partial(self._total, f"{layer or 'F.batch_norm'} ({input.shape[1]} channels)")
        ranks = Ranks(total, self._mesh.data_rank, self._mesh.data, self._is_filler)
        return normalize_batch(input, running_mean, running_var, weight, bias, momentum, eps, ranks)

    def _total(self, layer: str, values: Tensor) -> Tensor:
        assert self._roll_call and self._sum
        self._roll_call.announce(layer)
        return self._sum(values)


@contextmanager
def without_own_synchronisation() -> Iterator[None]:
    """SyncBatchNorm is BatchNorm on one device. Its own way would count fillers, and needs GPUs."""
    with replaced(nn.SyncBatchNorm, "forward", _BatchNorm.forward):
        yield


def unpooled_batch_norm() -> AbstractContextManager[None]:
    return replaced(F, "batch_norm", _TORCHS_OWN)
