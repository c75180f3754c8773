"""`anyrank predict`: one row of a CSV file for each input, in order."""

import itertools
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...data.feeds import evaluation_feeds
from ...data.held_out import TrainedSamples
from ...data.images.pixels import normalizer_for
from ...data.load import load_data
from ...data.splits import DataInfo
from ...data.tables.encoding import Encoding
from ...data.tables.labels import label_rows
from ...general_util.accelerator import accelerator_of
from ...general_util.distributed.gpus import find_device
from ...general_util.distributed.topology import Mesh, Topology
from ...general_util.distributed.world import World
from ...general_util.errors import UserError, suggestion
from ...general_util.logger import get_child_logger
from ...general_util.seeding import derive
from ...general_util.tensors import to_channels_last
from ..config.checks import check_config
from ..config.compose import Composer
from ..config.data_sources import SPELLING_KEYS
from ..config.job import Job
from ..config.schema import Settings
from ..config.task_kinds import task_kind
from ..config.user_folder import import_modules
from ..loop.stored_model import eval_size_of, load_model, stored_info, was_channels_last
from ..loop.torch_settings import torch_switches
from ..reports.spreadsheet import write_csv
from ..runs import opening, pinning
from ..runs.outputs import check_named_file
from ..runs.stored_run import StoredRun
from ..tasks.output_task import forward_parameters, logits_of
from ..tasks.task import DescribeOutputs, Row, numbered_columns
from .predict_inputs import read_inputs
from .predict_text import numbers_in_file, text_rows
from .restoring import restore
from .train import overridden_keys, refuse_other_keys
from .weights import ChosenWeights

log = get_child_logger("predict")
_SPLITS = ("train", "val", "test")
_KEYS = (
    *(f"data.{key}" for key in (*SPELLING_KEYS, "text", "tokenizer", "max_length")),
    *("data.allow_changed", "task.generate"),
)


def predict(
    chosen: ChosenWeights, source: Path, overrides: list[str], output: Path, device: str
) -> int:
    composer = Composer()
    refuse_other_keys(overridden_keys(composer, overrides), _KEYS, "predict")
    check_named_file(output, source)
    with chosen.opened(opening.PREDICTION) as (run, job):
        if overrides:
            run = replace(run, config=composer.amend(run.config, overrides))
        import_modules(run.config.get("imports"))
        accelerator = accelerator_of(find_device(device, Topology()))
        world = World(Topology(), Mesh(), accelerator, ["localhost"])
        with torch.no_grad(), torch_switches(check_config(run.config).trainer, world):
            count = _write_rows(predicted_rows(run, source, job.weights, world), output)
    log.info(f"Wrote {count:,} rows to {output}")
    return 0


def _write_rows(rows: Iterator[Row], output: Path) -> int:
    """They wait on disk, since a later one may bring a new column. Returns their number."""
    header: dict[str, None] = {}
    count = 0
    with tempfile.TemporaryFile("w+", dir=output.parent) as waiting:
        for row in rows:
            header |= dict.fromkeys(row)
            print(json.dumps(row, default=str), file=waiting)
            count += 1
        waiting.seek(0)
        cells = (map(json.loads(line).get, header) for line in waiting)
        write_csv(itertools.chain([header], cells), output, is_named=True, as_written=True)
    return count


def predicted_rows(run: StoredRun, source: Path, weights: str, world: World) -> Iterator[Row]:
    is_split = str(source) in (*_SPLITS, *(stored_info(run).sizes or ()))
    if is_split and (run.config["data"]["name"] == "custom" or not source.exists()):
        return _split_rows(run, str(source), weights, world)
    return _file_rows(run, source, weights, world.device)


def _file_rows(run: StoredRun, source: Path, weights: str, device: torch.device) -> Iterator[Row]:
    model = load_model(run, weights)
    settings, info = check_config(run.config), stored_info(run)
    size = eval_size_of(run, settings.trainer)
    if info.text:
        yield from text_rows(source, model, settings, info, size, device)
        return
    batches = read_inputs(source, info, size, settings.data, list(forward_parameters(model)))
    channels_last = was_channels_last(run)
    normalizer = normalizer_for(info, device, channels_last)
    is_double = any(parameter.dtype == torch.float64 for parameter in model.to(device).parameters())

    def prepared(inputs: Tensor) -> Tensor:
        inputs = inputs.to(device)
        if normalizer and inputs.dtype == torch.uint8:
            if (settings.data.eval_transform or {}).get("_target_"):
                raise UserError(
                    "this run prepares images with data.eval_transform.\nGive it image files."
                )
            inputs = normalizer(inputs)
        elif channels_last:
            inputs = to_channels_last(inputs)
        return inputs.double() if is_double and inputs.is_floating_point() else inputs

    describe = _describer(settings, info)
    for names, inputs in batches:
        outputs = model(*map(prepared, inputs))
        rows = describe(outputs, len(names))
        yield from ({"input": name, **row} for name, row in zip(names, rows, strict=True))


def _split_rows(run: StoredRun, split: str, weights: str, world: World) -> Iterator[Row]:
    settings, info, device = check_config(run.config), stored_info(run), world.device
    pinning.checked(Job("evaluate", run.config), run.stored, resumes=True)
    if split.startswith("test"):  # The training set may have changed, and does not matter.
        settings = replace(settings, data=replace(settings.data, val_fraction=0))
    trained = TrainedSamples.of_run(run.path)
    splits, _ = load_data(settings, None if split == "train" else info, run.stored, trained=trained)
    if split not in splits:
        raise UserError(f"this run has no {split} split.\n{suggestion(split, splits)}")
    model, task, parts, splits, _ = restore(run, weights, settings, {split: splits[split]}, world)
    parts.to(device)
    parts.refresh(training=False)
    parts.module.to(device).eval()
    model.eval()
    model.to(device)
    is_batched = task.predicts_from_outputs or task.combines
    size = eval_size_of(run, settings.trainer) if is_batched else 1
    settings = replace(settings, trainer=replace(settings.trainer, max_eval_batches=None))
    feed = evaluation_feeds(splits, info, settings, world, size, was_channels_last(run))[split]
    describe = _describer(settings, info)
    with closing(feed.batches(0, feed.plan.steps_per_epoch)) as batches:
        for batch in batches:
            (part,) = batch.parts
            world.accelerator.seed_everything(derive(settings.seed, batch.step))
            rows = task.predicted_rows(model, part, describe)
            names = numbers_in_file(splits[split], feed.indices_of(batch.step))
            yield from ({"input": name, **row} for name, row in zip(names, rows, strict=True))


def _describer(settings: Settings, info: DataInfo) -> DescribeOutputs:
    encoding = Encoding.of(info.table) if info.table else None
    return partial(_output_rows, kind=task_kind(settings.task), info=info, encoding=encoding)


def _output_rows(
    outputs: Any, size: int, kind: str, info: DataInfo, encoding: Encoding | None
) -> list[Row]:
    if kind == "custom" and not isinstance(outputs, Tensor) and not hasattr(outputs, "logits"):
        named = outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs)
        rows = {f"output_{k}": v for k, v in named if getattr(v, "shape", ())[:1] == (size,)}
        if rows:
            return numbered_columns(rows)
    values = logits_of(outputs)
    if size == 1 and values.shape[:1] != (1,):
        values = values[None]  # The model has squeezed the batch's axis away.
    is_one_number, classes = values.numel() == size, info.classes
    if encoding and values.numel() == size * encoding.num_outputs:
        return encoding.decode(values.reshape(size, -1))
    if kind == "binary" or (kind == "auto" and is_one_number and len(classes or ()) == 2):
        logits = values.reshape(size, -1)
        if not is_one_number:
            return numbered_columns({"probability": logits.sigmoid()})
        return label_rows(logits, classes if classes and len(classes) == 2 else ["0", "1"])
    if (
        not classes
        or kind == "regression"
        or values.dim() < 2
        or values.shape[1] < max(len(classes), 2)
    ):
        return numbered_columns({"output": values.reshape(size, -1)})
    if values.dim() > 2:
        return [{"labels": json.dumps(labels)} for labels in values.argmax(1).tolist()]
    return label_rows(values, classes)
