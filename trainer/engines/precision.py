"""Mixed precision: autocast, the loss scale of fp16, and fp32 masters of half-precision weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ...general_util.patches import replaced

AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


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


class StoredTypes:
    """Shows each master to the model's code in the type that it was stored in, while that runs.

    This is for a model that cannot compute in fp32 throughout, as when its frozen part stays in
    bf16. Names do not change, and gradients reach the masters through the conversion.
    """

    def __init__(self, owner: nn.Module, types: dict[str, torch.dtype], model: nn.Module) -> None:
        """`owner` is the model, or a view with a task's parameters. Other names are passed over."""
        self._depth = 0
        members: dict[nn.Module, dict[str, Any]] = {}
        named = dict(owner.named_parameters(remove_duplicate=False))
        for name, dtype in (item for item in types.items() if item[0] in named):
            *path, key = name.split(".")
            inner = [owner.get_submodule(".".join(path[: end + 1])) for end in range(len(path))]
            for module in (model, *inner):  # Code often asks its first parameter for the type.
                members.setdefault(module, {"parameters": _parameters})
            members[[model, *inner][-1]][key] = property(partial(self._master, key, dtype))
        for module, added in members.items():
            module.__class__ = type(type(module).__name__, (type(module),), added)
            # For callbacks, which call layers themselves but change the masters. Copies of the
            # model share these functions, as they share the classes.
            module.register_forward_pre_hook(lambda *_: self._change_depth(1))
            module.register_forward_hook(lambda *_: self._change_depth(-1), always_call=True)

    def _master(self, name: str, dtype: torch.dtype, module: nn.Module) -> Tensor:
        master: Any = nn.Module.__getattr__(module, name)
        return master.to(dtype) if self._depth else master

    def _change_depth(self, change: int) -> None:
        self._depth += change

    def shown(self) -> AbstractContextManager[None]:
        return replaced(self, "_depth", self._depth + 1)


def _parameters(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    for name, _ in module.named_parameters(recurse=recurse):
        yield attrgetter(name)(module)
