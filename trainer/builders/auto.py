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
from ...general_util.trial import TrialFailed, try_on_copy
from ..config.batches import default_micro_batch_size, needs_micro_batches
from ..config.job import Job
from ..config.schema import Node
from ..engines.model.modules import count_work
from ..engines.task_step import run_on_example
from ..tasks.task import Task
from .torch_settings import threads_for

# Below this much arithmetic per step, casting costs more than the narrower type saves.
_MIN_WORK_FOR_HALF = 3 * 10**7


@dataclass(frozen=True)
class Workload:
    multiply_adds: int
    """In one sample's forward pass."""
    takes_channels_last: bool
    """It has convolutions, and runs on images in that layout."""
    takes_half: bool
    """It runs under autocast, and classifies: bf16 would round a regression's 2003 to 2000."""


def choose_precision(accelerator: Accelerator, workload: Workload, batch_size: int) -> str:
    if not workload.takes_half or workload.multiply_adds * batch_size < _MIN_WORK_FOR_HALF:
        return "fp32"
    return accelerator.fast_half_precision() or "fp32"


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

    @property
    def channels_last(self) -> bool:
        return self.layout == "channels_last"


def describe_workload(
    model: nn.Module,
    task: Task,
    example: Callable[[], MicroBatch],
    may_halve: bool,
    may_restride: bool,
    accelerator: Accelerator,
) -> Workload:
    """Tries a copy of the model, and only where one of the choices depends on that."""
    types = {parameter.dtype for parameter in model.parameters()}
    may_halve = may_halve and types == {torch.float32} and bool(accelerator.fast_half_precision())
    may_restride = may_restride and any(isinstance(m, nn.Conv2d) for m in model.modules())
    if not (may_halve or may_restride):
        return Workload(0, False, False)
    part = example()

    def trial(copy: nn.Module) -> Workload:
        def runs(data: Any) -> bool:
            try:
                run_on_example(task, part._replace(data=data), copy)
            except (RuntimeError, TypeError):
                return False
            return True

        work = count_work(partial(run_on_example, task, part, copy))[""] // part.size
        # A model with x.view(len(x), -1) does not take channels-last.
        takes_channels_last = may_restride and runs(with_channels_last(part.data))
        takes_half = may_halve and not getattr(task, "has_fallen_back", False)
        if takes_half and accelerator == CPU:  # The CPU cannot tell what CUDA's autocast does.
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                takes_half = runs(part.data)
        return Workload(work, takes_channels_last, takes_half)

    try:
        return try_on_copy(model, trial)
    except TrialFailed:  # Perhaps it runs only on a GPU. A real fault shows in the first step.
        return Workload(0, False, False)


def choose_cut(job: Job, data_ranks: int, has_norms: bool, earlier: Node) -> tuple[int, str | None]:
    """The micro-batch size, and `Choices.norms_see`."""
    settings, trainer = job.settings, job.settings.trainer
    if trainer.micro_batch_size:
        return trainer.micro_batch_size, "micro_batch"
    if "cut" in job.options:  # The step is being run again.
        size, norms_see = job.options["cut"]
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
    if needs_micro_batches(settings):
        return size, "micro_batch"
    return size, "batch" if has_norms else None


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
        precision = earlier.get("precision") or choose_precision(
            world.accelerator, workload, trainer.batch_size
        )
    if layout == "auto":
        layout = earlier.get("layout") or choose_layout(world.accelerator, workload, precision)
    size, norms_see = choose_cut(job, world.mesh.data, has_norms, earlier)
    threads = threads_for(trainer, world)
    return world.broadcast(Choices(precision, layout, size, threads, norms_see, masters))
