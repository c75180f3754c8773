"""From a resolved config to Settings, or to an error that names the key and the fix."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import chain
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from ...general_util import UserError, suggestion
from ...general_util.distributed.topology import parse_init_method
from ...general_util.redaction import secret_spans
from . import schema
from .data_sources import PATH_KEYS
from .deepspeed_file import checked_settings
from .keys import base_config, declared_by, explained, hint_for
from .recipe import with_recipe
from .schema import Node, Settings, is_set, key_info, named_nodes
from .tree import map_leaves, walk

# A test keeps the table in the manual equal to this one.
ENGINES_FOR = {
    "dist.tensor_parallel": ("ddp", "deepspeed", "pipeline"),
    "dist.pipeline_parallel": ("pipeline",),
    "trainer.activation_checkpointing": ("ddp", "deepspeed", "fsdp", "pipeline"),
    "trainer.bitwise": ("ddp",),
    "trainer.compile": ("ddp", "fsdp"),
}
_ENGINE_OF_KEY = {
    "find_unused_parameters": "ddp",
    **dict.fromkeys(("zero_stage", "offload", "config_file", "config"), "deepspeed"),
    **dict.fromkeys(("schedule", "stages"), "pipeline"),
}
# Each term is a key that is in use, or KEY=VALUE.
_EXCLUDES = {
    "phases": "dist.tensor_parallel",
    "dist.tensor_parallel": "trainer.bitwise trainer.compile engine.zero_stage=3",
    "trainer.bitwise": "trainer.compile",
    "trainer.onednn_matmul": "trainer.compile",
    "engine.zero_stage=0": "engine.offload dist.tensor_parallel",
    # These modes replay CUDA graphs, and FSDP moves the weights in each pass.
    "engine=fsdp": "trainer.compile=reduce-overhead trainer.compile=max-autotune",
}
_NEEDS = {
    "init_skip": "init_from",
    "engine=pipeline": "dist.pipeline_parallel",
    "dist.tensor_parallel": "tensor_plan.column",
}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_KINDS |= {list: "a list, such as [a,b]", dict: "a mapping, such as {a:1}"}
NAME_A_METRIC = (
    "With phases, the loss is the mean of theirs, which may oppose each other. Name one of the "
    "task's values in optimized_metric, or val/loss if that mean does measure the model."
)


def check_config(config: Node) -> Settings:
    if config["scheduler"].get("name") == "custom":
        arguments = dict(config["scheduler"])
        own = arguments.keys() & {"name", "_target_", "warmup_steps", "min_factor"}
        scheduler = {name: arguments.pop(name) for name in own} | {"arguments": arguments}
        config = config | {"scheduler": scheduler}
    settings: Settings = _convert(with_recipe(config), Settings, "")
    parse_init_method(settings.dist.init_method)  # It raises an error of its own.
    for problem in chain(
        _recipe_problems(settings),
        _credentials_in_urls(settings),
        _keys_without_effect(config, settings),
        _data_problems(settings.data, settings.trainer),
        _combination_problems(settings),
    ):
        raise UserError(problem)  # Only the first, so each check may rely on those before it.
    if settings.engine_name == "deepspeed":
        checked_settings(settings)  # It raises an error of its own.
    return settings


def check_dist(values: Node) -> schema.DistSettings:
    return _convert(with_types(values, "dist"), schema.DistSettings, "dist")


def _recipe_problems(settings: Settings) -> Iterator[str]:
    trainer, scheduler, rate = settings.trainer, settings.scheduler, settings.optimizer.get("lr", 0)
    if not (trainer.max_epochs or trainer.max_steps or trainer.max_tokens):
        yield "the run has no length.\nSet trainer.max_epochs or trainer.max_steps."
    for key in ("trainer.micro_batch_size", "data.lanes"):
        if (value := attrgetter(key)(settings) or 0) > trainer.batch_size:
            advice = "Lower it: the batch size counts the samples of all ranks."
            yield f"{key}={value} exceeds trainer.batch_size={trainer.batch_size}.\n{advice}"
    for key in (key for key in ("model", "optimizer") if not is_set(getattr(settings, key))):
        advice = "Name the class, or start your primary config with: defaults: [anyrank, _self_]"
        yield f"{key}._target_ is not set.\n{advice}"
    if str(settings.model["_target_"]).startswith("anyrank.models."):
        for key, value in walk(settings.model, "model", into=dict):
            if list in map(type, declared_by(key).values()) and not isinstance(value, list):
                yield f"{key} must be a list, not {value}.\nWrite '{key}=[{value}]'"
    if type(rate) not in (int, float) or not 0 <= rate < math.inf:
        yield f"optimizer.lr must be a number, at least 0, not {rate!r}."
    if scheduler.name == "cosine" and scheduler.warmup_steps and scheduler.warmup_fraction:
        yield "scheduler.warmup_steps and warmup_fraction are both set.\nChoose one."
    names = [phase.name for phase in settings.phases or ()]
    for number, name in enumerate(names):
        if not re.fullmatch(r"(?!ema_)[A-Za-z]\w{0,63}", name, re.ASCII):
            advice = "Use letters, digits and _, and do not begin with ema_."
            yield f"phases[{number}].name={name} cannot be part of a metric's name.\n{advice}"
        if name in names[:number]:
            yield f"two phases have the name {name}.\nRename one, or use repeat."


def _credentials_in_urls(settings: Settings) -> Iterator[str]:
    """anyrank opens these itself, and stores them as they are."""
    for key in ("remote", "init_from", *(f"data.{name}" for name in ("labels", *PATH_KEYS))):
        url = attrgetter(key)(settings) or ""
        if "://" in url and (secret_spans(url) or "<secret" in url):
            advice = "Give credentials in the environment, as the store's own tools take them."
            yield f"{key} holds a password or a signature, which the run would store.\n{advice}"


def _keys_without_effect(config: Node, settings: Settings) -> Iterator[str]:
    for group in ("data", "scheduler", "dist"):
        option = getattr(settings, group).name
        for name in sorted(config[group].keys() - base_config()[group].keys() - {"num_workers"}):
            if (options := declared_by(f"{group}.{name}")) and option not in options:
                advice = f"Leave it out: it is for {', '.join(options)}."
                yield f"{group}.{name} has no effect with {group}={option}.\n{advice}"
    data, source = settings.data, settings.data.source
    loads = source.is_users or is_set(data.transform) or is_set(data.eval_transform)
    if data.num_workers and not loads:
        yield f"data.num_workers has no effect with data={data.name} and no transform.\nRemove it."
    if settings.trainer.group_by_length and not (source.is_code or source.is_text):
        yield f"trainer.group_by_length has no effect with data={data.name}.\nLeave it out."
    for key, owner in foreign_engine_keys(engine := settings.engine_name).items():
        if getattr(settings.engine, key) != getattr(schema.EngineSettings, key):
            yield f"engine.{key} has no effect with engine={engine}.\nIt needs engine={owner}."


def _data_problems(data: schema.DataSettings, trainer: schema.TrainerSettings) -> Iterator[str]:
    sources, weights = list(named_nodes(data, "train")), data.weights or {}
    if data.source.is_code and not (sources or is_set(data.train)):
        yield "data.train._target_ is not set.\nAdd data.train._target_=module.Dataset"
    for split in ("train", "val", "test"):
        if len(names := named_nodes(data, split)) > 1000:
            yield f"data.{split} names over 1,000 datasets.\nJoin some of them."
        for name in names:
            if not re.fullmatch(r"(?!ema_)[^\W_][\w-]*", str(name)):
                advice = "Use letters, digits, - and _, and do not begin with ema_."
                yield f"data.{split}.{name} cannot be part of a metric's name.\n{advice}"
    for name in (name for name in weights if name not in sources):
        advice = suggestion(name, sources) if sources else f"Set data.train.{name}._target_."
        yield f"data.weights.{name} is for no source of a mixture.\n{advice}"
    for name in (name for name in sources if weights and name not in weights):
        yield f"data.weights.{name} is not set.\nGive every source a weight, or none of them."
    for key in schema.SAMPLER_KEYS:
        if not is_set(node := getattr(data, key)) and set(node or ()) - {"_target_"}:
            yield f"data.{key} has arguments but no _target_.\nSet data.{key}._target_."
    if chosen := schema.sampler_key(data):
        for other, is_given in (
            ("data.batch_sampler", chosen == "sampler" and is_set(data.batch_sampler)),
            ("data.shuffle=true", data.shuffle),
            ("data.drop_last", chosen == "batch_sampler" and data.drop_last),
            ("a mixture in data.train", sources),
        ):
            if is_given:
                yield f"data.{chosen} and {other} both decide the order.\nLeave one out."
        if not (trainer.max_epochs or trainer.max_steps):
            advice = "Add a trainer.max_epochs that is enough for trainer.max_tokens."
            yield f"data.{chosen} is drawn for the whole run at its start.\n{advice}"


def _combination_problems(settings: Settings) -> Iterator[str]:
    def holds(term: str) -> bool:
        key, _, wanted = term.partition("=")
        value: Any = settings.engine_name if key == "engine" else attrgetter(key)(settings)
        if wanted:
            return str(value) == wanted
        return value > 1 if key.startswith("dist.") else bool(value)

    for key, engines in (ENGINES_FOR | {"phases": ("ddp", "fsdp")}).items():
        if holds(key) and settings.engine_name not in engines:
            advice = f"Use engine={' or '.join(engines)}, or leave {key} out."
            yield f"{key} does not combine with engine={settings.engine_name}.\n{advice}"
    for term in filter(holds, _EXCLUDES):
        for other in filter(holds, _EXCLUDES[term].split()):
            yield f"{term} does not combine with {other}.\nChange one of them."
    for term in filter(holds, _NEEDS):
        if not holds(needed := _NEEDS[term]):
            yield f"{term} has no effect without {needed}.\nSet that: see anyrank keys {needed}"


def foreign_engine_keys(engine: str) -> dict[str, str]:
    """The keys of the other engines, each with its engine."""
    return {key: owner for key, owner in _ENGINE_OF_KEY.items() if owner != engine}


def uses_cuda_graphs(settings: Settings) -> bool:
    return settings.trainer.compile in ("reduce-overhead", "max-autotune")


def obstacle_to(settings: Settings, *engines: str) -> str | None:
    """What stands in the way of a feature that needs one of these engines, and whole layers."""
    if settings.engine_name not in engines:
        return f"engine={settings.engine_name}"
    return "dist.tensor_parallel" if settings.dist.tensor_parallel > 1 else None


def stored_part(config: Node) -> list[tuple[object, ...]]:
    """What a fork cannot change of the phases, since their optimizers' state depends on it."""

    def of_optimizer(node: Node) -> Node:
        # Other optimizers' settings come back from the checkpoint, with their counters.
        is_torchs = str(node["_target_"]).startswith("torch.optim.")
        return {k: node[k] for k in node if k == "_target_" or not (is_torchs or k == "lr")}

    return [
        (phase["name"], phase["match"], of_optimizer(phase.get("optimizer") or config["optimizer"]))
        for phase in config.get("phases") or []
    ]


def with_defaults(values: Any, group: str = "") -> Node:
    """Put back the keys of conf/config.yaml that ~key has removed, or that an old run lacks.

    An optional key comes back as null, and any other with its default.
    """
    if not isinstance(values, dict):
        advice = f"Give it keys, or remove the line `{group}:` that has no keys below it."
        raise UserError(f"{group} must be a mapping, not {values!r}.\n{advice}")
    filled = dict(values)
    for name, default in (base_config()[group] if group else base_config()).items():
        hint = key_info(f"{group}.{name}" if group else name).hint
        if is_dataclass(hint) or hint == Node:
            filled[name] = with_defaults(filled.get(name, {}), name)
        elif hint and name not in filled:
            filled[name] = None if NoneType in get_args(hint) else copy.deepcopy(default)
    return filled or ({"name": "auto"} if group == "task" else {})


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


def _convert(value: Any, hint: Any, key: str) -> Any:
    hints = get_args(hint) if isinstance(hint, UnionType) else [hint]
    if hint in (Any, object) or (value is None and NoneType in hints):
        return value
    hint = next((each for each in hints if type(value) in (each, get_origin(each))), hints[0])
    kind = dict if is_dataclass(hint) else get_origin(hint) or hint
    is_whole = isinstance(value, float) and value.is_integer()  # As in 1e5 steps.
    if (kind is int and is_whole) or (kind in (float, str) and type(value) in (int, float)):
        return kind(value)
    if type(value) is not kind:
        shown = "null" if value is None else value
        raise UserError(explained(f"{key} must be {_KINDS[kind]}, not {shown}.", key))
    if kind is list:
        return [_convert(item, get_args(hint)[0], key) for item in value]
    if hint == dict[str, float]:  # Null switches an entry off.
        return {k: _convert(v, float, f"{key}.{k}") for k, v in value.items() if v is not None}
    return _convert_group(value, hint, f"{key}." if key else "") if is_dataclass(hint) else value


def _convert_group(values: Node, group: Any, prefix: str) -> Any:
    converted = {}
    for name, given in values.items():
        key, fields = f"{prefix}{name}", group.__dataclass_fields__
        if name not in fields:
            own = "" if prefix else f" A value of your own goes under vars, as vars.{name}."
            hint = hint_for(key, [prefix + known for known in fields])
            raise UserError(f"{key} is not a setting.\n{hint}{own}")
        info = key_info(key)
        value = converted[name] = _convert(given, info.hint, key)
        if info.rule and value is not None and not info.rule["holds"](value):
            raise UserError(f"{key} must be {info.rule['must_be']}, not {given!r}.")
    return group(**converted)
