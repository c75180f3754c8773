"""From a resolved config to Settings, or to an error that names the key."""

import copy
import dataclasses
import math
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from ...general_util.distributed.slurm import parse_duration
from ...general_util.distributed.topology import parse_init_method
from ...general_util.errors import UserError, suggestion
from .combinations import check_combination, check_keys_are_used
from .data_nodes import check_data_nodes
from .deepspeed_file import checked_settings
from .limits import load_yaml
from .phases import check_phases
from .schema import DistSettings, Node, Settings
from .user_folder import BUILT_IN

_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list, such as [a,b]",
    dict: "a mapping, such as {a:1}",
}
_hints: Callable[[Any], Node] = cache(typing.get_type_hints)


def check_config(config: Node) -> Settings:
    config = _with_scheduler_arguments(config)
    settings: Settings = _convert(config, Settings, "")
    trainer, dist = settings.trainer, settings.dist
    if not (trainer.max_epochs or trainer.max_steps or trainer.max_tokens):
        raise UserError("the run would never end.\nSet trainer.max_epochs or trainer.max_steps.")
    if (trainer.micro_batch_size or 0) > trainer.batch_size:
        raise UserError(
            f"trainer.micro_batch_size={trainer.micro_batch_size} is above trainer.batch_size="
            f"{trainer.batch_size}.\nLower it: the batch size counts the samples of all ranks."
        )
    if not all(0 < value < math.inf for value in settings.data.std):
        raise UserError(f"data.std must be above 0, not {settings.data.std}.")
    for group in ("model", "optimizer"):
        if not config[group].get("_target_"):
            raise UserError(f"{group}._target_ is not set.\nName the class to build.")
    check_keys_are_used(config, settings)
    check_data_nodes(settings)
    rate = settings.optimizer.get("lr", 0)
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate < math.inf:
        raise UserError(f"optimizer.lr must be a number, at least 0, not {rate!r}.")
    if parse_duration(dist.time) is None:
        raise UserError(f"dist.time={dist.time} is not a time.\nGive minutes, H:MM:SS or D-HH.")
    parse_init_method(dist.init_method)
    check_combination(settings)
    check_phases(settings)
    if settings.engine_name == "deepspeed":
        checked_settings(settings)
    return settings


def _with_scheduler_arguments(config: Node) -> Node:
    node = config.get("scheduler")
    if not isinstance(node, dict) or node.get("name") != "custom":
        return config
    own = {k: node[k] for k in node if k in ("name", "_target_", "warmup_steps", "min_factor")}
    return config | {"scheduler": own | {"arguments": {k: node[k] for k in node if k not in own}}}


def check_dist(values: Node) -> DistSettings:
    return _convert(_typed(values, DistSettings), DistSettings, "dist")


def is_setting(key: str) -> bool:
    """Whether the schema has this dotted key."""
    kind: Any = Settings
    for name in key.split("."):
        if not dataclasses.is_dataclass(kind) or name not in _hints(kind):
            return False
        kind = _hints(kind)[name]
    return True


@cache
def _common_keys() -> Node:
    base = load_yaml((BUILT_IN / "config.yaml").read_text(encoding="utf-8"))
    base = {key: value for key, value in base.items() if key not in ("defaults", "hydra")}
    for group in ("data", "scheduler", "dist", "engine"):
        base[group] = {"name": _hints(Settings)[group].name, **base.get(group, {})}
    return base | {"model": {}, "optimizer": {}, "task": {}}


def with_defaults(config: Node) -> Node:
    """Put back the keys of conf/config.yaml that ~key has removed, or that an old run lacks.

    An optional key comes back as null, and any other with its default.
    """
    config = _fill(config, _common_keys(), Settings, "")
    return config | {"task": config["task"] or {"name": "auto"}}


def _fill(values: Node, defaults: Node, kind: Any, prefix: str) -> Node:
    filled = dict(values)
    for name, default in defaults.items():
        hint = _hints(kind).get(name)
        if dataclasses.is_dataclass(hint):
            if name in filled and filled[name] is None:
                raise UserError(
                    f"{prefix}{name} is null, which drops all its settings.\n"
                    f"Remove the line `{name}:` that has no keys below it."
                )
            group = _convert(filled.get(name, {}), dict, prefix + name)
            filled[name] = _fill(group, default, hint, f"{prefix}{name}.")
        elif name not in filled:
            is_optional = types.NoneType in typing.get_args(hint)
            filled[name] = None if is_optional else copy.deepcopy(default)
    return filled


def with_types(config: Node) -> Node:
    """Text, such as ${oc.env:N} gives, as the number or truth value that its key needs."""
    config = _typed(config, Settings)
    if isinstance(config["optimizer"], dict) and "lr" in config["optimizer"]:
        config["optimizer"] = config["optimizer"] | {"lr": _typed(config["optimizer"]["lr"], float)}
    return config


def _typed(value: Any, kind: Any) -> Any:
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return {name: _typed(item, _hints(kind).get(name)) for name, item in value.items()}
    if isinstance(kind, types.UnionType):
        kind = _option_for(value, kind)
    if typing.get_origin(kind) is list and isinstance(value, list):
        return [_typed(item, typing.get_args(kind)[0]) for item in value]
    return from_text(value) if kind in (int, float, bool, Any) else value


def from_text(value: Any) -> Any:
    """The number or truth value that a text spells. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    return {"true": True, "false": False}.get(value.strip().lower(), value)


def _option_for(value: Any, union: Any) -> Any:
    options = typing.get_args(union)
    fitting = [kind for kind in options if (typing.get_origin(kind) or kind) is type(value)]
    return (fitting or options)[0]


def _convert(value: Any, kind: Any, key: str) -> Any:
    if kind is Any:
        return value
    if isinstance(kind, types.UnionType):
        return None if value is None else _convert(value, _option_for(value, kind), key)
    if dataclasses.is_dataclass(kind):
        return _convert_group(_convert(value, dict, key), kind, f"{key}." if key else "")
    base = typing.get_origin(kind) or kind
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if base is list and isinstance(value, list):
        return [_convert(item, typing.get_args(kind)[0], key) for item in value]
    if base is dict and isinstance(value, dict) and typing.get_args(kind):
        inner = typing.get_args(kind)[1]
        if inner is not Any:  # A null entry switches that one off.
            named = {name: item for name, item in value.items() if item is not None}
            return {name: _convert(item, inner, f"{key}.{name}") for name, item in named.items()}
    if base is int and isinstance(value, float) and value.is_integer():
        return int(value)  # 1e5 steps
    if base in (float, str) and is_number:
        return base(value)
    if type(value) is not base:
        shown = "null" if value is None else repr(value)
        raise UserError(f"{key} must be {_KINDS[base]}, not {shown}.")
    return value


def _convert_group(values: Node, kind: Any, prefix: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    converted = {}
    for name, given in values.items():
        if name not in fields:
            if not prefix and str(name) == "vars":
                continue  # The user's own values, for interpolation.
            if not prefix and name in ("experiment", "debug"):
                raise UserError(
                    f"the {name} file's keys land under `{name}`, where they have no effect.\n"
                    "Start the file with the line: # @package _global_"
                )
            nearest = suggestion(f"{prefix}{name}", [prefix + known for known in fields])
            if not prefix and not nearest.startswith("Did"):
                nearest = f"Put values of your own under vars, as vars.{name}. {nearest}"
            raise UserError(f"{prefix}{name} is not a setting.\n{nearest}")
        value = converted[name] = _convert(given, _hints(kind)[name], prefix + name)
        rule = fields[name].metadata
        if rule and value is not None and not rule["holds"](value):
            raise UserError(f"{prefix}{name} must be {rule['must_be']}, not {given!r}.")
    return kind(**converted)
