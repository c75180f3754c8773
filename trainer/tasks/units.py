"""Reporting a regression on standardised targets in the targets' own units."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...data.tables.encoding import Feature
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
