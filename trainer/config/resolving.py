"""From OmegaConf's tree to plain values, with its interpolations resolved."""

import json
import numbers
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from omegaconf import Container, DictConfig, ListConfig, OmegaConf

from ...general_util import UserError, patched
from .identity import LABEL, LABELLED_GROUPS
from .keys import options_of
from .limits import MAX_DEPTH, MAX_VALUES, size_of
from .secrets import Rules
from .tree import Node, walk

_SCALARS: dict[Any, Any] = {numbers.Integral: int, numbers.Real: float, str | os.PathLike: str}


def if_set(key: str, value: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """A resolver, with which a pretrained model's file chooses its recipe."""
    return value if OmegaConf.select(_root_, key) else otherwise


def if_architecture(pattern: str, value: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """Likewise, by the start of timm's name for the model, which a folder has in config.json."""
    name = str(OmegaConf.select(_root_, "model.path")).removeprefix("local-dir:")
    with suppress(OSError, ValueError, KeyError, RuntimeError):
        name = json.loads(Path(name, "config.json").expanduser().read_bytes())["architecture"]
    return value if re.match(pattern, Path(name).name) else otherwise


def to_plain(cfg: DictConfig) -> Node:
    """Resolved values that JSON and YAML can hold, without the `hydra` node.

    A secret that comes from an environment variable is replaced by a mark that names the variable.
    """
    resolve = Container._resolve_interpolation_from_parse_tree
    evaluate = Container._evaluate_custom_resolver
    rules, size, variables = Rules.of(cfg), 0, dict[str, str]()

    def grow(key: object, amount: int, depth: int = 0) -> None:
        nonlocal size
        size += amount
        if size > MAX_VALUES or depth > MAX_DEPTH:
            raise UserError(
                f"at {str(key)[:80]}, the config expands to over {MAX_VALUES:,} values or "
                f"{MAX_DEPTH} levels deep.\nCheck its interpolations, and keep large data in files."
            )

    def counting(*args: Any, **kwargs: Any) -> Any:
        """OmegaConf resolves a reference anew at each use, so ${a}${a} can double at every line."""
        result = resolve(*args, **kwargs)
        grow(kwargs["key"], size_of("${") + size_of(None if result is None else result._value()))
        return result

    def noting(*args: Any, **kwargs: Any) -> Any:
        name = str(next(iter(kwargs["inter_args"]), ""))
        if kwargs["inter_type"] in ("oc.env", "env") and os.environ.get(name):
            variables[name] = os.environ[name]
        return evaluate(*args, **kwargs)

    def convert(value: Any, key: str, depth: int) -> Any:
        grow(key, size_of(value), depth)
        if isinstance(value, Mapping):
            # Hydra leaves the ??? arguments of a partial for its caller to give.
            has_mark = isinstance(value, DictConfig) and "_partial_" in value.keys()  # noqa: SIM118
            is_partial = has_mark and value.get("_partial_") is True  # A miss would be slow.
            names = [n for n in value if not (is_partial and OmegaConf.is_missing(value, n))]
            return {name: convert(value[name], f"{key}.{name}", depth + 1) for name in names}
        if isinstance(value, list | tuple | ListConfig):
            return [convert(value[index], key, depth + 1) for index in range(len(value))]
        value = rules.with_marks(key, _scalar(value, key), variables)
        variables.clear()
        return value

    with (
        patched("omegaconf.base.Container._resolve_interpolation_from_parse_tree", counting),
        patched("omegaconf.base.Container._evaluate_custom_resolver", noting),
    ):
        return {str(name): convert(cfg[name], str(name), 1) for name in cfg if name != "hydra"}


def _scalar(value: Any, key: str) -> Any:
    if isinstance(value, bool | Enum | None):
        return value.name if isinstance(value, Enum) else value
    for kind, plain in _SCALARS.items():
        if isinstance(value, kind):
            return plain(value)
    raise UserError(
        f"{key} resolves to a {type(value).__name__}, which a run's config.yaml cannot hold.\n"
        "Give it a _target_ instead, such as hydra.utils.get_object with a path."
    )


def add_labels(config: Node, choices: Mapping[str, Any]) -> None:
    """Name each group after its option, and note where `name` is no argument of the target."""
    for group in (group for group in LABELLED_GROUPS if isinstance(config.get(group), dict)):
        node, choice = config[group], choices.get(group)
        is_built_in = node.get("name") == choice and str(choice) in options_of(group)
        is_ours = "name" not in node or is_built_in or node.get(LABEL) == "anyrank"
        if group == "model" and "_target_" in node:
            # What ${model} has left in other nodes.
            for copy in [other for _, other in walk(config) if other == node and other is not node]:
                copy[LABEL] = "anyrank" if is_ours else "user"
        target = str(node.get("_target_") or "")
        node.setdefault("name", choice or target.rpartition(".")[2] or None)
        # The label "custom" never reaches a target, and these targets take no name.
        may_take_name = target and not target.startswith(("anyrank.", "torch."))
        if is_ours and may_take_name and node["name"] != "custom":
            node[LABEL] = "anyrank"
