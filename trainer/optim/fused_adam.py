"""Adam's step on a CPU, where torch's bookkeeping takes longer than a small model's kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_KINDS = (torch.optim.Adam, torch.optim.AdamW)
# Adding a number would first make a tensor of it, for each counter.
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def step(optimizer: Any) -> None:
    """Has the bits of `optimizer.step()`. It keeps no tensor, since users may replace any."""
    is_plain = type(optimizer) in _KINDS and not _is_observed(optimizer)
    if not (is_plain and all(map(_suits_kernel, optimizer.param_groups))):
        optimizer.step()
        return
    with torch.set_grad_enabled(False):  # Quicker to enter than no_grad.
        for group in optimizer.param_groups:
            # The weights, their gradients, three kinds of moments, and the counters of steps.
            operands: Any = [], [], [], [], [], []
            optimizer._init_group(group, *operands)
            if operands[0]:
                torch._foreach_add_(operands[-1], _ONE, alpha=1)
                (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
                    *operands,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=group["amsgrad"],
                    maximize=group["maximize"],
                )


def _is_observed(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or "step" in vars(optimizer)  # torch's schedulers wrap it.
        or torch.autograd._profiler_enabled()
    )


def _suits_kernel(group: dict[str, Any]) -> bool:
    """Whether torch would pass all its tensors to one call of the kernel."""
    for weight in group["params"]:  # A generator would add a call for each.
        if not (type(weight) is nn.Parameter and weight.is_cpu and weight.dtype is torch.float32):
            return False
    return group["fused"] and not isinstance(group["betas"][0], Tensor)
