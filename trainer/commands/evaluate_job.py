"""A stored run's model and task on a split: its scores, or a prediction for each sample."""

import inspect
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...data.batch import is_pair
from ...data.build_feeds import evaluation_feeds, example_of
from ...data.held_out import TrainedSamples
from ...data.load import load_data, refuse_streams_split_by_rank
from ...data.splits import DataInfo, Splits
from ...data.text.datasets import TokenisedText
from ...general_util import UserError, log, suggestion, table_lines
from ...general_util.accelerator import accelerator_of, find_device
from ...general_util.distributed.processes import environment
from ...general_util.distributed.topology import Mesh, Topology
from ...general_util.distributed.world import World
from ...general_util.seeding import derive
from ..config import Job, TrainerSettings, flatten
from ..engines.base import create_engine
from ..engines.inputs import Cut, EngineInputs
from ..engines.update import UpdatePlan
from ..loop.evaluation import Evaluator, HeldOutSet
from ..loop.observers import build_metrics
from ..loop.stored_model import (
    borrowing_generators,
    eval_size_of,
    restore,
    stored_info,
    was_channels_last,
)
from ..loop.torch_settings import torch_switches
from ..reports.plots import plot_confusion
from ..reports.runs import add_metrics
from ..runs import StoredRun, finite_or_none, open_run, outputs, pinning, url_of
from ..tasks.metrics import BuiltInMetrics
from ..tasks.task import Scores
from .predictor import Blocks, OutputColumns, rows_of

_MAX_CONFUSION_CLASSES = 2_000


class _IdleOptimizer(torch.optim.SGD):
    """torch wraps this method to import its compiler, which takes a third of a small evaluation."""

    add_param_group = inspect.unwrap(torch.optim.SGD.add_param_group)


class Scorer:
    """A stored run's model and task, with the held-out splits that the job names."""

    def __init__(self, job: Job, world: World) -> None:
        run = open_run(job.folder)
        self.info, self._channels_last = stored_info(run), was_channels_last(run)
        pinning.checked(job, run.stored, resumes=True)
        splits, found, self.data_label = _load_splits(job, world, run)
        settings = replace(job.settings, trainer=replace(job.settings.trainer, ema=None))
        model, task, parts, self.splits = restore(run, job.weights, settings, splits, world)
        example = cache(partial(example_of, next(iter(self.splits.values())), self.info))
        idle = UpdatePlan(lambda named: _IdleOptimizer(named.values(), lr=0.0))
        cut = Cut.none(settings.trainer.batch_size)
        inputs = EngineInputs(
            model, example, task, parts, [idle], world, settings, "fp32", self._channels_last, cut
        )
        self._size = eval_size_of(run, settings.trainer, job.max_eval_batch_size)
        self._engine, self._metrics = create_engine(inputs), build_metrics(settings, task, world)
        # data.positive may be given anew.
        info = self.info if found.positive is None else replace(self.info, positive=found.positive)
        self._built_in = BuiltInMetrics(settings, info, task)

    def evaluator(self, splits: Splits | None = None) -> Evaluator:
        """Of `splits`, or else of the job's."""
        engine = self._engine
        options = self._size, self._channels_last, engine.task.combines
        feeds = evaluation_feeds(
            splits or self.splits, self.info, engine.settings, engine.world, *options
        )
        return Evaluator(
            engine, [HeldOutSet(name, feeds[name], self._metrics, self._built_in) for name in feeds]
        )


@contextmanager
def on_one_rank(trainer: TrainerSettings, device: str) -> Iterator[World]:
    """Afterwards, torch's settings and the generators are as they were."""
    accelerator = accelerator_of(find_device(device, Topology()))
    world = World(Topology(), Mesh(), accelerator, ["localhost"])
    with (
        borrowing_generators(world.device),
        accelerator.as_current(),
        torch_switches(trainer, world),
    ):
        yield world


@contextmanager
def scoring_here(job: Job) -> Iterator[Scorer]:
    trainer = job.settings.trainer
    with environment(job.secrets), on_one_rank(trainer, trainer.device) as world:
        yield Scorer(job, world)


def predict_split(run: StoredRun, split: str, weights: str, world: World) -> Blocks:
    """Through the run's task, which alone knows what a sample of the user's dataset holds."""
    job, info = Job("evaluate", run.config), stored_info(run)
    pinning.checked(job, run.stored, resumes=True)
    data = replace(job.settings.data, augment=False)
    if split.startswith("test"):  # The training set may have changed, and does not matter.
        data = replace(data, val_fraction=0)
    trainer = replace(job.settings.trainer, max_eval_batches=None)
    settings = replace(job.settings, data=data, trainer=trainer)
    trained = TrainedSamples.of_run(run.path)
    splits, _ = load_data(settings, None if split == "train" else info, run.stored, trained=trained)
    if split not in splits:
        raise UserError(f"this run has no {split} split.\n{suggestion(split, splits)}")
    model, task, parts, splits = restore(run, weights, settings, {split: splits[split]}, world)
    parts.to(world.device)
    parts.refresh(training=False)
    for module in (parts.module, model):
        module.to(world.device).eval()
    size = eval_size_of(run, trainer) if task.predicts_from_outputs or task.combines else 1
    feed = evaluation_feeds(splits, info, settings, world, size, was_channels_last(run))[split]
    describe = OutputColumns(settings, info)
    with closing(feed.batches(0, feed.plan.steps_per_epoch)) as batches:
        for batch in batches:
            world.accelerator.seed_everything(derive(settings.seed, batch.step))
            rows = task.predicted_rows(model, batch.parts[0], lambda *of: rows_of(describe(*of)))
            numbers = _numbers_in_file(splits[split], feed.indices_of(batch.step))
            yield {"input": numbers} | {name: [row[name] for row in rows] for name in rows[0]}


def _numbers_in_file(samples: Any, indices: list[int]) -> Any:
    """Rows may be left out or split, so a sample's index is not its row's number."""
    if isinstance(dataset := getattr(samples, "dataset", None), TokenisedText):
        return dataset.row_numbers(indices)
    rows = getattr(samples, "row_numbers", None)
    return indices if rows is None else rows[indices]


def run_evaluation(job: Job, world: World) -> int:
    """For a classifier, it also shows each class's accuracy."""
    with torch_switches(job.settings.trainer, world):
        scorer = Scorer(job, world)
        evaluator, classes = scorer.evaluator(), scorer.info.classes or []
        size = len(classes) if len(classes) <= _MAX_CONFUSION_CLASSES else 0
        confusion = torch.zeros(size, size, dtype=torch.int64)
        evaluator.engine.task.feeds_metrics |= evaluator.engine.task.scores_outputs and size > 0
        metrics = evaluator.run(observe=partial(_count_classes, confusion, [*scorer.splits][-1]))
    matrix: Any = sum(world.gather(confusion))
    if world.rank > 0:
        return 0
    if matrix.any():
        # The picture of the run's data and final weights is not overwritten by any other.
        weights_label = "" if job.weights == "final" else f"-{Path(job.weights).name}"
        name = "confusion" if job.output else f"confusion{weights_label}{scorer.data_label}"
        _show_classes(matrix, classes, Path(job.output or job.folder, f"{name}.png"), job.output)
    if metrics and job.weights == "final" and not (job.other_data or scorer.data_label):
        _keep_added_metrics(job, metrics)
    line = {name: finite_or_none(value) for name, value in (metrics or {}).items()}
    print(json.dumps(line), flush=True)
    return 0


def _keep_added_metrics(job: Job, metrics: dict[str, float]) -> None:
    """Only if they are what the run would have ended with, had it had them from the start."""
    run = open_run(job.folder)
    then, now = flatten(run.config), flatten(job.config)
    changed = {key.partition(".")[0] for key in then | now if then.get(key) != now.get(key)}
    is_alike = "task" not in changed and not job.settings.trainer.max_eval_batches
    if "metrics" in changed and is_alike and not url_of(run.path):
        try:
            add_metrics(run, metrics)
        except OSError as error:
            log.warning(f"cannot keep the metrics in {run.path} for reports: {error.strerror}.")


def _load_splits(job: Job, world: World, run: StoredRun) -> tuple[Splits, DataInfo, str]:
    """The last is a label for file names, which is empty for the data that the run had."""
    known, data, before = stored_info(run), job.settings.data, run.config["data"]
    is_elsewhere = (data.name, data.root) != (before["name"], before["root"])
    is_other = data.source.is_users and data.source.reads_root and is_elsewhere
    is_other |= data.path not in (None, before.get("path")) or data.sheet != before.get("sheet")
    is_other |= data.labels not in (None, before.get("labels"))
    trained = TrainedSamples.before(job, world, has_trained=True)
    splits, found = load_data(job.settings, known, is_other=is_other, trained=trained)
    refuse_streams_split_by_rank(splits, found, world)
    _check_fit(known, found, data.source.is_code)
    trained.refuse_leaks()
    has_changed = found.fingerprint != known.fingerprint
    if data.source.is_code or data.source.is_text or data.path:
        # Their fingerprints would need the training set.
        has_changed = job.other_data or bool(found.changed_parts(known) - {"all"})
    if has_changed and not job.other_data:
        log.warning("the data has changed since the run was trained on it.")
    return splits, found, f"-{data.name}-{found.fingerprint[:8]}" if has_changed else ""


def _check_fit(known: DataInfo, found: DataInfo, is_users_code: bool) -> None:
    pixels_agree = (known.mean is None) == (found.mean is None)
    too_many = len(found.classes or ()) > len(known.classes or ())
    # A user's samples may differ in length, and the model is the judge of that.
    shapes_agree = is_users_code or found.input_shape == known.input_shape
    if too_many or not shapes_agree or not pixels_agree:
        raise UserError(
            f"the run takes inputs of shape {known.input_shape} and has {known.num_outputs} "
            f"outputs; this data has {found.input_shape} and {found.num_outputs}"
            f"{'' if pixels_agree else ', and is prepared in another way'}.\nChoose data that fits."
        )
    named = [c if c and not c[0].isdigit() else [] for c in (known.classes, found.classes)]
    for ours, theirs in zip(*named, strict=False):
        if ours.casefold() != theirs.casefold():
            raise UserError(
                f"this data has the class {theirs} where the run has {ours}, so its scores would "
                "mean nothing.\nGive the data as folders of images, whose classes go by name."
            )


def _count_classes(matrix: Tensor, counted_split: str, split: str, scores: Scores) -> None:
    """By true class (rows) and predicted class (columns)."""
    pair = scores.metric_inputs
    if split == counted_split and is_pair(pair) and all(map(torch.is_tensor, pair)):
        logits, labels = pair[0], pair[1].flatten().long().cpu()
        if logits.shape == (len(labels), len(matrix)):
            known = (labels >= 0) & (labels < len(matrix))
            cells = labels[known], logits.argmax(1).cpu()[known]
            matrix.index_put_(cells, torch.ones((), dtype=torch.int64), accumulate=True)


def _show_classes(matrix: Any, classes: list[str], path: Path, output: str) -> None:
    counts, right = matrix.sum(1).tolist(), matrix.diagonal().tolist()
    shares = [f"{r / n:.2%}" if n else "-" for r, n in zip(right, counts, strict=True)]
    columns = [["class", *classes], ["samples", *map(str, counts)], ["accuracy", *shares]]
    log.info("\n".join(table_lines([*columns, ["number", *map(str, range(len(classes)))]])))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        plot_confusion(matrix.numpy(), classes, path)
        if output:
            outputs.note_written(path, path)
        log.info(f"The confusion matrix is {path}")
    except OSError as error:
        log.warning(f"cannot write {path}: {error.strerror}. Choose a folder with --output.")
