"""The losses that a user brings: one of torch's, a function or module, or the model's own."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...data.batch import IGNORED, MicroBatch, is_pair, targets_of
from ...general_util import UserError, log, replaced
from ...general_util.tensors import in_full_precision, map_tensors, on_device_of, tensors_in
from .language import balancing_loss, next_tokens
from .output_task import (
    OutputTask,
    class_logits,
    compared_part,
    counted_rows,
    forward_parameters,
    logits_of,
    named_output,
    shaped_like,
    target_tensor,
)
from .task import BALANCING_LOSS, COMPARED, DescribeOutputs, Ratio, Row, TaskRunner, TaskSetup
from .task_parts import Arguments

COUNTS = ("samples", "labels", "next_tokens")
_TARGET_NAMES = ("targets", "target", "labels", "label", "y")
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
        return labels.numel() if weight is None else on_device_of(labels, weight)[labels].sum()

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
            elif self._has_classes:  # Soft targets.
                values[COMPARED] = counted_rows(predicted.movedim(1, -1), targets.argmax(1))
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
        is_watched = may_broadcast and outputs.numel() == targets.numel()
        with _RefusingBroadcast(outputs, targets) if is_watched else nullcontext():
            result = self._function(outputs, targets, **vars(self._arguments))
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if self.feeds_metrics and not torch.is_grad_enabled():
            values.setdefault("metric_inputs", (outputs, targets))
        return values


def _would_broadcast(outputs: Tensor, targets: Tensor) -> UserError:
    return UserError(
        f"the loss compares outputs of shape {list(outputs.shape)} with targets of shape "
        f"{list(targets.shape)}, which broadcasts or fails.\nGive both one shape, as by squeeze(1)."
    )


class _RefusingBroadcast(TorchFunctionMode):
    """Catches N×1 against N, which silently compares every output with every target."""

    def __init__(self, outputs: Tensor, targets: Tensor) -> None:
        super().__init__()
        # Tensors that were computed from each, and still have its shape.
        self._descendants = [outputs], [targets]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = tensors_in([args, kwargs])
        used = [any(a is b for a in given for b in family) for family in self._descendants]
        outputs, targets = (family[0] for family in self._descendants)
        if all(used) and func in _ELEMENTWISE_LOSSES and outputs.dim() != targets.dim():
            raise _would_broadcast(outputs, targets)
        result = func(*args, **(kwargs or {}))
        if all(used) and isinstance(result, Tensor) and result.numel() > outputs.numel():
            raise _would_broadcast(outputs, targets)
        for family, is_used in zip(self._descendants, used, strict=True):
            if is_used and not all(used) and getattr(result, "shape", None) == family[0].shape:
                family.append(result)
        return result


class ModelLoss(TaskRunner):
    """`count` names what the model's loss is a mean over, which anyrank cannot see."""

    advice_on_cuts = (
        f"If the model's loss is a mean over other units, set task=model_loss +task.count to one "
        f"of {', '.join(COUNTS)}. For any other divisor, write an anyrank.Task with count, and "
        "where samples see each other, one with combine."
    )

    def __init__(self, count: str = "auto") -> None:
        if count not in ("auto", *COUNTS):
            raise ValueError(f"count must be auto or one of {', '.join(COUNTS)}, not {count!r}")
        self.unit = count

    def adapt(self, setup: TaskSetup) -> None:
        if self.unit == "auto":
            self.unit = guess_unit(setup.model, setup.single_samples())
            log.info(
                f"The model's loss is taken for a mean over {self.unit.replace('_', ' ')}. If it "
                f"is not, set task=model_loss +task.count to one of {', '.join(COUNTS)}."
            )
        self.counts_samples = self.unit == "samples"
        self.counts_tokens = self.predicts_next_tokens = self.unit == "next_tokens"
        self.compares_logits = self.counts_tokens or _classifies(setup)

    def count(self, batch: Any) -> Any:
        labels = next_tokens(batch) if self.counts_tokens else target_tensor(batch)
        return (labels != IGNORED).sum()

    def next_token_logits(self, model: Any, batch: Any) -> Tensor | None:
        outputs, labels = model(**batch), next_tokens(batch)
        logits, loss = named_output(outputs, "logits"), named_output(outputs, "loss")
        if not _is_scalar(loss) or getattr(logits, "shape", ())[:-1] != labels.shape:
            return None
        expected = F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())
        return logits.float() if math.isclose(loss, expected, rel_tol=1e-4) else None

    def step(self, model: Any, batch: Any) -> Any:
        outputs = call_with_targets(model, batch)
        values = _losses_in(outputs)
        if values is None and not model.training:
            # Detectors give losses only in training mode. BatchNorm and dropout stay in eval mode.
            with ExitStack() as stack:
                for module in model.modules():
                    if module is model or next(module.children(), None) is not None:
                        stack.enter_context(replaced(module, "training", True))
                values = _losses_in(call_with_targets(model, batch))
        if values is None:
            raise UserError(
                f"task=model_loss finds no loss in the model's output, a {type(outputs).__name__}."
                '\nReturn a scalar, a "loss" or a dict of losses. For logits, choose another task.'
            )
        if (balancing := balancing_loss(model, outputs)) is not None:
            values[BALANCING_LOSS] = balancing
        if self.feeds_metrics and not torch.is_grad_enabled():
            values["metric_inputs"] = self._metric_inputs(outputs, batch)
        return values

    def predicted_rows(self, model: Any, part: MicroBatch, describe: DescribeOutputs) -> list[Row]:
        self.feeds_metrics = True  # They hold the prediction.
        return super().predicted_rows(model, part, describe)

    def _metric_inputs(self, outputs: Any, batch: Any) -> tuple[Any, Any]:
        targets = next_tokens(batch) if self.counts_tokens else targets_of(batch)
        logits = named_output(outputs, "logits")
        if not isinstance(logits, Tensor) or not isinstance(targets, Tensor):
            return outputs, targets
        if not targets.is_floating_point() and logits.shape[:-1] == targets.shape:
            return counted_rows(logits, targets)
        is_alike = logits.numel() == targets.numel()
        return logits.reshape(targets.shape) if is_alike else logits, targets


def call_with_targets(model: Any, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    if not is_pair(batch):
        return model(*batch) if isinstance(batch, tuple) else model(batch)
    parameters = list(forward_parameters(model).values())
    for parameter in parameters[1:]:
        if parameter.name in _TARGET_NAMES:
            return model(batch[0], **{parameter.name: batch[1]})
    needs_two = len(parameters) > 1 and parameters[1].default is inspect.Parameter.empty
    is_positional = needs_two and parameters[1].kind is parameters[1].POSITIONAL_OR_KEYWORD
    return model(*batch) if is_positional else model(batch[0])


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0


def _losses_in(outputs: Any) -> dict[str, Any] | None:
    if isinstance(outputs, Mapping):
        scalars = {name: value for name, value in outputs.items() if _is_scalar(value)}
        if isinstance(outputs.get("loss"), Tensor):
            return {**scalars, "loss": outputs["loss"]}
        are_all_losses = scalars and len(scalars) == len(outputs)
        return {"loss": sum(scalars.values()), **scalars} if are_all_losses else None
    loss = getattr(outputs, "loss", outputs[0] if type(outputs) is tuple and outputs else outputs)
    return {"loss": loss} if _is_scalar(loss) else None


def _is_from_transformers(model: nn.Module) -> bool:
    return hasattr(model, "can_generate") and hasattr(model, "config")


def _classifies(setup: TaskSetup) -> bool:
    """Whether a model of transformers gets classes, tokens, several labels or an answer's ends."""
    batch = setup.single_samples()[0] if _is_from_transformers(setup.model) else None
    if isinstance(targets := targets_of(batch), Tensor):
        is_wide = targets.dim() > 1 and targets.shape[1] > 1
        is_multi_hot = is_wide and bool(((targets == 0) | (targets == 1)).all())
        return is_multi_hot or not targets.is_floating_point()
    return isinstance(batch, Mapping) and "start_positions" in batch


def guess_unit(model: Any, batches: list[Any]) -> str:
    """What a model's own loss is most likely a mean over, from a few batches."""
    labels = [targets_of(batch) for batch in batches]
    are_tensors = all(isinstance(value, Tensor) for value in labels)
    if not are_tensors or (labels[0].is_floating_point() and labels[0].dim() == 1):
        return "samples"
    if not isinstance(batches[0], Mapping) or "input_ids" not in batches[0] or labels[0].dim() != 2:
        return "labels"
    if _is_from_transformers(model):
        is_causal = model.can_generate() and not model.config.is_encoder_decoder
    else:
        is_causal = all(
            wanted.shape == batch["input_ids"].shape
            and ((wanted == batch["input_ids"]) | (wanted == IGNORED)).all()
            for wanted, batch in zip(labels, batches, strict=True)
        )
    return "next_tokens" if is_causal else "labels"
