"""What `auto` chooses. The rules are pure functions of the model, the batch size and the hardware.

Nothing is timed at run time, because precision and layout change the bits of the result.
docs/performance.md has the measurements behind the rules.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ...data.batch import MicroBatch, with_channels_last
from ...general_util.accelerator import CPU, Accelerator
from ...general_util.distributed.world import World
from ...general_util.logger import get_child_logger
from ...general_util.tensors import tensors_in
from ...general_util.trial import TrialFailed, is_large, try_on_copy
from ..config.job import Job
from ..config.schema import (
    Node,
    default_micro_batch_size,
    eval_micro_batch_size,
    needs_micro_batches,
)
from ..engines.inputs import shortest
from ..engines.modules import count_work
from ..engines.task_step import run_on_example
from ..tasks.task import TaskRunner
from .torch_settings import threads_for

# Below this much arithmetic per step, casting costs more than the narrower type saves.
_MIN_WORK_FOR_HALF = 3 * 10**7
_NO_CLASSIFIER = "the loss is not known to compare logits, and bf16 rounds 2003 to 2000"

log = get_child_logger("train")


@dataclass(frozen=True)
class Workload:
    multiply_adds: int
    """In one sample's forward pass."""
    takes_channels_last: bool
    """It has convolutions, and runs on images in that layout."""
    against_half: str | None
    """Why it must stay in fp32, as the end of a sentence."""


def reason_for_fp32(accelerator: Accelerator, workload: Workload, batch_size: int) -> str | None:
    if not accelerator.fast_half_precision():
        return "this device has no fast half precision"
    is_small = workload.multiply_adds * batch_size < _MIN_WORK_FOR_HALF
    return workload.against_half or ("a step is too small to gain from it" if is_small else None)


def choose_precision(accelerator: Accelerator, workload: Workload, batch_size: int) -> str:
    half = accelerator.fast_half_precision()
    return half if half and not reason_for_fp32(accelerator, workload, batch_size) else "fp32"


def choose_layout(accelerator: Accelerator, workload: Workload, precision: str) -> str:
    gains = workload.takes_channels_last and accelerator.gains_from_channels_last(precision)
    return "channels_last" if gains else "contiguous"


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

    @property
    def channels_last(self) -> bool:
        return self.layout == "channels_last"


def describe_workload(
    model: nn.Module,
    task: TaskRunner,
    example: Callable[[], MicroBatch],
    may_halve: bool,
    may_restride: bool,
    accelerator: Accelerator,
) -> Workload:
    """Tries a copy of the model, and only where one of the choices depends on that."""
    against_half = _against_half(model, task)
    may_halve = may_halve and not against_half and bool(accelerator.fast_half_precision())
    may_restride = may_restride and any(isinstance(m, nn.Conv2d) for m in model.modules())
    if not (may_halve or may_restride):
        return Workload(0, False, against_half)
    whole = example()
    part = shortest(whole, model, partial(run_on_example, task))
    share = _values_in(part) / _values_in(whole)

    def trial(copy: nn.Module) -> Workload:
        def runs(data: Any) -> bool:
            try:
                run_on_example(task, part._replace(data=data), copy)
            except (RuntimeError, TypeError):
                return False
            return True

        work = count_work(partial(run_on_example, task, part, copy))[""] / share / part.size
        # A model with x.view(len(x), -1) does not take channels-last.
        takes_channels_last = may_restride and runs(with_channels_last(part.data))
        reason = _NO_CLASSIFIER if getattr(task, "has_fallen_back", False) else against_half
        # The CPU cannot tell what CUDA's autocast refuses. There, the first step does.
        if may_halve and not reason and accelerator == CPU:
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                reason = None if runs(part.data) else "the model fails under autocast"
        return Workload(int(work), takes_channels_last, reason)

    try:
        return try_on_copy(model, trial, exact=False)
    except TrialFailed as error:  # Perhaps it runs only on a GPU. A fault shows in the first step.
        if accelerator != CPU and is_large(model):  # Each weight is used about once or more.
            return Workload(sum(own.numel() for own in model.parameters()), False, against_half)
        cause = str(error).splitlines()[0].rstrip(".")
        return Workload(0, False, f"the model fails a trial on the CPU ({cause})")


def _values_in(part: MicroBatch) -> int:
    return sum(own.numel() for own in tensors_in(part.data)) or 1


def _against_half(model: nn.Module, task: TaskRunner) -> str | None:
    if not task.compares_logits:
        return _NO_CLASSIFIER
    others = {parameter.dtype for parameter in model.parameters()} - {torch.float32}
    return f"the model has weights in {min(map(str, others))}" if others else None


def choose_cut(job: Job, data_ranks: int, has_norms: bool, earlier: Node) -> tuple[int, str | None]:
    """The micro-batch size, and `Choices.norms_see`."""
    settings, trainer = job.settings, job.settings.trainer
    if trainer.micro_batch_size:
        return trainer.micro_batch_size, "micro_batch"
    if job.cut:  # The step is being run again.
        size, norms_see = job.cut
        if norms_see == "micro_batch" or size * data_ranks >= trainer.batch_size:
            return size, norms_see
        if not has_norms:
            return size, "micro_batch"
    elif has_norms and earlier.get("micro_batch_size", math.inf) < trainer.batch_size:
        # In formats 1 and 2, which do not say, it saw one rank's samples.
        size, norms_see = earlier["micro_batch_size"], earlier.get("norms_see", "micro_batch")
        if norms_see == "micro_batch":
            return size, norms_see
    size = default_micro_batch_size(settings, data_ranks, has_norms)
    size = min(size, _limit("max_micro_batch_size", job, earlier) or size)
    if needs_micro_batches(settings):
        return size, "micro_batch"
    return size, "batch" if has_norms else None


def _limit(name: str, job: Job, earlier: Node) -> int | None:
    return getattr(job, name) or earlier.get(name)


def make_choices(
    job: Job,
    world: World,
    workload: Workload,
    earlier: Node,
    has_norms: bool,
    masters: str | None,
) -> Choices:
    """Rank 0 chooses for all. What `auto` chose in an earlier attempt is kept."""
    trainer = job.settings.trainer
    precision, layout = trainer.precision, trainer.layout
    if precision == "auto":
        precision = job.precision or earlier.get("precision", "auto")
    if precision == "auto":
        weighed = world.accelerator, workload, trainer.batch_size
        precision = choose_precision(*weighed)
        if reason := reason_for_fp32(*weighed):
            log.info(f"trainer.precision=auto stays in fp32, since {reason}.")
    if layout == "auto":
        layout = earlier.get("layout") or choose_layout(world.accelerator, workload, precision)
    size, norms_see = choose_cut(job, world.mesh.data, has_norms, earlier)
    limits = [_limit(f"max_{name}_batch_size", job, earlier) for name in ("micro", "eval")]
    in_evaluation = eval_micro_batch_size(trainer, earlier, size, limits[1])
    if limits[0] and not trainer.eval_batch_size:
        in_evaluation = min(in_evaluation, limits[0])
    threads = threads_for(trainer, world)
    choices = Choices(precision, layout, size, threads, norms_see, masters, in_evaluation, *limits)
    return world.broadcast(choices)
