"""Which of the user's modules a run imports, and their checksums. Imports none of them."""

import ast
import dataclasses
import dis
import hashlib
import inspect
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, partial
from importlib.util import resolve_name
from pathlib import Path, PurePath
from types import CodeType, SimpleNamespace
from typing import Any

from ...general_util.files import file_sha256, json_sha256
from ...general_util.user_code import is_users_module, module_attributes
from ..config.schema import Node

# Checksums of what a script or a notebook defines, which no file can tell. Imports no torch.
#
# They follow what the code does. Running a cell again, moving it, or editing its comments or
# docstrings changes none.


_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, PurePath, Enum)
_MAX_DEPTH = 200


class Definitions:
    """Those that the targets name in `__main__`, and all that these use there."""

    def __init__(self, targets: list[str]) -> None:
        self.checksums: dict[str, str] = {}
        self.values: set[str] = set()
        """The names of those that are no code, and so may be state that a run changes."""
        self.modules: set[str] = set()
        """The modules that they use."""
        self._waiting: list[tuple[str, Any]] = []
        self._namesakes: dict[str, dict[int, int]] = {}
        self._scope = module_attributes("__main__")
        for target in targets:
            if target.startswith("__main__."):
                self._add_global(target.split(".")[1])
        for name, value in self._waiting:  # It grows meanwhile.
            # Holding each value keeps its id from being given to another.
            self._read: dict[int, tuple[str, Any]] = {}
            self.checksums[name] = self._checksum(value, name)
            if not (inspect.isclass(value) or inspect.isroutine(value)):
                self.values.add(name)
        self._read = {}

    def _add_global(self, name: str) -> None:
        if name in self._scope:
            self._add(f"__main__.{name}", self._scope[name])

    def _add(self, name: str, value: Any) -> None:
        if name not in self.checksums:
            self.checksums[name] = ""
            self._waiting.append((name, value))

    def _add_part(self, name: str, part: str, value: Any) -> None:
        if f"'s {part}" not in name:  # An inner function may call itself.
            known = self._namesakes.setdefault(label := f"{name}'s {part}", {})
            number = known.setdefault(id(value), len(known) + 1)
            self._add(label if number == 1 else f"{label} ({number})", value)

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

    def _parts(self, value: Any, name: str) -> Iterator[Any]:
        if inspect.ismodule(value):
            self.modules.add(value.__name__)
            yield value.__name__
        elif inspect.isclass(value):
            yield from self._of_class(value)
        elif inspect.isfunction(value):
            yield from self._of_function(value, name)
        elif isinstance(value, CodeType):
            yield from self._of_code(value)
        elif isinstance(value, list | tuple | set | frozenset | dict):
            yield from value.items() if isinstance(value, dict) else value
        elif isinstance(value, partial):
            yield value.func, value.args, value.keywords
        elif isinstance(value, property):
            yield value.fget, value.fset
        elif isinstance(value, cached_property):
            yield value.func
        elif inspect.ismethod(value):
            yield value.__func__, value.__self__
        elif inspect.isroutine(value):  # Built in, or a wrapper such as staticmethod.
            yield getattr(value, "__name__", None), getattr(value, "__wrapped__", None)
        else:
            kind = type(value)
            if kind.__module__ == "__main__":  # It counts even if the object does not.
                self._add_part(name, f"class {kind.__qualname__}", kind)
            self.modules.add(kind.__module__)
            yield kind.__module__, kind.__qualname__, _state_of(value)

    def _of_class(self, kind: type) -> Iterator[Any]:
        self.modules.add(kind.__module__)
        yield kind.__module__, kind.__qualname__
        if kind.__module__ == "__main__":
            yield kind.__bases__
            for key, member in sorted(vars(kind).items()):
                if inspect.isroutine(member) or inspect.isdatadescriptor(member):
                    yield key, member
                elif not key.startswith(("__", "_abc_")):
                    self._add(f"__main__.{kind.__qualname__}.{key}", member)
                    yield key

    def _of_function(self, function: Any, name: str) -> Iterator[Any]:
        self.modules.add(str(function.__module__))
        yield function.__code__.co_name, getattr(function, "__wrapped__", None)
        if function.__globals__ is not self._scope:
            yield function.__module__
            return
        yield function.__code__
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


Modules = dict[str, str]
"""From a module's file to its SHA-256.

The file is named from the import path or the working directory that holds it, so that a project
may move. Any other has its whole path.
"""
Finder = Callable[[str], Path | None]
"""From a module's name to its source, if it is one of the user's."""

_IMPORTS_BY_NAME = {"import_module", "__import__", "instantiate", "get_class", "get_method"}
_of_caller: set[str] = set()
_first_seen: dict[str, tuple[object, bytes]] = {}


def note_callers_modules() -> None:
    """What a script has imported before it trains is the run's only if the config leads there."""
    _of_caller.update(sys.modules)
    note_sources()


def values_in(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every plain value with its dotted key, also inside lists. A `_target_` counts as plain."""
    if isinstance(value, dict | list) and not key.endswith("._target_"):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from values_in(item, f"{key}.{name}" if key else str(name))
    elif value is not None:
        yield key, value


def names_code(key: str) -> bool:
    return key.endswith("._target_") or key.partition(".")[0] == "imports"


def code_named(config: Node) -> list[str]:
    return [str(value) for key, value in values_in(config) if names_code(key)]


def definitions_of(config: Node) -> Definitions:
    return Definitions(code_named(config))


def loaded_file(name: str) -> tuple[Path, Path] | None:
    """Where a user's loaded module lies, and the file that it was read from: maybe a copy."""
    attributes = module_attributes(name)
    file = attributes.get("__file__")
    if isinstance(file, str) and file.endswith(".py") and is_users_module(name, file):
        return Path(file), Path(getattr(attributes.get("__loader__"), "path", file))
    return None


def loaded_source(name: str) -> bytes | None:
    """The text of a user's loaded module as it was first seen: its file may be edited since."""
    if not (loaded := loaded_file(name)):
        return None
    spec = module_attributes(name).get("__spec__")
    if name not in _first_seen or _first_seen[name][0] is not spec:  # Reloading makes a new one.
        try:
            _first_seen[name] = spec, loaded[1].read_bytes()
        except OSError:
            return None
    return _first_seen[name][1]


def note_sources() -> None:
    """For right after an import, since people edit on while their run is starting."""
    for name in list(sys.modules):
        loaded_source(name)


def sha256_of(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()


def file_in(folders: Iterable[str | Path], name: str) -> Path | None:
    """The source that importing `name` would find first."""
    stem = name.replace(".", "/")
    paths = (Path(f, file) for f in folders for file in (f"{stem}/__init__.py", f"{stem}.py"))
    is_name = all(part and "/" not in part for part in name.split("."))
    return next(filter(os.path.isfile, paths), None) if is_name else None


def own_source(name: str) -> Path | None:
    """The user's file that this process has, or would have, for a module."""
    if name in sys.modules:
        return (loaded_file(name) or (None, None))[1]
    path = file_in(map(os.path.abspath, sys.path), name)
    return path if path and is_users_module(name, path) else None


def reachable(
    config: Node, find: Finder = own_source, others: Iterable[str] = ()
) -> tuple[dict[str, Path], bool]:
    """The modules that the config names, `others`, and all that their import statements lead to.

    Also whether any of them imports by a name that it computes.
    """
    waiting = [*code_named(config), *others]
    found, seen, is_open_ended = {}, {""}, False
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        if path := find(name):
            found[name] = path
            with suppress(OSError, SyntaxError, ValueError, RecursionError):
                package = name if path.name == "__init__.py" else name.rpartition(".")[0]
                names, by_name = _imports_in(path.read_bytes(), package)
                waiting += names
                is_open_ended |= by_name
    return found, is_open_ended


@cache
def _imports_in(source: bytes, package: str) -> tuple[list[str], bool]:
    names, by_name = [], False
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call):
            by_name |= getattr(node.func, "attr", getattr(node.func, "id", "")) in _IMPORTS_BY_NAME
    return names, by_name


def _by_name(name: str, file: Path) -> str:
    return name.replace(".", "/") + ("/__init__.py" if file.name == "__init__.py" else ".py")


def checksums(files: dict[str, Path]) -> Modules:
    """Of modules that were found by their names."""
    found = {}
    for name, path in files.items():
        with suppress(OSError):
            found[_by_name(name, path)] = file_sha256(path)
    return found


def as_they_are(then: Modules, folders: Sequence[str], counts_loaded: bool = True) -> Modules:
    """The checksums that these modules have now. One that cannot be found is left out.

    A loaded module has changed if either its file or what was imported has.
    """
    found = {}
    for file, before in then.items():
        name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        loaded = loaded_file(name) if counts_loaded else None
        paths = [loaded[1]] if loaded else [Path(folder, file) for folder in folders]
        with suppress(OSError, StopIteration):
            found[file] = file_sha256(next(filter(os.path.isfile, paths)))
        if loaded and found.get(file) == before and (source := loaded_source(name)) is not None:
            found[file] = sha256_of(source)
    return found


class ImportedModules:
    """Follows what a job imports in this process."""

    def __init__(self, config: Node, import_paths: Sequence[str]) -> None:
        self._config, self._folders = config, list(import_paths)
        self._seen: set[str] = set()
        self._found: Modules = {}
        self.sources: dict[Path, bytes] = {}
        """The text that was imported, by its file's real path."""
        self.definitions = definitions_of(config)
        """Those of a script or a notebook, as they were before the job."""

    def unchanged_definitions(self) -> dict[str, str]:
        """A value that the job has changed, such as a list of losses, is its state and no input."""
        before, now = self.definitions, definitions_of(self._config).checksums
        return {
            name: checksum
            for name, checksum in before.checksums.items()
            if name not in before.values or now.get(name) == checksum
        }

    def so_far(self) -> Modules:
        if not self._seen and self._config["data"].get("num_workers"):
            # What the loader's workers import is not seen in this process.
            self._found = checksums(reachable({"data": self._config["data"]})[0])
        names = set(sys.modules) - self._seen
        self._seen |= names
        loaded = {name: files for name in names if (files := loaded_file(name))}
        others = loaded.keys() & {"__main__", "__mp_main__"}
        if doubtful := loaded.keys() & (_of_caller | others):
            reached, is_open_ended = reachable(self._config, others=self.definitions.modules)
            others = (others if is_open_ended else doubtful) - reached.keys()
        for name in loaded.keys() - others:
            if (source := loaded_source(name)) is not None:
                self._found[self._key(name, loaded[name][0])] = sha256_of(source)
                self.sources[loaded[name][0].resolve()] = source
        return dict(sorted(self._found.items()))

    def _key(self, name: str, file: Path) -> str:
        key = _by_name(name, file)
        if any(Path(folder, key) == file for folder in self._folders):
            return key
        return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
