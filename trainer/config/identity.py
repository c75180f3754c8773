"""Which keys make a run the experiment that it is."""

import os
import re
from typing import Any

from ...general_util.redaction import HIDDEN, is_distinctive
from .schema import Node, Role, key_info
from .secrets import anonymous
from .tree import leaves, map_texts, walk

LABELLED_GROUPS = ("model", "optimizer", "task")
"""The groups in which `name` names runs."""
LABEL = "_label_"
"""In a node, says who chose its `name`: "anyrank" or "user". It is no setting."""
RUN_FOLDER = "<run folder>"
"""Stands for ${hydra:runtime.output_dir} until the folder is chosen, and in a run's identity."""


def _portable(config: Node) -> Node:
    """With the placeholder in the paths inside the run's own folder."""
    folder = config.get("run_dir")
    if not isinstance(folder, str) or not os.path.isabs(folder):
        return config
    pattern = re.compile(rf"(?<![\w.-]){re.escape(folder)}(?=/|$)")
    return map_texts(config, lambda text: pattern.sub(RUN_FOLDER, text)) | {"run_dir": folder}


def in_run_folder(config: Node) -> Node:
    """With the config's `run_dir` in place of the placeholder."""
    return map_texts(config, lambda text: text.replace(RUN_FOLDER, str(config["run_dir"])))


def moved(config: Node, folder: os.PathLike[str]) -> Node:
    """For another run folder, with the paths inside the old one following it."""
    return in_run_folder({**_portable(config), "run_dir": os.fspath(folder)})


def flatten(config: Node) -> Node:
    """Dotted keys to values, as runs are compared.

    1.0 is 1, each run's folder is the same, so is each secret, and labels are left out.
    """
    flat = leaves(anonymous(_portable(config)), into=dict)
    return {key: _comparable(value) for key, value in flat if key.rpartition(".")[2] != LABEL}


def _comparable(value: Any) -> Any:
    if isinstance(value, list):
        for _, node in walk(value := map_texts(value, str)):  # A copy.
            if isinstance(node, dict):
                node.pop(LABEL, None)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def teachers(config: Node) -> list[str]:
    """The task's keys that hold a copy of the model's node, as ${model} leaves one."""
    task, model = (config.get(group) for group in ("task", "model"))
    if not (isinstance(task, dict) and isinstance(model, dict)):
        return []
    return [k for k in task if isinstance(task[k], dict) and flatten(task[k]) == flatten(model)]


def is_within(key: str, *groups: str) -> bool:
    return any(key == group or key.startswith(f"{group}.") for group in groups)


def defines_experiment(key: str) -> bool:
    return key_info(key).role is Role.DEFINING


def is_commit(key: str, value: Any) -> bool:
    return key.endswith(".revision") and bool(re.fullmatch("[0-9a-f]{40}", str(value)))


def commits(config: Node) -> Node:
    """Those of the models on the Hub, by their dotted keys."""
    return {key: value for key, value in leaves(config, into=dict) if is_commit(key, value)}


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
