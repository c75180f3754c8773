"""Overrides that are given as Python's values: dicts, nested ones, classes and functions."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

from ...general_util.errors import UserError
from .keys import BUILT_IN
from .overrides import literal

Overrides = Iterable[str] | Mapping[str, Any]


def lines_of(overrides: Overrides, sweeps: bool = False) -> list[str]:
    """In Hydra's grammar. If it `sweeps`, a dict's list holds the values to try."""
    if not isinstance(overrides, Mapping):
        lines = overrides.split() if isinstance(overrides, str) else list(overrides)
        if hasattr(overrides, "columns") or not all(isinstance(line, str) for line in lines):
            raise UserError("overrides are a dict, or a list of key=value.\nPass data as data=.")
        return lines
    lines = []
    for key, value in (pair for item in overrides.items() for pair in _dotted(*item)):
        is_choice = sweeps and isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        values = [_with_names(choice, key) for choice in (value if is_choice else [value])]
        lines.append(f"{key}={','.join(map(literal, values))}")
    return lines


def _dotted(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A group's dict gives its option, and an override for each key. Deeper ones are merged."""
    if callable(value) and not key.endswith("_target_"):
        value = {"_target_": value}
    if not (key.isidentifier() and isinstance(value, Mapping)):
        yield f"++{key}" if _is_target(value) and key[0] not in "+~" else key, value
        return
    items = dict(value)
    is_own = _is_target(value) or _is_target(value.get("train"))
    if is_own and (BUILT_IN / key / "custom.yaml").exists():
        yield key, "custom"
    elif "name" in items and (BUILT_IN / key).is_dir():
        yield key, items.pop("name")
    for name, item in items.items():
        bare = name.lstrip("+~")
        sign = name.removesuffix(bare) or "++" * (_is_target(value) or key == "vars")
        yield from _dotted(f"{sign}{key}.{bare}", item)


def _is_target(value: Any) -> bool:
    return callable(value) or (isinstance(value, Mapping) and "_target_" in value)


def _with_names(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _with_names(item, key) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_names(item, key) for item in value]
    if callable(value) and not name_of(value):
        raise UserError(
            f"{key.lstrip('+')} has {value!r:.80}, which cannot be imported by a name.\nGive a "
            "class or function from the top level of a module or a notebook, with its arguments "
            "as further keys. Only model=, data= and task= take objects."
        )
    return name_of(value) if callable(value) else value


def name_of(target: Any) -> str | None:
    """The shortest `_target_` that gives this very class or function, such as torch.optim.SGD."""
    parts = str(getattr(target, "__module__", None)).split(".")
    for module in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
        with suppress(AttributeError, KeyError):
            if attrgetter(target.__qualname__)(sys.modules[module]) == target:
                return f"{module}.{target.__qualname__}"
    return None
