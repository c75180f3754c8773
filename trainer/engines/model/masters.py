"""fp32 masters for trained weights that are stored in half precision, which loses small updates."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

HALF_TYPES = (torch.bfloat16, torch.float16)


def widen(model: nn.Module) -> dict[str, torch.dtype]:
    """Convert the trained parameters to fp32. Returns the types that they had, by each name."""
    named = model.named_parameters(remove_duplicate=False)
    stored = {name: p.dtype for name, p in named if p.requires_grad and p.dtype in HALF_TYPES}
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype in HALF_TYPES:
            parameter.data = parameter.data.float()
    return stored


def convert_buffers(model: nn.Module, types: dict[str, torch.dtype]) -> None:
    for name, dtype in types.items():
        buffer = model.get_buffer(name)
        buffer.data = buffer.data.to(dtype)


class StoredTypes:
    """Shows each master to the model's code in the type that it was stored in, while that runs.

    This is for a model that cannot compute in fp32 throughout, as when its frozen part stays in
    bf16. Names do not change, and gradients reach the masters through the conversion.
    """

    def __init__(self, owner: nn.Module, types: dict[str, torch.dtype], model: nn.Module) -> None:
        """`types` has the names of `owner`, which may hold a task's parameters too."""
        self._depth = 0
        members: dict[nn.Module, dict[str, Any]] = {}
        for name, dtype in types.items():
            *path, own_name = name.split(".")
            inner = [owner.get_submodule(".".join(path[: end + 1])) for end in range(len(path))]
            for module in (model, *inner):  # Code often asks its first parameter for the type.
                members.setdefault(module, {"parameters": _parameters})
            members[[model, *inner][-1]][own_name] = property(
                partial(self._master, own_name, dtype)
            )
        for module, own in members.items():
            module.__class__ = type(type(module).__name__, (type(module),), own)
            # For callbacks, which call layers themselves but change the masters. Copies of the
            # model share these functions, as they share the classes.
            module.register_forward_pre_hook(lambda *_: self._change_depth(1))
            module.register_forward_hook(lambda *_: self._change_depth(-1), always_call=True)

    def _master(self, name: str, dtype: torch.dtype, module: nn.Module) -> Tensor:
        master: Any = nn.Module.__getattr__(module, name)
        return master.to(dtype) if self._depth else master

    def _change_depth(self, change: int) -> None:
        self._depth += change

    @contextmanager
    def shown(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


def _parameters(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    for name, _ in module.named_parameters(recurse=recurse):
        yield attrgetter(name)(module)
