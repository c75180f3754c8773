"""The built-in tasks that compare outputs with labels or amounts."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.batch import IGNORED, MicroBatch
from ...data.tables.encoding import Encoding, Feature
from ...general_util import UserError, log
from ...general_util.tensors import on_device_of
from .output_task import (
    OutputTask,
    class_logits,
    counted_rows,
    logits_of,
    shaped_like,
    target_tensor,
)
from .task import COMPARED, DescribeOutputs, Ratio, Row, TaskSetup

# The steps of autograd's graph that only move, copy or cast values. The last two are ZeRO 3's.
_PASSING_ON = re.compile(
    r"(View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Select|Slice|Transpose|Permute|T|Alias|Clone"
    r"|ToCopy|AsStrided|Clamp|ClampMin|Gather"
    r"|PreBackwardFunctionForModule|PostBackwardFunctionModule)Backward\d*"
)
_TO_PROBABILITIES = {"SigmoidBackward0": "sigmoid", "SoftmaxBackward0": "softmax"}


class Regression(OutputTask):
    """A table's targets are standardised, and are reported in their own units.

    That scale goes into a Ratio's divisor, which the log uses and the gradient does not.
    """

    logged_names: tuple[str, ...] = ("loss",)

    def __init__(self, loss: str | None = None, delta: float | None = None) -> None:
        """Without a `loss`, it is mse for a table, and otherwise the distance."""
        if loss not in (None, "distance", "mse", "mae", "huber"):
            raise ValueError(f"loss must be distance, mse, mae or huber, not {loss!r}")
        if delta is not None and (loss != "huber" or delta <= 0):
            raise ValueError("delta must be above 0, and is for loss=huber alone")
        self.loss, self.delta, self._scale = loss, delta, 1.0
        self._columns: dict[str, Feature] = {}
        """A table's targets, by the ending of their logged names."""

    def adapt(self, setup: TaskSetup) -> None:
        table, means = setup.info.encoding, setup.info.target_means
        self.baseline_outputs = torch.tensor(means) if means else None
        if table and table["task"] == "regression":
            targets = Encoding.of(table).targets
            self._columns = {f"_{n}" if targets[1:] else "": c for n, c in enumerate(targets)}
            self.logged_names += tuple(n + end for n in ("rmse", "mae") for end in self._columns)
            # Several targets have no common unit, so their loss stays standardised.
            unit = 1.0 if targets[1:] else targets[0].std
            self.loss, self.delta = self.loss or "mse", self.delta and self.delta / unit
            self._scale = unit ** (2 if self.loss in ("mse", "huber") else 1)
        self.counts_samples = self.loss in (None, "distance")

    def count(self, batch: Any) -> Any:
        return target_tensor(batch).numel()

    def score(self, outputs: Any, batch: Any) -> Any:
        targets = target_tensor(batch)
        predicted = shaped_like(logits_of(outputs), targets)
        targets = targets if targets.dtype is predicted.dtype else targets.to(predicted.dtype)
        if self.loss == "huber":
            loss = F.huber_loss(predicted, targets, reduction="none", delta=self.delta or 1.0)
        elif self.loss == "mse":
            loss = (predicted - targets).square()
        elif self.loss == "mae" or targets.numel() == targets.shape[0]:
            loss = (predicted - targets).abs()  # For one value, this is the distance too.
        else:
            loss = torch.linalg.vector_norm((predicted - targets).flatten(1), dim=1)
        divisor = loss.numel() / self._scale if self._columns else None
        values: dict[str, Any] = {"loss": Ratio(loss, divisor)}
        if torch.is_grad_enabled():
            return values
        for place, (ending, column) in enumerate(self._columns.items()):
            errors = predicted[:, place] - targets[:, place]
            values[f"rmse{ending}"] = Ratio(errors.square(), len(errors) / column.std**2)
            values[f"mae{ending}"] = Ratio(errors.abs(), len(errors) / column.std)
        if self.feeds_metrics:
            values["metric_inputs"] = self._in_units(predicted), self._in_units(targets)
            values[COMPARED] = predicted, targets  # r2 needs no units, and is then exact on MPS.
        return values

    def _in_units(self, values: Tensor) -> Tensor:
        if self._columns:
            # In fp32, a large mean would round the errors away. MPS has nothing wider.
            values = values if values.is_mps else values.double()
            stds, means = values.new_tensor([(c.std, c.mean) for c in self._columns.values()]).T
            values = values * stds + means
        return _for_metrics(values)

    def derived_values(self, means: dict[str, float]) -> dict[str, float]:
        squares = means.keys() & {f"rmse{ending}" for ending in self._columns}
        return {name: math.sqrt(means[name]) for name in squares}

    def units_in_sample(self, sample: Any) -> float:
        return super().units_in_sample(sample) / self._scale


class LogitTask(OutputTask):
    """A task that applies the sigmoid or the softmax itself, so the model must not."""

    logged_names = ("loss", "acc")
    compares_logits = True
    weight: Any = None
    """The classes' weights. "balanced" stands for them until the classes' counts are known."""
    _ends_in_sigmoid_layer = False

    def _adapt_to(self, setup: TaskSetup, class_counts: Sequence[Any]) -> Tensor:
        """Returns the baseline's logits, from the training set's counts with the classes last."""
        self._ends_in_sigmoid_layer = isinstance([*setup.model.modules()][-1], nn.Sigmoid)
        counts, classes = torch.tensor(class_counts, dtype=torch.float64), setup.info.classes
        logits = counts.clamp(min=1e-9).log().float()
        if isinstance(self.weight, str):
            if not counts.any():
                raise UserError(
                    "task.weight=balanced needs the training set's classes to be counted, and "
                    "this run's are not.\nGive the weights as a list, as in task.weight=[1,20]"
                )
            # As in scikit-learn. A class that training never meets gets 1.
            mean = counts.sum(-1, keepdim=True) / counts.count_nonzero(-1)[..., None]
            self.weight = torch.where(counts > 0, mean / counts, 1).float()
            # The best constant now gives each class that occurs the same probability. A trace of
            # the shares breaks the tie in favour of the commonest.
            logits = logits * 1e-4 - 20 * (counts == 0)
        # The log's other lines order the classes by frequency, so this one names them.
        if classes and self.weight is not None and self.weight.numel() == len(classes):
            named = zip(classes[:20], self.weight.flatten().tolist(), strict=False)
            line = ", ".join(f"{name[:30]!r} {weight:.3g}" for name, weight in named)
            log.info(f"Class weights: {line}.")
        return logits


class Binary(LogitTask):
    """With a `weight` for no and one for yes, the loss is a weighted mean, as in cross-entropy."""

    def __init__(
        self, pos_weight: Sequence[float] | float | Tensor | None = None, weight: Any = None
    ) -> None:
        self.pos_weight = _weights("pos_weight", pos_weight)
        self.weight, self._first_is_positive = _weights("weight", weight), False

    def adapt(self, setup: TaskSetup) -> None:
        # The logit is the second class's, and the weights' "yes" is the positive one.
        self._first_is_positive = setup.info.positive == 0
        if self._first_is_positive and isinstance(self.weight, Tensor):
            self.weight = self.weight.flip(-1)
        counts, shares = setup.info.class_counts, setup.info.target_means or ()
        pairs = [counts] if counts else [[1 - share, share] for share in shares]
        logits = self._adapt_to(setup, pairs)
        if pairs and setup.has_built_in_data:
            self.baseline_outputs = logits[:, -1] - logits[:, 0]

    def count(self, batch: Any) -> Any:
        targets = target_tensor(batch)
        if not ((targets >= 0) & (targets <= 1)).all():
            raise UserError(
                f"task=binary needs targets from 0 to 1, and these run from {targets.min()} to "
                f"{targets.max()}.\nChange the targets, or use task=classification."
            )
        return targets.numel() if self.weight is None else self._weights_of(targets).sum()

    def _weights_of(self, targets: Tensor) -> Tensor:
        if self.weight.shape not in ((2,), (1, 2), (*targets.shape[1:], 2)):
            raise UserError(
                "for yes-or-no targets, task.weight is balanced, a pair [no,yes], or a list with "
                "a pair for each label.\nFor one value per label, use +task.pos_weight."
            )
        no, yes = on_device_of(targets, self.weight).unbind(-1)
        return no + targets * (yes - no)

    def score(self, outputs: Any, batch: Any) -> Any:
        targets, weight = target_tensor(batch), self.pos_weight
        logits = shaped_like(logits_of(outputs), targets)
        if self.position.step == 0:
            refuse_probabilities(logits_of(outputs), self._ends_in_sigmoid_layer)
        if weight is not None and weight.numel() > 1 and weight.shape[0] not in targets.shape[1:]:
            raise UserError(
                f"task.pos_weight has {len(weight)} values, and the targets have shape "
                f"{list(targets.shape)}.\nGive one value, or one per label."
            )
        pair = logits, targets.to(logits.dtype)
        if self._first_is_positive and weight is not None:
            pair = -logits, 1 - pair[1]
        loss = F.binary_cross_entropy_with_logits(*pair, pos_weight=weight, reduction="none")
        labels = targets > 0.5
        loss = loss if self.weight is None else loss * self._weights_of(targets)
        values: dict[str, Any] = {
            "loss": Ratio(loss),
            "acc": Ratio((logits > 0) == labels, labels.numel()),
        }
        if self.feeds_metrics and not torch.is_grad_enabled():
            values["metric_inputs"] = _for_metrics(logits.sigmoid()), _for_metrics(labels.long())
            # Unlike torch's sigmoid, this gives equal logits equal probabilities in any place.
            both = torch.stack([torch.zeros_like(logits), logits], -1).softmax(-1)
            values[COMPARED] = both[..., 1] if labels[0].numel() > 1 else both, labels.long()
        return values


class Classification(LogitTask):
    """F.cross_entropy over the whole batch. It takes logits and log-probabilities alike."""

    _classes: int | None = None
    """The data's number of classes, to compare the model's outputs with."""
    _is_guessed = _has_skipped_labels = False
    _fallback: OutputTask | None = None
    """What a guessed task becomes for a model with one output."""

    def __init__(
        self, label_smoothing: float = 0.0, weight: Any = None, ignore_index: int = IGNORED
    ) -> None:
        if not 0 <= label_smoothing <= 1 or type(ignore_index) is not int:
            raise ValueError("label_smoothing must be from 0 to 1, and ignore_index whole")
        self.label_smoothing, self.ignore_index = label_smoothing, ignore_index
        self.weight = _weights("weight", weight)

    @classmethod
    def guessed(cls, classes: list[str], weight: Any = None) -> "Classification":
        """What task=auto takes for whole-number targets."""
        task = cls(weight=weight)
        task._is_guessed = True
        if len(classes) <= 2:
            task._fallback = Binary()
        # Numbers up to 2 are as likely to be classes as amounts, and those with names are classes.
        elif not weight and len(classes) > 3 and classes == list(map(str, range(len(classes)))):
            task._fallback = Regression("mae")
        return task

    def adapt(self, setup: TaskSetup) -> None:
        self._classes = len(setup.info.classes) if setup.info.classes else None
        # Built-in data has one label for each sample.
        is_plain = self.weight is None and self.ignore_index == IGNORED
        self.counts_samples = setup.has_built_in_data and is_plain
        counts = [n * (c != self.ignore_index) for c, n in enumerate(setup.info.class_counts or ())]
        if isinstance(self.weight, Tensor):  # It may cover spare outputs of the model.
            counts += [0] * (len(self.weight) - len(counts))
        logits = self._adapt_to(setup, counts)
        self.baseline_outputs = logits if any(counts) and setup.has_built_in_data else None

    def count(self, batch: Any) -> Any:
        """Soft targets count once per class, since only the outputs' shape will reveal them."""
        targets = target_tensor(batch)
        count = int((targets != self.ignore_index).count_nonzero())
        self._has_skipped_labels |= count < targets.numel()
        if self.weight is None:
            return count
        if targets.is_floating_point() and targets.shape[1:2] == self.weight.shape:
            return targets.numel()
        # `score` refuses a label that has no weight.
        labels = targets[targets != self.ignore_index].long().clamp(0, len(self.weight) - 1)
        return on_device_of(labels, self.weight)[labels].sum()

    def score(self, outputs: Any, batch: Any) -> Any:
        targets = target_tensor(batch)
        logits = class_logits(outputs, targets)
        width = logits.shape[1]
        if self.position.step == 0:
            refuse_probabilities(logits_of(outputs), self._ends_in_sigmoid_layer)
        if width == 1 and self._fallback:
            return self._fall_back_to(self._fallback).score(outputs, batch)
        if is_soft := targets.shape == logits.shape and width > 1:
            self._check_soft(targets)
            labels, targets = targets.argmax(1), targets.to(logits.dtype)
        else:
            if self._classes and self._classes != width:
                self._check_width(width, self._classes)
            has_class_axis = targets.dim() == logits.dim()
            labels = targets = (targets.squeeze(1) if has_class_axis else targets).long()
        weight = None if self.weight is None else self.weight.to(logits.dtype)
        if weight is not None and weight.shape != (width,):
            raise UserError(
                f"task.weight has {weight.numel()} values, and the model has {width} outputs.\n"
                "Give a list with one weight per class."
            )
        loss = F.cross_entropy(
            logits,
            targets,
            weight,
            ignore_index=self.ignore_index,
            reduction="none",
            label_smoothing=self.label_smoothing,
        )
        loss = loss * width if is_soft and not self.counts_samples else loss
        correct = logits.argmax(1) == labels
        values: dict[str, Any] = {"loss": Ratio(loss), "acc": Ratio(correct)}
        # Otherwise the task's count is that of the labels, and no guess equals an ignored one.
        is_special = is_soft or self.weight is not None or 0 <= self.ignore_index < width
        if is_special and not self.counts_samples:
            counted = labels != self.ignore_index
            values["acc"] = Ratio(correct & counted, counted.sum())
        if self.feeds_metrics and not torch.is_grad_enabled():
            values["metric_inputs"] = counted_rows(logits.movedim(1, -1), labels, self.ignore_index)
        return values

    def predicted_rows(self, model: Any, part: MicroBatch, describe: DescribeOutputs) -> list[Row]:
        logits = class_logits(self.call(model, part.data), target_tensor(part.data))
        return describe(logits, part.size)

    def _fall_back_to(self, task: OutputTask) -> OutputTask:
        if self.compares_logits:  # This is the first time.
            self.compares_logits = False
            name = "binary" if isinstance(task, Binary) else "regression +task.loss=mae"
            log.info(
                f"The model has one output for whole-number targets, so task=auto trains as "
                f"task={name}. Set task= to change that."
            )
        if self._has_skipped_labels:
            raise UserError("a model with one output cannot skip labels of -100.\nUse task=custom.")
        if isinstance(task, Binary):
            task.weight = self.weight
        else:
            self.baseline_outputs = None
        task.feeds_metrics, task.position = self.feeds_metrics, self.position
        return task

    def _check_soft(self, targets: Tensor) -> None:
        fits = targets.is_floating_point() or (self.weight is None and (targets.sum(1) == 1).all())
        if not fits or self.ignore_index != IGNORED:
            raise UserError(
                "the targets have the outputs' shape.\nUse task=binary for several labels, or give "
                "class numbers, or probabilities as floats and no task.ignore_index."
            )

    def _check_width(self, width: int, classes: int) -> None:
        # Spare outputs do no harm to an evaluation.
        if width < classes or (self._is_guessed and torch.is_grad_enabled()):
            raise UserError(
                f"the model has {width} outputs, and the data has {classes} classes.\nGive it that "
                f"many, as with +model.num_classes={classes}. For spare outputs, set "
                "task=classification, and for a label that does not count add "
                f"+task.ignore_index={classes - 1}. For one output, use task=binary or regression."
            )


def refuse_probabilities(outputs: Tensor, ends_in_sigmoid_layer: bool) -> None:
    """It asks the graph, since a new model's logits may well all lie between 0 and 1."""
    node: Any = outputs.grad_fn
    while node is not None and _PASSING_ON.fullmatch(node.name()):
        node = node.next_functions[0][0]
    name, values = node.name() if node is not None else "", outputs.detach()
    found = _TO_PROBABILITIES.get(name)
    # A compiled model's graph is one step, which leaves its values and its last layer to go by.
    if "Compiled" in name and ((values >= 0) & (values <= 1)).all():
        is_wide = values.dim() > 1 and min(values.shape[:2]) > 1
        sums_to_one = is_wide and ((values.sum(1) - 1).abs() < 0.01).all()
        found = "softmax" if sums_to_one else "sigmoid" if ends_in_sigmoid_layer else None
    if found:
        raise UserError(
            f"the model ends in a {found}, and this task would apply one again.\nRemove it, as "
            "anyrank predict gives probabilities anyway, or name another loss with task=custom."
        )


def _for_metrics(values: Tensor) -> Tensor:
    """torchmetrics wants a single column as a vector."""
    return values.flatten() if values.numel() == len(values) else values


def _weights(name: str, values: Any) -> Any:
    if values is None or (name == "weight" and isinstance(values, str) and values == "balanced"):
        return values
    if isinstance(values, str) or (name == "weight" and isinstance(values, int | float)):
        raise ValueError(f"{name} must be a list{', or balanced' * (name == 'weight')}")
    weights = torch.as_tensor(values, dtype=torch.float32)
    if not ((weights >= 0) & weights.isfinite()).all():
        raise ValueError(f"{name} must hold numbers that are 0 or more")
    return weights
