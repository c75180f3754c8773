"""Walking a config's nested mappings and lists, with the dotted key of each value."""

from collections.abc import Callable, Iterator
from typing import Any

Node = dict[str, Any]
"""A config or a part of it, such as a `_target_` with its arguments."""


def _children(value: Any, key: str, numbered: bool) -> list[tuple[str, Any]]:
    if isinstance(value, dict) or numbered:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{key}.{name}" if key else str(name), child) for name, child in items]
    return [(key, child) for child in value]


def walk(
    value: Any, key: str = "", *, numbered: bool = False, into: Any = (dict, list)
) -> Iterator[tuple[str, Any]]:
    """Every value after its key, in order, and each mapping or list before what it holds.

    A list's items have the list's key, or KEY.0, KEY.1 and so on if `numbered`.
    """
    pending = [(key, value)]
    while pending:
        key, value = pending.pop()
        yield key, value
        if isinstance(value, into):
            pending += reversed(_children(value, key, numbered))


def leaves(
    value: Any, key: str = "", *, numbered: bool = False, into: Any = (dict, list)
) -> Iterator[tuple[str, Any]]:
    """What `walk` does not go into. With `into=dict`, a whole list is one leaf."""
    items = walk(value, key, numbered=numbered, into=into)
    return (item for item in items if not isinstance(item[1], into))


def map_leaves(value: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """A copy with `change(key, leaf)` in place of each leaf."""
    if not isinstance(value, dict | list):
        return change(key, value)
    changed = [map_leaves(child, change, place) for place, child in _children(value, key, False)]
    return dict(zip(value, changed, strict=True)) if isinstance(value, dict) else changed


def map_texts(value: Any, change: Callable[[str], Any]) -> Any:
    return map_leaves(value, lambda _, leaf: change(leaf) if isinstance(leaf, str) else leaf)
