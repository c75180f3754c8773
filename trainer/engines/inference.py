"""Running an engine's model for evaluation: by default in fp32, as the saved weights would run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...data.batch import MicroBatch
from ...general_util.distributed.world import World
from ..tasks.task import Scores, TaskRunner, count_of
from .modules import modes_of, restore_modes
from .precision import Precision
from .roll_call import RollCall
from .task_step import StepCall, TaskStep


@dataclass
class Inference:
    step: TaskStep
    task: TaskRunner
    world: World
    forward: Callable[[StepCall], Any]
    precision: Precision
    release_parameters: Callable[[], None] | None = None
    """For sharded parameters, which stay gathered when no backward pass follows."""
    roll_call: RollCall | None = None
    """Where each layer's call gathers its weights."""

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Afterwards each module is in the mode that it had, which a callback may have chosen."""
        modes, release = modes_of(self.step), self.release_parameters or (lambda: None)
        release()
        self.step.eval()
        with torch.no_grad(), self.task.evaluating():
            yield
        release()
        restore_modes(modes)

    def __call__(self, part: MicroBatch) -> Scores | None:
        """None for a filler, and on the ranks of a pipeline that do not see the outputs."""
        # Where parameters are sharded, the other ranks need this one's even for a filler.
        if part.span.is_filler and not self.release_parameters:
            return None
        result = self._run(call := StepCall(part, count_of(self.task, part)))
        return None if part.span.is_filler or result is None else call.scores

    def rows(self, part: MicroBatch) -> dict[str, Tensor]:
        """For a task with `combine`."""
        return self._run(StepCall(part, part.size))

    def _run(self, call: StepCall) -> Any:
        together = self.roll_call.during("evaluation") if self.roll_call else nullcontext()
        with self.precision.autocast(), together:
            return self.forward(call)
