"""What is learned? A task maps outputs and targets to per-sample values, "loss" among them.

Values are summed here, and divided by the global count once. A task never calls the model.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.feed import MicroBatch
from ..data.samples import map_tensors
from ..general_util.errors import UserError
from .config.schema import Node
from .targets import arguments_of, build, locate

Task = Callable[[Any, Any], Mapping[str, Tensor]]
Sums = dict[str, Tensor]


def classification(outputs: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Sums:
    """Takes logits or log-probabilities alike: log-softmax leaves the latter as they are."""
    targets = targets.long()
    if targets.dim() == outputs.dim():
        targets = targets.squeeze(1)
    loss = F.cross_entropy(outputs, targets, reduction="none", label_smoothing=label_smoothing)
    correct = outputs.argmax(1) == targets
    if loss.dim() > 1:  # A class for each pixel or position.
        loss, correct = loss.flatten(1).mean(1), correct.flatten(1).float().mean(1)
    return {"loss": loss, "acc": correct}


def regression(outputs: Tensor, targets: Tensor) -> Sums:
    if outputs.shape != targets.shape or outputs.dim() != 2:
        # Broadcasting N×1 against N would silently compare every output with every target.
        if outputs.numel() != targets.numel():
            raise UserError(
                f"the model gives shape {list(outputs.shape)}, and the targets have shape "
                f"{list(targets.shape)}.\nMake the model's last layer match the targets."
            )
        outputs, targets = outputs.reshape(len(outputs), -1), targets.reshape(len(outputs), -1)
    return {"loss": torch.linalg.vector_norm(outputs - targets, dim=1)}


def build_task(node: Node, has_classes: bool) -> Task:
    if "_target_" not in node:
        if extra := set(node) - {"name"}:
            raise UserError(
                f"task.{min(extra)} needs a task.\nAdd task=classification, or another."
            )
        return classification if has_classes else regression
    target = locate(node, "task")
    if inspect.isclass(target):
        return build(node, "task")
    return partial(target, **arguments_of(node, "task"))


def summed(task: Task, outputs: Any, part: MicroBatch) -> Sums:
    values = task(map_tensors(_full_precision, outputs), part.targets)
    if not isinstance(values, Mapping) or "loss" not in values or "count" in values:
        raise UserError('the task must return a dict that holds "loss", and no "count".')
    shape = (part.size,)
    for name, value in values.items():
        if getattr(value, "shape", None) != shape:
            raise UserError(
                f"the task's {name!r} must be a tensor with one value for each of the {part.size} "
                'samples.\nLeave the averaging to anyrank: use reduction="none".'
            )
    return {
        name: (value if name == "loss" else value.detach()).sum() for name, value in values.items()
    }


def _full_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
