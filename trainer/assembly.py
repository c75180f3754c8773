"""Putting a training run's parts together, at its start or where a checkpoint left it."""

from dataclasses import astuple, dataclass, replace
from pathlib import Path

from torch import nn

from ..data.feed import Feed
from ..general_util.errors import UserError
from ..general_util.world import World
from . import building
from .checkpoint import Checkpoint
from .checkpointing import from_rank_0, newest_usable
from .choices import Choices, describe_workload, make_choices
from .config.compose import absolute
from .config.schema import Node
from .datasets import DataInfo, load_data
from .engines import Engine, Ingredients, create_engine
from .job import Job
from .progress import Length, Objective, Progress
from .runtime import describe_hardware, tune_allocator
from .stored_model import initial_weights
from .tasks import build_task, is_classification
from .weights import load_weights


@dataclass(frozen=True)
class Parts:
    engine: Engine
    feed: Feed
    held_out: dict[str, Feed]
    length: Length
    objective: Objective
    progress: Progress
    choices: Choices
    info: DataInfo
    parameters: int


def assemble(job: Job, world: World, stored: Node) -> Parts:
    """`stored` is the earlier attempt's run.json, or empty. Nothing is written here."""
    settings = job.settings
    splits, info = load_data(settings.data)
    if len(splits) < 2:
        raise UserError("there is no data to evaluate on.\nSet data.val_fraction above 0.")
    _check_data(job, world, info, stored.get("data"))
    model = building.build_model(settings.model, info, settings.seed)
    if settings.trainer.overfit:
        building.prepare_for_overfitting(model, splits, settings.trainer.batch_size)
    task = build_task(settings.task, info.classes is not None)
    samples = splits.pop("train")
    example = building.example_of(samples, info)
    multiply_adds, names = building.try_out(model, task, example, info)
    objective = Objective.of(settings, list(splits), names)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    tune_allocator(parameters)

    hardware = describe_hardware(world.device)
    classifies = info.classes is not None or is_classification(task)
    may_halve = classifies and settings.trainer.precision == "auto"
    workload = describe_workload(model, example.inputs, multiply_adds, may_halve, hardware)
    choices = make_choices(settings, world, hardware, workload, stored.get("choices", {}))
    feed = building.training_feed(samples, info, settings, world, choices)
    held_out = building.evaluation_feeds(splits, info, settings, world, choices.channels_last)
    length = Length.of(settings.trainer, feed.plan.steps_per_epoch)
    if settings.trainer.overfit:
        length = replace(length, total_steps=length.steps_per_epoch)

    checkpoint = None
    if world.rank == 0 and stored:
        checkpoint = newest_usable(job.folder, stored.get("checkpoint_step"))
    progress = Progress(**world.broadcast(checkpoint.progress if checkpoint else {}))
    if progress.step > length.total_steps:
        raise UserError(
            f"{job.folder} is at step {progress.step}, and this run would end at step "
            f"{length.total_steps}.\nRaise trainer.max_epochs or max_steps, or use anyrank resume."
        )
    if stored and (stored["optimized_metric"], stored["optimized_mode"]) != astuple(objective):
        progress = replace(progress, best_step=None, best_value=None, stale_evaluations=0)
        if progress.evaluated_step == progress.step > 0:
            objective.judge(progress)
    if progress.step:
        _load_checkpoint(model, checkpoint, world, job.folder)
    elif settings.init_from:
        _load_initial_weights(model, absolute(settings.init_from), world)
    ingredients = Ingredients(
        model,
        example.inputs,
        building.on_device(task, world.device),
        building.optimizer_factory(settings, choices.precision, model),
        world,
        settings,
        choices.precision,
        choices.channels_last,
    )
    engine = create_engine(ingredients)
    engine.import_optimizer(
        from_rank_0(world, checkpoint.parts(weights=False) if checkpoint else ())
    )
    return Parts(engine, feed, held_out, length, objective, progress, choices, info, parameters)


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
    entries = from_rank_0(world, checkpoint.parts(weights=True) if checkpoint else ())
    load_weights(model, ((key.removeprefix("model/"), value) for key, value in entries), folder)


def _load_initial_weights(model: nn.Module, source: Path, world: World) -> None:
    parts = initial_weights(source) if world.rank == 0 else ()
    load_weights(model, from_rank_0(world, parts), source)
