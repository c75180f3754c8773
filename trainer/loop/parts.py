"""Putting a training run's parts together, at its start or where a checkpoint left it."""

import copy
import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...data.batch import MicroBatch
from ...data.checks import checked_data
from ...data.feed import Feed
from ...data.feeds import evaluation_feeds, example_of, training_feed
from ...data.held_out import TrainedSamples
from ...data.load import load_data
from ...data.samplers import with_checked_order
from ...data.splits import DataInfo
from ...general_util.accelerator import CPU, tune_allocator
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..config.data_nodes import is_set
from ..config.job import Job
from ..config.schema import Node, Settings
from ..config.targets import build
from ..engines import create_engine
from ..engines.base import Engine
from ..engines.inputs import Cut, EngineInputs
from ..engines.modules import batch_norms, switch_off_dropout
from ..engines.traits import traits_of
from ..runs.checkpoint import Checkpoint
from ..runs.pinning import starting_data
from ..runs.progress import Length, Progress
from ..runs.record import Record
from ..runs.weights import encode
from ..tasks.task import TaskRunner
from ..tasks.task_parts import TaskParts
from .auto import Choices, Workload, describe_workload, make_choices
from .build_model import Masters, filled_in, size_lazy_layers, with_models_precision
from .build_optimizer import ParameterGroup, assign_groups, assign_phases, freeze, plan_updates
from .build_schedule import build_objective
from .build_task import (
    build_metrics,
    build_task,
    check_is_causal,
    named_nodes,
    within_max_tokens,
    within_memory,
    without_padding,
)
from .callbacks import Callback, datasets_of
from .evaluation import Evaluator, HeldOutSet
from .objective import Objective, UnknownMetric
from .starting_model import StartingModel

# Building the user's callbacks.


def build_callbacks(settings: Settings) -> dict[str, Callback]:
    callbacks = {}
    for name, node in named_nodes(settings.callbacks, "callbacks").items():
        CPU.seed_everything(settings.seed)
        callbacks[name] = callback = build(node, f"callbacks.{name}")
        if not isinstance(callback, Callback):
            raise UserError(
                f"callbacks.{name} is no anyrank.Callback.\nMake it a subclass of that."
            )
        saves, loads = (
            getattr(type(callback), m) is not getattr(Callback, m)
            for m in ("state_dict", "load_state_dict")
        )
        if saves != loads:
            raise UserError(
                f"callbacks.{name} needs both state_dict and load_state_dict, or neither."
            )
        if hook := _uncalled_hook(callback):
            raise UserError(
                f"callbacks.{name} has {hook}, which is no hook of anyrank's and is never called."
                "\nName it on_start, after_step, after_evaluation or on_end, or call it from one."
            )
    return callbacks


def _uncalled_hook(callback: Callback) -> str | None:
    """A method with a name such as Lightning's on_epoch_end, which the class itself never uses."""
    kinds = [kind for kind in type(callback).__mro__ if issubclass(kind, Callback)]
    members = [item for kind in kinds for item in vars(kind).items()]
    methods = [(name, inspect.unwrap(own)) for name, own in members if inspect.isfunction(own)]
    codes, used = [method.__code__ for _, method in methods], set[Any]()
    while codes:
        code = codes.pop()
        used.update(code.co_names, (own for own in code.co_consts if isinstance(own, str)))
        codes += filter(inspect.iscode, code.co_consts)
    hooks = (name for name, _ in methods if name.startswith(("on_", "after_", "before_")))
    return next((name for name in hooks if not hasattr(Callback, name) and name not in used), None)


# Building the loggers that the config names.


_BUILT_IN = ("tensorboard", "wandb", "mlflow")


class Loggers:
    """Any number of loggers as one."""

    def __init__(self, loggers: list[Any], closing: ExitStack) -> None:
        self._loggers, self._closing = loggers, closing

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for logger in self._loggers:
            logger.log(step, dict(metrics))

    def log_image(self, step: int, name: str, path: Path) -> None:
        for logger in self._loggers:
            if hasattr(logger, "log_image"):
                logger.log_image(step, name, path)

    def close(self) -> None:
        self._closing.close()


def build_logger(job: Job, start_step: int) -> Loggers:
    """For rank 0 alone. Without a logger in the config, the result does nothing."""
    offered = {"run_dir": job.folder, "start_step": start_step, "config": job.config}
    loggers = []
    with ExitStack() as closing:
        for key, node in _logger_nodes(job.settings.logger or {}).items():
            loggers.append(logger := build(node, key, **offered))
            if hasattr(logger, "close"):
                closing.callback(logger.close)
        return Loggers(loggers, closing.pop_all())


def _logger_nodes(section: Node) -> dict[str, Node]:
    """Hydra merges the options of `logger=[a,b]`, so each built-in one has a key of its own.

    A `_target_` at the top is one more logger, and the other keys there are its arguments.
    """
    nodes = {
        name: node
        for name, node in section.items()
        if isinstance(node, dict) and "_target_" in node
        if name in _BUILT_IN or "_target_" not in section
    }
    rest = {name: value for name, value in section.items() if name not in nodes}
    keyed = {f"logger.{name}": node for name, node in nodes.items()}
    if "_target_" in rest:
        return keyed | {"logger": rest}
    if stray := [name for name, value in rest.items() if value is not None]:
        advice = f"Write logger.{next(iter(nodes))}.{stray[0]}" if nodes else "Set logger._target_"
        raise UserError(f"logger.{stray[0]} belongs to no logger.\n{advice}, or leave it out.")
    return keyed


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
    has_norms: bool
    info: DataInfo
    groups: list[ParameterGroup]
    parameters: int
    frozen: set[str]
    """The checkpoint keys of the parameters that are never trained."""
    filled_in: Node
    callbacks: dict[str, Callback]
    callback_states: dict[str, Any]
    datasets: dict[str, Any]
    """By split, for callbacks."""
    trained: TrainedSamples


def build_parts(
    job: Job, world: World, stored: Record | None, checkpoint: Checkpoint | None
) -> TrainingParts:
    """`stored` is the earlier attempt's run.json, and `checkpoint` the one to go on from.

    Nothing is written here.
    """
    settings, trainer = job.settings, job.settings.trainer
    initial = settings.init_from and world.broadcast(starting_data(job) if not world.rank else None)
    initial_info = DataInfo(**initial) if initial else None
    trained = TrainedSamples.before(job, world, bool(checkpoint or (stored and stored.step)))
    splits, info = load_data(
        settings, stored=stored, initial=initial_info, trained=trained, date=job.date
    )
    info = checked_data(job, world, splits, info, stored)
    trained.refuse_leaks()
    start, earlier = StartingModel(job, world, checkpoint), stored.choices if stored else {}
    masters = Masters(settings.freeze, earlier)
    model = start.build(info, masters.widen)
    splits = with_models_precision(splits, model)
    datasets = datasets_of(splits) if settings.callbacks else {}
    samples = splits.pop("train")
    if trainer.overfit:
        switch_off_dropout(model)
        samples = samples.subset(np.arange(min(trainer.batch_size, len(samples))))
    task = build_task(settings, info, model, samples)
    task.check_model(model)
    job = without_padding(job, task, info, world)
    job = job if earlier else within_memory(job, model, info, world)
    settings, trainer = job.settings, job.settings.trainer
    task_parts = TaskParts(task, freezes_undeclared=_began_before_format_3(stored))
    example = cache(partial(example_of, samples, info))
    size_lazy_layers(model, task, example)
    metrics = build_metrics(settings, task, world)
    objective = build_objective(settings, list(splits), task, metrics)
    learner = task_parts.with_task_modules(model)
    freeze(learner, settings.freeze)
    groups = assign_groups(learner, settings.param_groups)
    phases = assign_phases(learner, settings.phases)
    named = model.named_parameters(remove_duplicate=False)  # A list would keep them all whole.
    frozen = {f"model/{name}" for name, parameter in named if not parameter.requires_grad}
    parameters = sum(parameter.numel() for parameter in learner.parameters())
    del learner  # It would keep the layers that an engine replaces.
    if traits_of(settings).shards_weights:
        tune_allocator(parameters)
    else:  # A step allocates nothing for frozen weights.
        is_alone_on_cpu = world.size == 1 and world.device.type == "cpu"
        tune_allocator(sum(group.size for group in groups), is_alone_on_cpu)

    kind = masters.choose(model, task, task_parts.module, example, world)
    check_is_causal(model, task, example, masters.stored_types(kind), world.device)
    has_norms = bool(batch_norms(model) or batch_norms(task_parts.module))
    workload = _describe(settings, world, model, task, example, earlier, kind)
    choices = make_choices(job, world, workload, earlier, has_norms, kind)
    feed = training_feed(
        samples, info, settings, world, choices.micro_batch_size, choices.channels_last
    )
    info = with_checked_order(info, feed.order, settings, stored)
    in_evaluation = choices.eval_micro_batch_size, choices.channels_last, task.combines
    held_out = evaluation_feeds(splits, info, settings, world, *in_evaluation)
    trainer = within_max_tokens(trainer, task, samples, feed, world)
    length = Length.of(trainer, feed.plan.steps_per_epoch, feed.plan.epoch_ends)
    progress = Progress(**copy.deepcopy(checkpoint.progress if checkpoint else {}))
    if stored:
        _continue_progress(progress, job, length, objective, stored)
    start.load(model)
    _check_can_be_saved(model)

    plans = plan_updates(settings, choices.precision, model, groups, phases, length.total_steps)
    cut = Cut(
        choices.micro_batch_size,
        micro_batch_size_is_set=trainer.micro_batch_size is not None,
        norms_see_batch=choices.norms_see != "micro_batch",
        last_step=length.total_steps - 1,
        whole_and_parts=feed.whole_and_parts,
        part_size=feed.plan.part_size,
        may_cut=choices.micro_batch_size < trainer.batch_size
        or bool(trainer.micro_batch_size and is_set(settings.data.batch_sampler)),
    )
    engine = create_engine(
        EngineInputs(
            model,
            example,
            task,
            task_parts,
            plans,
            world,
            settings,
            choices.precision,
            choices.channels_last,
            cut,
            masters.stored_types(kind),
        )
    )
    callback_states = engine.state.import_optimizer(start.other_entries())
    engine.saved.update(feed.saved)
    engine.saved.load(callback_states, world.device)
    task.position.step, task.position.epoch = progress.step, length.epoch_of(progress.step)
    return TrainingParts(
        engine,
        feed,
        Evaluator(engine, [HeldOutSet(name, own, metrics) for name, own in held_out.items()]),
        length,
        objective,
        progress,
        choices,
        has_norms,
        info,
        groups,
        parameters,
        frozen,
        filled_in(settings.model, info),
        build_callbacks(settings),
        callback_states,
        datasets,
        trained,
    )


def _began_before_format_3(stored: Record | None) -> bool:
    """Such a run has frozen all of its task's modules, and goes on so."""
    return bool(stored and stored.attempts and "norms_see" not in stored.attempts[0])


def _describe(
    settings: Settings,
    world: World,
    model: nn.Module,
    task: TaskRunner,
    example: Callable[[], MicroBatch],
    earlier: Node,
    masters: str | None,
) -> Workload:
    trainer = settings.trainer
    if world.rank > 0 or earlier or masters == "as_stored":
        return Workload(0, False, "the model computes in the types that it was stored in")
    may_halve, may_restride = trainer.precision == "auto", trainer.layout == "auto"
    return describe_workload(model, task, example, may_halve, may_restride, world.accelerator)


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
    is_judged_anew = was != (objective.metric, objective.mode)
    if is_judged_anew and (stored.optimized_metric or not progress.best_step):
        progress.best_step, progress.best_value, progress.stale_evaluations = None, None, 0
        if objective.metric and progress.evaluated_step == progress.step:
            objective.judge(progress)


def _check_can_be_saved(model: nn.Module) -> None:
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):  # Better refused now than at the first checkpoint.
            encode(value, name, id)
