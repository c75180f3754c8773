"""One linear layer. On images it flattens its input and classifies."""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F


class Linear(nn.Linear):
    def __init__(self, input_shape: Sequence[int] = (2,), num_outputs: int = 1) -> None:
        super().__init__(math.prod(input_shape), num_outputs)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input.flatten(1), self.weight, self.bias)
