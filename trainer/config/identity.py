"""Which keys make a run the experiment that it is."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from functools import cache
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from ...general_util.redaction import HIDDEN, is_distinctive
from .schema import Node, Role, Settings
from .secrets import anonymous

LABELLED_GROUPS = ("model", "optimizer", "task")
"""The groups in which `name` names runs."""
LABEL = "_label_"
"""In a node, says who chose its `name`: "anyrank" or "user". It is no setting."""
RUN_FOLDER = "<run folder>"
"""Stands for ${hydra:runtime.output_dir} until the folder is chosen, and in a run's identity."""


def _leaves(node: Node, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if name == LABEL:
            continue
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            whole = isinstance(value, float) and value.is_integer()
            yield f"{prefix}{name}", int(value) if whole else _without_labels(value)


def _without_labels(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_labels(item) for name, item in value.items() if name != LABEL}
    return [_without_labels(item) for item in value] if isinstance(value, list) else value


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _map_text(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _portable(config: Node) -> Node:
    """With the placeholder in the paths inside the run's own folder."""
    folder = config.get("run_dir")
    if not isinstance(folder, str) or not os.path.isabs(folder):
        return config
    pattern = re.compile(rf"(?<![\w.-]){re.escape(folder)}(?=/|$)")
    return _map_text(config, lambda text: pattern.sub(RUN_FOLDER, text)) | {"run_dir": folder}


def in_run_folder(config: Node) -> Node:
    """With the config's `run_dir` in place of the placeholder."""
    return _map_text(config, lambda text: text.replace(RUN_FOLDER, str(config["run_dir"])))


def moved(config: Node, folder: os.PathLike[str]) -> Node:
    """For another run folder, with the paths inside the old one following it."""
    return in_run_folder({**_portable(config), "run_dir": os.fspath(folder)})


def flatten(config: Node) -> Node:
    """Dotted keys to values, as runs are compared.

    1.0 is 1, each run's folder is the same, and so is each secret.
    """
    return dict(_leaves(anonymous(_portable(config)), ""))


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


def is_commit(key: str, value: Any) -> bool:
    return key.endswith(".revision") and bool(re.fullmatch("[0-9a-f]{40}", str(value)))


def commits(config: Node) -> Node:
    """Those of the models on the Hub, by their dotted keys."""
    return {key: value for key, value in _leaves(config, "") if is_commit(key, value)}


def identity(config: Node) -> Node:
    """Unset keys are left out, so a key that a later release adds changes no run's identity.

    So are the `commits`, which anyrank fills in: the same command finds its run whatever they are.
    """
    flat = {key: value for key, value in flatten(config).items() if not is_commit(key, value)}
    kept = {key: flat[key] for key in flat if defines_experiment(key) and flat[key] is not None}
    return {key: value if value == value else "nan" for key, value in kept.items()}


def _differ(before: Any, after: Any) -> bool:
    """How much of a value is hidden depends on whether its variable's name was known."""
    if isinstance(before, str) and isinstance(after, str) and HIDDEN in after:
        if HIDDEN in before and HIDDEN in (before, after):
            return False
        start, _, end = after.partition(HIDDEN)
        held = before.removeprefix(start).removesuffix(end)
        if before == start + held + end and HIDDEN not in held and is_distinctive(held):
            return False
    return before != after


def differences(before: Node, after: Node) -> list[str]:
    """A line for each flat key that differs, leaving out what follows from another option."""
    keys = [key for key in {**before, **after} if _differ(before.get(key), after.get(key))]
    switched = [key.removesuffix(".name") for key in keys if key.endswith(".name")]
    keys = [key for key in keys if key.endswith(".name") or not is_within(key, *switched)]
    return [f"{key}: {before.get(key)} -> {after.get(key)}" for key in keys]
