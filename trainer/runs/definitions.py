"""Checksums of what a script or a notebook defines, which no file can tell. Imports no torch.

They follow what the code does. Running a cell again, moving it, or editing its comments or
docstrings changes none.
"""

import dataclasses
import dis
import hashlib
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from ...general_util import json_sha256
from ...general_util.user_code import is_users_module, module_attributes

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, PurePath, Enum)
_WRAPPED: dict[type, tuple[str, ...]] = {
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    MethodType: ("__func__", "__self__"),
}
_MAX_DEPTH = 200


class Definitions:
    """Those that the targets name in `__main__`, the passed `objects`, and all that these use."""

    def __init__(self, targets: list[str], objects: Mapping[str, Any]) -> None:
        self.checksums: dict[str, str] = {}
        self.modules: set[str] = set()
        """The modules that they use."""
        self._scope, self._named = module_attributes("__main__"), dict[str, Any]()
        for name in (target.split(".")[1] for target in targets if target.startswith("__main__.")):
            self._add_global(name)
        for key, value in objects.items():
            if key.startswith("data.") and isinstance(state := _state_of(value), dict):
                # One at a time, so that a cache that the run fills does not unpin the others.
                self._named |= {f"{key}'s {name}": state[name] for name in state}
                self._add_part(key, f"class {type(value).__qualname__}", type(value))
            else:
                self._named[key] = value
        while waiting := [name for name in self._named if name not in self.checksums]:
            for name in waiting:
                # Holding each value keeps its id from being given to another.
                self._read: dict[int, tuple[str, Any]] = {}
                self.checksums[name] = self._checksum(self._named[name], name)
        code = {n for n, v in self._named.items() if inspect.isclass(v) or inspect.isroutine(v)}
        self.values = self._named.keys() - code
        """The names of those that are no code, and so may be state that a run changes."""
        self.ids = set(map(id, self._named.values()))
        self._read = {}

    def _add_global(self, name: str) -> None:
        if name in self._scope:
            self._named[f"__main__.{name}"] = self._scope[name]

    def _add_part(self, name: str, part: str, value: Any) -> None:
        """Something that a definition holds. Several under one label are numbered."""
        label, number = f"{name}'s {part}", 1
        if f"'s {part}" not in name:  # An inner function may call itself.
            while self._named.setdefault(label, value) is not value:
                label = f"{name}'s {part} ({(number := number + 1)})"

    def _checksum(self, value: Any, name: str, depth: int = 0) -> str:
        """Equal for equal values, in any process. What is shared or circular is read once."""
        if isinstance(value, _PLAIN):
            return repr(value) if depth else json_sha256(repr(value))
        if id(value) not in self._read:
            self._read[id(value)] = "...", value
            parts = self._parts(value, name) if depth < _MAX_DEPTH else ()
            found = [self._checksum(part, name, depth + 1) for part in parts]
            is_set = isinstance(value, set | frozenset)
            self._read[id(value)] = json_sha256(sorted(found) if is_set else found), value
        return self._read[id(value)][0]

    def _parts(self, value: Any, name: str) -> Iterable[Any]:
        match value:
            case ModuleType():
                self.modules.add(value.__name__)
                return [value.__name__]
            case type():
                return self._of_class(value)
            case FunctionType():
                return self._of_function(value, name)
            case CodeType():
                return self._of_code(value)
            case list() | tuple() | set() | frozenset() | dict():
                return value.items() if isinstance(value, dict) else value
        if names := next((_WRAPPED[kind] for kind in _WRAPPED if isinstance(value, kind)), None):
            return [getattr(value, attribute) for attribute in names]
        if inspect.isroutine(value):  # Built in, or a wrapper such as staticmethod.
            return getattr(value, "__name__", None), getattr(value, "__wrapped__", None)
        if _has_no_file(kind := type(value)):  # It counts even if the object does not.
            self._add_part(name, f"class {kind.__qualname__}", kind)
        self.modules.add(kind.__module__)
        return kind.__module__, kind.__qualname__, _state_of(value)

    def _of_class(self, kind: type) -> Iterator[Any]:
        self.modules.add(kind.__module__)
        yield kind.__module__, kind.__qualname__
        if _has_no_file(kind):
            yield kind.__bases__
            for key, member in sorted(vars(kind).items()):
                if inspect.isroutine(member) or inspect.isdatadescriptor(member):
                    yield key, member
                elif not key.startswith(("__", "_abc_")):
                    self._named.setdefault(f"{kind.__module__}.{kind.__qualname__}.{key}", member)
                    yield key

    def _of_function(self, function: Any, name: str) -> Iterator[Any]:
        self.modules.add(str(function.__module__))
        yield function.__code__.co_name, getattr(function, "__wrapped__", None)
        is_main = function.__globals__ is self._scope
        yield function.__code__ if is_main else function.__module__
        is_users = is_users_module(str(function.__globals__.get("__name__")))
        if not (is_main or (is_users and "<" in function.__code__.co_qualname)):
            return
        if not is_main:  # Its file has the text, but may have several of one name.
            code = function.__code__.co_code, function.__code__.co_names
            self._add_part(name, f"code of {function.__qualname__}", code)
        held = {"defaults": (function.__defaults__, function.__kwdefaults__)}
        cells = function.__closure__ or ()
        for key, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):  # It is not set yet.
                held |= {} if key == "__class__" else {key: cell.cell_contents}
        for key, value in held.items():
            self._add_part(name, f"{key} in {function.__qualname__}", value)

    def _of_code(self, code: CodeType) -> Iterator[Any]:
        yield code.co_argcount, code.co_varnames
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._add_global(step.argval)
            elif step.opname == "IMPORT_NAME":
                self.modules.add(step.argval)
            if step.opname != "NOP":
                is_constant = step.opcode in dis.hasconst and step.arg is not None
                yield step.opname, code.co_consts[step.arg or 0] if is_constant else step.argval


def _has_no_file(kind: type) -> bool:
    """Whether no file's checksum covers the class, as for one that a function has made."""
    is_local = "<" in kind.__qualname__ and is_users_module(str(kind.__module__))
    return kind.__module__ == "__main__" or is_local


def _state_of(value: Any) -> Any:
    """A library's object counts as it prints itself, since it may hold a time or an address."""
    torch, numpy, pandas = map(sys.modules.get, ("torch", "numpy", "pandas"))
    if torch and isinstance(value, torch.Tensor):
        with suppress(RuntimeError, TypeError, ValueError):  # It is sparse, or has no values.
            flat = value.detach().cpu().contiguous().reshape(-1)
            return str(value.dtype), value.shape, flat.view(torch.uint8).numpy()
    elif numpy and isinstance(value, numpy.ndarray | numpy.generic):
        if isinstance(value, numpy.memmap):  # It may be larger than memory.
            return value.filename, value.shape
        if value.dtype.hasobject:
            return value.tolist()
        content = hashlib.sha256(numpy.ascontiguousarray(value).reshape(-1).view(numpy.uint8))
        return str(value.dtype), value.shape, content.hexdigest()
    elif pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        return [(name, column.to_numpy()) for name, column in pandas.DataFrame(value).items()]
    kinds: tuple[type, ...] = (SimpleNamespace, Namespace)
    kinds += (torch.nn.Module, torch.utils.data.Dataset) if torch else ()
    is_users = is_users_module(type(value).__module__)
    if is_users or isinstance(value, kinds) or dataclasses.is_dataclass(value):
        state = {key: getattr(value, key, None) for key in getattr(value, "__slots__", ())}
        state |= getattr(value, "__dict__", {})
        # Hooks are filed under numbers that differ from one module to the next.
        return {key: state[key] for key in state if "_hooks" not in key and key != "training"}
    with suppress(Exception):
        return re.sub(r"0x[0-9a-f]+", "", repr(value))
    return None
