"""What an engine is made from, and the example that trials of its model run on."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...data.batch import Batch, MicroBatch
from ...general_util.distributed.world import World
from ...general_util.tensors import map_tensors, tensors_in
from ...general_util.trial import TrialFailed, try_on_copy
from ..config import Settings
from ..tasks.task import TaskRunner
from ..tasks.task_parts import TaskParts
from . import EngineTraits, traits_of
from .task_step import run_on_example
from .update import UpdatePlan

_TRIED_TOKENS = 16


@dataclass(frozen=True)
class Cut:
    """How a run cuts its batches, as far as engines need to know."""

    micro_batch_size: int
    micro_batch_size_is_set: bool
    """Whether the user set that size. A forward pass then stands for itself, not for the batch."""
    norms_see_batch: bool
    """Whether BatchNorm takes its statistics over all ranks, which have one micro-batch each."""
    last_step: int
    whole_and_parts: Callable[[int, list[int], int], list[MicroBatch]]
    """As the training feed's."""
    part_size: Callable[[int], int]
    """The micro-batch size for a batch of so many samples."""
    may_cut: bool
    """Whether any batch may have several micro-batches."""

    @classmethod
    def none(cls, batch_size: int) -> "Cut":
        """For an engine that only evaluates."""
        return cls(batch_size, False, False, 0, lambda *_: [], lambda _: batch_size, False)

    def is_checked(self, step: int) -> bool:
        """A fault may not show at the initial weights, or while a term's weight is still zero."""
        return step in (0, 1, 4, 16, 64, 256, 512, self.last_step) or step % 1000 == 0

    def micro_batches_in(self, batch: Batch) -> int:
        """On all ranks together, without the fillers."""
        return math.ceil(batch.size / self.part_size(batch.size))

    def sizes_in(self, batch: Batch) -> list[int]:
        size = self.part_size(batch.size)
        return [min(size, batch.size - start) for start in range(0, batch.size, size)]


@dataclass(frozen=True)
class EngineInputs:
    model: nn.Module
    """Whole, on the CPU, with its starting weights, maybe mapped. The engine takes it over."""
    example: Callable[[], MicroBatch]
    """Reads two samples, for the engines that must try a copy of the model to split it."""
    task: TaskRunner
    task_parts: TaskParts
    plans: list[UpdatePlan]
    """One for each phase, or just one."""
    world: World
    settings: Settings
    precision: str
    channels_last: bool
    cut: Cut
    stored_types: dict[str, torch.dtype] = field(default_factory=dict)
    """The types that the model's code must see some of its fp32 masters in."""

    @property
    def traits(self) -> EngineTraits:
        return traits_of(self.settings)

    @cached_property
    def trial(self) -> Callable[..., Any]:
        """A function that runs a copy of the model on the example, or on its first tokens."""
        example = self.example()
        short = example._replace(data=shortened(example.data))
        run = partial(run_on_example, self.task, stored_types=self.stored_types)

        def takes_short(copy: nn.Module) -> bool:  # Some models need one length.
            return all(output.isfinite().all() for output in tensors_in(run(short, copy)))

        with suppress(TrialFailed):
            if short.data is not example.data and try_on_copy(self.model, takes_short, exact=False):
                example = short
        return partial(run, example)


def shortened(data: Any) -> Any:
    """The first few positions of a batch of tokens, with all their labels counted."""
    tokens = [t for t in tensors_in(data) if t.dim() == 2 and t.dtype in (torch.int64, torch.int32)]
    lengths = {t.shape[1] for t in tokens if t.shape[1] > _TRIED_TOKENS}

    def cut(tensor: Tensor) -> Tensor:
        if tensor.dim() < 2 or tensor.shape[1] not in lengths:
            return tensor
        start = tensor[:, :_TRIED_TOKENS].contiguous()
        return start.clamp(min=0) if start.dtype == torch.int64 else start

    return map_tensors(cut, data) if lengths else data
