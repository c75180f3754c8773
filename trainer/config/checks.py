"""From a resolved config to Settings, or to an error that names the key."""

import dataclasses
import math
import types
import typing
from functools import cache
from typing import Any

from ...general_util.distributed.slurm import parse_duration
from ...general_util.distributed.topology import parse_init_method
from ...general_util.errors import UserError, suggestion
from .combinations import check_combination, check_keys_are_used
from .schema import DistSettings, Node, Settings

_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list, such as [a,b]",
    dict: "a mapping, such as {a:1}",
}
_hints = cache(typing.get_type_hints)


def check_config(config: Node) -> Settings:
    settings: Settings = _convert(config, Settings, "")
    trainer, dist = settings.trainer, settings.dist
    if trainer.max_epochs is None and trainer.max_steps is None:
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
    rate = settings.optimizer.get("lr", 0)
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate < math.inf:
        raise UserError(f"optimizer.lr must be a number, at least 0, not {rate!r}.")
    if parse_duration(dist.time) is None:
        raise UserError(f"dist.time={dist.time} is not a time.\nGive minutes, H:MM:SS or D-HH.")
    parse_init_method(dist.init_method)
    check_combination(settings)
    return settings


def check_dist(values: Node) -> DistSettings:
    return _convert(values, DistSettings, "dist")


def _convert(value: Any, kind: Any, key: str) -> Any:
    if kind is Any:
        return value
    if isinstance(kind, types.UnionType):
        return None if value is None else _convert(value, typing.get_args(kind)[0], key)
    if dataclasses.is_dataclass(kind):
        return _convert_group(_convert(value, dict, key), kind, f"{key}." if key else "")
    base = typing.get_origin(kind) or kind
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if base is list and isinstance(value, list):
        return [_convert(item, typing.get_args(kind)[0], key) for item in value]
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
            raise UserError(f"{prefix}{name} is not a setting.\n{nearest}")
        value = converted[name] = _convert(given, _hints(kind)[name], prefix + name)
        rule = fields[name].metadata
        if rule and value is not None and not rule["holds"](value):
            raise UserError(f"{prefix}{name} must be {rule['must_be']}, not {given!r}.")
    return kind(**converted)
