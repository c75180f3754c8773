"""What an engine is made from, and the example that trials of its model run on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...data.batch import MicroBatch
from ...general_util.distributed.world import World
from ...general_util.tensors import map_tensors, tensors_in
from ...general_util.trial import TrialFailed, try_on_copy
from ..config.schema import Settings
from ..tasks.held import TaskParts
from ..tasks.task import Task
from .cut import Cut
from .task_step import run_on_example
from .update import UpdatePlan

_TRIED_TOKENS = 16


@dataclass(frozen=True)
class EngineInputs:
    model: nn.Module
    """Whole, on the CPU, with its starting weights, maybe mapped. The engine takes it over."""
    example: Callable[[], MicroBatch]
    """Reads two samples, for the engines that must try a copy of the model to split it."""
    task: Task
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

    def trial(self, whole: bool = False) -> Callable[..., Any]:
        """A function that runs a copy of the model on the example, by default on its start."""
        run = partial(run_on_example, self.task, stored_types=self.stored_types)
        return partial(run, self.example() if whole else shortest(self.example(), self.model, run))


def shortened(data: Any) -> Any:
    """The first few positions of a batch of tokens, with all their labels counted."""
    tokens = [t for t in tensors_in(data) if t.dim() == 2 and t.dtype in (torch.int64, torch.int32)]
    lengths = {own.shape[1] for own in tokens if own.shape[1] > _TRIED_TOKENS}

    def cut(tensor: Tensor) -> Tensor:
        if tensor.dim() < 2 or tensor.shape[1] not in lengths:
            return tensor
        start = tensor[:, :_TRIED_TOKENS].contiguous()
        return start.clamp(min=0) if start.dtype == torch.int64 else start

    return map_tensors(cut, data) if lengths else data


def shortest(example: MicroBatch, model: nn.Module, run: Callable[..., Any]) -> MicroBatch:
    """The example's start, if `run(example, model)` takes that. Some models need one length."""
    short = example._replace(data=shortened(example.data))

    def is_finite(copy: nn.Module) -> bool:
        return all(own.isfinite().all() for own in tensors_in(run(short, copy)))

    with suppress(TrialFailed):
        if short.data is not example.data and try_on_copy(model, is_finite, exact=False):
            return short
    return example
