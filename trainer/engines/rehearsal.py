"""Forward passes in training mode that are no part of training, and have no backward pass."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ...data.batch import MicroBatch
from ..tasks.task import copy_of, count_of
from .batch_norm import BatchNorms
from .inference import Inference
from .model.modules import replaced
from .precision import Precision
from .task_step import StepCall


@dataclass
class Rehearsal:
    """Every rank must make the same passes, since they may gather weights or cross stages."""

    inference: Inference
    precision: Precision
    """That of training."""
    seed: Callable[[int, int], None]
    norms: BatchNorms
    lead_in: Callable[[MicroBatch], None] | None = None
    """Gives a phase what the earlier ones would have kept for it, of the same samples."""
    compares_norms: bool = True
    """Whether the next real pass must call each BatchNorm as often as these passes do."""

    @contextmanager
    def prepared(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(replaced(self.inference.step, "runs_compiled", False))
            stack.enter_context(self.inference.task._rehearsing())
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield
        if self.inference.release_parameters:
            self.inference.release_parameters()

    def __call__(
        self, part: MicroBatch, step: int, number: int, *contexts: AbstractContextManager[Any]
    ) -> tuple[StepCall, Any]:
        """The call, and what it gave. That is None on a pipeline's earlier stages."""
        self.seed(step, number)
        with ExitStack() as stack:
            for context in (torch.no_grad(), *contexts):
                stack.enter_context(context)
            if self.lead_in:
                self.lead_in(part)
            return self.run(part, self.inference.step.phase)

    def run(self, part: MicroBatch, phase: str | None) -> tuple[StepCall, Any]:
        """A bare pass. None stands for all phases."""
        part, task, step = copy_of(part), self.inference.task, self.inference.step
        call = StepCall(part, part.size if task._combines else count_of(task, part))
        is_compared = phase == step.phase and self.compares_norms
        with self.norms.rehearsing(part.size, is_compared), replaced(step, "phase", phase):
            return call, self.inference.forward(call)

    @contextmanager
    def on_own_samples(self) -> Iterator[None]:
        """Where each rank has other samples, and so may call other layers."""
        roll_call = self.inference.roll_call
        with (
            replaced(self, "compares_norms", False),
            roll_call.during("rehearsal") if roll_call else nullcontext(),
            self.precision.autocast(),
        ):
            yield
