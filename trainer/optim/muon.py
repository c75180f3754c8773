"""Muon (Jordan et al., 2024) for convolutions. torch's own takes only matrices."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# Jordan's quintic, which takes singular values to about 1 in few steps rather than exactly to 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 3


def orthogonalized(matrix: Tensor) -> Tensor:
    """The matrix with its singular vectors kept, and its larger singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    result = matrix / matrix.norm().clamp(min=1e-7)
    result = result.bfloat16() if result.is_cuda else result
    for _ in range(_ITERATIONS):
        gram = result @ result.T
        polynomial = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        result = torch.addmm(result, polynomial, result, beta=_LINEAR)
    return result


class FilterMuon(torch.optim.Optimizer):
    """Steps along the orthogonalised Nesterov momentum of each layer's filters.

    Each layer is first rescaled to a mean square of 1 per filter, which takes weight decay's
    place. That suits only layers that a normalisation follows.
    """

    def __init__(self, params: Iterable[Any], lr: float = 0.24, momentum: float = 0.6) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})
        if any(p.dim() < 2 for group in self.param_groups for p in group["params"]):
            raise ValueError("FilterMuon takes no biases; give them an entry in param_groups")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for filters in (p for p in group["params"] if p.grad is not None):
                state, momentum = self.state[filters], group["momentum"]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(filters)
                velocity = state["momentum_buffer"].mul_(momentum).add_(filters.grad)
                direction = orthogonalized(filters.grad.add(velocity, alpha=momentum).flatten(1))
                filters.mul_(len(filters) ** 0.5 / filters.norm().clamp(min=1e-7))
                filters.sub_(direction.reshape(filters.shape), alpha=group["lr"])
