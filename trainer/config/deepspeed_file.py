"""A user's DeepSpeed settings: what anyrank adopts, passes on, replaces or must refuse."""

import json
import statistics
from collections.abc import Collection, Iterator
from pathlib import Path

from ...general_util import UserError
from .identity import flatten, is_within
from .limits import read_limited
from .overrides import literal
from .schema import Node, Settings

STAGE = "zero_optimization.stage"
OFFLOADS = ("zero_optimization.offload_optimizer", "zero_optimization.offload_param")
_OLD_OFFLOADS = {
    "zero_optimization.cpu_offload": OFFLOADS[0],
    "zero_optimization.cpu_offload_param": OFFLOADS[1],
    "zero_optimization.cpu_offload_params": OFFLOADS[1],
}
OWNERS = {
    "train_batch_size": "trainer.batch_size",
    "train_micro_batch_size_per_gpu": "trainer.micro_batch_size",
    "gradient_accumulation_steps": "trainer.micro_batch_size",
    "managed_gradient_accumulation": "trainer.micro_batch_size",
    "gradient_clipping": "trainer.clip_grad_norm",
    "optimizer": "optimizer",
    "zero_allow_untested_optimizer": "optimizer",
    "zero_force_ds_cpu_optimizer": "optimizer",
    "scheduler": "scheduler",
    **dict.fromkeys(("fp16", "bf16", "bfloat16", "amp", "torch_autocast"), "trainer.precision"),
    STAGE: "engine.zero_stage",
    **{f"{name}.{key}": "engine.offload" for name in OFFLOADS for key in ("device", "ratio")},
    "zero_optimization.cpu_offload_use_pin_memory": "engine.offload",
    "tensor_parallel": "dist.tensor_parallel",
    "pipeline": "dist.pipeline_parallel",
}
"""DeepSpeed's keys that anyrank decides, and the setting that decides each."""
_SAME_VALUE = {
    "train_batch_size": "trainer.batch_size",
    "train_micro_batch_size_per_gpu": "trainer.micro_batch_size",
    "gradient_clipping": "trainer.clip_grad_norm",
    "tensor_parallel.autotp_size": "dist.tensor_parallel",
    "tensor_parallel.tp.tp_size": "dist.tensor_parallel",
    "pipeline.stages": "dist.pipeline_parallel",
    "scheduler.params.warmup_num_steps": "scheduler.warmup_steps",
    "scheduler.params.warmup_max_lr": "optimizer.lr",
    "scheduler.params.total_num_steps": "trainer.max_steps",
    "scheduler.params.cos_min_ratio": "scheduler.min_factor",
}
_SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_IMPLEMENTATION = ("torch_adam", "adam_w_mode", "bias_correction", "warmup_type")
_REMOVE = 'anyrank has no such setting, so remove it or write "auto"'


def _user_settings(config_file: str | None, inline: Node | None) -> Node:
    """Dotted keys under today's names, without those that are "auto" or null."""
    flat: Node = {}
    items = [*(_read(config_file) if config_file else {}).items(), *flatten(inline or {}).items()]
    for key, value in (item for item in items if item[1] not in (None, "auto")):
        if key in _OLD_OFFLOADS:
            flat.setdefault(f"{_OLD_OFFLOADS[key]}.device", "cpu" if value else "none")
        elif key == "zero_optimization" and isinstance(value, bool):
            flat[STAGE] = int(value)
        else:
            flat[key] = value
    return flat


def _read(name: str) -> Node:
    # DeepSpeed's own parser, which allows comments and trailing commas.
    import hjson  # type: ignore[import-untyped]

    try:
        raw = read_limited(Path(name))
        content = hjson.loads(raw.decode(json.detect_encoding(raw)), object_pairs_hook=_unique)
        if not isinstance(content, dict) or not raw.strip():
            raise ValueError("it holds no JSON object")
        return flatten(content)
    except (OSError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise UserError(
            f"cannot read engine.config_file={name} as JSON: {error}.\n"
            "Name a DeepSpeed config file, such as ds_config.json."
        ) from error


def _unique(pairs: list[tuple[str, object]]) -> Node:
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError(f"it sets {statistics.mode(key for key, _ in pairs)} twice")
    return content


def adopt_settings(config: Node, kept: Collection[str]) -> None:
    """Put the stage, offload and precision into `config`, except for the keys in `kept`."""
    engine, trainer = config["engine"], config["trainer"]
    if (config["dist"]["name"] if engine["name"] == "auto" else engine["name"]) != "deepspeed":
        return
    inline = engine["config"] if isinstance(engine["config"], dict) else None
    flat = _user_settings(engine["config_file"], inline)
    if STAGE in flat and "engine.zero_stage" not in kept:
        engine["zero_stage"] = flat[STAGE]
    offloads = OFFLOADS[: 2 if engine["zero_stage"] == 3 else 1]
    devices = [flat[f"{name}.device"] for name in offloads if f"{name}.device" in flat]
    if devices and "engine.offload" not in kept:
        engine["offload"] = engine["zero_stage"] != 0 and "cpu" in devices
    if trainer["precision"] == "auto":
        trainer["precision"] = next(iter(_precisions(flat).values()), "auto")


def _precisions(flat: Node) -> dict[str, str]:
    autocast = "bf16" if "b" in str(flat.get("torch_autocast.dtype")) else "fp16"
    kinds = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "amp": "fp16"}
    return {
        f"{block}.enabled": kind
        for block, kind in (kinds | {"torch_autocast": autocast}).items()
        if flat.get(f"{block}.enabled", False) not in (False, "false")
    }


def checked_settings(settings: Settings) -> Node:
    """The user's settings, unless some would train otherwise than anyrank's own."""
    engine = settings.engine
    flat = _user_settings(engine.config_file, engine.config)
    if conflicts := [*_conflicts(flat, settings), *_optimizer_conflicts(flat, settings.optimizer)]:
        listed = "".join(f"\n  {key} is {json.dumps(flat[key])}: {fix}" for key, fix in conflicts)
        raise UserError(
            f"{engine.config_file or 'engine.config'} disagrees with anyrank's settings:{listed}\n"
            'Add those overrides to follow it, or write "auto" there to keep anyrank\'s values.'
        )
    return flat


def _conflicts(flat: Node, settings: Settings) -> Iterator[tuple[str, str]]:
    """DeepSpeed's key, and the override that agrees with it."""
    for key, kind in _precisions(flat).items():
        if settings.trainer.precision != kind:
            yield key, f"trainer.precision={kind}"
    for key, ours in _SAME_VALUE.items():
        group, name = ours.split(".")
        values = settings.optimizer if group == "optimizer" else vars(getattr(settings, group))
        nothing = 1 if group == "dist" else 0
        if key in flat and (flat[key] or nothing) != (values.get(name) or nothing):
            prefix = "++" if group == "scheduler" else ""
            yield key, f"{prefix}{ours}={literal(flat[key] or nothing or None)}"
    sizes = [flat.get("train_micro_batch_size_per_gpu"), flat.get("gradient_accumulation_steps")]
    if "train_batch_size" not in flat and all(isinstance(n, int) and n > 0 for n in sizes):
        per_rank = sizes[0] * sizes[1]  # type: ignore[operator]
        if settings.trainer.batch_size % per_rank:
            fix = f"trainer.batch_size={per_rank} for one rank, or that times the number of ranks"
            yield "gradient_accumulation_steps", fix
    for name in OFFLOADS:
        if flat.get(f"{name}.device", "cpu") not in ("cpu", "none"):
            yield f"{name}.device", 'anyrank offloads to CPU memory only, so write "cpu"'
    if parameters := _parameters(flat, "scheduler"):
        option = _SCHEDULERS.get(str(flat.get("scheduler.type")))
        if "scheduler.type" in flat and option != settings.scheduler.name:
            yield "scheduler.type", f"scheduler={option}" if option else _REMOVE
        for name, value in parameters.items():
            if option and value and f"scheduler.params.{name}" not in _SAME_VALUE:
                yield f"scheduler.params.{name}", _REMOVE


def _optimizer_conflicts(flat: Node, ours: Node) -> Iterator[tuple[str, str]]:
    parameters = _parameters(flat, "optimizer")
    kind = str(flat.get("optimizer.type", "")).lower()
    if kind == "adam" and flat.get("optimizer.params.adam_w_mode", True):
        # DeepSpeed's Adam decouples the weight decay unless told otherwise.
        is_plain = str(ours.get("_target_")).endswith(".Adam") and not ours.get("weight_decay")
        kind = "adam" if is_plain else "adamw"
    differs = kind and not str(ours.get("_target_")).lower().endswith(kind)
    if parameters and differs:
        target = "torch.optim.Adam" if kind == "adam" else "MODULE.CLASS"
        is_option = kind in ("adamw", "sgd", "adadelta")
        fix = f"optimizer={kind}" if is_option else f"optimizer=custom optimizer._target_={target}"
        yield "optimizer.type", fix
    for name, value in parameters.items():
        if differs or ours.get(name) != value:
            prefix = "" if name == "lr" or (name in ours and not differs) else "++"
            yield f"optimizer.params.{name}", f"{prefix}optimizer.{name}={literal(value)}"


def _parameters(flat: Node, block: str) -> Node:
    """The block's values that are not "auto". Without any, anyrank's own replaces the block."""
    prefix = f"{block}.params"
    named = {key.removeprefix(f"{prefix}."): flat[key] for key in flat if is_within(key, prefix)}
    return {name: value for name, value in named.items() if name not in (*_IMPLEMENTATION, prefix)}
