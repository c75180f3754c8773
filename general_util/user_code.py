"""The one test of whether code is the user's, or else Python's, a library's or anyrank's.

It also keeps the text of the user's modules as they were imported.
"""

import os
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

_SHIPPED_MODELS = "batch_norm convnet linear mlp net pyramidnet resnet tabular whitened_net"
_PYTHON = [*map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib", "scripts"))]
_PYTHON.append(os.path.join(sys.base_prefix, "lib"))
_PYTHON_FOLDERS = tuple({os.path.join(f, "") for f in (*_PYTHON, *map(os.path.realpath, _PYTHON))})
_of_libraries: dict[str, object] = {}
_first_seen: dict[str, tuple[object, bytes]] = {}


def is_users_module(name: str, file: str | Path | None = None) -> bool:
    """`file` is for a module that is not imported yet. A script or a notebook is the user's.

    So is a file that was added to anyrank's models/, and all of that folder in a checkout that one
    works in, where the built-in models are there to be edited.
    """
    file = file or module_attributes(name).get("__file__")
    if not isinstance(file, str | Path):
        return name == "__main__"
    match name.split("."):
        case ["anyrank", "models", *inside]:
            is_added = bool(inside) and inside[0] not in _SHIPPED_MODELS.split()
            return is_added or Path(file).parents[1] == Path.cwd()
        case ["anyrank", *_]:
            return False
    return (os.path.isabs(file) or name == "__main__") and not is_installed(str(file))


def users_modules() -> list[str]:
    """The names of the loaded ones. Each start asks several times, among thousands."""
    names = []
    for name, module in list(sys.modules.items()):
        if _of_libraries.get(name) is not module:
            if is_users_module(name):
                names.append(name)
            elif not name.startswith("anyrank.models") and module_attributes(name).get("__spec__"):
                _of_libraries[name] = module
    return names


@cache
def is_installed(path: str) -> bool:
    """Whether a file or a folder belongs to Python or to an installed package."""
    path = os.path.join(path, "")
    is_package = "/site-packages/" in path or "/dist-packages/" in path
    return is_package or path.startswith(_PYTHON_FOLDERS)


def module_attributes(name: str) -> dict[str, Any]:
    """Of an imported module. An ordinary look at them would load a lazy one."""
    try:
        return object.__getattribute__(sys.modules.get(name), "__dict__")
    except AttributeError:
        return {}


def loaded_file(name: str) -> tuple[Path, Path] | None:
    """Where a user's loaded module lies, and the file that it was read from: maybe a copy."""
    attributes = module_attributes(name)
    file = attributes.get("__file__")
    if isinstance(file, str) and file.endswith(".py") and is_users_module(name, file):
        return Path(file), Path(getattr(attributes.get("__loader__"), "path", file))
    return None


def users_file(name: str) -> tuple[Path, Path] | None:
    """As `loaded_file`, but also for a module that is not imported yet."""
    if name in sys.modules:
        return loaded_file(name)
    path = file_in(map(os.path.abspath, sys.path), name)
    return (path, path) if path and is_users_module(name, path) else None


def file_in(folders: Iterable[str | Path], name: str) -> Path | None:
    """The source that importing `name` from these folders would find first."""
    stem = name.replace(".", "/")
    paths = (Path(f, file) for f in folders for file in (f"{stem}/__init__.py", f"{stem}.py"))
    is_name = all(part and "/" not in part for part in name.split("."))
    return next(filter(os.path.isfile, paths), None) if is_name else None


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
    for name in users_modules():
        loaded_source(name)
