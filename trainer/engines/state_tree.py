"""The state of users' objects beyond their state dicts: to find, compare, go back to and save.

`Holders` are the objects that have such state. A `StateSnapshot` is that of one moment, and a
`StateTree` saves what has changed since the start, and names what it cannot save.
"""

import copy
import inspect
import io
import itertools
import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...general_util import UserError, tensors
from ...general_util.seeding import GENERATOR_TYPES, HeldGenerator, is_private_generator
from ...general_util.user_code import is_users_module
from ..runs.weights import encode
from ..tasks.task import Task

Place = tuple[str, str]
"""A holder's name, and that of one of its attributes, buffers or parameters."""

MAX_COPIED_VALUES = 2**26
_MAX_DEPTH, _MAX_SEARCHED_ITEMS, _MAX_OPENED_ITEMS = 4, 256, 10_000
_ATOMS = (bool, int, float, str, type(None))
_CONTAINERS = (dict, list, tuple, deque, set)
# These have no attributes worth saving. `Kept` looks into tensors, arrays and generators.
_LEAVES = (
    *(*_ATOMS, complex, bytes, range, slice, frozenset, Enum, PurePath, type, partial, ModuleType),
    *(Tensor, np.ndarray, np.generic, np.dtype, torch.dtype, torch.device, *GENERATOR_TYPES),
    torch.jit.ScriptModule,  # Its state is kept in C++.
)
_STATELESS = (io.IOBase, logging.Logger, torch.utils.data.Dataset)
# What FSDP and ZeRO 3 keep on a module, and change in every pass.
_OF_ENGINES = (
    *("ds_", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn", "_external_params"),
    *("_parameters", "_original_parameters", "__composable"),
)
_OF_TORCH = frozenset(vars(nn.Module())) - {"training"}
_HOOKS_AND_LAYERS = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_modules")
_ON_CPU = "on_cpu"


class Holders(dict[str, Any]):
    """By dotted name: the root, its modules, the user's objects and closures, and plain objects."""

    def __init__(self, root: Any, prefix: str = "") -> None:
        super().__init__()
        self.opaque: list[str] = []
        """The objects that may have state which cannot be seen, as an iterator has."""
        self._seen = set[int]()
        if hasattr(root, "__dict__") and not isinstance(root, torch.jit.ScriptModule):
            self._add(prefix, root, 0)

    def _add(self, name: str, holder: Any, depth: int) -> None:
        self._seen.add(id(holder))
        self[name], inside = holder, attributes_of(holder)
        if isinstance(holder, nn.Module):
            inside, depth = inside | holder._modules, 0
        elif type(holder) is FunctionType:  # The modules that it uses are someone else's.
            inside = {k: v for k, v in inside.items() if not isinstance(v, nn.Module)}
        # Closures come last, so that objects keep their plain names.
        self._search(name, sorted(inside.items(), key=lambda item: _is_closure(item[1])), depth + 1)

    def _search(self, owner: str, items: Iterable[tuple[Any, Any]], depth: int) -> None:
        for key, value in items:
            if id(value) in self._seen or (_is_leaf(value) and not _is_closure(value)):
                continue
            name, kind = dotted(owner, str(key)), type(value)
            is_users = kind.__dictoffset__ and is_users_module(kind.__module__)
            if issubclass(kind, nn.Module | FunctionType) or (is_users and depth <= _MAX_DEPTH):
                self._add(name, value, depth)
            elif issubclass(kind, _CONTAINERS) and depth <= _MAX_DEPTH:
                below = depth if len(value) <= _MAX_SEARCHED_ITEMS else _MAX_DEPTH
                self._search(name, itertools.islice(_items(value), _MAX_SEARCHED_ITEMS), below + 1)
            elif issubclass(kind, _STATELESS) or kind.__module__.startswith("anyrank."):
                continue
            elif not _is_plain(value, opens_objects=depth <= _MAX_DEPTH):
                self.opaque.append(name)
            elif depth <= _MAX_DEPTH:
                self._add(name, value, depth)


def dotted(*names: str | None) -> str:
    return ".".join(filter(None, names))


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _is_closure(value: Any) -> bool:
    """One of the user's."""
    is_closure = type(value) is FunctionType and value.__closure__ is not None
    return is_closure and is_users_module(value.__module__ or "")


def _is_leaf(value: Any) -> bool:
    # isinstance would ask the value, and some of torch's then warn.
    return issubclass(type(value), _LEAVES) or inspect.isroutine(value)


def _is_plain(value: Any, opens_objects: bool = True, depth: int = 0) -> bool:
    """Whether it is all data. With a file or a lock inside, its numbers belong to its process."""
    if _is_leaf(value) or isinstance(value, nn.Module):
        return True
    kind = type(value)
    is_pythons = kind.__new__ is object.__new__ or kind.__name__ == "SimpleNamespace"
    if opens_objects and is_pythons and kind.__dictoffset__:
        value = vars(value)
    if depth > _MAX_DEPTH or not isinstance(value, _CONTAINERS):
        return False
    items = itertools.islice(_items(value), _MAX_SEARCHED_ITEMS)
    return all(_is_plain(item, opens_objects, depth + 1) for _, item in items)


def _cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def attributes_of(holder: Any, with_hooks: bool = False) -> dict[str, Any]:
    """What its code has assigned: with a module's mode and buffers, or a closure's variables."""
    if type(holder) is FunctionType:
        return {
            k: cell.cell_contents for k, cell in _cells_of(holder).items() if cell != CellType()
        }
    if not isinstance(holder, nn.Module):
        return dict(vars(holder))
    ignored = _OF_TORCH.difference(_HOOKS_AND_LAYERS) if with_hooks else _OF_TORCH
    named = vars(holder) | holder._buffers
    return {k: v for k, v in named.items() if k not in ignored and not k.startswith(_OF_ENGINES)}


def assign(holder: Any, key: str, value: Any) -> None:
    """Past any `__setattr__`, which may refuse or convert."""
    if type(holder) is FunctionType:
        _cells_of(holder)[key].cell_contents = value
    else:
        _namespace_of(holder, key)[key] = value


def _namespace_of(holder: Any, key: str) -> dict[str, Any]:
    return holder._buffers if key in _registered(holder, "_buffers") else vars(holder)


def _registered(holder: Any, kind: str) -> dict[str, Any]:
    return vars(holder)[kind] if isinstance(holder, nn.Module) else {}


def tensors_inside(value: Any) -> Iterator[Tensor]:
    """Unlike `tensors_in`, it copies and reads nothing else, so it is safe on any attribute."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, _CONTAINERS):
        for _, item in _items(value):
            yield from tensors_inside(item)


def parameters_of(holders: dict[str, Any]) -> dict[Place, Tensor]:
    """Those that this rank holds whole."""
    return {
        (name, key): parameter
        for name, holder in holders.items()
        for key, parameter in _registered(holder, "_parameters").items()
        if tensors.is_dense(parameter)
    }


def stored_buffers(holders: dict[str, Any]) -> dict[Place, Any]:
    """Those that are in their modules' state dicts."""
    return {
        (name, key): buffer
        for name, holder in holders.items()
        for key, buffer in _registered(holder, "_buffers").items()
        if key not in holder._non_persistent_buffers_set
    }


class Kept:
    """One value, and a copy of what can change inside it. Without `copies`, it cannot go back."""

    __slots__ = ("_alias", "_sparse_copy", "content", "value")

    def __init__(self, value: Any, copies: bool = True, depth: int = 0) -> None:
        """Parameters have content only at the top: deeper down, they are some module's."""
        self.value = value
        self.content: Any = None
        if isinstance(value, Tensor):
            if value.is_inference() or (depth and isinstance(value, nn.Parameter)):
                return
            is_dense = tensors.is_dense(value)
            if is_dense and copies and (depth == 0 or value.numel() <= MAX_COPIED_VALUES):
                self._alias, self.content = value.data, value.detach().clone()
            elif is_dense or tensors.is_sparse(value):
                parts = tensors.dense_parts(value)
                self.content = value.shape, [int(tensors.checksum(part)) for part in parts]
                if copies and parts[-1].numel() <= MAX_COPIED_VALUES:
                    self._sparse_copy = value.detach().clone()
        elif isinstance(value, np.ndarray):
            self.content = value.copy() if value.size <= MAX_COPIED_VALUES else None
        elif isinstance(value, _CONTAINERS):
            is_opened = depth < _MAX_DEPTH and len(value) <= _MAX_OPENED_ITEMS
            self.content = {
                k: Kept(v, copies, depth + 1) if is_opened else v for k, v in _items(value)
            }
        elif is_private_generator(value):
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
        elif hasattr(self, "_sparse_copy") and not self.equals(Kept(value, copies=False)):
            value.resize_as_sparse_(self._sparse_copy).copy_(self._sparse_copy)
        elif isinstance(content, np.ndarray) and value.flags.writeable:
            value[...] = content
        elif isinstance(content, list):
            HeldGenerator(value).set_state(content[0])
        elif isinstance(content, dict) and (content or value):
            items = {k: v.restore() if type(v) is Kept else v for k, v in content.items()}
            now = dict(_items(value))
            if now.keys() != items.keys() or any(now[k] is not v for k, v in items.items()):
                _refill(value, items if isinstance(value, dict) else items.values())
        return value

    def equals(self, other: "Kept", is_exact: bool = True) -> bool:
        ours, theirs = self.content, other.content
        if type(ours) is not type(theirs):
            return False
        if isinstance(ours, Tensor):
            return not differs(ours, theirs, is_exact)
        if isinstance(ours, np.ndarray):
            return ours.shape == theirs.shape and ours.tobytes() == theirs.tobytes()
        if isinstance(ours, dict):
            return ours.keys() == theirs.keys() and all(
                item.equals(theirs[key], is_exact)
                if type(item) is type(theirs[key]) is Kept
                else item is theirs[key]
                for key, item in ours.items()
            )
        if ours is not None:
            return bool(ours == theirs)
        first, second = self.value, other.value
        if type(first) is type(second) is float and not is_exact:
            return math.isclose(first, second, rel_tol=1e-4)
        is_plain = type(first) is type(second) and isinstance(first, (*_ATOMS, np.generic))
        return first is second or (is_plain and bool(first == second))


def differs(first: Tensor, second: Tensor, is_exact: bool = False) -> Tensor | bool:
    """Unless `is_exact`, by more than rounding. It waits for no device."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return True
    relative, absolute = (0, 0) if is_exact else (1e-4, 1e-6)
    return ~torch.isclose(first.detach(), second.detach(), relative, absolute, equal_nan=True).all()


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


class StateSnapshot:
    """The holders' attributes, buffers, modes and hooks, and the values of some parameters."""

    def __init__(self, holders: dict[str, Any], parameters: dict[Place, Tensor] | None = None):
        self._holders = dict(holders)
        self.parameters = {place: Kept(tensor) for place, tensor in (parameters or {}).items()}
        self.values = {
            (name, key): Kept(value, depth=1)
            for name, holder in holders.items()
            for key, value in attributes_of(holder, with_hooks=True).items()
        }
        self.numbers: list[tuple[Any, str, float]] = []
        """Globals and class attributes, each with its module or class and its name."""
        self._state_dicts = []
        for holder in holders.values():
            if has_extra_state(holder):
                self._state_dicts.append((holder.set_extra_state, _copy(holder.get_extra_state())))
            if defines_state_dict(holder):
                self._state_dicts.append((holder.load_state_dict, _copy(holder.state_dict())))

    def restore(self) -> None:
        for scope, key, value in self.numbers:
            if vars(scope).get(key) is not value:
                setattr(scope, key, value)
        self._put_back(self.values)
        if self._state_dicts:
            self.load_state_dicts()
            # Loading may have had side effects, but only it can rewind the likes of an iterator.
            self._put_back({at: kept for at, kept in self.values.items() if _is_plain(kept.value)})
        for parameter in self.parameters.values():
            parameter.restore()

    def _put_back(self, values: dict[Place, Kept]) -> None:
        """Restore those attributes, and delete the ones that are new."""
        for name, holder in self._holders.items():
            for key in attributes_of(holder):
                if (name, key) not in self.values:
                    _namespace_of(holder, key).pop(key, None)
        for (name, key), kept in values.items():
            assign(self._holders[name], key, kept.restore())

    def load_state_dicts(self) -> None:
        """Of those holders that say themselves what their state is."""
        for load, state in self._state_dicts:
            load(_copy(state))

    def differences(self, other: "StateSnapshot", is_exact: bool = True) -> list[Place]:
        """Hooks and layers aside. An attribute that either lacks counts as None."""
        ours, theirs = self.values | self.parameters, other.values | other.parameters
        return [
            place
            for place in ours | theirs
            if place[1] not in _HOOKS_AND_LAYERS
            and not ours.get(place, Kept(None)).equals(theirs.get(place, Kept(None)), is_exact)
        ]


def has_extra_state(holder: Any) -> bool:
    is_module = isinstance(holder, nn.Module)
    return is_module and type(holder).get_extra_state is not nn.Module.get_extra_state


def defines_state_dict(holder: Any) -> bool:
    method = getattr(type(holder), "state_dict", nn.Module.state_dict)
    return isinstance(holder, Task) and method is not nn.Module.state_dict


def _copy(state: Any) -> Any:
    return copy.deepcopy(tensors.map_tensors(Tensor.detach, state))


class StateTree:
    """Its state dict has an entry HOLDER/NAME for each value that has changed and can be saved."""

    leaves_out: tuple[type, ...] = ()
    """Values of these types are left out beside one that cannot be saved, since they may say
    that a cache is there or that hooks are set, which would be false on resuming."""

    def __init__(
        self,
        holders: dict[str, Any],
        device: torch.device,
        *,
        of_model: bool = False,
        since_start: bool = True,
        ignored: tuple[str, ...] = (),
    ) -> None:
        """A model's state dict is saved elsewhere. For others, this has their frozen part too."""
        self._holders, self._device, self._of_model = holders, device, of_model
        # transformers tells problem_type by the labels, in any attempt's first pass.
        self._since_start, self._ignored = since_start, (*ignored, "problem_type")
        initial = self._values(holders) if since_start else {}
        self._initial = {place: Kept(value, copies=False) for place, value in initial.items()}

    def _values(self, holders: dict[str, Any]) -> dict[Place, Any]:
        found: dict[Place, Any] = {} if self._of_model else parameters_of(holders)
        elsewhere = stored_buffers(holders) if self._of_model else {}
        for name, holder in holders.items():
            parameters = _registered(holder, "_parameters").keys()
            for key, value in attributes_of(holder, with_hooks=True).items():
                # Pruning, spectral_norm and weight_norm compute a weight anew in each pass.
                is_computed = parameters & {f"{key}_orig", f"{key}_v"}
                if not (is_computed or key in self._ignored or (name, key) in elsewhere):
                    found[name, key] = value
        return {
            at: v for at, v in found.items() if not (type(v) is nn.Parameter and v.requires_grad)
        }

    def _present(self) -> dict[str, Any]:
        """An attribute may have been given a new object of the same class since."""
        now = Holders(self._holders.get("")) if self._since_start else {}
        alike = (name for name, was in self._holders.items() if type(now.get(name)) is type(was))
        return self._holders | {name: now[name] for name in alike}

    def changes(self) -> tuple[dict[Place, Any], dict[Place, Any]]:
        """Those that a checkpoint holds, and those that it leaves out."""
        holders, saved, lost = self._present(), {}, {}
        for place, value in self._values(holders).items():
            if place in self._initial:
                # `set_extra_state` gets its tensors on the CPU, so this is how they come back.
                is_moved = has_extra_state(holders[place[0]]) and tensors.places_off_cpu(value)
                if not is_moved and self._initial[place].equals(Kept(value, copies=False)):
                    continue
            elif isinstance(value, nn.Parameter):
                continue
            plain = HeldGenerator(value).state() if is_private_generator(value) else value
            if place[1] not in _HOOKS_AND_LAYERS and _can_save(plain):
                saved[place] = plain
            elif holders.get(dotted(*place), self) is not value:
                lost[place] = value
        incomplete = {name for name, _ in lost}
        for (name, key), value in list(saved.items()) if lost else ():
            is_new = (name, key) not in self._initial and not hasattr(type(holders[name]), key)
            is_beside = name in incomplete or (is_new and type(value) is bool)
            if is_beside and key != "training" and isinstance(value, self.leaves_out):
                lost[name, key] = saved.pop((name, key))
        return saved, lost

    def begin_training(self) -> None:
        """What callbacks have set up until now, they set up again in a resumed run."""
        self._initial |= {at: Kept(value, copies=False) for at, value in self.changes()[1].items()}
        self.leaves_out = (bool,)

    def forget_lost(self) -> None:
        """Give what a checkpoint leaves out the values that a resumed run would start with."""
        holders = self._present()
        for name, key in self.changes()[1]:
            if kept := self._initial.get((name, key)):
                assign(holders[name], key, kept.restore())
            else:
                _namespace_of(holders[name], key).pop(key, None)

    def state_dict(self) -> dict[str, Any]:
        state = {"/".join(place): value for place, value in self.changes()[0].items()}
        if self._device.type != "cpu" and state:
            state[_ON_CPU] = [k for k in state if any(t.is_cpu for t in tensors_inside(state[k]))]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """In place where it can, since other objects may share the present value.

        Entries of holders that the code has since lost are passed over.
        """
        holders = self._present()
        values = self._values(holders)
        for entry, value in state.items():
            name, _, key = entry.rpartition("/")
            if "/" not in entry or name not in holders or key.startswith("__"):
                continue
            device = "cpu" if entry in state.get(_ON_CPU, ()) else self._device
            value = tensors.map_tensors(partial(Tensor.to, device=device, copy=True), value)
            present: Any = values.get((name, key))
            if is_private_generator(present):
                HeldGenerator(present).set_state(value)
            elif tensors.is_dense(present) and tensors.is_dense(value):
                # Buffers and parameters go wherever their module goes.
                may_move = _ON_CPU in state and key in vars(holders[name])
                _overwrite(present, value if may_move else value.to(present.device), holders[name])
            elif all(isinstance(each, dict | list | deque) for each in (present, value)):
                _refill(present, value)
            elif (name, key) in values or key not in vars(holders[name]):
                assign(holders[name], key, value)


def _overwrite(present: Tensor, value: Tensor, holder: Any) -> None:
    """Views of it get the values too. A computed weight may still be a view of its parameter."""
    parameters = holder.parameters() if isinstance(holder, nn.Module) else ()
    others = (p for p in parameters if p is not present and tensors.is_dense(p))
    is_view = any(p.data_ptr() == present.data_ptr() for p in others)
    is_alike = all(getattr(present, k) == getattr(value, k) for k in ("shape", "dtype", "device"))
    if is_alike and present.is_contiguous() and not is_view:
        present.data.copy_(value)
    else:
        present.data = value


def _can_save(value: Any) -> bool:
    stored: list[Tensor] = []
    try:
        encode(value, "", stored.append)
    except UserError:
        return False
    holds_weights = any(isinstance(t, nn.Parameter) and t is not value for t in stored)
    return not holds_weights and all(map(tensors.is_dense, stored))
