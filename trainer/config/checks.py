"""From a resolved config to Settings, or to an error that names the key."""

import copy
import dataclasses
import math
import types
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

from ...general_util.distributed.slurm import parse_duration
from ...general_util.distributed.topology import parse_init_method
from ...general_util.errors import UserError, suggestion
from .data_nodes import check_data_nodes, is_set
from .data_sources import SOURCES
from .deepspeed_file import checked_settings
from .limits import load_yaml
from .phases import check_phases
from .schema import ENGINES, DistSettings, EngineSettings, Node, Settings, key_info
from .tree import map_leaves
from .user_folder import BUILT_IN

# A test keeps the table in docs/large-models.md equal to this one.
ENGINES_FOR = {
    "dist.tensor_parallel": ("ddp", "deepspeed", "pipeline"),
    "dist.pipeline_parallel": ("pipeline",),
    "trainer.activation_checkpointing": ("ddp", "deepspeed", "fsdp", "pipeline"),
    "trainer.bitwise": ("ddp",),
    "trainer.compile": ("ddp", "fsdp"),
    "trainer.clip_grad_norm": ENGINES,
}
_ENGINE_KEYS = {
    "ddp": ("find_unused_parameters",),
    "deepspeed": ("zero_stage", "offload", "config_file", "config"),
    "pipeline": ("schedule", "stages"),
}
_SUBMITTING = "gpus cpus memory partition account time setup sbatch wait dry_run"
_USED_ONLY_BY: dict[str, dict[str, tuple[str, ...]]] = {
    "data": {
        key: tuple(name for name, other in SOURCES.items() if key in other.keys)
        for source in SOURCES.values()
        for key in source.keys
    },
    "scheduler": {
        "step_size": ("step",),
        "milestones": ("multistep",),
        "gamma": ("step", "multistep"),
        "warmup_fraction": ("cosine", "onecycle"),
        "decay_fraction": ("wsd",),
        **dict.fromkeys(("factor", "patience"), ("plateau",)),
        **dict.fromkeys(("_target_", "arguments"), ("custom",)),
    },
    "dist": dict.fromkeys(_SUBMITTING.split(), ("slurm",)),
}
_EXCLUSIVE = (
    ("dist.tensor_parallel", "trainer.bitwise"),
    ("dist.tensor_parallel", "trainer.compile"),
    ("trainer.bitwise", "trainer.compile"),
    ("trainer.onednn_matmul", "trainer.compile"),
)
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list, such as [a,b]",
    dict: "a mapping, such as {a:1}",
}
_hints: Callable[[Any], Node] = cache(get_type_hints)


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
    _check_keys_are_used(config, settings)
    check_data_nodes(settings)
    rate = settings.optimizer.get("lr", 0)
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate < math.inf:
        raise UserError(f"optimizer.lr must be a number, at least 0, not {rate!r}.")
    if parse_duration(dist.time) is None:
        raise UserError(f"dist.time={dist.time} is not a time.\nGive minutes, H:MM:SS or D-HH.")
    parse_init_method(dist.init_method)
    _check_combination(settings)
    check_phases(settings)
    if settings.engine_name == "deepspeed":
        _check_deepspeed(settings)
    return settings


def foreign_engine_keys(engine: str) -> list[str]:
    return [key for owner, keys in _ENGINE_KEYS.items() if owner != engine for key in keys]


def uses_cuda_graphs(settings: Settings) -> bool:
    return settings.trainer.compile in ("reduce-overhead", "max-autotune")


def _check_combination(settings: Settings) -> None:
    engine, dist = settings.engine_name, settings.dist
    for key in ENGINES_FOR:
        if _is_used(settings, key) and engine not in ENGINES_FOR[key]:
            raise UserError(
                f"{key} does not combine with engine={engine}.\n"
                f"Use engine={' or '.join(ENGINES_FOR[key])}, or leave {key} out."
            )
    for first, second in _EXCLUSIVE:
        if _is_used(settings, first) and _is_used(settings, second):
            raise UserError(f"{first} does not combine with {second}.\nLeave one of them out.")
    if uses_cuda_graphs(settings) and engine == "fsdp":
        raise UserError(
            f"trainer.compile={settings.trainer.compile} replays CUDA graphs, and FSDP moves the "
            "weights in each pass.\nUse trainer.compile=true or max-autotune-no-cudagraphs."
        )
    for owner, keys in _ENGINE_KEYS.items():
        for key in keys:
            if owner != engine and getattr(settings.engine, key) != getattr(EngineSettings, key):
                raise UserError(
                    f"engine.{key} has no effect with engine={engine}.\n"
                    f"Use engine={owner}, or leave it out."
                )
    if engine == "pipeline" and dist.pipeline_parallel == 1:
        raise UserError("engine=pipeline needs stages.\nSet dist.pipeline_parallel to 2 or more.")
    if dist.tensor_parallel > 1 and not settings.tensor_plan.column:
        raise UserError(
            "dist.tensor_parallel needs a plan, and this model has none.\n"
            "Name its linear layers, as in tensor_plan.column=[fc1] tensor_plan.row=[fc2]."
        )
    if settings.init_skip and not settings.init_from:
        raise UserError("init_skip has no effect without init_from.\nLeave it out.")
    scheduler = settings.scheduler
    if scheduler.name == "cosine" and scheduler.warmup_steps and scheduler.warmup_fraction:
        raise UserError("scheduler.warmup_steps and warmup_fraction are both set.\nChoose one.")
    data, source = settings.data, settings.data.source
    has_transform = is_set(data.transform) or is_set(data.eval_transform)
    if data.num_workers and not (source.is_users or has_transform):
        raise UserError(
            f"data.num_workers has no effect with data={data.name}, unless it has a "
            "data.transform.\nLeave it out."
        )
    if settings.trainer.group_by_length and not (source.is_code or source.is_text):
        raise UserError(
            f"trainer.group_by_length has no effect with data={data.name}, whose samples "
            "are not padded.\nLeave it out."
        )


def _check_deepspeed(settings: Settings) -> None:
    stage = settings.engine.zero_stage
    if settings.engine.offload and stage == 0:
        raise UserError("engine.offload needs ZeRO.\nSet engine.zero_stage to 1, 2 or 3.")
    if settings.dist.tensor_parallel > 1 and stage in (0, 3):
        raise UserError(
            f"dist.tensor_parallel does not combine with engine.zero_stage={stage}.\n"
            "Use stage 1 or 2, or engine=ddp."
        )
    checked_settings(settings)


def _is_used(settings: Settings, key: str) -> bool:
    group, name = key.split(".")
    value = getattr(getattr(settings, group), name)
    return value > 1 if group == "dist" else bool(value)


def _check_keys_are_used(config: Node, settings: Settings) -> None:
    """Every key must have an effect."""
    for group, users in _USED_ONLY_BY.items():
        option = getattr(settings, group).name
        for key in config[group].keys() & users.keys():
            if option not in users[key]:
                raise UserError(
                    f"{group}.{key} has no effect with {group}={option}.\n"
                    f"Leave it out: it is for {', '.join(users[key])}."
                )


def _with_scheduler_arguments(config: Node) -> Node:
    node = config.get("scheduler")
    if not isinstance(node, dict) or node.get("name") != "custom":
        return config
    common = node.keys() & {"name", "_target_", "warmup_steps", "min_factor"}
    arguments = {name: value for name, value in node.items() if name not in common}
    return config | {"scheduler": {name: node[name] for name in common} | {"arguments": arguments}}


def check_dist(values: Node) -> DistSettings:
    return _convert(with_types(values, "dist"), DistSettings, "dist")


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
            is_optional = types.NoneType in get_args(hint)
            filled[name] = None if is_optional else copy.deepcopy(default)
    return filled


def with_types(config: Node, key: str = "") -> Node:
    """Text, such as ${oc.env:N} gives, as the number or truth value that its key needs."""

    def typed(key: str, value: Any) -> Any:
        is_number = key == "optimizer.lr" or key_info(key).kind in (int, float, bool, Any)
        return from_text(value) if is_number else value

    return map_leaves(config, typed, key)


def from_text(value: Any) -> Any:
    """The number or truth value that a text spells. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    return {"true": True, "false": False}.get(value.strip().lower(), value)


def _convert(value: Any, kind: Any, key: str) -> Any:
    if kind is Any:
        return value
    if isinstance(kind, types.UnionType):
        options = get_args(kind)
        fitting = [option for option in options if type(value) in (option, get_origin(option))]
        return None if value is None else _convert(value, (fitting or options)[0], key)
    if dataclasses.is_dataclass(kind):
        return _convert_group(_convert(value, dict, key), kind, f"{key}." if key else "")
    base = get_origin(kind) or kind
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if base is list and isinstance(value, list):
        return [_convert(item, get_args(kind)[0], key) for item in value]
    if kind == dict[str, float] and isinstance(value, dict):
        named = {name: item for name, item in value.items() if item is not None}  # Null is off.
        return {name: _convert(item, float, f"{key}.{name}") for name, item in named.items()}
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
            if not prefix and not get_close_matches(str(name), fields):
                nearest = f"Put values of your own under vars, as vars.{name}. {nearest}"
            raise UserError(f"{prefix}{name} is not a setting.\n{nearest}")
        value = converted[name] = _convert(given, _hints(kind)[name], prefix + name)
        rule = fields[name].metadata
        if rule and value is not None and not rule["holds"](value):
            raise UserError(f"{prefix}{name} must be {rule['must_be']}, not {given!r}.")
    return kind(**converted)
