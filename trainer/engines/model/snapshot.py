"""What users' objects hold at one moment: to go back to, and to tell what has changed since."""

import copy
import math
import zlib
from collections import deque
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....general_util.generators import HeldGenerator, is_own_generator
from ....general_util.seeding import derive_each
from ....general_util.tensors import map_tensors
from ...tasks.task import Task
from .holders import Holders, attributes_of, namespace_of

_ATOMS = (bool, int, float, str, type(None))
_MAX_COPIED_VALUES, _CHECKSUM_PIECE = 2**26, 2**20
_MAX_OPENED_ITEMS, _MAX_DEPTH = 10_000, 4
ROUNDING = {"rtol": 1e-4, "atol": 1e-6, "equal_nan": True}
"""For torch.isclose: two copies that differ by more were not computed from the same."""


def is_dense(tensor: Any) -> bool:
    """Whether it is an ordinary tensor, whole, with values of its own."""
    if type(tensor) not in (Tensor, nn.Parameter) or hasattr(tensor, "ds_id"):
        return False
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def checksum(tensor: Tensor) -> Tensor:
    """It shows any change of bits or of their order, and waits for no device."""
    flat = tensor.detach().contiguous().view(-1)
    total = flat.new_zeros((), dtype=torch.int64)
    if flat.is_cpu:
        return total + (zlib.crc32(flat.view(torch.uint8).numpy().data) if len(flat) else 0)
    words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    for piece in words.split(_CHECKSUM_PIECE):
        total = total * 31 + (piece * _random_odd_numbers(flat.device)[: len(piece)]).sum()
    return total


@cache
def _random_odd_numbers(device: torch.device) -> Tensor:
    numbers = derive_each(0, np.arange(_CHECKSUM_PIECE)).view(np.int64) | 1
    return torch.from_numpy(numbers).to(device)


class Kept:
    """One value, and a copy of what can change inside it. Without `copies`, it cannot go back."""

    __slots__ = ("_alias", "content", "value")

    def __init__(self, value: Any, copies: bool = True, depth: int = 0) -> None:
        """Parameters have content only at the top: deeper down, they are some module's."""
        self.value = value
        self.content: Any = None
        if type(value) in _ATOMS:
            return
        if isinstance(value, Tensor):
            is_own = depth == 0 or not isinstance(value, nn.Parameter)
            if is_own and is_dense(value) and not value.is_inference():
                self._alias = value.data
                is_copied = copies and (depth == 0 or value.numel() <= _MAX_COPIED_VALUES)
                self.content = value.detach().clone() if is_copied else (checksum(value),)
        elif isinstance(value, np.ndarray):
            self.content = value.copy() if value.size <= _MAX_COPIED_VALUES else None
        elif isinstance(value, dict | list | tuple | deque | set):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            depth = depth + 1 if len(value) <= _MAX_OPENED_ITEMS else _MAX_DEPTH + 1
            is_opened = depth <= _MAX_DEPTH
            self.content = {k: Kept(v, copies, depth) if is_opened else v for k, v in items}
        elif is_own_generator(value):
            self.content = [HeldGenerator(value).state()]

    def restore(self) -> Any:
        """Undo the changes inside the value, and return it."""
        value, content = self.value, self.content
        if isinstance(content, Tensor):
            value.data = alias = self._alias
            # A table that is mapped from a file must not be written to.
            is_same = alias.is_cpu and torch.equal(alias, content)
            if not is_same and (alias.numel() < 2 or 0 not in alias.stride()):
                alias.copy_(content)
        elif isinstance(content, np.ndarray) and value.flags.writeable:
            value[...] = content
        elif isinstance(content, list):
            HeldGenerator(value).set_state(content[0])
        elif isinstance(content, dict) and (content or value):
            items = {k: v.restore() if type(v) is Kept else v for k, v in content.items()}
            now = dict(value if isinstance(value, dict) else enumerate(value))
            if now.keys() != items.keys() or any(now[k] is not v for k, v in items.items()):
                refill(value, items if isinstance(value, dict) else items.values())
        return value

    def equals(self, other: "Kept", is_exact: bool = True) -> bool:
        ours, theirs = self.content, other.content
        if type(ours) is not type(theirs):
            return False
        if isinstance(ours, Tensor):
            if (ours.shape, ours.dtype, ours.device) != (theirs.shape, theirs.dtype, theirs.device):
                return False
            limits = {**ROUNDING, "rtol": 0, "atol": 0} if is_exact else ROUNDING
            return torch.equal(ours, theirs) or torch.allclose(ours, theirs, **limits)  # type: ignore[arg-type]
        if isinstance(ours, tuple):
            return self.value.shape == other.value.shape and int(ours[0]) == int(theirs[0])
        if isinstance(ours, np.ndarray):
            return ours.shape == theirs.shape and ours.tobytes() == theirs.tobytes()
        if isinstance(ours, dict):
            return ours.keys() == theirs.keys() and all(
                item.equals(theirs[key], is_exact) if type(item) is Kept else item is theirs[key]
                for key, item in ours.items()
            )
        first, second = self.value, other.value
        if ours is not None:
            return bool(ours == theirs)
        if type(first) is type(second) is float and not is_exact:
            return math.isclose(first, second, rel_tol=ROUNDING["rtol"])
        is_plain = type(first) is type(second) and isinstance(first, (*_ATOMS, np.generic))
        return first is second or (is_plain and bool(first == second))


def refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


class Snapshot:
    """The holders' attributes, buffers, modes and hooks, and the values of some parameters."""

    def __init__(
        self,
        holders: Holders,
        parameters: Iterable[tuple[str, Tensor]] = (),
        scopes: Iterable[Any] = (),
    ) -> None:
        """Of the `scopes`, which are Python's modules and classes, it keeps the numbers."""
        self._numbers = [
            (scope, key, value)
            for scope in scopes
            for key, value in list(vars(scope).items())
            if type(value) in (int, float)
        ]
        self._holders = holders
        self._namespaces = {
            name: {key: Kept(value, depth=1) for key, value in namespace_of(holder).items()}
            for name, holder in holders.items()
        }
        self.parameters = {name: Kept(parameter) for name, parameter in parameters}
        self.values: dict[tuple[str, str], Kept] = {}
        """The attributes and buffers, by their holder's name and their own."""
        self._own_states = []
        for name, holder in holders.items():
            own = self._namespaces[name]
            self.values |= {(name, key): own[key] for key in attributes_of(holder)}
            if isinstance(holder, nn.Module):
                self.values |= {(name, key): kept for key, kept in own["_buffers"].content.items()}
            if has_extra_state(holder):
                self._own_states.append((holder.set_extra_state, _copy(holder.get_extra_state())))
            if has_own_state_dict(holder):
                self._own_states.append((holder.load_state_dict, _copy(holder.state_dict())))

    def restore(self) -> None:
        for scope, key, value in self._numbers:
            if vars(scope).get(key) is not value:
                setattr(scope, key, value)
        for load, state in self._own_states:
            load(_copy(state))
        for name, holder in self._holders.items():
            kept, namespace = self._namespaces[name], holder.__dict__
            for key in namespace.keys() - kept.keys():
                if key in namespace_of(holder):
                    del namespace[key]
            namespace.update((key, own.restore()) for key, own in kept.items())
        for own in self.parameters.values():
            own.restore()

    def keep(self, name: str, parameter: Tensor) -> None:
        self.parameters[name] = Kept(parameter)

    def differences(self, other: "Snapshot", is_exact: bool = True) -> list[tuple[str, str]]:
        """Of attributes and buffers. One that either lacks counts as None."""
        nothing = Kept(None)
        return [
            key
            for key in self.values | other.values
            if not self.values.get(key, nothing).equals(other.values.get(key, nothing), is_exact)
        ]

    def different_parameters(self, other: "Snapshot", is_exact: bool = True) -> list[str]:
        pairs = ((name, own, other.parameters[name]) for name, own in self.parameters.items())
        return [name for name, own, theirs in pairs if not own.equals(theirs, is_exact)]


def has_extra_state(holder: Any) -> bool:
    is_module = isinstance(holder, nn.Module)
    return is_module and type(holder).get_extra_state is not nn.Module.get_extra_state


def has_own_state_dict(holder: Any) -> bool:
    method = getattr(type(holder), "state_dict", nn.Module.state_dict)
    return isinstance(holder, Task) and method is not nn.Module.state_dict


def _copy(state: Any) -> Any:
    return copy.deepcopy(map_tensors(Tensor.detach, state))


def smallest(parameters: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """As many as can be copied in a moment. Those that a forward pass sets are mostly small."""
    chosen, room = [], _MAX_COPIED_VALUES
    for name, parameter in sorted(parameters, key=lambda named: named[1].numel()):
        if is_dense(parameter) and (room := room - parameter.numel()) >= 0:
            chosen.append((name, parameter))
    return chosen
