"""The objects that may hold state of a model, a task or an optimizer, and their attributes."""

import os
import sys
import sysconfig
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import nn

Holders = dict[str, Any]
"""By dotted name."""

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# What FSDP and ZeRO 3 keep on a module, and change in every pass.
_ENGINES_OWN = (
    *("ds_", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn", "_external_params"),
    *("_parameters", "_original_parameters", "__composable"),
)
_MODULES_OWN = frozenset(vars(nn.Module())) - {"training"}
_MAX_ITEMS, _MAX_DEPTH = 256, 3


def holders_in(root: Any, prefix: str = "") -> Holders:
    """The root, all modules within it, and the objects of users' classes that those hold."""
    found: Holders = {}
    seen = set[int]()

    def visit(name: str, value: Any, depth: int) -> None:
        is_module = isinstance(value, nn.Module)
        is_opaque = isinstance(value, torch.jit.ScriptModule)  # Its state is kept in C++.
        if id(value) in seen or is_opaque or (depth > _MAX_DEPTH and not is_module):
            return
        if type(value) in (list, tuple, dict) and len(value) <= _MAX_ITEMS:
            inside = dict(value) if type(value) is dict else dict(enumerate(value))
        elif is_module or value is root or _is_users(cast(Any, type(value))):
            seen.add(id(value))
            found[name] = value
            inside = attributes_of(value) | (value._modules if is_module else {})
        else:
            return
        for key, item in inside.items():
            visit(f"{name}.{key}".lstrip("."), item, 1 if is_module else depth + 1)

    if hasattr(root, "__dict__"):
        visit(prefix, root, 0)
    return found


@cache
def _is_users(kind: Any) -> bool:
    if kind is SimpleNamespace:
        return True
    if not kind.__dictoffset__ or issubclass(kind, type):
        return False
    return _is_users_module(kind.__module__)


def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if name.partition(".")[0] == "anyrank" or not isinstance(file, str):
        return name == "__main__"
    return os.path.isabs(file) and not file.startswith(_LIBRARY_FOLDERS)


def users_scopes() -> list[Any]:
    """The user's modules and their classes, where a loss may keep a counter."""
    modules = {name: own for name, own in list(sys.modules.items()) if _is_users_module(name)}
    members = [value for module in modules.values() for value in list(vars(module).values())]
    classes = [kind for kind in members if issubclass(type(kind), type)]
    return [*modules.values(), *(kind for kind in classes if kind.__module__ in modules)]


def namespace_of(holder: Any) -> dict[str, Any]:
    """All that it holds, with a module's hooks and buffers, but for its parameters."""
    return {k: v for k, v in vars(holder).items() if not k.startswith(_ENGINES_OWN)}


def attributes_of(holder: Any) -> dict[str, Any]:
    """What its own code has assigned, and a module's mode."""
    own = _MODULES_OWN if isinstance(holder, nn.Module) else ()
    return {name: value for name, value in namespace_of(holder).items() if name not in own}


def is_stored_buffer(holder: Any, name: str) -> bool:
    """Whether it is in a module's state dict."""
    is_buffer = isinstance(holder, nn.Module) and name in holder._buffers
    return is_buffer and name not in holder._non_persistent_buffers_set
