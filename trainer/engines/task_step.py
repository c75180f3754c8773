"""The module that engines wrap, so that they see one forward pass whatever the task does."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...data.batch import MicroBatch
from ...general_util.patches import replaced
from ..tasks.task import Scores, Task, TaskRunner, count_of
from ..tasks.task_parts import TaskParts
from .collectives import CollectiveOrderCheck
from .precision import Precision, StoredTypes
from .state_tree import Holders


class StepCall:
    """One micro-batch going in, and its scores coming out. Wrappers pass it on unopened."""

    scores: Scores

    def __init__(self, part: MicroBatch, count: float) -> None:
        self.part, self.count = part, count


class TaskStep(nn.Module):
    task: TaskRunner

    def __init__(self, model: nn.Module, task: TaskRunner, parts: TaskParts | None = None) -> None:
        super().__init__()
        self.model, self.parts = model, parts
        if parts and task.user_object is not None:
            self.task_module = parts.module
        self.runs_compiled = True
        self.recomputes = False
        self.phase: str | None = None
        """The one whose turn it is. Outside training, a pass goes through all phases."""
        self.stored_types: StoredTypes | None = None
        # Neither is registered: the task's modules are frozen, and these share the model's weights.
        vars(self)["task"] = task
        self.callables: dict[str, Any] = {"training": model, "evaluation": model}
        """What the task gets as the model, such as its compiled form."""
        holders = [*model.modules(), *Holders(task.user_object).values()]
        configs = [vars(holder).get("config") for holder in holders]
        self._caching = list({id(c): c for c in configs if getattr(c, "use_cache", 0)}.values())

    def with_task(self) -> nn.Module:
        """The model, and the task's own parameters as `task.NAME`."""
        return self.parts.with_task_modules(self.model) if self.parts else self.model

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.with_task().named_parameters() if p.requires_grad}

    def in_stored_types(self) -> AbstractContextManager[Any]:
        return self.stored_types.shown() if self.stored_types else nullcontext()

    def forward(self, call: StepCall) -> Any:
        """Returns only what is differentiated: the loss, or the rows for `combine`."""
        model = self.callables["training" if self.training and self.runs_compiled else "evaluation"]
        if self.parts:
            self.parts.refresh(self.training)
        with self._adapted(call.part.data) if self._caching or self.stored_types else nullcontext():
            if self.task.combines:
                return self.task.rows(model, call.part, self.phase)
            call.scores = self.task.scores(model, call.part, call.count, self.phase)
        return call.scores.loss

    def _adapted(self, data: Any) -> ExitStack:
        """Shows the stored types, and switches transformers' cache off.

        That lets packed samples see each other, and breaks recomputation. A user's task may rely
        on it otherwise. Generating has a separate setting.
        """
        stack, is_packed = ExitStack(), isinstance(data, Mapping) and "position_ids" in data
        stack.enter_context(self.in_stored_types())
        is_users_task = isinstance(self.task.user_object, Task)
        if is_packed or self.recomputes or not is_users_task:
            for config in self._caching:
                stack.enter_context(replaced(config, "use_cache", False))
        return stack


@dataclass
class Inference:
    """Passes that no backward pass follows. By default they run in fp32, as saved weights do."""

    step: TaskStep
    forward: Callable[[StepCall], Any]
    precision: Precision
    release_parameters: Callable[[], None] = lambda: None
    """For sharded parameters, which stay gathered after such a pass."""
    order_check: CollectiveOrderCheck | None = None
    """Where each layer's call gathers its weights."""

    def __call__(self, part: MicroBatch) -> Scores | None:
        """None for a filler, and on the ranks of a pipeline that do not see the outputs."""
        # Where parameters are sharded, the other ranks need this one's even for a filler.
        if part.span.is_filler and not self.order_check:
            return None
        result = self._run(call := StepCall(part, count_of(self.step.task, part)))
        return None if part.span.is_filler or result is None else call.scores

    def rows(self, part: MicroBatch) -> dict[str, Tensor]:
        """For a task with `combine`."""
        return self._run(StepCall(part, part.size))

    def in_order(self, kind: str) -> AbstractContextManager[Any]:
        return self.order_check.during(kind) if self.order_check else nullcontext()

    def _run(self, call: StepCall) -> Any:
        with self.precision.autocast(), self.in_order("evaluation"):
            return self.forward(call)


def run_on_example(
    task: TaskRunner,
    example: MicroBatch,
    model: nn.Module,
    training: bool = False,
    stored_types: dict[str, torch.dtype] | None = None,
) -> Any:
    """For trials on a copy of the model."""
    step = TaskStep(model, task).train(training)
    step.stored_types = StoredTypes(model, stored_types, model) if stored_types else None
    return step.forward(StepCall(example, 1.0))
