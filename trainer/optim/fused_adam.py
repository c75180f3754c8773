"""Adam's step for tiny models, where torch's bookkeeping takes far longer than its kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_MAX_PARAMETERS = 2**20


def is_worthwhile(optimizer: torch.optim.Optimizer) -> bool:
    group, *others = optimizer.param_groups
    return (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and not others
        and bool(group["fused"])
        and not group["amsgrad"]
        and all(parameter.dtype == torch.float32 for parameter in group["params"])
        and sum(parameter.numel() for parameter in group["params"]) <= _MAX_PARAMETERS
    )


class FusedAdamStep:
    """Calls the kernel that `optimizer.step()` would, on the optimizer's own state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, self._group = optimizer, optimizer.param_groups[0]
        decoupled = self._group["decoupled_weight_decay"]
        self._kernel: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
        self._state: list[list[Tensor]] = []
        # Adding a number would first make a tensor of it, for each counter in each step.
        self._ones = [parameter.new_ones(()) for parameter in self._group["params"]]

    def _has_hooks(self) -> bool:
        own = self._optimizer._optimizer_step_pre_hooks, self._optimizer._optimizer_step_post_hooks
        return any((*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks))

    def __call__(self) -> None:
        group, parameters = self._group, self._group["params"]
        gradients = [parameter.grad for parameter in parameters]
        complete = all(gradient is not None for gradient in gradients)
        if self._has_hooks() or not (complete and self._state):
            self._optimizer.step()  # This makes the state, and skips unused parameters.
            if complete and not self._state:
                states = [self._optimizer.state[parameter] for parameter in parameters]
                self._state = [[parameter.detach() for parameter in parameters]]
                for key in ("exp_avg", "exp_avg_sq", "step"):
                    self._state.append([state[key] for state in states])
            return
        weights, averages, squares, steps = self._state
        torch._foreach_add_(steps, self._ones)
        self._kernel(
            *(weights, gradients, averages, squares, [], steps),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
        )
