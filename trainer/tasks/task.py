"""The base class of tasks, and the reading of what their `step` returns."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...data.batch import MicroBatch
from ...general_util.errors import UserError
from ...general_util.tensors import in_full_precision, tensors_in

Sums = dict[str, Tensor | float]
"""Each value's total under its name, and what to divide it by under NAME/count."""


class Task:
    """What a model learns. Subclass it, and define `step`; docs/tasks.md has the contract.

    Modules that a task holds are frozen: they are moved to the device and put in eval mode, and are
    neither trained nor saved.
    """

    def step(self, model: Any, batch: Any) -> Any:
        """The loss of one micro-batch, or a dict that holds "loss" and other values to log.

        A vector has a value for each sample. A scalar is a mean over `count(batch)` units. An entry
        "metric_inputs" goes to each metric's `update`.
        """
        raise UserError(f"the task {type(self).__name__} has no step(model, batch).\nDefine it.")

    def count(self, batch: Any) -> Any:
        """The number of units, such as tokens, that the scalars of `step` are means over."""
        tensors = tensors_in(batch)
        return len(tensors[0] if tensors else batch)

    def combine(self, outputs: dict[str, Tensor]) -> Any:
        """Define this for a loss over the whole batch. `step` then gives a row per sample."""
        raise NotImplementedError

    @property
    def _combines(self) -> bool:
        return type(self).combine is not Task.combine

    @property
    def _counts_samples(self) -> bool:
        """If so, the global count is the batch size, and the ranks need not exchange theirs."""
        return type(self).count is Task.count

    def _prepare(self, device: torch.device) -> None:
        """Freeze the modules that the task holds, and move them and its tensors to the device."""
        held = dict(vars(self))
        if isinstance(self, nn.Module):
            frozen_on(device, list(self.parameters(recurse=False)))  # Refuses trainable ones.
            frozen_on(device, self)
            held = {name: value for name, value in held.items() if not name.startswith("_")}
        vars(self).update(frozen_on(device, held))

    def _derive(self, means: dict[str, float]) -> dict[str, float]:
        """Further values that are functions of the means."""
        return {}


class Ratio(NamedTuple):
    """Terms to add up, and their count. A built-in task's way to give a value its own divisor."""

    terms: Tensor
    count: Tensor | float | None = None  # type: ignore[assignment]
    """None stands for the task's count of the micro-batch."""


class Scores(NamedTuple):
    loss: Tensor
    units: float | None
    """How many counted units each term of the loss stands for, or None if each is one sample's."""
    sums: Sums
    metric_inputs: Any


def count_of(task: Task, part: MicroBatch) -> float:
    if task._counts_samples:
        return part.size
    count = task.count(part.data)
    try:
        number = float(count)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise UserError(f"the task's count gave {count!r}.\nReturn one number, 0 or more.")
    return number


def read_scores(result: Any, size: int, count: float) -> Scores:
    """Check what a task returned for `size` samples, and turn its values into sums."""
    values = result if isinstance(result, (dict, Mapping)) else {"loss": result}
    loss = values.get("loss")
    if not isinstance(loss, (Ratio, Tensor)) or "count" in values:
        raise UserError(
            'the task must return the loss as a tensor, or a dict that holds "loss" and no "count".'
        )
    sums: Sums = {}
    for name, value in values.items():
        if name == "metric_inputs":
            continue
        if isinstance(value, Ratio):
            total, divisor = (
                value.terms.detach().sum(),
                count if value.count is None else value.count,
            )
        elif getattr(value, "shape", None) == (size,):
            total = in_full_precision(torch.as_tensor(value).detach()).sum()
            total, divisor = total if count or name != "loss" else torch.zeros_like(total), size
        elif isinstance(value, Tensor) and value.dim() == 0:
            total, divisor = in_full_precision(value.detach()) * count, count
        elif isinstance(value, numbers.Real):
            total, divisor = torch.tensor(float(value) * count), count
        else:
            found = f"shape {list(value.shape)}" if hasattr(value, "shape") else repr(value)[:40]
            raise UserError(
                f"the task's {name!r} is {found}, for a micro-batch of {size} samples.\n"
                "Return a scalar, or a vector with one value for each sample."
            )
        if count or isinstance(divisor, Tensor) or divisor:  # A mean of nothing is left out.
            sums[name], sums[f"{name}/count"] = total, divisor
    if isinstance(loss, Ratio):
        return Scores(loss.terms, 1.0, sums, values.get("metric_inputs"))
    # The weight that multiplies it takes its type, and must not be rounded.
    loss = in_full_precision(loss)
    return Scores(loss, None if loss.dim() else count, sums, values.get("metric_inputs"))


def read_rows(result: Any, size: int) -> dict[str, Tensor]:
    """Check what the `step` of a task with `combine` returned."""
    if not isinstance(result, Mapping) or not result:
        raise UserError("a task with combine must return a dict of tensors from step.")
    for name, value in result.items():
        if not isinstance(value, Tensor) or value.shape[:1] != (size,):
            raise UserError(
                f"the task's {name!r} must be a tensor with a row for each of the {size} samples, "
                "since the task has combine.\nRepeat a single value with .expand(len(batch))."
            )
    return {name: in_full_precision(value) for name, value in result.items()}


def means_of(task: Task, totals: Mapping[str, float]) -> dict[str, float]:
    """A value of which nothing was counted is left out."""
    names = [name for name in totals if totals.get(f"{name}/count")]
    means = {name: totals[name] / totals[f"{name}/count"] for name in names}
    return means | task._derive(means)


def frozen_on(device: torch.device, value: Any) -> Any:
    """With each module in it frozen and in eval mode, and each module and tensor on the device."""
    if isinstance(value, nn.Module):
        value.requires_grad_(False).to(device)
        value.eval()
    elif isinstance(value, Tensor):
        if value.requires_grad and value.is_leaf:
            raise UserError(
                "the task has a parameter, which would be neither trained nor saved.\n"
                "Put it in the model, whose attributes the task can read."
            )
        return value.to(device)
    elif type(value) in (list, tuple):
        return type(value)(frozen_on(device, item) for item in value)
    elif type(value) is dict:
        return {key: frozen_on(device, item) for key, item in value.items()}
    return value


def prepare_task(task: Task, device: torch.device) -> None:
    task._prepare(device)
