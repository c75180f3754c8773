"""A stored run's model, loaded once, which answers files and Python's objects by columns."""

import os
import pickle
import random
import sys
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...data import log
from ...data.images.decoding import list_images, on_all_cores, open_picture
from ...data.images.pixels import evaluation_pixels
from ...data.images.transforms import normalizer_for
from ...data.rows import Rows, is_table, read_rows, rows_in_memory
from ...data.source import callable_for
from ...data.splits import DataInfo
from ...data.tables.encoding import Encoding
from ...general_util.accelerator import accelerator_of
from ...general_util.errors import UserError
from ...general_util.logger import silenced
from ...general_util.tensors import in_single_precision, map_tensors, to_channels_last
from ..config.checks import check_config
from ..config.schema import is_set
from ..loop.stored_model import (
    borrowing_generators,
    eval_size_of,
    load_model,
    stored_info,
    was_channels_last,
)
from ..runs.stored_run import StoredRun
from ..tasks.output_task import forward_parameters
from .opening import PROCESS_STATE
from .predict_text import TextPredictor
from .predicted_columns import Columns, OutputColumns, joined, rows_of

Blocks = Iterator[Columns]
"""Consecutive inputs' predictions, each with the column `input` first."""
# A table is encoded a block at a time, since one-hot inputs may be far larger than the file.
_BLOCK_ROWS, _BLOCK_CELLS = 2**16, 2**22
_IMAGE = str | os.PathLike | Image.Image
_SPLIT_OR_ARRAY = "Give a split's name, such as test, or a .npy array of shape [N, …]."


class Predictor:
    def __init__(self, run: StoredRun, weights: str, device: torch.device) -> None:
        self.model, self._device = load_model(run, weights).to(device), device
        self._settings, self._info = settings, info = check_config(run.config), stored_info(run)
        self._size = eval_size_of(run, settings.trainer)
        self._channels_last = was_channels_last(run)
        self._normalizer = normalizer_for(info, device, self._channels_last)
        self._is_double = any(p.dtype == torch.float64 for p in self.model.parameters())
        self._describe = OutputColumns(settings, info)
        self._encoding = Encoding.of(info.table) if info.table else None
        self._text = info.text and TextPredictor(self.model, settings, info, self._size, device)
        self._transform = callable_for(settings.data, "eval_transform")
        is_built_in = str(settings.model["_target_"]).startswith("anyrank.")
        self._may_draw = bool(not is_built_in or self._transform or settings.task.get("generate"))
        self._lock = threading.Lock()  # A tokenizer, or a user's model, may keep state in a call.

    def __call__(self, inputs: Any) -> Any:
        """A DataFrame or a Series gives a DataFrame with its index, and a list a list of dicts."""
        is_pandas = hasattr(inputs, "iloc")
        if not (is_pandas or isinstance(inputs, list | tuple | np.ndarray | Tensor)):
            raise UserError(
                f"predict takes a DataFrame or a list, not a {type(inputs).__name__}.\n"
                "Put a single input into a list, and read a file into a DataFrame."
            )
        items = inputs if is_pandas and inputs.ndim == 2 else list(inputs)
        with self._lock, silenced(), self._own_draws():
            columns = joined(list(self._of_objects(items)) if len(items) else [self._no_rows()])
        if is_pandas:
            return sys.modules["pandas"].DataFrame(columns, inputs.index, copy=False)
        return rows_of({name: column.tolist() for name, column in columns.items()})

    def of_file(self, source: Path) -> Blocks:
        """For text, a table, an array or an archive of them, an image or a folder of them."""
        data = self._settings.data
        accelerator_of(self._device).seed_everything(self._settings.seed)
        if not source.exists():
            raise UserError(
                f"{source} does not exist.\nName a file, a folder, or a split such as test."
            )
        if self._text:
            return self._text.of_file(source)
        if self._encoding:
            return self._of_table(self._encoding.open(source, data), self._encoding)
        if is_table(source):
            return self._of_listed_images(read_rows(source, data, [data.file or "file"]))
        if source.suffix.lower() in (".npy", ".npz") and source.is_file():
            return self._of_arrays(partial(np.load, source, "r", allow_pickle=False), str(source))
        if not (paths := list_images(source) if source.is_dir() else [source]):
            raise UserError(f"{source} holds no images.")
        return self._of_images(paths)

    def _of_objects(self, items: Any) -> Blocks:
        data = self._settings.data
        if self._text:
            return self._text.of_objects(items)
        if self._encoding:
            rows = rows_in_memory(items, data, [column.name for column in self._encoding.inputs])
            return self._of_table(rows.with_all_names(), self._encoding)
        if not isinstance(items, list) or isinstance(items[0], dict):
            return self._of_listed_images(rows_in_memory(items, data, [data.file or "file"]))
        if not isinstance(items[0], _IMAGE):
            arrays = map_tensors(partial(Tensor.numpy, force=True), items)
            return self._of_arrays(partial(np.stack, arrays), "the list")
        for number in (n for n, item in enumerate(items, 1) if not isinstance(item, _IMAGE)):
            raise UserError(f"row {number} of the list is no image.\nGive a path or a PIL image.")
        return self._of_images([x if isinstance(x, Image.Image) else Path(x) for x in items])

    def _no_rows(self) -> Columns:
        """The columns that any input would get."""
        if self._text and self._text.generation:
            return {"input": [], "prediction": []}
        columns = self._describe(torch.zeros(1, self._info.num_outputs or 1), 1)
        return {"input": np.arange(0)} | {name: column[:0] for name, column in columns.items()}

    @contextmanager
    def _own_draws(self) -> Iterator[None]:
        """A model that samples gives the same answers each time, and moves no caller's generator.

        Putting the generators back would also undo another thread's draws, so they are left alone
        once a call has drawn nothing.
        """
        if not self._may_draw:
            yield
            return
        with PROCESS_STATE, borrowing_generators(self._device):
            accelerator_of(self._device).seed_everything(self._settings.seed)
            seeded = _generator_states(self._device)
            yield
            self._may_draw = _generator_states(self._device) != seeded

    def _answers(self, names: Any, inputs_at: Callable[[slice], list[Tensor]]) -> Blocks:
        for rows in _slices(len(names), self._size):
            with torch.no_grad():
                outputs = self.model(*map(self._prepared, inputs_at(rows)))
                columns = self._describe(outputs, len(names[rows]))
            yield {"input": names[rows]} | columns

    def _prepared(self, inputs: Tensor) -> Tensor:
        """From N×H×W×C bytes, or from what is ready for the model."""
        inputs = inputs.to(self._device)
        if self._normalizer and inputs.dtype == torch.uint8 and not self._transform:
            inputs = self._normalizer(inputs)
        elif self._channels_last:
            inputs = to_channels_last(inputs)
        return inputs.double() if self._is_double and inputs.is_floating_point() else inputs

    def _of_table(self, file: Rows, encoding: Encoding) -> Blocks:
        frame = encoding.read(file, with_targets=False)
        for feature in encoding.inputs:
            feature.check(frame, refuses=not self._settings.data.allow_changed)
        for note in frame.notes:
            log.info(note)
        batches = max(min(_BLOCK_ROWS, _BLOCK_CELLS // encoding.width) // self._size, 1)
        for block in _slices(len(frame.rows), batches * self._size):
            inputs = torch.from_numpy(encoding.inputs_of(frame, rows := frame.rows[block]))
            yield joined(list(self._answers(frame.numbers[rows], lambda at: [inputs[at]])))  # noqa: B023

    def _of_listed_images(self, file: Rows) -> Blocks:
        data = self._settings.data
        if data.name != "image_folder":
            raise UserError(
                f"{file.path} is a table, and this run was not trained with data=table, so anyrank "
                f"does not know its columns.\n{_SPLIT_OR_ARRAY}"
            )
        file.require(column := data.file or "file")
        if not (paths := {row.number: row.cells.get(column) for row in file}):
            raise UserError(f"{file.path} has no rows.")
        for number in (number for number in paths if not paths[number]):
            raise UserError(
                f"row {number + 1} of {file.path} has no {column!r}.\nGive a path below data.root."
            )
        return self._of_images([Path(data.root or "", str(p)) for p in paths.values()], [*paths])

    def _of_images(self, images: list[Any], numbers: Sequence[Any] = ()) -> Blocks:
        names = numbers or [str(x) if isinstance(x, Path) else n for n, x in enumerate(images)]
        data, shape = self._settings.data, self._info.input_shape
        if is_set(data.collate) or not (self._transform or (self._info.mean and shape)):
            raise UserError(
                "anyrank does not know how this run's inputs are made from images. That needs a "
                f"data.eval_transform, and no data.collate.\n{_SPLIT_OR_ARRAY}"
            )

        # A user's dataset opens its own files, so only the model's input tells their channels.
        channels = 1 if data.source.is_code and shape and shape[0] == 1 else data.channels
        opened = partial(open_picture, size=data.image_size, channels=channels)

        def inputs_at(rows: slice) -> list[Tensor]:
            if not self._transform:
                return [torch.from_numpy(evaluation_pixels(images[rows], self._info))]
            made = map(self._transform, on_all_cores(opened, images[rows]))
            batch = torch.stack(list(map(partial(_checked_input, shape), made, names[rows])))
            return [batch if self._is_double else in_single_precision(batch)]

        return self._answers(names, inputs_at)

    def _of_arrays(self, load: Callable[[], Any], source: str) -> Blocks:
        """`load` gives an array, or an archive of them."""
        try:
            loaded = load()
            loaded = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(
                f"cannot read {source} as an array of numbers: {error}\nGive samples of one shape. "
                "Images of any size may be files or, in Python, PIL images."
            ) from error
        if self._info.several_inputs:
            arrays = _in_archive(loaded, source, self._info, list(forward_parameters(self.model)))
        else:
            arrays = [_as_inputs(loaded, self._info, source)]
        if len({len(array) for array, _ in arrays}) > 1:
            raise UserError(
                f"the arrays in {source} differ in length.\nGive each a row per sample."
            )
        if self._transform and self._normalizer and arrays[0][1] is np.uint8:
            raise UserError("this run prepares images with data.eval_transform.\nGive it images.")

        def inputs_at(rows: slice) -> list[Tensor]:
            # An array gets its type only here, since it may be larger than the memory.
            return [torch.from_numpy(np.array(a[rows], dtype, order="C")) for a, dtype in arrays]

        return self._answers(np.arange(len(arrays[0][0])), inputs_at)


def _generator_states(device: torch.device) -> bytes:
    of_gpu = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    of_torch = torch.get_rng_state().numpy()
    return pickle.dumps([of_torch, of_gpu, np.random.get_state(), random.getstate()])


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def _checked_input(shape: list[int] | None, made: Any, name: Any) -> Tensor:
    found = list(made.shape) if isinstance(made, Tensor | np.ndarray) else None
    if found is None or found != (shape or found):
        raise UserError(
            f"from the image {name}, data.eval_transform makes {found or type(made).__name__}, and "
            f"the model takes a tensor of shape {shape}.\nLet the transform do all that lies "
            "between a PIL image and the model's input, or give an array of such inputs."
        )
    return torch.as_tensor(made)


def _in_archive(
    loaded: Any, source: str, info: DataInfo, parameters: list[str]
) -> list[tuple[Any, Any]]:
    """As `_as_inputs`, for each input. `parameters` are those of the model's forward."""
    inputs, arrays = info.several_inputs or [], loaded if isinstance(loaded, dict) else {}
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
