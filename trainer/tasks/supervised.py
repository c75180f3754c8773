"""What is learned? A task maps outputs and targets to per-sample values, "loss" among them.

Values are summed here, and divided by the global count once. A task never calls the model.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.batch import MicroBatch
from ...general_util.errors import UserError
from ...general_util.tensors import map_tensors

Task = Callable[[Any, Any], Mapping[str, Tensor]]
Sums = dict[str, Tensor]
_IGNORED = -100  # As in torch's cross-entropy.


def classification(outputs: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Sums:
    """Takes logits or log-probabilities alike: log-softmax leaves the latter as they are."""
    _require_tensors(outputs, targets)
    options: Any = {"reduction": "none", "label_smoothing": label_smoothing}
    if targets.shape == outputs.shape and outputs.shape[1] > 1:  # One-hot or soft.
        loss, targets = F.cross_entropy(outputs, targets.float(), **options), targets.argmax(1)
    else:
        targets = (targets.squeeze(1) if targets.dim() == outputs.dim() else targets).long()
        loss = F.cross_entropy(outputs, targets, **options)
    correct = outputs.argmax(1) == targets
    if loss.dim() > 1:  # A class for each pixel or position, some of which may be padding.
        counted = (targets != _IGNORED).flatten(1).sum(1).clamp(min=1)
        loss, correct = loss.flatten(1).sum(1) / counted, correct.flatten(1).sum(1) / counted
    return {"loss": loss, "acc": correct}


def is_classification(task: Task) -> bool:
    return getattr(task, "func", task) is classification


def _require_tensors(outputs: Any, targets: Any) -> None:
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        raise UserError(
            f"the built-in tasks take two tensors, and the model gives {type(outputs).__name__} "
            f"for targets of type {type(targets).__name__}.\n"
            "Return one tensor and numeric targets, or write your own with task=custom."
        )


def regression(outputs: Tensor, targets: Tensor) -> Sums:
    _require_tensors(outputs, targets)
    if outputs.shape != targets.shape or outputs.dim() != 2:
        # Broadcasting N×1 against N would silently compare every output with every target.
        if outputs.numel() != targets.numel():
            raise UserError(
                f"the model gives shape {list(outputs.shape)}, and the targets have shape "
                f"{list(targets.shape)}.\nMake the model's last layer match the targets."
            )
        outputs, targets = outputs.reshape(len(outputs), -1), targets.reshape(len(outputs), -1)
    if outputs.shape[1] == 1:  # The same distance, with a much shorter backward pass.
        return {"loss": (outputs - targets).abs().view(-1)}
    return {"loss": torch.linalg.vector_norm(outputs - targets, dim=1)}


def per_sample(task: Task, outputs: Any, part: MicroBatch) -> Mapping[str, Tensor]:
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
    return values


def summed(values: Mapping[str, Tensor]) -> Sums:
    return {name: value.detach().sum() for name, value in values.items()}


def _full_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
