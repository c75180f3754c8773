"""A user's function or module of (outputs, targets), or one of torch's losses, as a task."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...general_util.errors import UserError
from ...general_util.tensors import beside, in_full_precision, map_tensors, tensors_in
from .output_task import (
    OutputTask,
    class_logits,
    compared_part,
    counted_rows,
    logits_of,
    shaped_like,
    target_tensor,
)
from .task import Ratio, TaskRunner
from .task_parts import Arguments

_CLASS_LOSSES: dict[Any, Any] = {F.cross_entropy: nn.CrossEntropyLoss, F.nll_loss: nn.NLLLoss}
_ELEMENTWISE_LOSSES: dict[Any, Any] = {
    F.l1_loss: nn.L1Loss,
    F.mse_loss: nn.MSELoss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    F.poisson_nll_loss: nn.PoissonNLLLoss,
    F.soft_margin_loss: nn.SoftMarginLoss,
    F.kl_div: nn.KLDivLoss,
}
_KNOWN_LOSSES = _CLASS_LOSSES | _ELEMENTWISE_LOSSES


def task_for(function: Callable[..., Any], arguments: dict[str, Any]) -> TaskRunner:
    if inspect.isroutine(function) and function in _KNOWN_LOSSES:
        tensors = {k: torch.tensor(v).float() for k, v in arguments.items() if type(v) is list}
        function = _KNOWN_LOSSES[function](**arguments | tensors)
    is_known = type(function) in _KNOWN_LOSSES.values()
    return TorchLoss(function) if is_known else LossFunction(function, arguments)


class TorchLoss(OutputTask):
    """One of torch's losses, whose divisor is known."""

    logged_names = ("loss",)

    def __init__(self, loss: Any) -> None:
        if loss.reduction == "sum":
            raise UserError(
                'a loss with reduction="sum" grows with the batch, and anyrank trains on means.\n'
                "Use the mean, and scale optimizer.lr."
            )
        self.loss, self._is_mean_over_samples = loss, loss.reduction == "batchmean"
        self._has_classes = type(loss) in _CLASS_LOSSES.values()
        self.compares_logits = self._has_classes or isinstance(loss, nn.BCEWithLogitsLoss)
        loss.reduction = "none"

    def count(self, batch: Any) -> Any:
        targets = target_tensor(batch)
        if self._is_mean_over_samples:
            return len(targets)
        if not self._has_classes:
            return targets.numel()
        if targets.is_floating_point():
            return targets.numel() // targets.shape[1]
        labels = targets[targets != self.loss.ignore_index].long()
        weight = self.loss.weight
        return labels.numel() if weight is None else beside(labels, weight)[labels].sum()

    def score(self, outputs: Any, batch: Any) -> Any:
        targets = target_tensor(batch)
        if self._has_classes:
            predicted = class_logits(outputs, targets)
        else:
            predicted = logits_of(outputs)
            if len(targets) == 1:  # The model may have squeezed the batch's axis away.
                predicted = shaped_like(predicted, targets)
            if predicted.shape != targets.shape:
                raise _would_broadcast(predicted, targets)
            targets = targets.to(predicted.dtype)
        values: dict[str, Any] = {"loss": Ratio(self.loss(predicted, targets))}
        if self.feeds_metrics and not torch.is_grad_enabled():
            pair = predicted, targets
            if self._has_classes and not targets.is_floating_point():
                pair = counted_rows(predicted.movedim(1, -1), targets, self.loss.ignore_index)
            values["metric_inputs"] = pair
        return values


class LossFunction(OutputTask):
    """Returns the loss or a dict: vectors with a value per sample, or means over the samples."""

    counts_samples = _passes_targets = True

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._function, self._arguments = function, Arguments(arguments)
        is_function = inspect.isroutine(function) or isinstance(function, partial)
        self.user_object = self._arguments if is_function else function

    def score(self, outputs: Any, batch: Any) -> Any:
        outputs, targets = map_tensors(in_full_precision, outputs), compared_part(batch)
        targets = batch if targets is None else targets
        are_tensors = isinstance(outputs, Tensor) and isinstance(targets, Tensor)
        if are_tensors and len(targets) == 1 and outputs.shape[:1] != (1,):
            outputs = outputs[None]  # The model has squeezed the batch's axis away.
        # The loss may take another branch later, so steps 0, 1, 2, 4, 8 and so on are checked.
        is_checked = are_tensors and self.position.step.bit_count() < 2
        may_broadcast = is_checked and len(targets) > 1 and outputs.shape != targets.shape
        with _RefusingBroadcast(outputs, targets) if may_broadcast else nullcontext():
            result = self._function(outputs, targets, **vars(self._arguments))
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if self.feeds_metrics and not torch.is_grad_enabled():
            values.setdefault("metric_inputs", (outputs, targets))
        return values


def _would_broadcast(outputs: Tensor, targets: Tensor) -> UserError:
    return UserError(
        f"the loss compares outputs of shape {list(outputs.shape)} with targets of shape "
        f"{list(targets.shape)}, which broadcasts or fails.\nGive both one shape, such as with "
        "squeeze(1)."
    )


class _RefusingBroadcast(TorchFunctionMode):
    """Catches N×1 against N, which silently compares every output with every target."""

    def __init__(self, outputs: Tensor, targets: Tensor) -> None:
        super().__init__()
        self._outputs, self._targets = outputs, targets
        # Tensors that were computed from each, and still have its shape.
        self._descendants = [outputs], [targets]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = tensors_in([args, kwargs])
        used = [any(a is b for a in given for b in family) for family in self._descendants]
        if all(used) and self._outputs.dim() != self._targets.dim():
            is_same_size = self._outputs.numel() == self._targets.numel()
            if is_same_size and func in _ELEMENTWISE_LOSSES:
                raise _would_broadcast(self._outputs, self._targets)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and all(used):
            if self._outputs.numel() == self._targets.numel() < result.numel():
                raise _would_broadcast(self._outputs, self._targets)
        elif isinstance(result, Tensor):
            for family, is_used in zip(self._descendants, used, strict=True):
                if is_used and result.shape == family[0].shape:
                    family.append(result)
        return result
