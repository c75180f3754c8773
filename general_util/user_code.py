"""The one test of whether code is the user's, or else Python's, a library's or anyrank's."""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import Any

_SHIPPED_MODELS = "batch_norm convnet layers linear mlp net pyramidnet resnet whitened_net"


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


@cache  # Each start asks several times, of thousands of modules.
def is_installed(path: str) -> bool:
    """Whether a file or a folder belongs to Python or to an installed package."""
    path = os.path.join(path, "")
    return (
        path.startswith(_python_folders()) or "/site-packages/" in path or "/dist-packages/" in path
    )


def module_attributes(name: str) -> dict[str, Any]:
    """Of an imported module. An ordinary look at them would load a lazy one."""
    try:
        return object.__getattribute__(sys.modules.get(name), "__dict__")
    except AttributeError:
        return {}


@cache
def _python_folders() -> tuple[str, ...]:
    kinds = ("stdlib", "platstdlib", "purelib", "platlib", "scripts")
    folders = [*map(sysconfig.get_path, kinds), os.path.join(sys.base_prefix, "lib")]
    return tuple({os.path.join(f, "") for f in (*folders, *map(os.path.realpath, folders))})
