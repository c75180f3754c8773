"""Which of the user's modules a run imports, and their checksums. Imports none of them."""

import ast
import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from ...general_util.files import file_sha256
from ...general_util.user_code import is_users_module, loaded_file, loaded_source, note_sources
from ..config.schema import Node
from .definitions import Definitions

Modules = dict[str, str]
"""From a module's file to its SHA-256.

The file is named from the import path or the working directory that holds it, so that a project
may move. Any other has its whole path.
"""
Finder = Callable[[str], Path | None]
"""From a module's name to its source, if it is one of the user's."""

_IMPORTS_BY_NAME = {"import_module", "__import__", "instantiate", "get_class", "get_method"}
_imported_by_caller: set[str] = set()


def note_callers_modules() -> None:
    """What a script has imported before it trains is the run's only if the config leads there."""
    _imported_by_caller.update(sys.modules)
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


def file_in(folders: Iterable[str | Path], name: str) -> Path | None:
    """The source that importing `name` would find first."""
    stem = name.replace(".", "/")
    paths = (Path(f, file) for f in folders for file in (f"{stem}/__init__.py", f"{stem}.py"))
    is_name = all(part and "/" not in part for part in name.split("."))
    return next(filter(os.path.isfile, paths), None) if is_name else None


def _users_source(name: str) -> Path | None:
    """The user's file that this process has, or would have, for a module."""
    if name in sys.modules:
        return (loaded_file(name) or (None, None))[1]
    path = file_in(map(os.path.abspath, sys.path), name)
    return path if path and is_users_module(name, path) else None


def reachable(
    config: Node, find: Finder = _users_source, others: Iterable[str] = ()
) -> tuple[dict[str, Path], bool]:
    """The modules that the config names, `others`, and all that their import statements lead to.

    Also whether any of them imports by a name that it computes.
    """
    waiting = [*code_named(config), *others]
    found, seen, has_dynamic_imports = {}, {""}, False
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
                has_dynamic_imports |= by_name
    return found, has_dynamic_imports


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


def _file_name(name: str, file: Path) -> str:
    return name.replace(".", "/") + ("/__init__.py" if file.name == "__init__.py" else ".py")


def checksums(files: dict[str, Path]) -> Modules:
    """Of modules that were found by their names."""
    found = {}
    for name, path in files.items():
        with suppress(OSError):
            found[_file_name(name, path)] = file_sha256(path)
    return found


def current_checksums(then: Modules, folders: Sequence[str], counts_loaded: bool = True) -> Modules:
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
            found[file] = hashlib.sha256(source).hexdigest()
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
        if doubtful := loaded.keys() & (_imported_by_caller | others):
            reached, has_dynamic_imports = reachable(self._config, others=self.definitions.modules)
            others = (others if has_dynamic_imports else doubtful) - reached.keys()
        for name in loaded.keys() - others:
            if (source := loaded_source(name)) is not None:
                self._found[self._key(name, loaded[name][0])] = hashlib.sha256(source).hexdigest()
                self.sources[loaded[name][0].resolve()] = source
        return dict(sorted(self._found.items()))

    def _key(self, name: str, file: Path) -> str:
        key = _file_name(name, file)
        if any(Path(folder, key) == file for folder in self._folders):
            return key
        return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
