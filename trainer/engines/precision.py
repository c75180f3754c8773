"""Mixed precision: autocast over fp32 weights, with a loss scale in fp16."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_OF_HALF = "float16|half|autocast"


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self._device = name, device
        self.scaler = torch.amp.GradScaler(device.type) if name == "fp16" else None

    def autocast(self) -> AbstractContextManager[Any]:
        if self.name not in AUTOCAST_TYPES:
            return nullcontext()
        return torch.autocast(self._device.type, AUTOCAST_TYPES[self.name])

    def scaled(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss) if self.scaler else loss

    def export_loss_scale(self) -> dict[str, Any] | None:
        if not self.scaler:
            return None
        state = self.scaler.state_dict()
        return {"scale": state["scale"], "good_steps": state["_growth_tracker"]}

    def import_loss_scale(self, scale: float, good_steps: int) -> None:
        if self.scaler:
            state = {**self.scaler.state_dict(), "scale": scale, "_growth_tracker": good_steps}
            self.scaler.load_state_dict(state)

    def may_have_caused(self, error: Exception) -> bool:
        """A model that has only ever run in fp32 may mix types, or call what autocast refuses."""
        return self.name in AUTOCAST_TYPES and bool(re.search(_OF_HALF, str(error), re.I))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, TypeError) as error:
            if self.may_have_caused(error):
                error.add_note(f"This run is in {self.name}. Try trainer.precision=fp32.")
            raise
