"""What an engine is made from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ...data.batch import MicroBatch
from ...general_util.distributed.world import World
from ..config.schema import Settings
from ..tasks.held import TaskParts
from ..tasks.task import Task
from .cut import Cut
from .task_step import run_on_example
from .update import UpdatePlan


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

    def trial(self) -> Callable[..., Any]:
        """A function that runs a copy of the model on the example."""
        return partial(run_on_example, self.task, self.example(), stored_types=self.stored_types)
