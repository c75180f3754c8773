"""`anyrank predict`, which writes a row of a CSV file for each input, and the same for Python."""

import json
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...data.rows import arrow, is_table, read_rows
from ...general_util import UserError, log, silenced
from ...general_util.accelerator import find_device, tune_allocator
from ...general_util.distributed.topology import Topology
from ..config import DataSettings, check_config, import_modules
from ..config.compose import Composer
from ..config.data_sources import SPELLING_KEYS
from ..loop.stored_model import borrowing_generators, stored_info
from ..reports.runs import counted
from ..reports.tables import inert_cell
from ..runs import StoredRun, fetch, outputs
from .evaluate_job import on_one_rank, predict_split
from .opening import PREDICTION, PROCESS_STATE, ChosenWeights
from .predictor import Blocks, Columns, Predictor, predictor_for
from .train import overridden_keys, refuse_other_keys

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
    outputs.check_csv_file(output, source := fetch(source))
    with _opened(chosen, overrides) as (run, weights):
        settings, splits = check_config(run.config), [*_SPLITS, *(stored_info(run).sizes or ())]
        is_split = str(source) in splits and (settings.data.name == "custom" or not source.exists())
        if not (is_split or source.exists()):
            raise UserError(
                f"{source} does not exist.\nName a file, a folder, or a split such as test."
            )
        file = _file_of_split(settings.data, str(source)) if is_split else source
        kept = {} if keep is None else _kept_columns(file, keep.split(","), settings.data)
        with on_one_rank(settings.trainer, device) as world, torch.no_grad():
            if is_split:
                blocks = _with_all_columns(predict_split(run, str(source), weights, world), output)
            else:
                predictor = predictor_for(run, weights, world.device)
                tune_allocator(sum(weight.numel() for weight in predictor.model.parameters()))
                world.accelerator.seed_everything(settings.seed)
                blocks = predictor.of_file(source)
            blocks = (_with_kept(block, kept) for block in blocks)
            count = _write(blocks, output, has_arrow=settings.data.name == "table")
    log.info(f"Wrote {counted(range(count), 'row')} to {output}")
    return 0


def load_predictor(
    chosen: ChosenWeights, overrides: Sequence[str] = (), device: str = "auto"
) -> Predictor:
    """For Python. It prints nothing, and leaves the generators as they were."""
    with PROCESS_STATE, silenced():
        found = find_device(device, Topology())
        with borrowing_generators(found), _opened(chosen, list(overrides)) as (run, weights):
            return predictor_for(run, weights, found)


@contextmanager
def _opened(chosen: ChosenWeights, overrides: list[str]) -> Iterator[tuple[StoredRun, str]]:
    with chosen.opened(PREDICTION) as (run, job):
        if overrides:
            refuse_other_keys(overridden_keys(composer := Composer(), overrides), _KEYS, "predict")
            run = replace(run, config=composer.amend(run.config, overrides))
        import_modules(run.config.get("imports"))
        yield run, job.weights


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


def _file_of_split(data: DataSettings, split: str) -> Path | None:
    """For --keep. None unless the split's samples are numbered as the rows of one file."""
    if any(getattr(data, name) for name in _SPLITS if name == split.partition("/")[0]):
        return None
    path = {"val": data.val_path, "test": data.test_path}.get(split) or data.path or data.labels
    return fetch(path) if path else None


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
    rows = {row.number: [_as_text(row.cells.get(name)) for name in names] for row in file}
    cells = np.empty((max(rows, default=0) + 1, len(names)), object)
    cells[list(rows)] = np.array(list(rows.values()), object).reshape(-1, len(names))
    return dict(zip(header, cells.T, strict=True))


def _with_kept(block: Columns, kept: Columns) -> Columns:
    """After `input`. The predictions keep their names, so one that clashes becomes input_NAME."""
    columns = {"input": block["input"]}
    for name, cells in kept.items():
        shown = name
        while shown in block or shown in columns or (shown != name and shown in kept):
            shown = f"input_{shown}"
        columns[shown] = cells[block["input"]]
    return columns | block


def _write(blocks: Blocks, output: Path, has_arrow: bool) -> int:
    """Returns the number of rows."""
    first, count = next(blocks, None), 0  # What fails in reading is not reported as a failed write.
    if first is None:
        raise UserError("the input has no rows and no images.\nName another.")
    with outputs.writing(output, is_named=True) as scratch, scratch.open("wb") as file:
        for block in chain([{name: [name] for name in first}, first], blocks):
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
