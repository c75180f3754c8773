"""Forward passes in training mode that are no part of training, and have no backward pass."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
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
        part, task = copy_of(part), self.inference.task
        call = StepCall(part, part.size if task._combines else count_of(task, part))
        self.seed(step, number)
        with ExitStack() as stack:
            stack.enter_context(self.norms.rehearsing(part.size))
            for context in (torch.no_grad(), *contexts):
                stack.enter_context(context)
            return call, self.inference.forward(call)
