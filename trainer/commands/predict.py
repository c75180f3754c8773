"""`anyrank predict`: one row of a CSV file for each input, in order."""

import itertools
import json
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.build_feeds import evaluation_feeds
from ...data.held_out import TrainedSamples
from ...data.images.decoding import decode_image, list_images, open_picture
from ...data.images.transforms import normalizer_for
from ...data.load import load_data
from ...data.rows import is_table
from ...data.source import callable_for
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
from ..config.schema import Settings, task_kind
from ..config.targets import import_modules
from ..loop.stored_model import eval_size_of, load_model, restore, stored_info, was_channels_last
from ..loop.torch_settings import torch_switches
from ..reports.spreadsheet import write_csv
from ..runs import pinning
from ..runs.outputs import check_named_file
from ..runs.stored_run import StoredRun
from ..tasks.output_task import forward_parameters, logits_of
from ..tasks.task import DescribeOutputs, Row, numbered_columns
from .opening import PREDICTION, ChosenWeights
from .predict_text import numbers_in_file, text_rows
from .train import overridden_keys, refuse_other_keys

log = get_child_logger("predict")
_SPLITS = ("train", "val", "test")
_KEYS = (
    *(f"data.{key}" for key in (*SPELLING_KEYS, "text", "tokenizer", "max_length")),
    *("data.allow_changed", "task.generate"),
)
Batches = Iterator[tuple[list[Any], list[Tensor]]]
"""The samples' names, and each of the model's inputs: either N×H×W×C bytes, or ready for it."""


def predict(
    chosen: ChosenWeights,
    source: Path,
    overrides: list[str],
    output: Path,
    device: str,
    keep: str | None,
) -> int:
    composer = Composer()
    refuse_other_keys(overridden_keys(composer, overrides), _KEYS, "predict")
    check_named_file(output, source)
    with chosen.opened(PREDICTION) as (run, job):
        if overrides:
            run = replace(run, config=composer.amend(run.config, overrides))
        import_modules(run.config.get("imports"))
        accelerator = accelerator_of(find_device(device, Topology()))
        world = World(Topology(), Mesh(), accelerator, ["localhost"])
        is_split = str(source) in (*_SPLITS, *(stored_info(run).sizes or ()))
        with torch.no_grad(), torch_switches(check_config(run.config).trainer, world):
            if is_split and (run.config["data"]["name"] == "custom" or not source.exists()):
                rows = _rows_of_split(run, str(source), job.weights, world)
            else:
                rows = Predictor(run, job.weights, world.device).rows_of_file(source)
            count = _write_rows(rows, output)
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


class Predictor:
    """A run's model, loaded once, which answers new inputs with a row each."""

    def __init__(self, run: StoredRun, weights: str, device: torch.device) -> None:
        self._model, self._device = load_model(run, weights).to(device), device
        self._settings, self._info = check_config(run.config), stored_info(run)
        self._size = eval_size_of(run, self._settings.trainer)
        self._channels_last = was_channels_last(run)
        self._normalizer = normalizer_for(self._info, device, self._channels_last)
        self._is_double = any(p.dtype == torch.float64 for p in self._model.parameters())
        self._describe = _describer(self._settings, self._info)

    def rows_of_file(self, source: Path) -> Iterator[Row]:
        """For text, a table, an array or an archive of them, an image or a folder of them."""
        info = self._info
        if info.text:
            return text_rows(source, self._model, self._settings, info, self._size, self._device)
        if not source.exists():
            raise UserError(
                f"{source} does not exist.\nName a file, a folder, or a split such as test."
            )
        if info.table:
            return self.rows_of(self._read_table(source, Encoding.of(info.table)))
        if is_table(source):
            raise UserError(
                f"{source} is a table, and this run was not trained with data=table, so anyrank "
                "does not know its columns.\nGive a split's name, such as test, or a .npy array."
            )
        if info.several_inputs or (source.suffix.lower() == ".npy" and source.is_file()):
            return self.rows_of(self._read_arrays(source))
        return self.rows_of(self._read_images(source))

    def rows_of(self, batches: Batches) -> Iterator[Row]:
        for names, inputs in batches:
            with torch.no_grad():
                rows = self._describe(self._model(*map(self._prepared, inputs)), len(names))
            yield from ({"input": name, **row} for name, row in zip(names, rows, strict=True))

    def _prepared(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._device)
        if self._normalizer and inputs.dtype == torch.uint8:
            if (self._settings.data.eval_transform or {}).get("_target_"):
                raise UserError(
                    "this run prepares images with data.eval_transform.\nGive it image files."
                )
            inputs = self._normalizer(inputs)
        elif self._channels_last:
            inputs = to_channels_last(inputs)
        return inputs.double() if self._is_double and inputs.is_floating_point() else inputs

    def _slices(self, count: int) -> list[slice]:
        return [slice(start, start + self._size) for start in range(0, count, self._size)]

    def _read_table(self, source: Path, encoding: Encoding) -> Batches:
        data = self._settings.data
        numbers, inputs = encoding.encode(encoding.open(source, data), data)
        for rows in self._slices(len(numbers)):
            yield numbers[rows].tolist(), [torch.from_numpy(inputs[rows])]

    def _read_images(self, source: Path) -> Batches:
        data, info = self._settings.data, self._info
        transform = callable_for(data, "eval_transform")
        if info.mean is None or info.input_shape is None:
            raise UserError(
                "anyrank does not know how this run's data was prepared from images.\n"
                "Give a split's name, such as test, or a .npy array of shape [N, …]."
            )
        channels, height, width = info.input_shape
        if not (paths := list_images(source) if source.is_dir() else [source]):
            raise UserError(f"{source} holds no images.")
        for chunk in (paths[rows] for rows in self._slices(len(paths))):
            if transform:
                pictures = (open_picture(path, data.image_size, data.channels) for path in chunk)
                yield chunk, [torch.stack([transform(picture) for picture in pictures])]
            else:
                pixels = np.stack([decode_image(path, (height, width), channels) for path in chunk])
                yield chunk, [torch.from_numpy(pixels)]

    def _read_arrays(self, source: Path) -> Batches:
        if self._info.several_inputs:
            arrays = _in_archive(source, self._info, list(forward_parameters(self._model)))
        else:
            arrays = [_as_inputs(_load(source), self._info, str(source))]
        if len({len(array) for array, _ in arrays}) > 1:
            raise UserError(
                f"the arrays in {source} differ in length.\nGive each a row per sample."
            )
        numbers = range(len(arrays[0][0]))
        for rows in self._slices(len(numbers)):
            # An array gets its type only here, since it may be larger than the memory.
            batch = [np.array(array[rows], dtype, order="C") for array, dtype in arrays]
            yield list(numbers[rows]), [*map(torch.from_numpy, batch)]


def _in_archive(source: Path, info: DataInfo, parameters: list[str]) -> list[tuple[Any, Any]]:
    """As `_as_inputs`, for each input. `parameters` are those of the model's forward."""
    inputs = info.several_inputs or []
    arrays = _load(source) if source.suffix.lower() == ".npz" else {}
    # As np.savez names them, with and without keywords.
    names = parameters[: len(inputs)]
    if len(names) < len(inputs) or not set(names) <= set(arrays):
        names = [f"arr_{n}" for n in range(len(inputs))]
    if not set(names) <= set(arrays):
        raise UserError(
            f"the model takes {len(inputs)} inputs.\nSave them with np.savez(FILE.npz, a, b), in "
            "that order or under forward's names for them, or give a split's name, such as test."
        )
    infos = [replace(info, input_shape=one["shape"], input_dtype=one["dtype"]) for one in inputs]
    pairs = zip(names, infos, strict=True)
    return [_as_inputs(arrays[name], of_input, f"{name} in {source}") for name, of_input in pairs]


def _load(source: Path) -> Any:
    """An array, or a dict of an archive's."""
    try:
        loaded = np.load(source, mmap_mode="r", allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"cannot read {source} as an array of numbers: {error}") from error


def _as_inputs(array: Any, info: DataInfo, source: str) -> tuple[np.ndarray, Any]:
    """The array in the model's shape, or as N×H×W×C pixels, and the type that it must get."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or array.size == 0:
        raise UserError(f"{source} holds no numbers.")
    array = _as_batch(array, info, source)
    if info.mean is not None and array.dtype.kind != "f":
        if array.dtype != np.uint8 and not 0 <= array.min() <= array.max() <= 255:
            raise UserError(f"{source} holds whole numbers that are no pixels, from 0 to 255.")
        return array.transpose(0, 2, 3, 1), np.uint8
    is_float = info.mean is not None or info.input_dtype.startswith("float")
    return array, np.float32 if is_float else info.input_dtype


def _as_batch(array: np.ndarray, info: DataInfo, source: str) -> np.ndarray:
    """With a first axis of samples, and images as C×H×W."""
    shape = tuple(array.shape[1:] if info.input_shape is None else info.input_shape)
    for batch in (array, array[np.newaxis]):
        if batch.shape[1:] == shape and batch.ndim > 0:
            return batch
        if info.mean is not None and batch.shape[1:] == (*shape[1:], shape[0]):
            return batch.transpose(0, 3, 1, 2)
        if shape[:1] == (1,) and batch.ndim and batch.shape[1:] == shape[1:]:
            return batch.reshape(len(batch), *shape)
    raise UserError(
        f"{source} has shape {list(array.shape)}, and the model takes {list(shape)} per sample.\n"
        f"Save an array of shape [N, {', '.join(map(str, shape))}]."
    )


def _rows_of_split(run: StoredRun, split: str, weights: str, world: World) -> Iterator[Row]:
    """Through the run's task, which alone knows what a sample of the user's dataset holds."""
    settings, info, device = check_config(run.config), stored_info(run), world.device
    pinning.checked(Job("evaluate", run.config), run.stored, resumes=True)
    if split.startswith("test"):  # The training set may have changed, and does not matter.
        settings = replace(settings, data=replace(settings.data, val_fraction=0))
    trained = TrainedSamples.of_run(run.path)
    splits, _ = load_data(settings, None if split == "train" else info, run.stored, trained=trained)
    if split not in splits:
        raise UserError(f"this run has no {split} split.\n{suggestion(split, splits)}")
    model, task, parts, splits = restore(run, weights, settings, {split: splits[split]}, world)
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
    kind, classes = task_kind(settings.task), info.classes
    encoding = Encoding.of(info.table) if info.table else None

    def rows_of(outputs: Any, size: int) -> list[Row]:
        if kind == "custom" and not isinstance(outputs, Tensor) and not hasattr(outputs, "logits"):
            named = outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs)
            rows = {f"output_{k}": v for k, v in named if getattr(v, "shape", ())[:1] == (size,)}
            if rows:
                return numbered_columns(rows)
        values = logits_of(outputs)
        if size == 1 and values.shape[:1] != (1,):
            values = values[None]  # The model has squeezed the batch's axis away.
        is_one_number = values.numel() == size
        if encoding and values.numel() == size * encoding.num_outputs:
            return encoding.decode(values.reshape(size, -1))
        if kind == "binary" or (kind == "auto" and is_one_number and len(classes or ()) == 2):
            logits = values.reshape(size, -1)
            if not is_one_number:
                return numbered_columns({"probability": logits.sigmoid()})
            return label_rows(logits, classes if classes and len(classes) == 2 else ["0", "1"])
        has_class_axis = values.dim() > 1 and values.shape[1] >= max(len(classes or ()), 2)
        if not classes or kind == "regression" or not has_class_axis:
            return numbered_columns({"output": values.reshape(size, -1)})
        if values.dim() > 2:
            return [{"labels": json.dumps(labels)} for labels in values.argmax(1).tolist()]
        return label_rows(values, classes)

    return rows_of
