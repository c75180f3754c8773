"""Putting a training run's parts together, at its start or where a checkpoint left it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...data.batch import MicroBatch
from ...data.feed import Feed
from ...data.splits import DataInfo
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..config.batches import default_micro_batch_size
from ..config.job import Job
from ..config.schema import Node, Settings
from ..engines import create_engine
from ..engines.base import Engine, EngineInputs
from ..engines.model.modules import switch_off_dropout
from ..storage.checkpoint import Checkpoint
from ..storage.nested import encode
from ..storage.record import Record
from ..tasks.language import CausalLM
from ..tasks.supervised import Classification
from ..tasks.task import Task
from ..training.evaluation import Evaluator
from ..training.hooks import Callback
from ..training.objective import Objective, UnknownMetric
from ..training.progress import Length, Progress
from .auto import Choices, Workload, describe_hardware, describe_workload, make_choices
from .data import load_data
from .data_checks import checked_data
from .feeds import evaluation_feeds, example_of, training_feed
from .model import filled_in, size_lazy_layers, with_models_precision
from .optimizer import optimizer_factory
from .param_groups import ParameterGroup, assign_groups, freeze
from .recipe import build_callbacks, build_objective
from .starting_model import StartingModel
from .task import build_metrics, build_task
from .torch_settings import tune_allocator

log = get_child_logger("train")


@dataclass(frozen=True)
class TrainingParts:
    engine: Engine
    feed: Feed
    evaluator: Evaluator
    length: Length
    objective: Objective
    progress: Progress
    choices: Choices
    info: DataInfo
    groups: list[ParameterGroup]
    parameters: int
    frozen: set[str]
    """The checkpoint keys of the parameters that are never trained."""
    filled_in: Node
    callbacks: dict[str, Callback]
    callback_states: dict[str, Any]


def build_parts(
    job: Job, world: World, stored: Record | None, checkpoint: Checkpoint | None
) -> TrainingParts:
    """`stored` is the earlier attempt's run.json, and only rank 0 has the checkpoint to go on from.

    Nothing is written here.
    """
    settings, trainer = job.settings, job.settings.trainer
    splits, info = load_data(settings)
    if len(splits) < 2:
        raise UserError("there is no data to evaluate on.\nSet data.val_fraction above 0.")
    info = checked_data(job, world, splits, info, stored)
    start = StartingModel(job, world, checkpoint)
    model = start.build(info)
    splits = with_models_precision(splits, model)
    samples = splits.pop("train")
    if trainer.overfit:
        switch_off_dropout(model)
        samples = samples.subset(np.arange(min(trainer.batch_size, len(samples))))
    size = trainer.micro_batch_size or default_micro_batch_size(settings, world.mesh.data)
    task = build_task(settings, info, model, samples, is_split=size < trainer.batch_size)
    example = cache(partial(example_of, samples, info))
    size_lazy_layers(model, task, example)
    metrics = build_metrics(settings, task, world)
    objective = build_objective(settings, list(splits), task, metrics)
    freeze(model, settings.freeze)
    groups = assign_groups(model, settings.param_groups)
    named = model.named_parameters(remove_duplicate=False)  # A list would keep them all whole.
    frozen = {f"model/{name}" for name, parameter in named if not parameter.requires_grad}
    parameters = sum(parameter.numel() for parameter in model.parameters())
    tune_allocator(parameters)

    choices = _choose(settings, world, model, task, example, info, stored.choices if stored else {})
    feed = training_feed(samples, info, settings, world, choices)
    held_out = evaluation_feeds(splits, info, settings, world, choices.channels_last)
    length = Length.of(trainer, feed.plan.steps_per_epoch)
    if trainer.overfit:
        length = replace(length, total_steps=length.steps_per_epoch)
    progress = Progress(**world.broadcast(checkpoint.progress if checkpoint else {}))
    if stored:
        _continue_progress(progress, job, length, objective, stored)
    start.load(model)
    _check_can_be_saved(model)

    make_optimizer = optimizer_factory(settings, choices.precision, model, groups)
    engine = create_engine(
        EngineInputs(
            model,
            example,
            task,
            make_optimizer,
            world,
            settings,
            choices.precision,
            choices.channels_last,
        )
    )
    callback_states = engine.state.import_optimizer(start.other_entries())
    return TrainingParts(
        engine,
        feed,
        Evaluator(engine, held_out, metrics),
        length,
        objective,
        progress,
        choices,
        info,
        groups,
        parameters,
        frozen,
        filled_in(settings.model, info),
        build_callbacks(settings),
        callback_states,
    )


def _choose(
    settings: Settings,
    world: World,
    model: nn.Module,
    task: Task,
    example: Callable[[], MicroBatch],
    info: DataInfo,
    earlier: Node,
) -> Choices:
    hardware, workload = describe_hardware(world.device), Workload(0, False, False)
    if world.rank == 0 and not earlier:
        classifies = info.classes is not None or isinstance(task, Classification | CausalLM)
        may_halve = classifies and settings.trainer.precision == "auto"
        may_restride = settings.trainer.layout == "auto"
        workload = describe_workload(model, task, example, may_halve, may_restride, hardware)
    return make_choices(settings, world, hardware, workload, earlier)


def _continue_progress(
    progress: Progress, job: Job, length: Length, objective: Objective, stored: Record
) -> None:
    if progress.step > length.total_steps:
        raise UserError(
            f"{job.folder} is at step {progress.step}, and this run would end at step "
            f"{length.total_steps}.\nRaise trainer.max_epochs or max_steps, or use anyrank resume."
        )
    if length.total_steps != stored.total_steps:
        progress.stop_requested = False
    with suppress(UnknownMetric):  # A metric that is new appears in the next evaluation.
        objective.settle(progress.metrics)
    was = stored.optimized_metric, stored.optimized_mode
    if stored.optimized_metric and was != (objective.metric, objective.mode):
        progress.best_step, progress.best_value, progress.stale_evaluations = None, None, 0
        if objective.metric and progress.evaluated_step == progress.step:
            objective.judge(progress)


def _check_can_be_saved(model: nn.Module) -> None:
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):  # Better refused now than at the first checkpoint.
            encode(value, name, id)
