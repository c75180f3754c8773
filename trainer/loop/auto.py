"""What `auto` chooses: the precision, the layout and the sizes of micro-batches.

One trial finds the facts about the model. The rules are pure functions of those, the batch
size and the hardware. Nothing is timed, because precision and layout change the bits of the result.
docs/guarantees/performance.md has the measurements behind the rules.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...data.batch import MicroBatch, with_channels_last
from ...data.splits import DataInfo
from ...general_util import log
from ...general_util.accelerator import CPU, Accelerator
from ...general_util.distributed.world import World
from ...general_util.tensors import tensors_in
from ...general_util.trial import TrialFailed, is_large, try_on_copy
from ..config import Job, Node, TrainerSettings
from ..config.schema import default_micro_batch_size, eval_micro_batch_size, needs_micro_batches
from ..engines.inputs import shortened
from ..engines.modules import batch_norms, count_work
from ..engines.task_step import run_on_example
from ..tasks.task import TaskRunner
from .torch_settings import threads_for

# Below this much arithmetic per step, casting costs more than the narrower type saves.
_MIN_WORK_FOR_HALF = 3 * 10**7
# Below this, a GPU waits for the host, and four micro-batches take longer than a padded one.
_FEWEST_TOKENS_TO_GROUP_ON_GPU = 4096
_ACTIVATION_BYTES_ON_CPU = 2**32


@dataclass
class ModelFacts:
    """A fact that was not asked for, or could not be found out, keeps its default."""

    multiply_adds: int = 0
    """In one sample's forward pass."""
    takes_channels_last: bool = False
    """It has convolutions, and runs on images in that layout."""
    against_half: str | None = None
    """Why it must stay in fp32, as the end of a sentence."""
    runs: bool = False
    """On a CPU, in the types that its weights have now."""


def find_facts(
    model: nn.Module,
    task: TaskRunner,
    example: Callable[[], MicroBatch],
    accelerator: Accelerator,
    trainer: TrainerSettings,
    asks_runs: bool = False,
) -> ModelFacts:
    """From a copy on the CPU. None is made unless an answer depends on it."""
    reason = _reason_against_half(model, task)
    may_halve = trainer.precision == "auto" and not reason and accelerator.fast_half_precision()
    may_restride = trainer.layout == "auto" and any(
        isinstance(m, nn.Conv2d) for m in model.modules()
    )
    if not (may_halve or may_restride or asks_runs):
        return ModelFacts(against_half=reason)
    part = example()

    def trial(copy: nn.Module) -> ModelFacts:
        def runs_on(data: Any) -> bool:
            with suppress(Exception):
                run_on_example(task, part._replace(data=data), copy)
                return True
            return False

        data = shortened(part.data)  # The first tokens are enough, unless it needs one length.
        data = data if data is part.data or runs_on(data) else part.data
        work = count_work(lambda: run_on_example(task, part._replace(data=data), copy))[""]
        tried, whole = (sum(map(Tensor.numel, tensors_in(d))) or 1 for d in (data, part.data))
        # A model with x.view(len(x), -1) does not take channels-last.
        takes_layout = may_restride and runs_on(with_channels_last(data))
        against = _reason_against_half(model, task)  # A guessed task may have changed.
        # The CPU cannot tell what CUDA's autocast refuses. There, the first step does.
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            if may_halve and not against and accelerator == CPU:
                with _noting_narrow_inputs(copy) as narrow:
                    against = None if runs_on(data) else "the model fails under autocast"
                for name in narrow[:1]:
                    against = f"the input of {name} is narrower than its stride, which bf16 breaks"
        return ModelFacts(int(work / (tried / whole) / part.size), takes_layout, against, True)

    try:
        return try_on_copy(model, trial, exact=False)
    except TrialFailed as error:  # It may run only on a GPU. A real fault shows in the first step.
        if accelerator != CPU and is_large(model):  # Each weight is used about once or more.
            return ModelFacts(sum(map(Tensor.numel, model.parameters())), against_half=reason)
        return ModelFacts(against_half=f"the model fails a trial on the CPU ({error})")


@contextmanager
def _noting_narrow_inputs(model: nn.Module) -> Iterator[list[str]]:
    """For such a convolution, oneDNN's bf16 weight gradient holds uninitialised memory."""
    names: list[str] = []

    def note(name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].shape[-1] < layer.stride[-1] and layer.weight.requires_grad:
            names.append(name)

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
                hooks.push(layer.register_forward_pre_hook(partial(note, name)))
        yield names


def _reason_against_half(model: nn.Module, task: TaskRunner) -> str | None:
    if not task.compares_logits:
        return "the loss is not known to compare logits, and bf16 rounds 2003 to 2000"
    others = {parameter.dtype for parameter in model.parameters()} - {torch.float32}
    return f"the model has weights in {min(map(str, others))}" if others else None


@dataclass(frozen=True)
class Choices:
    precision: str
    layout: str
    micro_batch_size: int
    threads: int
    norms_see: str | None
    """What BatchNorm takes its statistics over: "batch" or "micro_batch". None if it is absent."""
    masters: str | None
    """For trained weights that are stored in half precision: the model computes in "fp32" like
    any other, or "as_stored"."""
    eval_micro_batch_size: int
    max_micro_batch_size: int | None
    """What the size was halved to when memory ran out, in this attempt or an earlier one."""
    max_eval_batch_size: int | None
    batch_size: int

    @property
    def channels_last(self) -> bool:
        return self.layout == "channels_last"


def make_choices(
    job: Job, world: World, facts: ModelFacts, earlier: Node, has_norms: bool, masters: str | None
) -> Choices:
    """Rank 0 chooses for all. What `auto` chose in an earlier attempt is kept."""
    trainer, accelerator = job.settings.trainer, world.accelerator
    precision, layout = trainer.precision, trainer.layout
    if precision == "auto":
        settled = job.precision or earlier.get("precision")
        precision = settled or choose_precision(accelerator, facts, trainer.batch_size)
    if layout == "auto":
        layout = earlier.get("layout") or choose_layout(accelerator, facts, precision)
    limit = job.max_micro_batch_size or earlier.get("max_micro_batch_size")
    eval_limit = job.max_eval_batch_size or earlier.get("max_eval_batch_size")
    size, norms_see = _micro_batches(job, world.mesh.data, has_norms, earlier, limit)
    eval_size = eval_micro_batch_size(trainer, earlier, size, eval_limit)
    if limit and not trainer.eval_batch_size:
        eval_size = min(eval_size, limit)
    threads = threads_for(trainer, world)
    sizes = eval_size, limit, eval_limit, trainer.batch_size
    return world.broadcast(Choices(precision, layout, size, threads, norms_see, masters, *sizes))


def choose_precision(accelerator: Accelerator, facts: ModelFacts, batch_size: int) -> str:
    half = accelerator.fast_half_precision()
    if half and not facts.against_half and facts.multiply_adds * batch_size >= _MIN_WORK_FOR_HALF:
        return half
    reason = facts.against_half or "a step is too small to gain from it"
    reason = reason if half else "this device has no fast half precision"
    log.info(f"trainer.precision=auto stays in fp32, since {reason}.")
    return "fp32"


def choose_layout(accelerator: Accelerator, facts: ModelFacts, precision: str) -> str:
    gains = facts.takes_channels_last and accelerator.gains_from_channels_last(precision)
    return "channels_last" if gains else "contiguous"


def _micro_batches(
    job: Job, data_ranks: int, has_norms: bool, earlier: Node, limit: int | None
) -> tuple[int, str | None]:
    """Their size, and `Choices.norms_see`."""
    settings, trainer = job.settings, job.settings.trainer
    if trainer.micro_batch_size:
        return trainer.micro_batch_size, "micro_batch"
    was_cut = earlier.get("micro_batch_size", math.inf) < trainer.batch_size
    if job.cut:  # The step is being run again.
        size, norms_see = job.cut
        if norms_see == "micro_batch" or size * data_ranks >= trainer.batch_size:
            return size, norms_see
        if not has_norms:
            return size, "micro_batch"
    elif has_norms and was_cut and earlier.get("norms_see", "micro_batch") == "micro_batch":
        return earlier["micro_batch_size"], "micro_batch"  # BatchNorm's statistics depend on it.
    size = default_micro_batch_size(settings, data_ranks, has_norms)
    size = min(size, limit or size)
    if needs_micro_batches(settings):
        return size, "micro_batch"
    return size, "batch" if has_norms else None


def within_memory(job: Job, model: nn.Module, info: DataInfo, world: World) -> Job:
    """The job with micro-batches that fit, for a CPU, where lack of memory kills it unannounced.

    The limit follows from the model's shape and not from the machine, so that a run is repeatable.
    """
    trainer = job.settings.trainer
    is_open = not (trainer.micro_batch_size or trainer.approximate or batch_norms(model))
    if not info.text or world.device.type != "cpu" or not is_open or job.cut:
        return job
    length = min(info.text["longest"], 2 * info.text["mean_length"])
    # A pass keeps about two copies of each matrix's inputs and outputs, and three of each score.
    layers = (layer for layer in model.modules() if not isinstance(layer, nn.Embedding))
    weights = (w for layer in layers for w in layer.parameters(recurse=False))
    widths = sum(sum(w.shape[-2:]) for w in weights if not nn.parameter.is_lazy(w) and w.dim() > 1)
    config = getattr(model, "config", None)
    heads = getattr(config, "num_attention_heads", 0) * getattr(config, "num_hidden_layers", 0)
    most = max(_ACTIVATION_BYTES_ON_CPU // (4 * length * (2 * widths + 3 * heads * length) + 1), 1)
    limit = most if most < trainer.batch_size else None
    return replace(job, max_micro_batch_size=job.max_micro_batch_size or limit)


def without_padding(job: Job, task: TaskRunner, info: DataInfo, world: World) -> Job:
    """The job with trainer.group_by_length, for text that data.pack would pack and cannot."""
    data, trainer = job.settings.data, job.settings.trainer
    if data.name != "text" or data.pack is False or task.packs or trainer.group_by_length:
        return job
    tokens = trainer.batch_size * (info.text or {})["mean_length"] // world.mesh.data
    if world.device.type != "cpu" and tokens < _FEWEST_TOKENS_TO_GROUP_ON_GPU and not data.pack:
        return job
    log.info("Each batch is grouped by length into micro-batches; data.pack=false pads it whole.")
    grouping = job.config["trainer"] | {"group_by_length": True}
    return replace(job, config=job.config | {"trainer": grouping})
