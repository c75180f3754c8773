"""Which keys make a run the experiment that it is."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from .schema import Node, Role, Settings


def _leaves(node: Node, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            whole = isinstance(value, float) and value.is_integer()
            yield f"{prefix}{name}", int(value) if whole else value


def flatten(config: Node) -> Node:
    """Dotted keys to values, with 1.0 as 1."""
    return dict(_leaves(config, ""))


def is_within(key: str, *groups: str) -> bool:
    return any(key == group or key.startswith(f"{group}.") for group in groups)


@cache
def role_of(key: str) -> Role:
    """The role that the schema gives a dotted key."""
    role, owner = Role.ADJUSTABLE, Settings
    for name in key.split("."):
        hints = get_type_hints(owner, include_extras=True) if is_dataclass(owner) else {}
        owner = hints.get(name, Any)
        if get_origin(owner) is Annotated:
            owner, role = get_args(owner)
    return role


def defines_experiment(key: str) -> bool:
    return role_of(key) is Role.DEFINING


def identity(config: Node) -> Node:
    """Unset keys are left out, so a key that a later release adds changes no run's identity."""
    flat = flatten(config)
    return {key: flat[key] for key in flat if defines_experiment(key) and flat[key] is not None}


def differences(before: Node, after: Node) -> list[str]:
    """A line for each flat key that differs, leaving out what follows from another option."""
    keys = [key for key in {**before, **after} if before.get(key) != after.get(key)]
    switched = [key.removesuffix(".name") for key in keys if key.endswith(".name")]
    keys = [key for key in keys if key.endswith(".name") or not is_within(key, *switched)]
    return [f"{key}: {before.get(key)} -> {after.get(key)}" for key in keys]
