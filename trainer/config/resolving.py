"""From OmegaConf's tree to plain values, with its interpolations resolved."""

import numbers
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any

from omegaconf import Container, DictConfig, ListConfig, OmegaConf

from ...general_util.errors import UserError
from ...general_util.patches import patched
from .identity import LABEL, LABELLED_GROUPS
from .limits import Size
from .schema import BUILT_IN, Node
from .secrets import Rules
from .tree import walk

_LISTS = (list, tuple, ListConfig)
_SCALARS: dict[Any, Any] = {numbers.Integral: int, numbers.Real: float, str | os.PathLike: str}


def to_plain(cfg: DictConfig) -> Node:
    """Resolved values that JSON and YAML can hold, within the limits on a config's size.

    A secret that comes from an environment variable is replaced by a mark that names the variable.
    """
    size = Size()

    def convert(value: Any, key: str, depth: int) -> Any:
        is_mapping, is_list = isinstance(value, Mapping), isinstance(value, _LISTS)
        keys = len(value) if is_mapping else 0
        try:
            size.add(Size(1 + keys, _length(value), depth=depth + (is_mapping or is_list)))
        except ValueError as error:
            raise UserError(
                f"the config is too large at {'.'.join(key.split('.')[:3])}: {error}.\n"
                "Check for interpolations that include themselves, and keep large data in files."
            ) from error
        if is_mapping:
            # Hydra leaves the ??? arguments of a partial for its caller to give.
            is_partial = isinstance(value, DictConfig) and value.get("_partial_") is True
            names = [n for n in value if not (is_partial and OmegaConf.is_missing(value, n))]
            names = [name for name in names if key or name != "hydra"]
            return {n: convert(value[n], f"{key}.{n}" if key else str(n), depth + 1) for n in names}
        if is_list:
            return [convert(value[index], key, depth + 1) for index in range(len(value))]
        value = rules.with_marks(key, _scalar(value, key), variables)
        variables.clear()
        return value

    with _watching_interpolations() as variables:
        rules = Rules.of(cfg)
        return convert(cfg, "", 0)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str) else 0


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


@contextmanager
def _watching_interpolations() -> Iterator[dict[str, str]]:
    """Limits their growth, and gathers the environment variables that they read.

    OmegaConf resolves a reference anew at each use, so ${a}${a} can double at every line.
    """
    resolve = Container._resolve_interpolation_from_parse_tree
    evaluate = Container._evaluate_custom_resolver
    size, variables = Size(), {}

    def counting(*args: Any, **kwargs: Any) -> Any:
        result = resolve(*args, **kwargs)
        value = None if result is None else result._value()
        size.add(Size(characters=_length(value), interpolations=1))
        return result

    def noting(*args: Any, **kwargs: Any) -> Any:
        name = str(next(iter(kwargs["inter_args"]), ""))
        if kwargs["inter_type"] in ("oc.env", "env") and os.environ.get(name):
            variables[name] = os.environ[name]
        return evaluate(*args, **kwargs)

    try:
        with (
            patched("omegaconf.base.Container._resolve_interpolation_from_parse_tree", counting),
            patched("omegaconf.base.Container._evaluate_custom_resolver", noting),
        ):
            yield variables
    except ValueError as error:
        if type(error) is not ValueError:  # Several of OmegaConf's own errors derive from it.
            raise
        cause = str(error).partition("\n")[0]
        raise UserError(f"cannot resolve the config: {cause}.\nSimplify it.") from error


def add_labels(config: Node, choices: Mapping[str, Any]) -> None:
    """Name each group after its option, and note where `name` is no argument of the target."""
    for group in LABELLED_GROUPS:
        node, choice = config.get(group), choices.get(group)
        if not isinstance(node, dict):
            continue
        is_built_in = node.get("name") == choice and (BUILT_IN / group / f"{choice}.yaml").exists()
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
