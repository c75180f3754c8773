"""Regression, which reports a table's standardised targets in their own units."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.splits import DataInfo
from ...data.tables.encoding import Encoding, Feature
from .output_task import OutputTask, as_columns, logits_of, shaped_like, target_tensor
from .task import Ratio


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

    _logged_names: tuple[str, ...] = ("loss",)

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

    def _adapt_to_data(
        self, model: nn.Module, info: DataInfo, is_built_in: bool, peek: Callable[[], list[Any]]
    ) -> None:
        if info.table and info.table["task"] == "regression":
            units = self._units = Units(Encoding.of(info.table).targets)
            loss, delta = self._given
            self.loss, self.delta = loss or "mse", delta / units.of_loss if delta else 1.0
            self._scale = units.of_loss ** (2 if self.loss in ("mse", "huber") else 1)
            self._logged_names = ("loss", *units.names)

    def _derive(self, means: dict[str, float]) -> dict[str, float]:
        return self._units.roots(means) if self._units else {}

    def _units_in_sample(self, sample: Any) -> float:
        return super()._units_in_sample(sample) / self._scale

    @property
    def _counts_samples(self) -> bool:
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
