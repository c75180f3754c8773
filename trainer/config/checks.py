"""From a resolved config to Settings, or to an error that names the key and the fix."""

import copy
import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from itertools import chain
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from ...general_util.distributed.slurm import parse_duration
from ...general_util.distributed.topology import parse_init_method
from ...general_util.errors import UserError, suggestion
from . import schema
from .data_sources import SOURCES
from .deepspeed_file import checked_settings
from .limits import load_yaml
from .recipe import with_recipe
from .schema import ENGINES, Node, Settings, is_set, named_nodes
from .tree import map_leaves

# A test keeps the table in docs/large-models.md equal to this one.
ENGINES_FOR = {
    "dist.tensor_parallel": ("ddp", "deepspeed", "pipeline"),
    "dist.pipeline_parallel": ("pipeline",),
    "trainer.activation_checkpointing": ("ddp", "deepspeed", "fsdp", "pipeline"),
    "trainer.bitwise": ("ddp",),
    "trainer.compile": ("ddp", "fsdp"),
    "trainer.clip_grad_norm": ENGINES,
}
_ENGINE_OF_KEY = {
    "find_unused_parameters": "ddp",
    **dict.fromkeys(("zero_stage", "offload", "config_file", "config"), "deepspeed"),
    **dict.fromkeys(("schedule", "stages"), "pipeline"),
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
_MAX_DATASETS, _MAX_PHASES = 1000, 64
NAME_A_METRIC = (
    "With phases, the loss is the mean of theirs, which may oppose each other. Name one of the "
    "task's values in optimized_metric, or val/loss if that mean does measure the model."
)
_hints: Callable[[Any], Node] = cache(get_type_hints)


def check_config(config: Node) -> Settings:
    if isinstance(node := config.get("scheduler"), dict) and node.get("name") == "custom":
        common = node.keys() & {"name", "_target_", "warmup_steps", "min_factor"}
        arguments = {name: value for name, value in node.items() if name not in common}
        config = config | {"scheduler": {k: node[k] for k in common} | {"arguments": arguments}}
    if all(isinstance(config.get(group), dict) for group in ("trainer", "data")):
        config = with_recipe(config)
    settings: Settings = _convert(config, Settings, "")
    problems = chain(
        _wrong_values(settings),
        _keys_without_effect(config, settings),
        _dataset_problems(settings.data),
        _order_problems(settings.data, settings.trainer),
        _engine_problems(settings),
        _phase_problems(settings, settings.phases) if settings.phases is not None else (),
    )
    if first := next(problems, None):  # Each check may rely on those before it.
        raise UserError(first)
    return settings


def check_dist(values: Node) -> schema.DistSettings:
    return _convert(with_types(values, "dist"), schema.DistSettings, "dist")


def _wrong_values(settings: Settings) -> Iterator[str]:
    trainer, scheduler = settings.trainer, settings.scheduler
    rate, time = settings.optimizer.get("lr", 0), settings.dist.time
    if not (trainer.max_epochs or trainer.max_steps or trainer.max_tokens):
        yield "the run has no length.\nSet trainer.max_epochs or trainer.max_steps."
    if (trainer.micro_batch_size or 0) > trainer.batch_size:
        yield (
            f"trainer.micro_batch_size={trainer.micro_batch_size} is above trainer.batch_size="
            f"{trainer.batch_size}.\nLower it: the batch size counts the samples of all ranks."
        )
    if not all(0 < value < math.inf for value in settings.data.std):
        yield f"data.std must be above 0, not {settings.data.std}."
    for key in ("model", "optimizer"):
        if not is_set(getattr(settings, key)):
            yield f"{key}._target_ is not set.\nName the class to build."
    if type(rate) not in (int, float) or not 0 <= rate < math.inf:
        yield f"optimizer.lr must be a number, at least 0, not {rate!r}."
    if scheduler.name == "cosine" and scheduler.warmup_steps and scheduler.warmup_fraction:
        yield "scheduler.warmup_steps and warmup_fraction are both set.\nChoose one."
    if parse_duration(time) is None:
        yield f"dist.time={time} is not a time.\nGive minutes, H:MM:SS or D-HH."
    parse_init_method(settings.dist.init_method)  # It raises an error of its own.


def _keys_without_effect(config: Node, settings: Settings) -> Iterator[str]:
    for group, users in _USED_ONLY_BY.items():
        option = getattr(settings, group).name
        for key in config[group]:
            if key in users and option not in users[key]:
                advice = f"Leave it out: it is for {', '.join(users[key])}."
                yield f"{group}.{key} has no effect with {group}={option}.\n{advice}"
    data, source = settings.data, settings.data.source
    loads = source.is_users or is_set(data.transform) or is_set(data.eval_transform)
    pads = source.is_code or source.is_text
    for key, has_effect, reason in (
        ("init_skip", settings.init_from, "without init_from"),
        ("data.num_workers", loads, f"with data={data.name}, unless it has a data.transform"),
        ("trainer.group_by_length", pads, f"with data={data.name}, whose samples are not padded"),
    ):
        if _is_used(settings, key) and not has_effect:
            yield f"{key} has no effect {reason}.\nLeave it out."


def _is_used(settings: Settings, key: str) -> bool:
    value = attrgetter(key)(settings)
    return value > 1 if key.startswith("dist.") else bool(value)


def _dataset_problems(data: schema.DataSettings) -> Iterator[str]:
    sources, weights = list(named_nodes(data, "train")), data.weights or {}
    if data.source.is_code and not (sources or is_set(data.train)):
        yield "data.train._target_ is not set.\nAdd data.train._target_=module.Dataset"
    for split in ("train", "val", "test"):
        if len(names := named_nodes(data, split)) > _MAX_DATASETS:
            yield f"data.{split} names over {_MAX_DATASETS:,} datasets.\nJoin some of them."
        for name in names:
            if not re.fullmatch(r"(?!ema_)[^\W_][\w-]*", str(name)):
                advice = "Use letters, digits, - and _, and do not begin with ema_."
                yield f"data.{split}.{name} cannot be part of a metric's name.\n{advice}"
    for name in [*weights, *sources] if weights else ():
        key = f"data.weights.{name}"
        if name not in sources:
            advice = suggestion(name, sources) if sources else f"Set data.train.{name}._target_."
            yield f"{key} is for no source of a mixture.\n{advice}"
        elif name not in weights:
            yield f"{key} is not set.\nGive every source a weight, or none of them."
        elif not 0 <= weights[name] < math.inf:
            yield f"{key} must be at least 0, not {weights[name]}."
    if weights and not any(weights.values()):
        yield "all data.weights are 0.\nGive a source a weight above 0."


def _order_problems(data: schema.DataSettings, trainer: schema.TrainerSettings) -> Iterator[str]:
    for key in schema.SAMPLER_KEYS:
        if not is_set(node := getattr(data, key)) and set(node or ()) - {"_target_"}:
            yield f"data.{key} has arguments but no _target_.\nSet data.{key}._target_."
    if chosen := schema.sampler_key(data):
        for other, is_given in (
            ("data.batch_sampler", chosen == "sampler" and is_set(data.batch_sampler)),
            ("data.shuffle=true", data.shuffle),
            ("data.drop_last", chosen == "batch_sampler" and data.drop_last),
            ("a mixture in data.train", named_nodes(data, "train")),
        ):
            if is_given:
                yield f"data.{chosen} and {other} both decide the order.\nLeave one out."
        if not (trainer.max_epochs or trainer.max_steps):
            yield (
                f"data.{chosen} is drawn for the whole run at its start, so trainer.max_tokens "
                "alone cannot end that.\nAdd a trainer.max_epochs that is enough."
            )
    if (data.lanes or 1) > trainer.batch_size:
        yield (
            f"data.lanes={data.lanes} exceeds trainer.batch_size={trainer.batch_size}, "
            "and each lane fills a part of every batch.\nUse fewer lanes."
        )


def _engine_problems(settings: Settings) -> Iterator[str]:
    engine, dist, stage = settings.engine_name, settings.dist, settings.engine.zero_stage
    for key, engines in ENGINES_FOR.items():
        if _is_used(settings, key) and engine not in engines:
            advice = f"Use engine={' or '.join(engines)}, or leave {key} out."
            yield f"{key} does not combine with engine={engine}.\n{advice}"
    for first, second in _EXCLUSIVE:
        if _is_used(settings, first) and _is_used(settings, second):
            yield f"{first} does not combine with {second}.\nLeave one of them out."
    if engine == "fsdp" and uses_cuda_graphs(settings):
        yield (
            f"trainer.compile={settings.trainer.compile} replays CUDA graphs, and FSDP moves the "
            "weights in each pass.\nUse trainer.compile=true or max-autotune-no-cudagraphs."
        )
    for key in foreign_engine_keys(engine):
        if getattr(settings.engine, key) != getattr(schema.EngineSettings, key):
            advice = f"Use engine={_ENGINE_OF_KEY[key]}, or leave it out."
            yield f"engine.{key} has no effect with engine={engine}.\n{advice}"
    if engine == "pipeline" and dist.pipeline_parallel == 1:
        yield "engine=pipeline needs stages.\nSet dist.pipeline_parallel to 2 or more."
    if dist.tensor_parallel > 1 and not settings.tensor_plan.column:
        advice = "Name its linear layers, as in tensor_plan.column=[fc1] tensor_plan.row=[fc2]."
        yield f"dist.tensor_parallel needs a plan, and this model has none.\n{advice}"
    if engine == "deepspeed":
        if settings.engine.offload and not stage:
            yield "engine.offload needs ZeRO.\nSet engine.zero_stage to 1, 2 or 3."
        if dist.tensor_parallel > 1 and stage not in (1, 2):
            advice = "Use stage 1 or 2, or engine=ddp."
            yield f"dist.tensor_parallel does not combine with engine.zero_stage={stage}.\n{advice}"
        checked_settings(settings)  # It raises an error of its own.


def foreign_engine_keys(engine: str) -> list[str]:
    return [key for key, owner in _ENGINE_OF_KEY.items() if owner != engine]


def uses_cuda_graphs(settings: Settings) -> bool:
    return settings.trainer.compile in ("reduce-overhead", "max-autotune")


def obstacle_to(settings: Settings, *engines: str) -> str | None:
    """What stands in the way of a feature that needs one of these engines, and whole layers."""
    if settings.engine_name not in engines:
        return f"engine={settings.engine_name}"
    return "dist.tensor_parallel" if settings.dist.tensor_parallel > 1 else None


def _phase_problems(settings: Settings, phases: list[schema.PhaseSettings]) -> Iterator[str]:
    if not 0 < len(phases) <= _MAX_PHASES:
        yield f"phases must have 1 to {_MAX_PHASES} entries.\nWrite null for none."
    for number, phase in enumerate(phases):
        key, name = f"phases[{number}]", phase.name
        if not re.fullmatch(r"(?!ema_)[A-Za-z]\w{0,63}", name, re.ASCII):
            yield (
                f"{key}.name is {name!r}, which cannot be part of a metric's key.\nGive it a "
                "name of letters, digits and underscores that does not begin with ema_."
            )
        if any(earlier.name == name for earlier in phases[:number]):
            yield f"two phases have the name {name}.\nRename one, or use repeat."
        if not phase.match:
            yield f'{key} selects no parameters.\nGive it patterns, as in match: ["{name}.*"]'
        if phase.optimizer is not None and "_target_" not in phase.optimizer:
            yield f"{key}.optimizer names no class.\nAdd a _target_, such as torch.optim.Adam."
    if obstacle := obstacle_to(settings, "ddp", "fsdp"):
        advice = "Use engine=ddp or fsdp, without tensor parallelism."
        yield f"phases does not combine with {obstacle}.\n{advice}"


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


@cache
def _common_keys() -> Node:
    base = load_yaml((schema.BUILT_IN / "config.yaml").read_text(encoding="utf-8"))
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
            if filled.get(name, {}) is None:
                advice = f"Remove the line `{name}:` that has no keys below it."
                raise UserError(f"{prefix}{name} is null, which drops all its settings.\n{advice}")
            group = _convert(filled.get(name, {}), dict, prefix + name)
            filled[name] = _fill(group, default, hint, f"{prefix}{name}.")
        elif name not in filled:
            filled[name] = None if NoneType in get_args(hint) else copy.deepcopy(default)
    return filled


def with_types(config: Node, key: str = "") -> Node:
    """Text, such as ${oc.env:N} gives, as the number or truth value that its key needs."""

    def typed(key: str, value: Any) -> Any:
        is_number = key == "optimizer.lr" or schema.key_info(key).kind in (int, float, bool, Any)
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
    if kind in (Any, object):
        return value
    if isinstance(kind, UnionType):
        options = get_args(kind)
        fitting = [option for option in options if type(value) in (option, get_origin(option))]
        return None if value is None else _convert(value, (fitting or options)[0], key)
    if dataclasses.is_dataclass(kind):
        return _convert_group(_convert(value, dict, key), kind, f"{key}." if key else "")
    base = get_origin(kind) or kind
    if base is list and isinstance(value, list):
        return [_convert(item, get_args(kind)[0], key) for item in value]
    if kind == dict[str, float] and isinstance(value, dict):
        named = {name: item for name, item in value.items() if item is not None}  # Null is off.
        return {name: _convert(item, float, f"{key}.{name}") for name, item in named.items()}
    is_whole = isinstance(value, float) and value.is_integer()  # As in 1e5 steps.
    if (base is int and is_whole) or (base in (float, str) and type(value) in (int, float)):
        return base(value)
    if type(value) is not base:
        shown = "null" if value is None else repr(value)
        raise UserError(f"{key} must be {_KINDS[base]}, not {shown}.")
    return value


def _convert_group(values: Node, kind: Any, prefix: str) -> Any:
    rules = {field.name: field.metadata for field in dataclasses.fields(kind)}
    converted = {}
    for name, given in values.items():
        if (key := f"{prefix}{name}") in ("experiment", "debug"):
            raise UserError(
                f"the {name} file's keys land under `{name}`, where they have no effect.\n"
                "Start the file with the line: # @package _global_"
            )
        if name not in rules:
            nearest = suggestion(key, [prefix + known for known in rules])
            if not prefix and not get_close_matches(key, rules):
                nearest = f"Put values of your own under vars, as vars.{name}. {nearest}"
            raise UserError(f"{key} is not a setting.\n{nearest}")
        value = converted[name] = _convert(given, _hints(kind)[name], key)
        if rules[name] and value is not None and not rules[name]["holds"](value):
            raise UserError(f"{key} must be {rules[name]['must_be']}, not {given!r}.")
    return kind(**converted)
