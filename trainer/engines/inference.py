"""Running an engine's model for evaluation: by default in fp32, as the saved weights would run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...data.batch import MicroBatch
from ...general_util.distributed.world import World
from ..tasks.task import Scores, Task, count_of, read_scores
from .collectives import broadcast_all
from .precision import Precision
from .task_step import StepCall


@dataclass
class Inference:
    model: nn.Module
    task: Task
    world: World
    forward: Callable[[StepCall], Any]
    precision: Precision
    release_parameters: Callable[[], None] | None = None
    """For sharded parameters, which stay gathered when no backward pass follows."""

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Every rank uses data rank 0's BatchNorm statistics, since those are the ones saved."""
        self._switch_mode(training=False)
        if self.world.mesh.data > 1:
            broadcast_all(self.model.buffers(), self.world.data_group)
        with torch.no_grad():
            yield
        self._switch_mode(training=True)

    def _switch_mode(self, training: bool) -> None:
        if self.release_parameters:
            self.release_parameters()
        self.model.train(training)

    def __call__(self, part: MicroBatch) -> Scores | None:
        """None for a filler, and on the ranks of a pipeline that do not see the outputs."""
        # Where parameters are sharded, the other ranks need this one's even for a filler.
        if part.span.is_filler and not self.release_parameters:
            return None
        call = StepCall(part, part.size if self.task._combines else count_of(self.task, part))
        with self.precision.autocast():
            result = self.forward(call)
        if part.span.is_filler or result is None:
            return None
        if self.task._combines:
            return read_scores(self.task.combine(result), part.size, part.size)
        return call.scores
