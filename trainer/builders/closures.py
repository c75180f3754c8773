"""Finding out whether an optimizer needs a closure, and how it uses one."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...general_util.accelerator import CPU
from ...general_util.errors import UserError
from ...general_util.seeding import keeping_generators
from ..config.phases import obstacle_to
from ..config.schema import Node, Settings
from ..engines.model.modules import replaced
from ..engines.update import ClosureUse
from ..targets.build import build, locate, parameters_of


def closure_use(node: Node, key: str) -> ClosureUse | None:
    """A signature seldom tells: SAM's has `closure=None` like any other, and then asserts on it."""
    target = locate(node, key)
    if target.__module__.startswith(("torch.optim", "anyrank.")):
        return "alone" if target is torch.optim.LBFGS else None
    try:
        # In this process, since a forked one could not ask CUDA what torch's optimizers ask it.
        with (
            keeping_generators(),
            warnings.catch_warnings(action="ignore"),
            replaced(dist.GroupMember, "WORLD", None),  # The toy must not reach other ranks.
        ):
            return _use_on_a_toy(partial(build, node, key))
    except Exception:  # It may need a GPU, other shapes or those ranks.
        closure = parameters_of(getattr(target, "step", lambda: None)).get("closure")
        return "after_gradient" if closure and closure.default is closure.empty else None


def _use_on_a_toy(make: Callable[[list[nn.Parameter]], Any]) -> ClosureUse | None:
    def stepped(has_gradient: bool, has_closure: bool) -> Tensor:
        CPU.seed_everything(0)
        weight = nn.Parameter(torch.randn(4, 6))
        optimizer = make([weight])

        def closure() -> Tensor:
            weight.grad = weight.detach().cos()
            visited.append(weight.detach().clone())
            return weight.detach().sin().sum()

        visited: list[Tensor] = []
        weight.grad = weight.detach().cos() if has_gradient else None
        with torch.compiler.set_stance("force_eager"):
            optimizer.step(*[closure] * has_closure)
        return torch.stack([*visited, weight.detach()])

    try:
        stepped(has_gradient=True, has_closure=False)
        return None
    except Exception:
        expected = stepped(has_gradient=True, has_closure=True)
    try:
        is_alone = torch.equal(stepped(has_gradient=False, has_closure=True), expected)
    except Exception:
        is_alone = False
    return "alone" if is_alone and len(expected) > 1 else "after_gradient"


def check_closure_fits(node: Node, settings: Settings, precision: str, is_grouped: bool) -> None:
    obstacle = obstacle_to(settings, "ddp", "data_parallel")
    advice = "Use engine=ddp, without tensor parallelism."
    if precision == "fp16":
        obstacle, advice = "fp16's loss scale", "Set trainer.precision=fp32 or bf16."
    if is_grouped:
        obstacle = "a start_step or a second optimizer in param_groups"
        advice = "Leave that out, or give those parameters a phase of their own."
    if obstacle:
        raise UserError(
            f"{node['_target_']} needs a closure, which does not combine with {obstacle}.\n{advice}"
        )
