"""Building the optimizer, once an engine has placed the parameters."""

from collections.abc import Callable

import torch
from torch import nn

from ...general_util.errors import UserError
from ..config.schema import Settings
from .targets import build, locate, parameters_of

_NOT_ELEMENTWISE = ("Adafactor", "Muon")


def optimizer_factory(
    settings: Settings, precision: str, model: nn.Module
) -> Callable[[list[nn.Parameter]], torch.optim.Optimizer]:
    node, engine = settings.optimizer, settings.engine_name
    target = locate(node, "optimizer")
    zero = engine == "deepspeed" and settings.engine.zero_stage > 0
    if target is torch.optim.LBFGS:
        raise UserError("LBFGS evaluates the loss many times per step.\nChoose another optimizer.")
    if target.__name__ in _NOT_ELEMENTWISE and (
        zero or engine == "fsdp" or settings.dist.tensor_parallel > 1
    ):
        raise UserError(f"{target.__name__} needs whole parameters.\nUse engine=ddp or pipeline.")
    can_fuse = "fused" in parameters_of(target) and not node.get("foreach")
    # In a first step that the loss scaler skips, fused SGD leaves its momentum uninitialised.
    can_fuse = can_fuse and not (precision == "fp16" and target is torch.optim.SGD)
    can_fuse = can_fuse and not any(getattr(m, "sparse", None) is True for m in model.modules())
    # Of the fused kernels, only these know FSDP's sharded tensors.
    can_fuse = can_fuse and (engine != "fsdp" or target in (torch.optim.Adam, torch.optim.AdamW))

    def make(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        if not parameters:
            raise UserError("the model, or one of its stages, has no parameter to train.")
        fused = can_fuse and all(parameter.is_floating_point() for parameter in parameters)
        return build(node, "optimizer", parameters, fused=fused or None)

    return make
