"""Adam's step on a CPU, where torch's bookkeeping takes longer than a small model's kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_KINDS = (torch.optim.Adam, torch.optim.AdamW)
# Adding a number would first make a tensor of it, for each counter.
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def step(optimizer: Optimizer) -> None:
    """Has the bits of `optimizer.step()`. It keeps no tensor, since users may replace any."""
    is_plain = type(optimizer) in _KINDS and not _is_observed(optimizer)
    if not (is_plain and (work := _operands(optimizer))):
        optimizer.step()
        return
    with torch.set_grad_enabled(False):  # Quicker to enter than no_grad.
        for group, (parameters, gradients, averages, squares, steps) in work:
            torch._foreach_add_(steps, _ONE, alpha=1)
            (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
                *(parameters, gradients, averages, squares, [], steps),
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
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


def _operands(optimizer: Optimizer) -> list[tuple[dict[str, Any], Any]] | None:
    """Each group's tensors, if torch would pass them whole to the kernel and make no state."""
    work = []
    for group in optimizer.param_groups:
        if not group["fused"] or group["amsgrad"] or isinstance(group["betas"][0], Tensor):
            return None
        rows = []
        for weight in group["params"]:
            if weight.grad is None:
                continue
            is_usual = type(weight) is nn.Parameter and weight.dtype is torch.float32
            if not (is_usual and weight.is_cpu and (state := optimizer.state.get(weight))):
                return None
            rows.append((weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], state["step"]))
        if rows:
            work.append((group, zip(*rows, strict=True)))
    return work
