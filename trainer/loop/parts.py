"""Putting a training run's parts together, at its start or where a checkpoint left it."""

import bisect
import math
import time
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ...data.batch_feed import Feed
from ...data.build_feeds import (
    counted_tokens_of,
    evaluation_feeds,
    example_of,
    training_feed,
)
from ...data.held_out import TrainedSamples
from ...data.images.pretrained import with_models_normalization, with_timm_config
from ...data.load import checked_data, load_data
from ...data.order import with_checked_order
from ...data.read_samples import Samples
from ...data.splits import DataInfo, Splits
from ...general_util import UserError, json_sha256
from ...general_util.accelerator import tune_allocator
from ...general_util.distributed.world import World
from ..config import Job, Node, TrainerSettings, flatten, is_set
from ..config.identity import identity
from ..config.recipe import with_recipe
from ..engines import traits_of
from ..engines.base import create_engine
from ..engines.inputs import Cut, EngineInputs
from ..engines.modules import batch_norms, switch_off_dropout
from ..runs import Checkpoint, Length, Progress, Record
from ..runs.pinning import data_checksums, starting_data
from ..runs.progress import step_of_rung
from ..runs.project import definitions_of, reachable_modules
from ..runs.weights import encode
from ..tasks.metrics import BuiltInMetrics
from ..tasks.task import TaskRunner
from ..tasks.task_parts import TaskParts
from .auto import ModelFacts, find_facts, make_choices, within_memory, without_padding
from .build_model import Masters, StartingModel, filled_in, size_lazy_layers, with_models_precision
from .build_task import build_task, with_class_counts
from .callbacks import datasets_of
from .causal_check import refuse_seeing_later_tokens
from .evaluation import Evaluator, HeldOutSet, Objective, UnknownMetric
from .head_only import can_store_features, stored_features
from .observers import build_callbacks, build_metrics
from .optimization import Plateau, Selection, plan_updates, schedule_for

_WINDOW_SAMPLES = 2**18


class TrainingParts:
    """All that the loop needs. Building it writes nothing."""

    def __init__(
        self, job: Job, world: World, stored: Record | None, checkpoint: Checkpoint | None
    ) -> None:
        """`stored` is the earlier attempt's run.json, and `checkpoint` the one to go on from."""
        earlier, self.began = stored.choices if stored else {}, time.monotonic()
        splits, info, self.trained = _load_data(job, world, stored, checkpoint)
        self.scoring = world.from_rank_0(partial(_scoring_of, job, info))
        sized = with_recipe(job.config, len(splits["train"]), earlier.get("batch_size"))
        job = replace(job, config=sized)

        # The model, whose stored weights are loaded last, and the task.
        start = StartingModel(job, world, checkpoint)
        masters = Masters(job.settings.freeze, earlier)
        info = with_timm_config(info, job.settings.model, DataInfo.of(stored))
        model = start.build(info, masters)
        info = with_models_normalization(info, model, job.settings.data, DataInfo.of(stored))
        self.filled_in = filled_in(job.settings.model, info)
        splits = with_models_precision(splits, model)
        self.datasets = datasets_of(splits) if job.settings.callbacks else {}
        samples = splits.pop("train")
        info = with_class_counts(job.settings, info, samples)
        if job.settings.trainer.overfit:
            switch_off_dropout(*model.modules())
            samples = samples.subset(np.arange(min(job.settings.trainer.batch_size, len(samples))))
        task = build_task(job.settings, info, model, samples)
        task_parts = TaskParts(task)
        fed = info  # What the feeds read: the samples, or a frozen body's features of them.
        if can_store_features(model, task, job.settings):
            start.load(model)
            whole = {"train": samples, **splits}
            if features := stored_features(model, task, whole, info, job.settings, world):
                samples, splits = features.pop("train"), features
                fed = replace(info, mean=None, text=None)
        example = cache(partial(example_of, samples, fed))
        job = without_padding(job, task, info, world) if fed.text else job
        job = job if earlier else within_memory(job, model, fed, world)
        settings, trainer = job.settings, job.settings.trainer
        size_lazy_layers(model, task, example)

        # What is measured, and what is trained.
        metrics = build_metrics(settings, task, world)
        built_in = BuiltInMetrics(settings, info, task)
        self.objective = Objective(
            settings, list(splits), metrics.directions, task.logged_names, built_in.names
        )
        selection = Selection(model, task_parts, settings)
        self.groups, self.parameters = selection.groups, selection.count
        self.frozen = selection.frozen
        """The checkpoint keys of the parameters that are never trained."""
        if traits_of(settings).shards_weights:
            tune_allocator(selection.count)
        else:  # A step allocates nothing for frozen weights.
            is_alone_on_cpu = world.size == 1 and world.device.type == "cpu"
            tune_allocator(sum(group.size for group in self.groups), is_alone_on_cpu)

        # A trial on a copy of the model, and the choices that follow from it.
        masters.widen_task(task_parts.module)
        facts = ModelFacts()
        if masters.needs_trial or not (earlier or masters.stored_types):
            asked = world.accelerator, trainer, masters.needs_trial
            facts = world.from_rank_0(partial(find_facts, model, task, example, *asked))
        if masters.stored_types or (masters.needs_trial and not facts.runs):
            masters.compute_as_stored(model)
            facts = ModelFacts(against_half="the model computes in the types that it was stored in")
        self.has_norms = bool(batch_norms(model) or batch_norms(task_parts.module))
        self.choices = choices = make_choices(
            job, world, facts, earlier, self.has_norms, masters.kind
        )

        # The batches, the run's length, and where it stands.
        layout, size = choices.channels_last, choices.micro_batch_size
        self.feed = training_feed(samples, fed, settings, world, size, layout)
        self.info = with_checked_order(info, self.feed.order, settings, stored)
        held_out = evaluation_feeds(
            splits, fed, settings, world, choices.eval_micro_batch_size, layout, task.combines
        )
        length = _length_of(trainer, task, samples, self.feed, world)
        # A pause, to rebuild a step or at a rung, lacks the evaluation and weights of a run's end.
        pause_at = step_of_rung(length.total_steps, job.rung) if job.rung else job.pause_at
        self.length = replace(length, pause_at=pause_at)
        self.progress = progress = Progress(**deepcopy(checkpoint.progress if checkpoint else {}))
        if task.combines:  # Its scores depend on which samples meet in a batch.
            self.scoring["the batch size"] = str([trainer.batch_size, trainer.eval_batch_size])

        # The engine, with the weights and the state to go on from.
        start.load(model)
        for name, value in model.state_dict().items():
            encode(value, name, id)  # Better refused now than at the first checkpoint.
        precision, types = choices.precision, masters.stored_types
        plans = plan_updates(settings, precision, model, selection, length.total_steps)
        has_cut_batches = bool(trainer.micro_batch_size and is_set(settings.data.batch_sampler))
        cut = Cut(
            size,
            micro_batch_size_is_set=trainer.micro_batch_size is not None,
            norms_see_batch=choices.norms_see != "micro_batch",
            last_step=length.total_steps - 1,
            whole_and_parts=self.feed.whole_and_parts,
            part_size=self.feed.plan.part_size,
            may_cut=size < trainer.batch_size or has_cut_batches,
        )
        inputs = EngineInputs(
            model, example, task, task_parts, plans, world, settings, precision, layout, cut, types
        )
        self.engine = engine = create_engine(inputs)
        self.callback_states = engine.state.import_optimizer(start.other_entries())
        engine.saved.update(self.feed.saved)
        engine.saved.load(self.callback_states, keys=engine.saved)
        task.position.step, task.position.epoch = progress.step, length.epoch_of(progress.step)

        # What the loop calls between steps.
        sets = [HeldOutSet(name, feed, metrics, built_in) for name, feed in held_out.items()]
        self.evaluator = Evaluator(engine, sets)
        if task.predicts_next_tokens:
            self.evaluator.check = partial(refuse_seeing_later_tokens, engine, example())
            self.evaluator.check()
        self.plateau = None
        if settings.scheduler.name == "plateau":
            self.plateau = Plateau(settings.scheduler, self.objective, engine.base_rate)
        self.schedule = schedule_for(settings, length, self.plateau)
        self.callbacks = build_callbacks(settings)
        self.changed_scoring: list[str] = []
        """Why the best so far has been forgotten, if it has."""
        if stored and checkpoint:
            self._continue_progress(job, stored, checkpoint)

    def _continue_progress(self, job: Job, stored: Record, checkpoint: Checkpoint) -> None:
        progress, objective, total = self.progress, self.objective, self.length.total_steps
        if progress.step > total:
            raise UserError(
                f"{job.folder} is at step {progress.step}, and this run would end at step {total}."
                "\nRaise trainer.max_epochs or max_steps, or use anyrank resume."
            )
        if total != stored.total_steps:
            progress.stop_requested = False
        if not progress.metrics:
            return
        with suppress(UnknownMetric):  # A metric that is new appears in the next evaluation.
            objective.settle(progress.metrics)
        # run.json is no witness: an attempt rewrites that even if it saves no checkpoint.
        then = checkpoint.manifest.get("scoring") or _scoring_in_record(stored)
        now = self.scoring | objective.goal()
        if not (stored.parent and progress.step <= stored.parent["step"]):
            del now["the experiment"]  # Only a fork can change it. Otherwise a file has only moved.
        self.changed_scoring = [name for name in now if then.get(name, now[name]) != now[name]]
        if self.changed_scoring:
            progress.best_step, progress.best_value, progress.stale_evaluations = None, None, 0
        if set(self.changed_scoring) - objective.goal().keys():
            progress.evaluated_step, progress.metrics = 0, {}
            for plateau in self.callback_states.get("built_in/plateau", ()):
                plateau.pop("watched", None)  # It keeps its rate, and starts counting again.
        elif self.changed_scoring and progress.evaluated_step == progress.step:
            objective.judge(progress)


def _load_data(
    job: Job, world: World, stored: Record | None, checkpoint: Checkpoint | None
) -> tuple[Splits, DataInfo, TrainedSamples]:
    settings = job.settings
    initial = settings.init_from and world.broadcast(starting_data(job) if not world.rank else None)
    initial_info = DataInfo(**initial) if initial else None
    trained = TrainedSamples.before(job, world, bool(checkpoint or (stored and stored.step)))
    splits, info = load_data(
        settings, stored=stored, initial=initial_info, trained=trained, date=job.date
    )
    info = checked_data(job, world, splits, info, stored)
    trained.refuse_leaks()
    return splits, info, trained


def _length_of(
    trainer: TrainerSettings, task: TaskRunner, samples: Samples, feed: Feed, world: World
) -> Length:
    """trainer.max_tokens becomes the step that reaches it, which a schedule must know."""
    plan = feed.plan

    def ending_at(max_steps: int | None) -> Length:
        bounded = replace(trainer, max_steps=max_steps)
        return Length.of(bounded, plan.steps_per_epoch, plan.epoch_ends)

    if not trainer.max_tokens:
        return ending_at(trainer.max_steps)
    if not task.counts_tokens or samples.stream:
        raise UserError(
            "trainer.max_tokens needs task=causal_lm or seq2seq, and data that is no stream.\n"
            "Use trainer.max_steps."
        )
    counts = counted_tokens_of(samples, task, world)
    # Every step that counts anything has a token, so this many are enough.
    steps = range(ending_at(trainer.max_steps or trainer.max_tokens + len(samples)).total_steps + 1)
    position, left, end = 0, trainer.max_tokens, plan.start_of(steps[-1])
    if isinstance(counts, int):
        position = math.ceil(left / max(counts, 1))
    else:
        while left > 0 and position < end:
            sums = counts[feed.order.at(position, min(position + _WINDOW_SAMPLES, end))].cumsum()
            taken = min(int(np.searchsorted(sums, left)) + 1, len(sums))
            position, left = position + taken, left - int(sums[taken - 1])
    last = bisect.bisect_left(steps, position, key=plan.start_of)
    return ending_at(min(last, steps[-1]))


def _scoring_of(job: Job, info: DataInfo) -> dict[str, str]:
    """Checksums of what decides the scores of given weights. Each checkpoint keeps them."""
    config, trainer = job.config, job.settings.trainer
    scorers = {key: config.get(key) for key in ("task", "metrics")}
    defined = definitions_of(scorers)
    code = {name: sha for name, sha in defined.checksums.items() if name not in defined.values}
    values = {
        "the experiment": identity(
            {key: config[key] for key in ("run_dir", "data", "model", "task")}
        ),
        "trainer.max_eval_batches": trainer.max_eval_batches,
        "trainer.eval_precision": trainer.eval_precision,
    }
    for name, node in (config.get("metrics") or {}).items():
        values[f"metrics.{name}"] = flatten({name: node})
    checksums = {name: json_sha256(value) for name, value in values.items()}
    return checksums | code | reachable_modules(scorers) | _held_out_checksums(vars(info))


def _scoring_in_record(stored: Record) -> dict[str, str]:
    """For a checkpoint that keeps none."""
    known = _held_out_checksums(stored.data)
    if stored.optimized_metric or not stored.best_step:
        known |= {key: str(getattr(stored, key)) for key in ("optimized_metric", "optimized_mode")}
    # A fork drops its parent's scores from the record if it changes what they depend on.
    return known if stored.metrics else known | {"the experiment": "another"}


def _held_out_checksums(data: Node | None) -> dict[str, str]:
    checksums = data_checksums(data)
    return {f"the data: {k}": v for k, v in checksums.items() if not k.startswith("train")}
