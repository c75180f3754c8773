"""Forward passes that are no part of training: those of evaluation, and those of the checks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...data.batch import MicroBatch
from ...general_util.distributed.world import World
from ..tasks.task import Scores, TaskRunner, copy_of, count_of
from .batch_norm import BatchNorms
from .collectives import CollectiveOrderCheck
from .modules import modes_of, replaced, restore_modes
from .precision import Precision
from .task_step import StepCall, TaskStep


@dataclass
class Inference:
    """Evaluates, by default in fp32, as the saved weights would run."""

    step: TaskStep
    task: TaskRunner
    world: World
    forward: Callable[[StepCall], Any]
    precision: Precision
    release_parameters: Callable[[], None] = lambda: None
    """For sharded parameters, which stay gathered when no backward pass follows."""
    order_check: CollectiveOrderCheck | None = None
    """Where each layer's call gathers its weights."""

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Afterwards each module is in the mode that it had, which a callback may have chosen."""
        modes = modes_of(self.step)
        self.release_parameters()
        self.step.eval()
        with torch.no_grad(), self.task.evaluating():
            yield
        self.release_parameters()
        restore_modes(modes)

    def __call__(self, part: MicroBatch) -> Scores | None:
        """None for a filler, and on the ranks of a pipeline that do not see the outputs."""
        # Where parameters are sharded, the other ranks need this one's even for a filler.
        if part.span.is_filler and not self.order_check:
            return None
        result = self._run(call := StepCall(part, count_of(self.task, part)))
        return None if part.span.is_filler or result is None else call.scores

    def rows(self, part: MicroBatch) -> dict[str, Tensor]:
        """For a task with `combine`."""
        return self._run(StepCall(part, part.size))

    def in_order(self, kind: str) -> AbstractContextManager[Any]:
        return self.order_check.during(kind) if self.order_check else nullcontext()

    def _run(self, call: StepCall) -> Any:
        with self.precision.autocast(), self.in_order("evaluation"):
            return self.forward(call)


@dataclass
class Rehearsal:
    """Makes forward passes in training mode, which no backward pass follows.

    Every rank must make the same passes, since they may gather weights or cross stages.
    """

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
            stack.enter_context(self.inference.task.rehearsing())
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield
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
        call = StepCall(part, part.size if task.combines else count_of(task, part))
        is_compared = phase == step.phase and self.compares_norms
        with self.norms.rehearsing(part.size, is_compared), replaced(step, "phase", phase):
            return call, self.inference.forward(call)

    @contextmanager
    def on_local_samples(self) -> Iterator[None]:
        """Where each rank has other samples, and so may call other layers."""
        with (
            replaced(self, "compares_norms", False),
            self.inference.in_order("rehearsal"),
            self.precision.autocast(),
        ):
            yield
