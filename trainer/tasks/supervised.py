"""The built-in tasks that compare outputs with labels."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.batch import MicroBatch
from ...data.splits import DataInfo
from ...data.tables.encoding import Encoding, Feature
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...general_util.tensors import beside
from .output_task import (
    IGNORED,
    OutputTask,
    as_columns,
    counted_rows,
    logits_of,
    shaped_like,
    target_tensor,
)
from .task import DescribeOutputs, Ratio, Row

# Regression, which reports a table's standardised targets in their own units.


class Units:
    """A scale goes into a Ratio's divisor, which the log uses and the gradient does not."""

    def __init__(self, targets: Sequence[Feature]) -> None:
        self._means, self._stds = [own.mean for own in targets], [own.std for own in targets]
        self._endings = [f"_{n}" for n in range(len(targets))] if len(targets) > 1 else [""]
        self.of_loss = self._stds[0] if len(targets) == 1 else 1.0
        """Several targets have no common unit, so their loss stays standardised."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name + ending for name in ("rmse", "mae") for ending in self._endings)

    def errors(self, differences: Tensor) -> dict[str, Ratio]:
        values, count = {}, len(differences)
        for own, std, ending in zip(differences.T, self._stds, self._endings, strict=True):
            values[f"rmse{ending}"] = Ratio(own.square(), count / std**2)
            values[f"mae{ending}"] = Ratio(own.abs(), count / std)
        return values

    def roots(self, means: dict[str, float]) -> dict[str, float]:
        return {name: math.sqrt(mean) for name, mean in means.items() if name.startswith("rmse")}

    def restored(self, values: Tensor) -> Tensor:
        stds, means = (torch.tensor(own).to(values) for own in (self._stds, self._means))
        return values * stds + means


class Regression(OutputTask):
    """The mean Euclidean distance per sample, or torch's mean loss per element."""

    logged_names: tuple[str, ...] = ("loss",)

    def __init__(self, loss: str | None = None, delta: float | None = None) -> None:
        """Without a `loss`, it is mse for a table, and otherwise the distance."""
        if loss not in (None, "distance", "mse", "mae", "huber"):
            raise ValueError(f"loss must be distance, mse, mae or huber, not {loss!r}")
        if delta is not None and (loss != "huber" or delta <= 0):
            raise ValueError("delta must be above 0, and is for loss=huber alone")
        self.loss, self.delta, self._given = loss or "distance", delta or 1.0, (loss, delta)
        self._units: Units | None = None
        self._scale = 1.0
        """From the loss that is trained on to the one that is reported."""

    def adapt_to_data(
        self, model: nn.Module, info: DataInfo, is_built_in: bool, peek: Callable[[], list[Any]]
    ) -> None:
        if info.table and info.table["task"] == "regression":
            units = self._units = Units(Encoding.of(info.table).targets)
            loss, delta = self._given
            self.loss, self.delta = loss or "mse", delta / units.of_loss if delta else 1.0
            self._scale = units.of_loss ** (2 if self.loss in ("mse", "huber") else 1)
            self.logged_names = ("loss", *units.names)

    def derive(self, means: dict[str, float]) -> dict[str, float]:
        return self._units.roots(means) if self._units else {}

    def units_in_sample(self, sample: Any) -> float:
        return super().units_in_sample(sample) / self._scale

    @property
    def counts_samples(self) -> bool:
        return self.loss == "distance"

    def count(self, batch: Any) -> Any:
        return target_tensor(batch).numel()

    def score(self, outputs: Any, batch: Any) -> Any:
        targets = target_tensor(batch)
        predicted = shaped_like(logits_of(outputs), targets)
        if targets.dtype != predicted.dtype:
            targets = targets.to(predicted.dtype)
        if self.loss == "huber":
            loss = F.huber_loss(predicted, targets, reduction="none", delta=self.delta)
        elif self.loss == "mse":
            loss = (predicted - targets).square()
        elif self.loss == "mae" or targets.numel() == targets.shape[0]:
            loss = (predicted - targets).abs()  # For one value, this is the distance too.
        else:
            loss = torch.linalg.vector_norm((predicted - targets).flatten(1), dim=1)
        units = self._units
        values: dict[str, Any] = {
            "loss": Ratio(loss, loss.numel() / self._scale if units else None)
        }
        if units and not torch.is_grad_enabled():
            values |= units.errors(predicted - targets)
        if self._wants_metric_inputs:
            pair = map(units.restored, (predicted, targets)) if units else (predicted, targets)
            values["metric_inputs"] = tuple(map(as_columns, pair))
        return values


# Noticing a model that gives probabilities to a task that takes logits.


# The steps of autograd's graph that only move, copy or cast values. The last two are ZeRO 3's.
_PASSING_ON = re.compile(
    r"(View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Select|Slice|Transpose|Permute|T|Alias|Clone"
    r"|ToCopy|AsStrided|Clamp|ClampMin|Gather"
    r"|PreBackwardFunctionForModule|PostBackwardFunctionModule)Backward\d*"
)
_NAMES = {"SigmoidBackward0": "sigmoid", "SoftmaxBackward0": "softmax"}


def refuse_probabilities(outputs: Tensor, model: nn.Module | None) -> None:
    """It asks the graph, since a new model's logits may well all lie between 0 and 1."""
    node: Any = outputs.grad_fn
    while node is not None and _PASSING_ON.fullmatch(node.name()):
        node = node.next_functions[0][0]
    name = node.name() if node is not None else ""
    found = _NAMES.get(name) or (_behind_compiled(outputs, model) if "Compiled" in name else None)
    if found:
        raise UserError(
            f"the model ends in a {found}, so it gives probabilities, and this task takes logits "
            f"and would apply one again.\nRemove the {found}; anyrank predict gives probabilities "
            "anyway. To keep it, name a loss for probabilities, with task=custom."
        )


def _behind_compiled(outputs: Tensor, model: nn.Module | None) -> str | None:
    """A compiled model's graph is one step, which leaves its values and its last layer."""
    values = outputs.detach()
    if not ((values >= 0) & (values <= 1)).all():
        return None
    is_wide = values.dim() > 1 and min(values.shape[:2]) > 1
    if is_wide and ((values.sum(1) - 1).abs() < 0.01).all():
        return "softmax"
    layers = list(model.modules()) if model else []
    return "sigmoid" if layers and isinstance(layers[-1], nn.Sigmoid) else None


log = get_child_logger("task")


class LogitTask(OutputTask):
    """A task that applies the sigmoid or the softmax itself."""

    checks_head = False
    """Whether the next training pass has to show that the model gives logits."""

    @property
    def compares_logits(self) -> bool:
        return True

    def adapt_to_data(
        self, model: nn.Module, info: DataInfo, is_built_in: bool, peek: Callable[[], list[Any]]
    ) -> None:
        self.checks_head = True

    def call(self, model: Any, batch: Any) -> Any:
        outputs = super().call(model, batch)
        self._check_head(outputs, model)
        return outputs

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """A rehearsal's graph begins after the model, so it says nothing about the head."""
        is_owed = self.checks_head
        yield
        self.checks_head = is_owed

    def _check_head(self, outputs: Any, model: Any = None) -> None:
        """`score` calls this too, since a pipeline calls the model itself."""
        if self.checks_head and (logits := logits_of(outputs)).requires_grad:
            refuse_probabilities(logits, model)
            self.checks_head = False


class Classification(LogitTask):
    """F.cross_entropy over the whole batch. It takes logits and log-probabilities alike."""

    logged_names = ("loss", "acc")
    _takes_spare_outputs = True

    def __init__(
        self,
        label_smoothing: float = 0.0,
        weight: Sequence[float] | Tensor | None = None,
        ignore_index: int = IGNORED,
    ) -> None:
        if not 0 <= label_smoothing <= 1 or type(ignore_index) is not int:
            raise ValueError("label_smoothing must be from 0 to 1, and ignore_index whole")
        self.label_smoothing, self.ignore_index = label_smoothing, ignore_index
        self.weight = None if weight is None else _weights("weight", weight)
        self.classes: int | None = None
        """The data's number of classes, to compare the model's outputs with."""
        self.has_one_label_per_sample = False

    def adapt_to_data(
        self, model: nn.Module, info: DataInfo, is_built_in: bool, peek: Callable[[], list[Any]]
    ) -> None:
        super().adapt_to_data(model, info, is_built_in, peek)
        self.classes = len(info.classes) if info.classes else None
        self.has_one_label_per_sample = is_built_in

    @property
    def counts_samples(self) -> bool:
        is_plain = self.weight is None and self.ignore_index == IGNORED
        return self.has_one_label_per_sample and is_plain

    def count(self, batch: Any) -> Any:
        """Soft targets count once per class, since only the outputs' shape will reveal them."""
        targets = target_tensor(batch)
        if self.weight is None:
            return (targets != self.ignore_index).count_nonzero()
        if targets.is_floating_point() and targets.shape[1:2] == self.weight.shape:
            return targets.numel()
        labels = targets[targets != self.ignore_index].long()
        if labels.numel() and not 0 <= labels.min() <= labels.max() < len(self.weight):
            raise UserError(
                f"task.weight has {len(self.weight)} values, and the labels run from "
                f"{labels.min()} to {labels.max()}.\nGive one weight per class."
            )
        return beside(labels, self.weight)[labels].sum()

    def score(self, outputs: Any, batch: Any) -> Any:
        targets = target_tensor(batch)
        logits = class_logits(outputs, targets)
        self._check_head(outputs)
        weight = None if self.weight is None else self.weight.to(logits.dtype)
        options: Any = {
            "weight": weight,
            "reduction": "none",
            "label_smoothing": self.label_smoothing,
        }
        if is_soft := targets.shape == logits.shape and logits.shape[1] > 1:
            self._check_soft(targets)
            loss = F.cross_entropy(logits, targets.to(logits.dtype), **options)
            loss, labels = (
                loss * (1 if self.counts_samples else logits.shape[1]),
                targets.argmax(1),
            )
        else:
            self._check_width(logits)
            labels = (targets.squeeze(1) if targets.dim() == logits.dim() else targets).long()
            loss = F.cross_entropy(logits, labels, ignore_index=self.ignore_index, **options)
        correct = logits.argmax(1) == labels
        values: dict[str, Any] = {"loss": Ratio(loss), "acc": Ratio(correct)}
        # Otherwise the task's count is that of the labels, and no guess equals an ignored one.
        is_special = is_soft or weight is not None or 0 <= self.ignore_index < logits.shape[1]
        if is_special and not self.counts_samples:
            counted = labels != self.ignore_index
            values["acc"] = Ratio(correct & counted, counted.sum())
        if self._wants_metric_inputs:
            values["metric_inputs"] = counted_rows(logits.movedim(1, -1), labels, self.ignore_index)
        return values

    def predicted_rows(self, model: Any, part: MicroBatch, describe: DescribeOutputs) -> list[Row]:
        logits = class_logits(self.call(model, part.data), target_tensor(part.data))
        return describe(logits, part.size)

    def _check_soft(self, targets: Tensor) -> None:
        if self.ignore_index != IGNORED:
            raise UserError("task.ignore_index needs class numbers as targets.\nLeave it out.")
        if targets.is_floating_point():
            return
        if self.weight is not None or not (targets.sum(1) == 1).all():
            raise UserError(
                "the targets are whole numbers of the outputs' shape.\nFor several labels per "
                "sample use task=binary. Otherwise give class numbers, or probabilities as floats."
            )

    def _check_width(self, logits: Tensor) -> None:
        classes = self.classes
        if classes is None or logits.shape[1] == classes:
            return
        found = f"the model has {logits.shape[1]} outputs, and the data has {classes} classes."
        if logits.shape[1] > classes and self._takes_spare_outputs:
            log.info(f"Note that {found}")
            self.classes = None
            return
        if logits.shape[1] > classes:
            raise UserError(
                f"{found}\nGive it that many, as with +model.num_classes={classes}. To train it "
                "with the spare outputs, set task=classification."
            )
        raise UserError(
            f"{found}\nGive its constructor a num_classes argument, which anyrank fills in. If a "
            f"label marks what does not count, use task=classification +task.ignore_index="
            f"{classes - 1}. For one output, use task=binary or task=regression."
        )


def class_logits(outputs: Any, targets: Tensor) -> Tensor:
    """With the classes on axis 1, as torch wants them."""
    logits = logits_of(outputs)
    if len(targets) == 1 and (logits.dim() < 2 or len(logits) != 1):
        return logits.reshape(1, -1) if logits.dim() < 2 else logits[None]  # After .squeeze().
    # Hugging Face's token classifiers have the classes last.
    is_named = not isinstance(outputs, Tensor)
    if is_named and logits.dim() == 3 and logits.shape[:2] == targets.shape:
        return logits.transpose(1, 2)
    return logits if logits.dim() > 1 else logits[:, None]


class Binary(LogitTask):
    """Binary cross-entropy on logits: one per sample, per label, or per position."""

    logged_names = ("loss", "acc")

    def __init__(self, pos_weight: Sequence[float] | float | Tensor | None = None) -> None:
        self.pos_weight = None if pos_weight is None else _weights("pos_weight", pos_weight)

    def count(self, batch: Any) -> Any:
        targets = target_tensor(batch)
        if not ((targets >= 0) & (targets <= 1)).all():
            raise UserError(
                f"task=binary needs targets from 0 to 1, and these run from {targets.min()} to "
                f"{targets.max()}.\nChange the targets, or use task=classification."
            )
        return targets.numel()

    def score(self, outputs: Any, batch: Any) -> Any:
        targets = target_tensor(batch)
        logits = shaped_like(logits_of(outputs), targets)
        self._check_head(outputs)
        weight = self.pos_weight
        if weight is not None and weight.numel() > 1 and weight.shape[0] not in targets.shape[1:]:
            raise UserError(
                f"task.pos_weight has {len(weight)} values, and the targets have shape "
                f"{list(targets.shape)}.\nGive one value, or one per label."
            )
        loss = F.binary_cross_entropy_with_logits(
            logits, targets.to(logits.dtype), pos_weight=weight, reduction="none"
        )
        labels = targets > 0.5
        values: dict[str, Any] = {"loss": Ratio(loss), "acc": Ratio((logits > 0) == labels)}
        if self._wants_metric_inputs:
            values["metric_inputs"] = as_columns(logits.sigmoid()), as_columns(labels.long())
        return values


class GuessedClassification(Classification):
    """What task=auto takes for whole-number targets. A model with one output is no classifier."""

    def __init__(self, classes: list[str]) -> None:
        super().__init__()
        self.fallback: OutputTask = Binary() if len(classes) <= 2 else Regression("mae")
        self._fallback_name = "binary" if len(classes) <= 2 else "regression +task.loss=mae"
        self.has_fallen_back = self._has_skipped_labels = False
        self._takes_spare_outputs = False
        # Numbers up to 2 are as likely to be classes as amounts, and those with names are classes.
        are_named = classes != [str(number) for number in range(len(classes))]
        self._may_fall_back = len(classes) <= 2 or not (are_named or len(classes) == 3)

    def count(self, batch: Any) -> Any:
        count = int(super().count(batch))
        self._has_skipped_labels |= count < target_tensor(batch).numel()
        return count

    def score(self, outputs: Any, batch: Any) -> Any:
        targets = target_tensor(batch)
        if class_logits(outputs, targets).shape[1] > 1 or not self._may_fall_back:
            return super().score(outputs, batch)
        self._check_head(outputs)
        if not self.has_fallen_back:
            self.has_fallen_back = True
            log.info(
                f"The model has one output for whole-number targets, so task=auto trains as "
                f"task={self._fallback_name}. Set task= to change that."
            )
        if self._has_skipped_labels:
            raise UserError("a model with one output cannot skip labels of -100.\nUse task=custom.")
        self.fallback.feeds_metrics = self.feeds_metrics
        return self.fallback.score(outputs, batch)


def _weights(name: str, values: Any) -> Tensor:
    weights = torch.as_tensor(values, dtype=torch.float32)
    if not ((weights >= 0) & weights.isfinite()).all():
        raise ValueError(f"{name} must hold numbers that are 0 or more")
    return weights
