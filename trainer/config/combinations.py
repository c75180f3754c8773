"""What combines with what. A test keeps the table in docs/large-models.md equal to this one."""

from ...general_util.errors import UserError
from .data_sources import SOURCES
from .schema import ENGINES, EngineSettings, Node, Settings

ENGINES_FOR = {
    "dist.tensor_parallel": ("ddp", "deepspeed", "pipeline"),
    "dist.pipeline_parallel": ("pipeline",),
    "trainer.activation_checkpointing": ("ddp", "deepspeed", "fsdp", "pipeline"),
    "trainer.bitwise": ("ddp",),
    "trainer.compile": ("ddp", "fsdp"),
    "trainer.clip_grad_norm": ENGINES,
}
_OWN_KEYS = {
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


def foreign_engine_keys(engine: str) -> list[str]:
    return [key for owner, keys in _OWN_KEYS.items() if owner != engine for key in keys]


def uses_cuda_graphs(settings: Settings) -> bool:
    return settings.trainer.compile in ("reduce-overhead", "max-autotune")


def check_combination(settings: Settings) -> None:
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
    for owner, keys in _OWN_KEYS.items():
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
    if settings.scheduler.name == "cosine" and all(
        (settings.scheduler.warmup_steps, settings.scheduler.warmup_fraction)
    ):
        raise UserError("scheduler.warmup_steps and warmup_fraction are both set.\nChoose one.")
    has_transform = any(
        (node or {}).get("_target_")
        for node in (settings.data.transform, settings.data.eval_transform)
    )
    if settings.data.num_workers and not settings.data.source.is_users and not has_transform:
        raise UserError(
            f"data.num_workers has no effect with data={settings.data.name}, unless it has a "
            "data.transform.\nLeave it out."
        )
    source = settings.data.source
    if settings.trainer.group_by_length and not (source.is_code or source.is_text):
        raise UserError(
            f"trainer.group_by_length has no effect with data={settings.data.name}, whose samples "
            "are not padded.\nLeave it out."
        )
    if engine == "deepspeed":
        _check_deepspeed(settings)


def _check_deepspeed(settings: Settings) -> None:
    stage = settings.engine.zero_stage
    if settings.engine.offload and stage == 0:
        raise UserError("engine.offload needs ZeRO.\nSet engine.zero_stage to 1, 2 or 3.")
    if settings.dist.tensor_parallel > 1 and stage in (0, 3):
        raise UserError(
            f"dist.tensor_parallel does not combine with engine.zero_stage={stage}.\n"
            "Use stage 1 or 2, or engine=ddp."
        )


def _is_used(settings: Settings, key: str) -> bool:
    group, name = key.split(".")
    value = getattr(getattr(settings, group), name)
    return value > 1 if group == "dist" else bool(value)


def check_keys_are_used(config: Node, settings: Settings) -> None:
    for group, users in _USED_ONLY_BY.items():
        option = getattr(settings, group).name
        for key in config[group].keys() & users.keys():
            if option not in users[key]:
                raise UserError(
                    f"{group}.{key} has no effect with {group}={option}.\n"
                    f"Leave it out: it is for {', '.join(users[key])}."
                )
