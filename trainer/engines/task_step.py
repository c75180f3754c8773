"""The module that engines wrap, so that they see one forward pass whatever the task does."""

from typing import Any

from torch import nn

from ...data.batch import MicroBatch
from ..tasks.task import Scores, Task, read_rows, read_scores


class StepCall:
    """One micro-batch going in, and its scores coming out. Wrappers pass it on unopened."""

    scores: Scores

    def __init__(self, part: MicroBatch, count: float) -> None:
        self.part, self.count = part, count


class TaskStep(nn.Module):
    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model = model
        # Not registered as submodules: the task's are frozen, and these share the model's weights.
        self._unregistered: dict[str, Any] = {"task": task, "training": model, "evaluation": model}

    def substitute(self, callable_model: Any, *, in_evaluation: bool) -> None:
        """Give the task this in place of the model, such as its compiled form."""
        self._unregistered["training"] = callable_model
        if in_evaluation:
            self._unregistered["evaluation"] = callable_model

    def forward(self, call: StepCall) -> Any:
        """Returns only what is differentiated: the loss, or the rows for `combine`."""
        task = self._unregistered["task"]
        model = self._unregistered["training" if self.training else "evaluation"]
        result = task.step(model, call.part.data)
        if task._combines:
            return read_rows(result, call.part.size)
        call.scores = read_scores(result, call.part.size, call.count)
        return call.scores.loss


def run_on_example(
    task: Task, example: MicroBatch, model: nn.Module, training: bool = False
) -> Any:
    """For trials on a copy of the model."""
    step = TaskStep(model, task)
    step.train(training)
    return step.forward(StepCall(example, 1.0))
