"""Putting a training run's parts together, at its start or where a checkpoint left it."""

from dataclasses import astuple, dataclass, replace
from pathlib import Path

from torch import nn

from ...data.feed import Feed
from ...data.splits import DataInfo
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ..config.job import Job
from ..config.schema import Node
from ..engines import Engine, EngineInputs, create_engine
from ..optim.schedules import Schedule, build_schedule
from ..storage.checkpoint import Checkpoint, newest_usable
from ..storage.record import Record
from ..storage.weights import load_weights
from ..tasks.supervised import is_classification
from ..training.progress import Length, Objective, Progress
from .auto import Choices, describe_hardware, describe_workload, make_choices
from .data import load_data
from .feeds import evaluation_feeds, training_feed
from .model import build_model, example_of, prepare_for_overfitting, try_out
from .optimizer import optimizer_factory
from .stored_model import initial_weights
from .task import build_task, on_device
from .torch_settings import tune_allocator


@dataclass(frozen=True)
class TrainingParts:
    engine: Engine
    feed: Feed
    held_out: dict[str, Feed]
    length: Length
    schedule: Schedule
    objective: Objective
    progress: Progress
    choices: Choices
    info: DataInfo
    parameters: int


def build_parts(job: Job, world: World, stored: Record | None) -> TrainingParts:
    """`stored` is the earlier attempt's run.json, if there was one. Nothing is written here."""
    settings = job.settings
    splits, info = load_data(settings.data)
    if len(splits) < 2:
        raise UserError("there is no data to evaluate on.\nSet data.val_fraction above 0.")
    _check_data(job, world, info, stored.data if stored else None)
    model = build_model(settings.model, info, settings.seed)
    if settings.trainer.overfit:
        prepare_for_overfitting(model, splits, settings.trainer.batch_size)
    task = build_task(settings.task, info.classes is not None)
    samples = splits.pop("train")
    example = example_of(samples, info)
    multiply_adds, names = try_out(model, task, example, info)
    objective = Objective.of(settings, list(splits), names)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    tune_allocator(parameters)

    hardware = describe_hardware(world.device)
    classifies = info.classes is not None or is_classification(task)
    may_halve = classifies and settings.trainer.precision == "auto"
    workload = describe_workload(model, example.inputs, multiply_adds, may_halve, hardware)
    choices = make_choices(settings, world, hardware, workload, stored.choices if stored else {})
    feed = training_feed(samples, info, settings, world, choices)
    held_out = evaluation_feeds(splits, info, settings, world, choices.channels_last)
    length = Length.of(settings.trainer, feed.plan.steps_per_epoch)
    if settings.trainer.overfit:
        length = replace(length, total_steps=length.steps_per_epoch)

    checkpoint = None
    if world.rank == 0 and stored:
        checkpoint = newest_usable(job.folder, stored.checkpoint_step)
    progress = Progress(**world.broadcast(checkpoint.progress if checkpoint else {}))
    if progress.step > length.total_steps:
        raise UserError(
            f"{job.folder} is at step {progress.step}, and this run would end at step "
            f"{length.total_steps}.\nRaise trainer.max_epochs or max_steps, or use anyrank resume."
        )
    if stored and (stored.optimized_metric, stored.optimized_mode) != astuple(objective):
        progress = replace(progress, best_step=None, best_value=None, stale_evaluations=0)
        if progress.evaluated_step == progress.step > 0:
            objective.judge(progress)
    if progress.step:
        _load_checkpoint(model, checkpoint, world, job.folder)
    elif settings.init_from:
        # A relative path means what it meant where the run was first started.
        started_in = stored.attempts[0]["working_dir"] if stored else job.working_dir
        _load_initial_weights(model, started_in / Path(settings.init_from).expanduser(), world)
    inputs = EngineInputs(
        model,
        example.inputs,
        on_device(task, world.device),
        optimizer_factory(settings, choices.precision, model),
        world,
        settings,
        choices.precision,
        choices.channels_last,
    )
    engine = create_engine(inputs)
    engine.state.import_optimizer(
        world.broadcast_items(checkpoint.parts(weights=False) if checkpoint else ())
    )
    schedule = build_schedule(settings.scheduler, length.steps_per_epoch, length.total_steps)
    return TrainingParts(
        engine, feed, held_out, length, schedule, objective, progress, choices, info, parameters
    )


def _check_data(job: Job, world: World, info: DataInfo, stored: Node | None) -> None:
    allowed = job.settings.data.allow_changed
    if info.fingerprint != world.broadcast(info.fingerprint) and not allowed:
        raise UserError(
            f"ranks 0 and {world.rank} see different data.\nGive every node the same files. "
            "If a dataset only differs in rounding, set data.allow_changed=true."
        )
    if stored and DataInfo(**stored) != info and not allowed:
        raise UserError(
            f"the data has changed since {job.folder} was trained on it.\nRestore it, "
            "choose another run_dir, or go on regardless with data.allow_changed=true."
        )


def _load_checkpoint(
    model: nn.Module, checkpoint: Checkpoint | None, world: World, folder: Path
) -> None:
    """Only rank 0 has the checkpoint."""
    entries = world.broadcast_items(checkpoint.parts(weights=True) if checkpoint else ())
    load_weights(model, ((key.removeprefix("model/"), value) for key, value in entries), folder)


def _load_initial_weights(model: nn.Module, source: Path, world: World) -> None:
    parts = initial_weights(source) if world.rank == 0 else ()
    load_weights(model, world.broadcast_items(parts), source)
