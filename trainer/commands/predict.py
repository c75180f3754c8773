"""`anyrank predict`, which writes a row of a CSV file for each input, and the same for Python."""

import itertools
import json
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...data.build_feeds import evaluation_feeds
from ...data.held_out import TrainedSamples
from ...data.load import load_data
from ...data.rows import JSON_SUFFIXES, arrow, is_table, read_rows, suffix_of
from ...data.text.datasets import TokenisedText
from ...general_util.accelerator import accelerator_of, find_device, tune_allocator
from ...general_util.distributed.topology import Mesh, Topology
from ...general_util.distributed.world import World
from ...general_util.errors import UserError, suggestion
from ...general_util.logger import get_child_logger, silenced
from ...general_util.seeding import derive
from ..config.checks import check_config
from ..config.compose import Composer
from ..config.data_sources import SPELLING_KEYS
from ..config.job import Job
from ..config.schema import DataSettings
from ..config.targets import import_modules
from ..loop.stored_model import (
    borrowing_generators,
    eval_size_of,
    restore,
    stored_info,
    was_channels_last,
)
from ..loop.torch_settings import torch_switches
from ..reports.tables import inert_cell
from ..runs import pinning
from ..runs.bucket import fetch
from ..runs.outputs import check_csv_file, writing
from ..runs.stored_run import StoredRun
from .opening import PREDICTION, PROCESS_STATE, ChosenWeights
from .predicted_columns import Columns, OutputColumns, rows_of
from .predictor import Blocks, Predictor
from .train import overridden_keys, refuse_other_keys

log = get_child_logger("predict")
_SPLITS = ("train", "val", "test")
_KEYS = (
    *(f"data.{key}" for key in (*SPELLING_KEYS, "text", "tokenizer", "max_length")),
    *("data.allow_changed", "task.generate"),
)
_NEEDS_QUOTES = re.compile('[",\r\n]')


def predict(
    chosen: ChosenWeights,
    source: Path,
    overrides: list[str],
    output: Path,
    device: str,
    keep: str | None,
) -> int:
    check_csv_file(output, source := fetch(source))
    with _opened(chosen, overrides) as (run, weights):
        settings, info = check_config(run.config), stored_info(run)
        accelerator = accelerator_of(find_device(device, Topology()))
        world = World(Topology(), Mesh(), accelerator, ["localhost"])
        is_split = str(source) in (*_SPLITS, *(info.sizes or ()))
        is_split &= settings.data.name == "custom" or not source.exists()
        file = _file_of_split(settings.data, str(source)) if is_split else source
        kept = {} if keep is None else _kept_columns(file, keep.split(","), settings.data)
        with torch.no_grad(), torch_switches(settings.trainer, world):
            if is_split:
                blocks = _with_all_columns(_of_split(run, str(source), weights, world), output)
            else:
                predictor = Predictor(run, weights, world.device)
                tune_allocator(sum(weight.numel() for weight in predictor.model.parameters()))
                blocks = predictor.of_file(source)
            blocks = (_with_kept(block, kept) for block in blocks)
            count = _write(blocks, output, has_arrow=bool(info.table))
    log.info(f"Wrote {count:,} rows to {output}")
    return 0


def load_predictor(
    chosen: ChosenWeights, overrides: Sequence[str] = (), device: str = "auto"
) -> Predictor:
    """For Python. It prints nothing, and leaves the generators as they were."""
    with PROCESS_STATE, silenced():
        found = find_device(device, Topology())
        with borrowing_generators(found), _opened(chosen, list(overrides)) as (run, weights):
            return Predictor(run, weights, found)


@contextmanager
def _opened(chosen: ChosenWeights, overrides: list[str]) -> Iterator[tuple[StoredRun, str]]:
    if overrides:
        refuse_other_keys(overridden_keys(Composer(), overrides), _KEYS, "predict")
    with chosen.opened(PREDICTION) as (run, job):
        if overrides:
            run = replace(run, config=Composer().amend(run.config, overrides))
        import_modules(run.config.get("imports"))
        yield run, job.weights


def _of_split(run: StoredRun, split: str, weights: str, world: World) -> Blocks:
    """Through the run's task, which alone knows what a sample of the user's dataset holds."""
    settings, info, device = check_config(run.config), stored_info(run), world.device
    pinning.checked(Job("evaluate", run.config), run.stored, resumes=True)
    if split.startswith("test"):  # The training set may have changed, and does not matter.
        settings = replace(settings, data=replace(settings.data, val_fraction=0))
    settings = replace(settings, data=replace(settings.data, augment=False))
    trained = TrainedSamples.of_run(run.path)
    splits, _ = load_data(settings, None if split == "train" else info, run.stored, trained=trained)
    if split not in splits:
        raise UserError(f"this run has no {split} split.\n{suggestion(split, splits)}")
    model, task, parts, splits = restore(run, weights, settings, {split: splits[split]}, world)
    parts.to(device)
    parts.refresh(training=False)
    parts.module.to(device).eval()
    model.to(device).eval()
    is_batched = task.predicts_from_outputs or task.combines
    size = eval_size_of(run, settings.trainer) if is_batched else 1
    settings = replace(settings, trainer=replace(settings.trainer, max_eval_batches=None))
    feed = evaluation_feeds(splits, info, settings, world, size, was_channels_last(run))[split]
    describe = OutputColumns(settings, info)
    with closing(feed.batches(0, feed.plan.steps_per_epoch)) as batches:
        for batch in batches:
            (part,) = batch.parts
            world.accelerator.seed_everything(derive(settings.seed, batch.step))
            rows = task.predicted_rows(model, part, lambda *given: rows_of(describe(*given)))
            names = _numbers_in_file(splits[split], feed.indices_of(batch.step))
            yield {"input": names} | {name: [row[name] for row in rows] for name in rows[0]}


def _numbers_in_file(samples: Any, indices: list[int]) -> Any:
    """Rows may be left out or split, so a sample's index is not its row's number."""
    if isinstance(dataset := getattr(samples, "dataset", None), TokenisedText):
        return dataset.row_numbers(indices)
    rows = getattr(samples, "row_numbers", None)
    return indices if rows is None else rows[indices]


def _with_all_columns(blocks: Blocks, output: Path) -> Blocks:
    """They wait on disk, since a task may give a later sample a new column."""
    header, sizes = dict[str, None](), []
    with tempfile.TemporaryFile(dir=output.parent) as waiting:
        for block in blocks:
            header |= dict.fromkeys(block)
            sizes.append(len(block["input"]))
            pickle.dump(block, waiting)
        waiting.seek(0)
        for size in sizes:
            yield dict.fromkeys(header, (None,) * size) | pickle.load(waiting)


# --keep


def _file_of_split(data: DataSettings, split: str) -> Path | None:
    """None unless the split's samples are numbered as the rows of one file."""
    if any(getattr(data, name) for name in _SPLITS if name == split.partition("/")[0]):
        return None
    path = {"val": data.val_path, "test": data.test_path}.get(split) or data.path or data.labels
    return Path(path) if path else None


def _kept_columns(path: Path | None, names: list[str], data: DataSettings) -> Columns:
    """As the file writes them. Each is indexed by the numbers of its rows."""
    if path is None or (path.exists() and not is_table(path)):
        raise UserError(
            "--keep copies columns, and this input is no file of rows.\nLeave it out: the column "
            "`input` has each image's path, or each sample's index."
        )
    file = read_rows(path, data, names := [name.strip() for name in names]).with_all_names()
    file.na_is_missing = False
    header = [file.require(name) for name in names]
    if suffix_of(path) in JSON_SUFFIXES:  # Its batches would give all cells of a column one type.
        found = {row.number: [row.cells.get(name) for name in header] for row in file}
        parts: Any = [(list(found), zip(*found.values(), strict=True))]
    else:
        parts = [(at, [batch[n].to_pylist() for n in header]) for at, batch in file.batches()]
    count = max((at[-1] + 1 for at, _ in parts if len(at)), default=0)
    kept = {name: np.empty(count, object) for name in header}
    for numbers, columns in parts:
        for name, cells in zip(header, columns, strict=True):
            kept[name][numbers] = list(map(_as_text, cells))
    return kept


def _with_kept(block: Columns, kept: Columns) -> Columns:
    """After `input`. The predictions keep their names, so one that clashes becomes input_NAME."""
    columns = {"input": block["input"]}
    for name, cells in kept.items():
        shown = name
        while shown in block or shown in columns or (shown != name and shown in kept):
            shown = f"input_{shown}"
        columns[shown] = cells[block["input"]]
    return columns | block


# Writing


def _write(blocks: Blocks, output: Path, has_arrow: bool) -> int:
    """Returns the number of rows."""
    first, count = next(blocks), 0  # What fails in reading is not reported as a failed write.
    with writing(output, is_named=True) as scratch, scratch.open("wb") as file:
        for block in itertools.chain([{name: [name] for name in first}, first], blocks):
            rows = zip(*(_cells(column, has_arrow) for column in block.values()), strict=True)
            file.write("\r\n".join([*map(",".join, rows), ""]).encode(errors="backslashreplace"))
            count += len(block["input"])
    return count - 1


def _cells(column: Any, has_arrow: bool) -> Iterable[str]:
    """Arrow, which a table needs anyway, spells numbers five times as quickly as Python."""
    if not (has_arrow and isinstance(column, np.ndarray) and column.dtype.kind in "if"):
        return map(_cell, column)
    pa, values = arrow(), np.ascontiguousarray(column)
    kind, buffers = pa.from_numpy_dtype(values.dtype), [None, pa.py_buffer(values)]
    # pa.array would import pandas, which takes longer than a small file's whole prediction.
    return list(pa.Array.from_buffers(kind, len(values), buffers).cast("string").to_pylist())


@lru_cache(2**12, typed=True)
def _cell(value: Any) -> str:
    """A number has the fewest digits that give it back."""
    text = inert_cell(_as_text(value))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _as_text(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
