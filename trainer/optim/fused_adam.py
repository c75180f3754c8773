"""Adam's step on a CPU, where torch's bookkeeping takes longer than a small model's kernel."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_STATE = ("exp_avg", "exp_avg_sq", "step")
_KINDS = (torch.optim.Adam, torch.optim.AdamW)


def step(optimizer: Optimizer) -> None:
    """Has the bits of `optimizer.step()`. It keeps no tensor, since users may replace any."""
    if type(optimizer) not in _KINDS or _is_observed(optimizer) or not _is_plain(optimizer):
        optimizer.step()
        return
    with torch.no_grad():
        for group in optimizer.param_groups:
            parameters = [own for own in group["params"] if own.grad is not None]
            if not parameters:
                continue
            states = [optimizer.state[own] for own in parameters]
            averages, squares, steps = ([state[key] for state in states] for key in _STATE)
            torch._foreach_add_(steps, _one(), alpha=1)
            is_decoupled = group["decoupled_weight_decay"]
            (torch._fused_adamw_ if is_decoupled else torch._fused_adam_)(
                *(parameters, [own.grad for own in parameters], averages, squares, [], steps),
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )


@cache
def _one() -> Tensor:
    """Adding a number would first make a tensor of it, for each counter."""
    return torch.ones((), dtype=torch.float32, device="cpu")


def _is_observed(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or "step" in vars(optimizer)  # torch's schedulers wrap it.
        or torch.autograd._profiler_enabled()
    )


def _is_plain(optimizer: Optimizer) -> bool:
    """Whether torch would pass each group whole to the kernel, with no state to make first."""
    for group in optimizer.param_groups:
        if not group["fused"] or group["amsgrad"] or isinstance(group["betas"][0], Tensor):
            return False
        for own in group["params"]:
            is_usual = type(own) is nn.Parameter and own.is_cpu and own.dtype is torch.float32
            if own.grad is not None and not (is_usual and optimizer.state.get(own)):
                return False
    return True
