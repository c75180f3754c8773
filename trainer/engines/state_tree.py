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
import sys
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...general_util.errors import UserError
from ...general_util.seeding import GENERATOR_TYPES, HeldGenerator, is_private_generator
from ...general_util.tensors import (
    checksum,
    dense_parts,
    is_dense,
    is_sparse,
    map_tensors,
    places_off_cpu,
    tensors_in,
)
from ...general_util.user_code import is_users_module, module_attributes, users_modules
from ..runs.weights import encode
from ..tasks.task import Task

Place = tuple[str, str]
"""A holder's name, and that of one of its attributes or buffers."""

ROUNDING: Any = {"rtol": 1e-4, "atol": 1e-6, "equal_nan": True}
"""For torch.isclose: two copies that differ by more were not computed from the same."""

_ATOMS = (bool, int, float, str, type(None))
_CONTAINERS = (dict, list, tuple, deque, set)
# These have no attributes worth saving. `Kept` looks into tensors, arrays and generators.
_LEAVES = (
    *(*_ATOMS, complex, bytes, range, slice, frozenset, Enum, PurePath, type, partial, np.dtype),
    *(Tensor, np.ndarray, np.generic, torch.dtype, torch.device, *GENERATOR_TYPES),
)
_STATELESS = (io.IOBase, logging.Logger, torch.utils.data.Dataset, torch.jit.ScriptModule)
# What FSDP and ZeRO 3 keep on a module, and change in every pass.
_OF_ENGINES = (
    *("ds_", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn", "_external_params"),
    *("_parameters", "_original_parameters", "__composable"),
)
_OF_TORCH = frozenset(vars(nn.Module())) - {"training"}
_HOOKS_AND_LAYERS = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_modules")
_MAX_DEPTH, _MAX_SEARCHED_ITEMS, _MAX_OPENED_ITEMS, _MAX_COPIED_VALUES = 4, 256, 10_000, 2**26
_ON_CPU = "on_cpu"


class Holders(dict[str, Any]):
    """By dotted name: the root, its modules, the user's objects, and libraries' plain ones."""

    def __init__(self, root: Any, prefix: str = "") -> None:
        super().__init__()
        self.opaque: list[str] = []
        """The objects that may have state which cannot be seen, as an iterator has."""
        self._seen = set[int]()
        self._functions: list[tuple[str, FunctionType]] = []
        if hasattr(root, "__dict__") and not isinstance(root, torch.jit.ScriptModule):
            self._add(prefix, root, 0)
        for name, function in self._functions:  # Last, so that objects keep their plain names.
            self[name] = variables = ClosureVariables(function)
            self._search(name, (v for v in variables.items() if not isinstance(v[1], nn.Module)), 2)

    def _add(self, name: str, holder: Any, depth: int) -> None:
        self._seen.add(id(holder))
        self[name] = holder
        if isinstance(holder, nn.Module):
            self._search(name, (attributes_of(holder) | holder._modules).items(), 1)
        else:
            self._search(name, attributes_of(holder).items(), depth + 1)

    def _search(self, owner: str, items: Iterable[tuple[Any, Any]], depth: int) -> None:
        for key, value in items:
            if id(value) in self._seen or (_is_leaf(value) and not _is_users_closure(value)):
                continue
            name, kind = f"{owner}.{key}".lstrip("."), type(value)
            if kind is FunctionType:
                self._seen.add(id(value))
                self._functions.append((name, value))
            elif issubclass(kind, nn.Module):
                if not issubclass(kind, torch.jit.ScriptModule):  # Its state is kept in C++.
                    self._add(name, value, depth)
            elif depth > _MAX_DEPTH:
                self.opaque += [] if _is_plain(value, 0, opens_objects=False) else [name]
            elif kind.__dictoffset__ and is_users_module(kind.__module__):
                self._add(name, value, depth)
            elif issubclass(kind, _CONTAINERS):
                inside = value.items() if isinstance(value, dict) else enumerate(value)
                below = depth if len(value) <= _MAX_SEARCHED_ITEMS else _MAX_DEPTH
                self._search(name, itertools.islice(inside, _MAX_SEARCHED_ITEMS), below + 1)
            elif not issubclass(kind, _STATELESS) and not kind.__module__.startswith("anyrank."):
                if _is_plain(value, 0):
                    self._add(name, value, depth)
                else:
                    self.opaque.append(name)


class ClosureVariables(MutableMapping[str, Any]):
    """Shows the variables that a function closes over as an object's attributes."""

    __slots__ = ("_cells",)

    def __init__(self, function: FunctionType) -> None:
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        self._cells = dict(zip(names, cells, strict=True))

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return self

    def __iter__(self) -> Iterator[str]:
        return (name for name, cell in self._cells.items() if cell != CellType())  # Not empty.

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        if self._cells[name] == CellType():
            raise KeyError(name)
        return self._cells[name].cell_contents

    def __setitem__(self, name: str, value: Any) -> None:
        self._cells[name].cell_contents = value

    def __delitem__(self, name: str) -> None:
        del self._cells[name].cell_contents


def _is_users_closure(value: Any) -> bool:
    is_closure = type(value) is FunctionType and value.__closure__ is not None
    return is_closure and is_users_module(value.__module__ or "")


def _is_leaf(value: Any) -> bool:
    kind = type(value)  # isinstance would ask the value, and some of torch's then warn.
    return kind in _ATOMS or issubclass(kind, (*_LEAVES, type(math))) or inspect.isroutine(value)


def _is_plain(value: Any, depth: int, opens_objects: bool = True) -> bool:
    """Whether it is all data. With a file or a lock inside, its numbers belong to its process."""
    if _is_leaf(value) or isinstance(value, nn.Module):
        return True
    kind = type(value)
    is_pythons = kind.__new__ is object.__new__ or kind.__name__ == "SimpleNamespace"
    if opens_objects and is_pythons and kind.__dictoffset__:
        value = vars(value)
    if depth > _MAX_DEPTH or not isinstance(value, _CONTAINERS):
        return False
    items = itertools.islice(
        value.values() if isinstance(value, dict) else value, _MAX_SEARCHED_ITEMS
    )
    return all(_is_plain(item, depth + 1, opens_objects) for item in items)


def users_scopes() -> list[Any]:
    """The user's modules and their classes, where a loss may keep a counter."""
    modules = {name: sys.modules[name] for name in users_modules()}
    members = [value for name in modules for value in list(module_attributes(name).values())]
    classes = [kind for kind in members if issubclass(type(kind), type)]
    return [*modules.values(), *(kind for kind in classes if kind.__module__ in modules)]


def attributes_of(holder: Any, with_torchs: bool = False) -> dict[str, Any]:
    """What its code has assigned, and a module's mode. torch's are buffers, hooks and layers."""
    ignored = _OF_TORCH if isinstance(holder, nn.Module) and not with_torchs else ()
    return {
        k: v for k, v in vars(holder).items() if k not in ignored and not k.startswith(_OF_ENGINES)
    }


def held_tensors(holders: dict[str, Any]) -> dict[Place, list[Tensor]]:
    """Those in each attribute, without parameters. It looks into objects that are no holders."""
    known, found = set(map(id, holders.values())), {}
    for name, holder in holders.items():
        for key, value in attributes_of(holder).items():
            is_new_object = hasattr(value, "__dict__") and id(value) not in known
            inside = vars(value) if is_new_object and not callable(value) else None
            inside = dict(ClosureVariables(value)) if _is_users_closure(value) else inside
            if held := [t for t in tensors_inside([value, inside]) if type(t) is not nn.Parameter]:
                found[name, key] = held
    return found


def tensors_inside(value: Any) -> Iterator[Tensor]:
    """Unlike `tensors_in`, it copies and reads nothing else, so it is safe on any attribute."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_inside(item)


def stored_buffers(holders: dict[str, Any]) -> dict[Place, Tensor]:
    """The dense ones that are in their modules' state dicts."""
    return {
        (name, key): buffer
        for name, holder in holders.items()
        for key, buffer in getattr(holder, "_buffers", {}).items()
        if is_stored_buffer(holder, key) and is_dense(buffer)
    }


def is_stored_buffer(holder: Any, name: str) -> bool:
    """Whether it is in a module's state dict."""
    is_buffer = isinstance(holder, nn.Module) and name in holder._buffers
    return is_buffer and name not in holder._non_persistent_buffers_set


def assign(holder: Any, key: str, value: Any) -> None:
    """Past any `__setattr__`, which may refuse or convert."""
    (holder._buffers if key in getattr(holder, "_buffers", ()) else vars(holder))[key] = value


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
            has_content = depth == 0 or not isinstance(value, nn.Parameter)
            if has_content and (is_dense(value) or is_sparse(value)) and not value.is_inference():
                self._alias, parts = value.data, dense_parts(value)
                is_copied = copies and (depth == 0 or parts[-1].numel() <= _MAX_COPIED_VALUES)
                self.content = value.detach().clone() if is_copied else tuple(map(checksum, parts))
        elif isinstance(value, np.ndarray):
            self.content = value.copy() if value.size <= _MAX_COPIED_VALUES else None
        elif isinstance(value, _CONTAINERS):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            depth = depth + 1 if len(value) <= _MAX_OPENED_ITEMS else _MAX_DEPTH + 1
            is_opened = depth <= _MAX_DEPTH
            self.content = {k: Kept(v, copies, depth) if is_opened else v for k, v in items}
        elif is_private_generator(value):
            self.content = [HeldGenerator(value).state()]

    def restore(self) -> Any:
        """Undo the changes inside the value, and return it."""
        value, content = self.value, self.content
        if isinstance(content, Tensor) and is_sparse(content):
            value.resize_as_sparse_(content).copy_(content)
        elif isinstance(content, Tensor):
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
                _refill(value, items if isinstance(value, dict) else items.values())
        return value

    def equals(self, other: "Kept", is_exact: bool = True) -> bool:
        ours, theirs = self.content, other.content
        if type(ours) is not type(theirs):
            return False
        if isinstance(ours, Tensor):
            return ours.device == theirs.device and not differs(ours, theirs, is_exact)
        if isinstance(ours, tuple):
            is_same_shape = self._alias.shape == other._alias.shape
            return is_same_shape and [*map(int, ours)] == [*map(int, theirs)]
        if isinstance(ours, np.ndarray):
            return ours.shape == theirs.shape and ours.tobytes() == theirs.tobytes()
        if isinstance(ours, dict):
            return ours.keys() == theirs.keys() and all(
                item.equals(theirs[key], is_exact)
                if type(item) is type(theirs[key]) is Kept
                else item is theirs[key]
                for key, item in ours.items()
            )
        first, second = self.value, other.value
        if ours is not None:
            return bool(ours == theirs)
        if type(first) is type(second) is float and not is_exact:
            return math.isclose(first, second, rel_tol=ROUNDING["rtol"])
        is_plain = type(first) is type(second) and isinstance(first, (*_ATOMS, np.generic))
        return first is second or (is_plain and bool(first == second))


def differs(first: Tensor | None, second: Tensor, is_exact: bool = False) -> Any:
    """On the device, so that nothing waits for it."""
    if first is None or (first.shape, first.dtype) != (second.shape, second.dtype):
        return True
    if is_sparse(first) or is_sparse(second):
        pairs = zip(dense_parts(first), dense_parts(second), strict=False)
        return first.layout != second.layout or any(differs(*pair, is_exact) for pair in pairs)
    if first.is_cpu and torch.equal(first, second):
        return False
    limits = {**ROUNDING, "rtol": 0, "atol": 0} if is_exact else ROUNDING
    return ~torch.isclose(first.detach(), second.detach(), **limits).all()


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


class StateSnapshot:
    """The holders' attributes, buffers, modes and hooks, and the values of some parameters."""

    def __init__(
        self,
        holders: dict[str, Any],
        parameters: dict[str, Tensor] | None = None,
        scopes: Iterable[Any] = (),
    ) -> None:
        """Of the `scopes`, which are Python's modules and classes, it keeps the numbers."""
        self._numbers = [
            (scope, key, value)
            for scope in scopes
            for key, value in list(vars(scope).items())
            if type(value) in (int, float)
        ]
        self.parameters = {name: Kept(tensor) for name, tensor in (parameters or {}).items()}
        self.values: dict[Place, Kept] = {}
        """The attributes and buffers."""
        self._namespaces, self._state_dicts = [], []
        for name, holder in holders.items():
            kept = {key: Kept(value, depth=1) for key, value in attributes_of(holder, True).items()}
            self._namespaces.append((holder, kept))
            self.values |= {(name, key): kept[key] for key in attributes_of(holder)}
            if isinstance(holder, nn.Module):
                self.values |= {(name, key): item for key, item in kept["_buffers"].content.items()}
            if has_extra_state(holder):
                self._state_dicts.append((holder.set_extra_state, _copy(holder.get_extra_state())))
            if defines_state_dict(holder):
                self._state_dicts.append((holder.load_state_dict, _copy(holder.state_dict())))

    def restore(self) -> None:
        for scope, key, value in self._numbers:
            if vars(scope).get(key) is not value:
                setattr(scope, key, value)
        for holder, kept in self._namespaces:
            _put_back(holder, kept, kept.keys())
        self.load_state_dicts()
        for holder, kept in self._namespaces if self._state_dicts else ():
            # Loading may have had side effects, but only it can rewind the likes of an iterator.
            _put_back(holder, kept, [key for key, item in kept.items() if _is_plain(item.value, 0)])
        for parameter in self.parameters.values():
            parameter.restore()

    def load_state_dicts(self) -> None:
        """Of those holders that say themselves what their state is."""
        for load, state in self._state_dicts:
            load(_copy(state))

    def differences(self, other: "StateSnapshot", is_exact: bool = True) -> list[Place]:
        """Of attributes and buffers. One that either lacks counts as None."""
        nothing = Kept(None)
        return [
            key
            for key in self.values | other.values
            if not self.values.get(key, nothing).equals(other.values.get(key, nothing), is_exact)
        ]

    def different_parameters(self, other: "StateSnapshot", is_exact: bool = True) -> list[str]:
        pairs = ((name, kept, other.parameters[name]) for name, kept in self.parameters.items())
        return [name for name, ours, theirs in pairs if not ours.equals(theirs, is_exact)]


def _put_back(holder: Any, kept: dict[str, Kept], keys: Iterable[str]) -> None:
    """Restore those attributes, and delete the ones that are new."""
    namespace = vars(holder)
    for key in namespace.keys() - kept.keys():
        if not key.startswith(_OF_ENGINES):
            del namespace[key]
    namespace.update((key, kept[key].restore()) for key in keys)


def has_extra_state(holder: Any) -> bool:
    is_module = isinstance(holder, nn.Module)
    return is_module and type(holder).get_extra_state is not nn.Module.get_extra_state


def defines_state_dict(holder: Any) -> bool:
    method = getattr(type(holder), "state_dict", nn.Module.state_dict)
    return isinstance(holder, Task) and method is not nn.Module.state_dict


def _copy(state: Any) -> Any:
    return copy.deepcopy(map_tensors(Tensor.detach, state))


def smallest(parameters: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """As many as can be copied in a moment. Those that a forward pass sets are mostly small."""
    chosen, room = {}, _MAX_COPIED_VALUES
    for name, parameter in sorted(parameters, key=lambda named: named[1].numel()):
        if is_dense(parameter) and (room := room - parameter.numel()) >= 0:
            chosen[name] = parameter
    return chosen


class Omissions(NamedTuple):
    """The changes that a checkpoint leaves out."""

    unsaved: list[Place]
    """Those that cannot be saved."""
    stale_flags: list[Place]
    """Flags which say that a cache is there or hooks are set. They would be false on resuming."""
    possible_flags: set[str]


class StateTree:
    """Its state dict has an entry HOLDER/NAME for each value that has changed and can be saved."""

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
        self._since_start, self._ignored = since_start, ignored
        initial = self._values(holders) if since_start else {}
        self._initial = {place: Kept(value, copies=False) for place, value in initial.items()}
        self._before_training: dict[Place, Kept] = {}
        self._may_have_flags = of_model and since_start
        self.misjudged = set[str]()
        """The attributes for which the guess, stale flag or not, has proved wrong."""

    def _values(self, holders: dict[str, Any]) -> dict[Place, Any]:
        found = {}
        for name, holder in holders.items():
            values = attributes_of(holder)
            if isinstance(holder, nn.Module):
                values |= {key: vars(holder)[key] for key in _HOOKS_AND_LAYERS}
                for key, tensor in holder._buffers.items():
                    if not (self._of_model and is_stored_buffer(holder, key)):
                        values[key] = tensor
                for key, tensor in holder._parameters.items():
                    if not self._of_model and is_dense(tensor):
                        values[key] = tensor
                    stem, _, suffix = key.rpartition("_")
                    if suffix in ("orig", "v") and isinstance(values.get(stem), Tensor):
                        del values[stem]  # Pruning, spectral_norm and weight_norm compute it anew.
            elif type(holder).__module__.startswith("transformers."):
                values.pop("problem_type", None)  # Any attempt's first pass tells it by the labels.
            for key, value in values.items():
                is_trained = isinstance(value, nn.Parameter) and value.requires_grad
                if not is_trained and key not in self._ignored:
                    found[name, key] = value
        return found

    def _present(self) -> dict[str, Any]:
        """An attribute may have been given a new object of the same class since."""
        now = Holders(self._holders.get("")) if self._since_start else {}
        alike = (name for name, was in self._holders.items() if type(now.get(name)) is type(was))
        return self._holders | {name: now[name] for name in alike}

    def _changes(self) -> tuple[dict[Place, Any], dict[Place, Any]]:
        """Those that can be saved, and those that cannot."""
        holders, saved, lost = self._present(), {}, {}
        for place, value in self._values(holders).items():
            if place in self._initial:
                # `set_extra_state` gets its tensors on the CPU, so this is how they come back.
                is_moved = has_extra_state(holders[place[0]]) and places_off_cpu(value)
                if not is_moved and self._initial[place].equals(Kept(value, copies=False)):
                    continue
            elif isinstance(value, nn.Parameter):
                continue
            plain = HeldGenerator(value).state() if is_private_generator(value) else value
            if place[1] not in _HOOKS_AND_LAYERS and _can_save(plain):
                saved[place] = plain
            elif holders.get(".".join(place).lstrip("."), self) is not value:
                lost[place] = value
        return saved, lost

    def begin_training(self) -> None:
        """What callbacks have set up until now, they set up again in a resumed run."""
        self._before_training = {p: Kept(v, copies=False) for p, v in self._changes()[1].items()}
        self._may_have_flags = True

    def sorted_changes(self) -> tuple[dict[Place, Any], Omissions]:
        """Those that can be saved, and what a checkpoint leaves out."""
        saved, unsaved = self._changes()
        before = self._before_training
        lost = [
            place
            for place, value in unsaved.items()
            if place not in before or not before[place].equals(Kept(value, copies=False))
        ]
        incomplete, omissions = {name for name, _ in lost}, Omissions(lost, [], set())
        for (name, key), value in saved.items() if lost and self._may_have_flags else ():
            is_flag, kind = type(value) is bool, type(self._holders[name])
            if key == "training" or not (is_flag or name in incomplete):
                continue
            omissions.possible_flags.add(key)
            is_new = (name, key) not in self._initial and not hasattr(kind, key)
            if (is_flag and (is_new or name in incomplete)) != (key in self.misjudged):
                omissions.stale_flags.append((name, key))
        return saved, omissions

    def forget(self, places: list[Place]) -> None:
        """Give them the values that a resumed run would start with."""
        holders = self._present()
        for name, key in places:
            if kept := self._before_training.get((name, key), self._initial.get((name, key))):
                assign(holders[name], key, kept.restore())
            else:
                vars(holders[name]).pop(key, None)

    def state_dict(self) -> dict[str, Any]:
        saved, omissions = self.sorted_changes()
        state = {"/".join(p): value for p, value in saved.items() if p not in omissions.stale_flags}
        if self._device.type != "cpu" and state:
            state[_ON_CPU] = [k for k, v in state.items() if any(t.is_cpu for t in tensors_in(v))]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Entries of holders that the code has since lost are passed over."""
        holders = self._present()
        present = self._values(holders)
        for entry, value in state.items():
            name, _, key = entry.rpartition("/")
            if "/" not in entry or name not in holders or key.startswith("__"):
                continue
            if (name, key) not in present and key in vars(holders[name]):
                continue  # It follows from parameters.
            if _is_view_of_a_parameter(present.get((name, key)), holders[name]):
                continue
            device = "cpu" if entry in state.get(_ON_CPU, ()) else self._device
            value = map_tensors(partial(Tensor.to, device=device, copy=True), value)
            # Buffers and parameters go wherever their module goes.
            may_move = _ON_CPU in state and key in vars(holders[name])
            if not _overwrite(present.get((name, key)), value, may_move):
                assign(holders[name], key, value)


def _can_save(value: Any) -> bool:
    tensors: list[Tensor] = []
    try:
        encode(value, "", tensors.append)
    except UserError:
        return False
    holds_weights = any(isinstance(t, nn.Parameter) and t is not value for t in tensors)
    return not holds_weights and all(map(is_dense, tensors))


def _is_view_of_a_parameter(value: Any, holder: Any) -> bool:
    """As a weight that each pass computes is, until the first. The parameter itself is loaded."""
    parameters = holder.parameters() if isinstance(holder, nn.Module) else ()
    if type(value) is not Tensor or not is_dense(value):
        return False
    return any(is_dense(p) and p.device == value.device and p.is_set_to(value) for p in parameters)


def _overwrite(present: Any, value: Any, may_move: bool) -> bool:
    """In place where it can, since other objects may share the present value."""
    if is_private_generator(present):
        HeldGenerator(present).set_state(value)
    elif is_dense(present) and is_dense(value):
        is_alike = (present.shape, present.dtype) == (value.shape, value.dtype)
        if may_move and present.device != value.device:
            present.data = value
        elif is_alike and present.is_contiguous():
            present.data.copy_(value)
        else:
            present.data = value.to(present.device)
    elif isinstance(present, dict | list | deque) and isinstance(value, dict | list | deque):
        _refill(present, value)
    else:
        return False
    return True
