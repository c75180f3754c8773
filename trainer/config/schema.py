"""Each key's type, valid range and role, and what follows from the settings.

conf/ has the keys' defaults, and keys.yaml their meanings.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from types import UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

from ...general_util.distributed.slurm import parse_duration
from .data_sources import SOURCES, TOKEN_TYPES, SourceEntry
from .tree import Node

HUGGINGFACE = "anyrank.trainer.loop.huggingface.load"
TIMM = "anyrank.trainer.loop.timm_model.load"
SAMPLER_KEYS = ("sampler", "batch_sampler")


class Role(Enum):
    """What a key means for a run's result. A key without a role has that of its group."""

    DEFINING = "another value makes another experiment"
    ADJUSTABLE = "it can change the result, but a run may resume with another value"
    LAUNCH = "it says where and how the experiment runs"
    INCIDENTAL = "it cannot change the result"


T = TypeVar("T")
Defining = Annotated[T, Role.DEFINING]
Adjustable = Annotated[T, Role.ADJUSTABLE]
Launch = Annotated[T, Role.LAUNCH]
Incidental = Annotated[T, Role.INCIDENTAL]


def _rule(must_be: str, holds: Callable[[Any], object], default: Any = None, **more: Any) -> Any:
    start = {"default_factory": default.copy} if type(default) is list else {"default": default}
    return field(**start, metadata={"must_be": must_be, "holds": holds, **more})


def _between(low: float, high: float = 10**15, default: Any = None) -> Any:
    wording = f"from {low:,} to {high:,}" if high != 10**15 else f"at least {low}"
    return _rule(wording, lambda value: low <= value <= high, default)


def _positive(default: Any = None) -> Any:
    return _rule("above 0", lambda value: 0 < value < math.inf, default)


def _one_of(*options: Any, default: Any = None) -> Any:
    typed = [(type(option), option) for option in options]  # In Python, 1 == True.
    wording = f"one of {', '.join(map(str, options)).lower()}"
    return _rule(wording, lambda value: (type(value), value) in typed, default, options=options)


def _are_positive(values: list[float]) -> bool:
    return all(0 < value < math.inf for value in values)


def _are_shares(weights: dict[str, float]) -> bool:
    return all(0 <= w < math.inf for w in weights.values()) and max(weights.values(), default=1) > 0


ENGINES = ("ddp", "data_parallel", "deepspeed", "fsdp", "pipeline")
_SCHEDULERS = "constant step multistep cosine onecycle linear wsd plateau custom"
_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_DEVICES = re.compile(r"auto|cpu|mps|cuda(:\d+)?")
_BITWISE_MICRO_BATCHES = 4
_LENGTH_GROUPS = 4
EVAL_BATCH_SIZE = 256
"""The most that evaluation takes at once by default, and the unit of max_eval_batches."""


@dataclass(frozen=True)
class DataSettings:
    name: str = _one_of(*SOURCES, default="custom")
    # The data's fingerprint, not its place, says whether it is the same.
    root: Incidental[str | None] = None
    train_size: int | None = _between(1)
    test_size: int | None = _between(1)
    val_fraction: float | None = _rule("at least 0 and below 1", lambda value: 0 <= value < 1)
    folds: int | None = _between(2, 10**6)
    fold: int | None = _between(0)
    allow_changed: Incidental[bool] = False
    allow_overlap: Incidental[bool] = False
    download: Incidental[bool] = True
    mirror: Incidental[str | None] = None
    download_timeout_s: Incidental[float] = _positive(540.0)
    mean: list[float] = field(default_factory=lambda: [0.5])
    std: list[float] = _rule("above 0", _are_positive, [0.25])
    # It defines no experiment, so that a command goes on with a run which is older than this key.
    from_model: Adjustable[list[str] | None] = _rule("mean and std", {"mean", "std"}.issuperset)
    crop_padding: int = _between(0, 1024, default=0)
    flip: Any = _one_of(False, True, "alternate", default=False)
    kind: str = _one_of("images", "regression", default="images")
    image_size: int | None = _between(1, 4096)
    channels: int = _one_of(1, 3, default=3)
    num_classes: int | None = _between(1, 10**7)
    augment: bool | None = None
    labels: Incidental[str | None] = None
    file: str | None = None
    cache_mb: Incidental[float] = _between(0, default=20480.0)
    num_workers: Incidental[int] = _between(0, 1024, default=0)
    path: Incidental[str | None] = None
    val_path: Incidental[str | None] = None
    test_path: Incidental[str | None] = None
    encoding: Incidental[str | None] = None
    delimiter: Incidental[str | None] = None
    skip_rows: Incidental[int | None] = _between(0, 10**6)
    sheet: Incidental[str | None] = None
    target: str | list[str] | None = None
    drop: str | list[str] | None = None
    group: str | None = None
    time: str | None = None
    stratify: bool | None = None
    positive: Any = None
    categorical: str | list[str] | None = None
    numeric: str | list[str] | None = None
    missing: str | list[str] | None = None
    decimal: str | None = _one_of("point", "comma")
    date_format: str | None = None
    text: str | list[str] | None = None
    tokenizer: str | None = None
    max_length: int | None = _between(2, 2**24)
    pack: Adjustable[bool | None] = None
    dtype: str | None = _one_of(*TOKEN_TYPES)
    train: Node | None = None
    val: Node | None = None
    test: Node | None = None
    collate: Node | None = None
    transform: Node | None = None
    eval_transform: Node | None = None
    batch_transform: Node | None = None
    shuffle: bool | None = None
    drop_last: bool | None = None
    sampler: Node | None = None
    batch_sampler: Node | None = None
    weights: dict[str, float] | None = _rule("at least 0, and not all 0", _are_shares)
    lanes: int | None = _between(1, 4096)

    @property
    def source(self) -> SourceEntry:
        return SOURCES[self.name]


@dataclass(frozen=True)
class TrainerSettings:
    max_epochs: int | None = _between(1)
    max_steps: int | None = _between(1)
    max_tokens: int | None = _between(1)
    max_minutes: float | None = _positive()
    patience: int | None = _between(1)
    final_weights: str | None = _one_of("last", "best")
    batch_size: Defining[int] = _between(1, default=64)
    micro_batch_size: int | None = _between(1)
    group_by_length: bool = False
    eval_batch_size: int | None = _between(1)
    eval_every: int | None = _between(1)
    max_eval_batches: int | None = _between(1)
    clip_grad_norm: Defining[float | None] = _positive()
    ema: Defining[float | None] = _rule("above 0 and below 1", lambda value: 0 < value < 1)
    skip_steps: Defining[list[int] | None] = _rule("steps from 1 on", _are_positive)
    device: Launch[str] = _rule("auto, cpu, mps, cuda or cuda:N", _DEVICES.fullmatch, "auto")
    threads: Launch[int | None] = _between(1, 4096)
    precision: str = _one_of("auto", "fp32", "tf32", "bf16", "fp16", default="auto")
    eval_precision: str = _one_of("fp32", "bf16", "fp16", default="fp32")
    layout: str = _one_of("auto", "contiguous", "channels_last", default="auto")
    onednn_matmul: bool = False
    compile: Any = _one_of(False, True, *_COMPILE_MODES, default=False)
    activation_checkpointing: bool = False
    deterministic: bool = False
    bitwise: Defining[bool] = False
    approximate: bool = False
    log_every: Incidental[int] = _between(1, default=50)
    checkpoint_every: Incidental[int | None] = _between(1)
    checkpoint_minutes: Incidental[float] = _positive(5.0)
    keep_checkpoints: Incidental[int] = _between(1, default=3)
    plot: Incidental[bool] = True
    overfit: Defining[bool] = False
    profile: Incidental[bool] = False

    def final_step(self, last_step: int, best_step: int | None) -> int:
        """The step whose weights and metrics a finished run ends with."""
        choice = self.final_weights or ("best" if self.patience else "last")
        return best_step if choice == "best" and best_step else last_step


@dataclass(frozen=True)
class SchedulerSettings:
    name: str = _one_of(*_SCHEDULERS.split(), default="constant")
    step_size: int = _between(1, default=1)
    gamma: float = _positive(0.1)
    milestones: list[int] | None = _rule("epochs above 0", _are_positive)
    warmup_fraction: float = _rule("at least 0 and below 1", lambda value: 0 <= value < 1, 0.0)
    warmup_steps: int | None = _between(0)
    min_factor: float | None = _between(0, 1)
    decay_fraction: float = _rule("above 0 and at most 1", lambda value: 0 < value <= 1, 0.2)
    factor: float = _rule("above 0 and below 1", lambda value: 0 < value < 1, 0.1)
    patience: int = _between(0, default=10)
    _target_: str | None = None
    arguments: Node | None = None
    """Those of `_target_`, which a config has in the same mapping."""

    @property
    def depends_on_length(self) -> bool:
        stretches = self.name == "multistep" and self.milestones is None
        return stretches or self.name in ("cosine", "onecycle", "linear", "wsd", "custom")


@dataclass(frozen=True)
class PhaseSettings:
    name: str = ""
    match: list[str] | str = _rule("one or more patterns", bool, "")
    repeat: int = _between(1, 10_000, default=1)
    every: int = _between(1, default=1)
    optimizer: Node | None = _rule("a mapping with a _target_", lambda node: "_target_" in node)


@dataclass(frozen=True)
class DistSettings:
    name: Launch[str] = _one_of("vanilla", "slurm", "deepspeed", default="vanilla")
    nproc: Launch[int | None] = _between(1, 1024)
    nnodes: Launch[int | None] = _between(1, 100_000)
    node_rank: int | None = _between(0)
    init_method: str | None = None
    backend: str | None = _one_of("nccl", "gloo")
    timeout_s: float = _between(1, 10**6, default=600.0)
    tensor_parallel: Launch[int] = _between(1, default=1)
    pipeline_parallel: Launch[int] = _between(1, default=1)
    stop_margin_s: float | None = _positive()
    max_requeues: int = _between(0, default=20)
    gpus: int | None = _between(0)
    cpus: int | None = _between(1)
    memory: str | None = _rule("a size such as 32G", re.compile(r"\d+[KMGT]?B?", re.I).fullmatch)
    partition: str | None = None
    account: str | None = None
    time: str = _rule("minutes, H:MM:SS or D-HH", lambda t: parse_duration(t) is not None, "60")
    setup: list[str] = field(default_factory=list)
    sbatch: Node | None = None
    wait: bool = True
    dry_run: bool = False


@dataclass(frozen=True)
class EngineSettings:
    name: str = _one_of("auto", *ENGINES, default="auto")
    find_unused_parameters: bool = False
    zero_stage: int = _between(0, 3, default=2)
    offload: bool = False
    config_file: str | None = None
    config: Node | None = None
    schedule: str = _one_of("1f1b", "gpipe", default="1f1b")
    stages: list[str] | None = None


@dataclass(frozen=True)
class SweepSettings:
    parallel: int | None = _between(1, 1024)
    halving: int | None = _between(2, 1024)
    finalists: int | None = _between(1)
    zip: list[str] | None = None


@dataclass(frozen=True)
class TensorPlan:
    column: list[str] = field(default_factory=list)
    row: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Settings:
    seed: Defining[int] = _between(0, 2**63 - 1, default=0)
    run_dir: Incidental[str | None] = None
    remote: Incidental[str | None] = _rule("a URL such as s3://lab/run", lambda url: "://" in url)
    init_from: Defining[str | None] = None
    init_skip: Defining[list[str] | None] = None
    freeze: Defining[list[str] | None] = None
    param_groups: Defining[list[Node] | None] = None
    phases: Defining[list[PhaseSettings] | None] = _rule(
        "1 to 64 entries", lambda p: 0 < len(p) < 65
    )
    vars: object = None
    _label_: object = None
    metrics: Node | None = None
    callbacks: Node | None = None
    allow_changed_code: Incidental[bool] = False
    allow_changed_files: Incidental[list[str] | None] = None
    imports: Incidental[list[str] | None] = None
    secret_keys: Incidental[list[str] | None] = None
    plain_keys: Incidental[list[str] | None] = None
    optimized_metric: str | None = None
    optimized_mode: str = _one_of("auto", "min", "max", default="auto")
    model: Defining[Node] = field(default_factory=dict)
    task: Defining[Node] = field(default_factory=dict)
    optimizer: Defining[Node] = field(default_factory=dict)
    logger: Incidental[Node | None] = None
    data: Defining[DataSettings] = field(default_factory=DataSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    scheduler: Defining[SchedulerSettings] = field(default_factory=SchedulerSettings)
    dist: Incidental[DistSettings] = field(default_factory=DistSettings)
    engine: Launch[EngineSettings] = field(default_factory=EngineSettings)
    tensor_plan: TensorPlan = field(default_factory=TensorPlan)
    sweep: Incidental[SweepSettings] = field(default_factory=SweepSettings)

    @property
    def engine_name(self) -> str:
        if self.engine.name != "auto":
            return self.engine.name
        by_launcher = "deepspeed" if self.dist.name == "deepspeed" else "ddp"
        return "pipeline" if self.dist.pipeline_parallel > 1 else by_launcher


class KeyInfo(NamedTuple):
    hint: Any
    """The key's annotation. None if the schema lacks the key."""
    kind: Any
    """The type of its value, or of its items."""
    role: Role
    rule: Mapping[str, Any]


@cache
def key_info(key: str) -> KeyInfo:
    """What the schema says of a dotted key."""
    kind: Any = Settings
    role = Role.ADJUSTABLE
    for name in key.split("."):
        found = getattr(kind, "__dataclass_fields__", {}).get(name) or field()
        hint, role = (
            get_args(found.type) if get_origin(found.type) is Annotated else (found.type, role)
        )
        kind = hint
        while get_origin(kind) in (UnionType, list):
            kind = get_args(kind)[0]
    return KeyInfo(hint, kind, role, found.metadata)


def is_set(node: Node | None) -> bool:
    return bool(node and node.get("_target_"))


def task_kind(node: Node) -> str:
    """A built-in task's name, "auto" or "custom". The node's `name` is only a label."""
    built_in = "anyrank.trainer.tasks."
    target = str(node.get("_target_", f"{built_in}auto"))
    return target.removeprefix(built_in) if target.startswith(built_in) else "custom"


def named_nodes(data: DataSettings, split: str) -> dict[str, Node]:
    """Those of data.SPLIT.NAME, sorted, since the order of keys makes no other experiment."""
    node = {} if is_set(getattr(data, split)) else getattr(data, split) or {}
    named = {name: item for name, item in node.items() if isinstance(item, dict) and item}
    names = sorted(name for name in named if is_set(named[name]) or data.source.is_text)
    return {name: named[name] for name in names}


def held_out_nodes(data: DataSettings) -> dict[str, Node]:
    """By the name of the split: val and test, or val/NAME and test/NAME."""
    nodes = {}
    for split in ("val", "test"):
        if is_set(node := getattr(data, split)):
            nodes[split] = node
        nodes |= {f"{split}/{name}": item for name, item in named_nodes(data, split).items()}
    return nodes


def sampler_key(data: DataSettings) -> str | None:
    return next((key for key in SAMPLER_KEYS if is_set(getattr(data, key))), None)


def needs_micro_batches(settings: Settings) -> bool:
    trainer = settings.trainer
    return trainer.bitwise or trainer.group_by_length or settings.dist.pipeline_parallel > 1


def default_micro_batch_size(settings: Settings, data_ranks: int, has_norms: bool = False) -> int:
    """Where BatchNorm must see micro-batches, they are the same on any number of data ranks."""
    if settings.trainer.bitwise:
        return math.ceil(settings.trainer.batch_size / _BITWISE_MICRO_BATCHES)
    if has_norms and needs_micro_batches(settings):
        data_ranks = 1
    stages = settings.dist.pipeline_parallel
    per_rank = 2 * stages if stages > 1 else 1
    if settings.trainer.group_by_length:
        per_rank = max(per_rank, math.ceil(_LENGTH_GROUPS / data_ranks))
    return math.ceil(settings.trainer.batch_size / (data_ranks * per_rank))


def eval_micro_batch_size(
    trainer: TrainerSettings, earlier: Node, in_training: int | None, limit: int | None
) -> int:
    """By default no more than training takes at once. `earlier` are a stored run's choices.

    A run keeps its size, so that a collate function's draws stay the same in each evaluation.
    """
    default = min(in_training or EVAL_BATCH_SIZE, EVAL_BATCH_SIZE)
    kept = earlier.get("eval_micro_batch_size", EVAL_BATCH_SIZE) if earlier else default
    size = trainer.eval_batch_size or kept
    return min(size, limit or size)
