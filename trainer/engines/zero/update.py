"""DeepSpeed clips and steps, with a loss scale that is kept here."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..losses import zeroed_gradients
from ..precision import Precision
from ..update import Update
from .fragments import ZeroOptimizer

_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000  # As in torch's GradScaler.


class ZeroPrecision(Precision):
    """DeepSpeed enters autocast itself. From stage 1 on, the loss scale is managed here."""

    def __init__(self, name: str, engine: Any) -> None:
        self.name, self._engine, self.scaler = name, engine, engine.torch_autocast_z0_gradscaler
        self._own_scale: dict[str, Any] | None = None
        if name == "fp16" and engine.zero_optimization_stage() > 0:
            # ZeRO's own scaler for autocast clips before it unscales, and sees one partition only.
            engine.optimizer.torch_autocast_gradscaler = None
            self._set_scale(_FIRST_SCALE, 0)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def after_step(self) -> None:
        if self._own_scale:
            scale, applied = self._own_scale["scale"], self._engine.was_step_applied()
            good_steps = (self._own_scale["good_steps"] + 1) % _GROWTH_INTERVAL if applied else 0
            if good_steps == 0:
                scale *= 2 if applied else 0.5
            self._set_scale(scale, good_steps)

    def _set_scale(self, scale: float, good_steps: int) -> None:
        self._own_scale = {"scale": scale, "good_steps": good_steps}
        self._engine.optimizer.override_loss_scale(scale)

    def export_loss_scale(self) -> dict[str, Any] | None:
        return self._own_scale or super().export_loss_scale()

    def import_loss_scale(self, scale: float, good_steps: int) -> None:
        super().import_loss_scale(scale, good_steps)
        if self._own_scale:
            self._set_scale(scale, good_steps)


@dataclass(eq=False)
class ZeroUpdate(Update):
    precision: ZeroPrecision
    engine: Any
    outer: ZeroOptimizer
    refreshes: bool
    """Whether ZeRO's copy of the weights is taken from the model before each step."""

    def __post_init__(self) -> None:
        self._stage = self.engine.zero_optimization_stage()
        self.engine.clip_fp32_gradients = self._clip_at_stage_0

    def _without_gradients(self, waiting: list[Tensor]) -> Any:
        return zeroed_gradients(waiting)  # ZeRO moves gradients away during the backward pass.

    def leave_out(self, unused: list[Tensor]) -> None:
        self.outer.unused = set(unused)
        # Stage 1 reduces the gradients that a rank happens to have.
        for parameter in self.parameters if self._stage == 1 else ():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def apply(self) -> Tensor | None:
        if self.refreshes:
            self.engine.optimizer.refresh_fp32_params()
        self.engine.step()
        self.precision.after_step()
        if not self.max_norm:
            return None
        norm = self.engine.get_global_grad_norm() if self._stage else self._stage_0_norm
        return torch.as_tensor(norm, device=self.world.device).float()

    def _clip_at_stage_0(self) -> None:
        """Replaces DeepSpeed's own clipping, which does not keep the norm."""
        self._stage_0_norm = self.clip()
