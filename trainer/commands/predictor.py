"""A stored run's model, loaded once, which answers files and Python's objects by columns."""

import json
import os
import re
import sys
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...data.images.decoding import list_images, on_all_cores, open_picture
from ...data.images.pixels import evaluation_pixels
from ...data.images.transforms import normalizer_for
from ...data.rows import Rows, is_table, read_rows, refuse_lost_column, rows_in_memory, suffix_of
from ...data.source import callable_for
from ...data.splits import DataInfo
from ...data.tables.columns import as_list
from ...data.tables.encoding import Encoding
from ...data.text.datasets import Padding, in_batches
from ...data.text.encoding import LABELLED, Encoded, Encoder, Format
from ...data.text.source import LONGEST_SAMPLE
from ...data.text.tokenizer import find_tokenizer, length_limit
from ...general_util import UserError, log, silenced
from ...general_util.accelerator import accelerator_of
from ...general_util.tensors import in_single_precision, map_tensors, to_channels_last
from ..config import Settings, check_config, is_set, task_kind
from ..loop import stored_model
from ..runs import StoredRun, fetch
from ..tasks.generating import Generation, checked_options
from ..tasks.output_task import forward_parameters, logits_of
from .opening import PROCESS_STATE

Columns = dict[str, Any]
"""By name, an array or a list with a value for each sample."""
Blocks = Iterator[Columns]
"""Consecutive inputs' predictions, each with the column `input` first."""
_MAX_CLASS_COLUMNS = 100
_WHOLE_OR_TRUTH = re.compile(r"0|-?[1-9][0-9]{0,17}|true|false")
# A table is encoded a block at a time, since one-hot inputs may be far larger than the file.
_BLOCK_ROWS, _BLOCK_CELLS = 2**16, 2**22
_IMAGE = str | os.PathLike | Image.Image
_TEXT_COLUMNS = ("messages", "prompt", "text", "tools")
_SPLIT_OR_ARRAY = "Give a split's name, such as test, or a .npy array of shape [N, …]."


def predictor_for(run: StoredRun, weights: str, device: torch.device) -> "Predictor":
    if (info := stored_model.stored_info(run)).text:
        return TextPredictor(run, info, weights, device)
    return (TablePredictor if info.table else Predictor)(run, info, weights, device)


class Predictor:
    """For images and arrays. Other kinds of data replace `of_file` and `of_objects`."""

    def __init__(self, run: StoredRun, info: DataInfo, weights: str, device: torch.device) -> None:
        self.model: Any = stored_model.load_model(run, weights).to(device)
        self._info, self._device = info, device
        self._settings = settings = check_config(run.config)
        self._data, self._describe = settings.data, OutputColumns(settings, info)
        self._size = stored_model.eval_size_of(run, settings.trainer)
        self._channels_last = stored_model.was_channels_last(run)
        self._normalizer = normalizer_for(info, device, self._channels_last)
        self._is_double = any(p.dtype == torch.float64 for p in self.model.parameters())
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
        with self._lock, silenced(), ExitStack() as stack:
            # A model that samples gives the same answers each time, and moves no generator.
            if self._may_draw:
                stack.enter_context(PROCESS_STATE)
                stack.enter_context(stored_model.borrowing_generators(self._device))
                accelerator_of(self._device).seed_everything(self._settings.seed)
            columns = _joined(list(self.of_objects(items)) if len(items) else [self._no_rows()])
        if is_pandas:
            return sys.modules["pandas"].DataFrame(columns, inputs.index, copy=False)
        return rows_of({name: column.tolist() for name, column in columns.items()})

    def _no_rows(self) -> Columns:
        """The columns that any input would get."""
        columns = self._describe(torch.zeros(1, self._info.num_outputs or 1), 1)
        return {"input": np.arange(0)} | {name: column[:0] for name, column in columns.items()}

    def of_file(self, source: Path) -> Blocks:
        """For an array or an archive of them, an image, or a folder or a table of images."""
        if is_table(source):
            return self._of_listed_images(partial(read_rows, source))
        if source.suffix.lower() in (".npy", ".npz") and source.is_file():
            return self._of_arrays(partial(np.load, source, "r", allow_pickle=False), str(source))
        return self._of_images(list_images(source) if source.is_dir() else [source])

    def of_objects(self, items: Any) -> Blocks:
        if not isinstance(items, list) or isinstance(items[0], dict):
            return self._of_listed_images(partial(rows_in_memory, items))
        if not isinstance(items[0], _IMAGE):
            arrays = map_tensors(partial(Tensor.numpy, force=True), items)
            return self._of_arrays(partial(np.stack, arrays), "the list")
        return self._of_images(items)

    def _answers(self, names: Any, inputs_at: Callable[[slice], list[Tensor]]) -> Blocks:
        for start in range(0, len(names), self._size):
            rows = slice(start, start + self._size)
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

    def _of_listed_images(self, read: Callable[..., Rows]) -> Blocks:
        if self._data.name != "image_folder":
            raise UserError(
                "the input is a table, and this run was not trained with data=table, so anyrank "
                f"does not know its columns.\n{_SPLIT_OR_ARRAY}"
            )
        column, root = self._data.file or "file", self._data.root or ""
        (file := read(self._data, [column])).require(column)
        names = {row.number: row.cells.get(column) for row in file}
        if not all(os.path.isabs(str(name)) for name in names.values()):
            root = str(fetch(root))
        paths = [Path(root, str(name)) if name else None for name in names.values()]
        return self._of_images(paths, list(names))

    def _of_images(self, images: list[Any], numbers: Sequence[Any] = ()) -> Blocks:
        data, shape = self._data, self._info.input_shape
        if is_set(data.collate) or not (self._transform or (self._info.mean and shape)):
            raise UserError(
                "anyrank does not know how this run's inputs are made from images. That needs a "
                f"data.eval_transform, and no data.collate.\n{_SPLIT_OR_ARRAY}"
            )
        if wrong := [n for n, image in enumerate(images, 1) if not isinstance(image, _IMAGE)]:
            raise UserError(f"row {wrong[0]} names no image.\nGive a path or a PIL image.")
        images = [x if isinstance(x, Image.Image) else Path(x) for x in images]
        names = numbers or [str(x) if isinstance(x, Path) else n for n, x in enumerate(images)]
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
            loaded = {"": one} if isinstance(one := load(), np.ndarray) else dict(one)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(
                f"cannot read {source} as an array of numbers: {error}\nGive samples of one shape. "
                "Images of any size may be files or, in Python, PIL images."
            ) from error
        inputs = stored_model.model_inputs(self._info) or [(None, self._info.input_dtype)]
        names = list(forward_parameters(self.model))[: len(inputs)]
        if len(names) < len(inputs) or not set(names) <= set(loaded):
            names = [f"arr_{n}" for n in range(len(inputs))] if inputs[1:] else [""]
        if not set(names) <= set(loaded):
            raise UserError(
                f"the model takes {len(names)} inputs.\nSave one with np.save, and several with "
                "np.savez(FILE.npz, a, b), in that order or under forward's names for them."
            )
        arrays = [self._as_inputs(loaded[name], source, *inputs[n]) for n, name in enumerate(names)]
        if len({len(array) for array, _ in arrays}) > 1:
            raise UserError(f"the arrays in {source} differ in length.\nGive each a row a sample.")

        def inputs_at(rows: slice) -> list[Tensor]:
            # An array gets its type only here, since it may be larger than the memory.
            return [torch.from_numpy(np.array(a[rows], dtype, order="C")) for a, dtype in arrays]

        return self._answers(np.arange(len(arrays[0][0])), inputs_at)

    def _as_inputs(
        self, array: Any, source: str, shape: list[int] | None, dtype: str
    ) -> tuple[np.ndarray, Any]:
        """The array in the model's shape, or as N×H×W×C pixels, and the type that it must get."""
        is_image = self._info.mean is not None
        array = _as_batch(array, source, array.shape[1:] if shape is None else (*shape,), is_image)
        if not is_image or array.dtype.kind == "f":
            return array, np.float32 if is_image or dtype.startswith("float") else dtype
        if self._transform:
            raise UserError("this run prepares images with data.eval_transform.\nGive it images.")
        if array.dtype != np.uint8 and not 0 <= array.min() <= array.max() <= 255:
            raise UserError(f"{source} holds whole numbers that are no pixels, from 0 to 255.")
        return array.transpose(0, 2, 3, 1), np.uint8


def _checked_input(shape: list[int] | None, made: Any, name: Any) -> Tensor:
    found = list(made.shape) if isinstance(made, Tensor | np.ndarray) else None
    if found is None or found != (shape or found):
        raise UserError(
            f"from the image {name}, data.eval_transform makes {found or type(made).__name__}, and "
            f"the model takes a tensor of shape {shape}.\nLet the transform do all that lies "
            "between a PIL image and the model's input, or give an array of such inputs."
        )
    return torch.as_tensor(made)


def _as_batch(array: np.ndarray, source: str, shape: tuple[int, ...], is_image: bool) -> np.ndarray:
    """With a first axis of samples, and images as C×H×W."""
    for batch in (np.atleast_1d(array), array[np.newaxis]) if array.dtype.kind in "biuf" else ():
        if batch.shape[1:] == shape or (1, *batch.shape[1:]) == shape:
            return batch.reshape(len(batch), *shape)
        if is_image and batch.shape[1:] == (*shape[1:], shape[0]):
            return batch.transpose(0, 3, 1, 2)
    raise UserError(
        f"{source} has shape {list(array.shape)} of {array.dtype}, and the model takes "
        f"{list(shape)} per sample.\nSave numbers of shape [N, {', '.join(map(str, shape))}]."
    )


class TablePredictor(Predictor):
    @cached_property
    def _encoding(self) -> Encoding:
        return Encoding.of(self._info.table or {})

    def of_file(self, source: Path) -> Blocks:
        return self._of_rows(self._encoding.open(source, self._data))

    def of_objects(self, items: Any) -> Blocks:
        names = [column.name for column in self._encoding.inputs]
        return self._of_rows(rows_in_memory(items, self._data, names).with_all_names())

    def _of_rows(self, file: Rows) -> Blocks:
        encoding = self._encoding
        frame = encoding.read(file, with_targets=False)
        for feature in encoding.inputs:
            feature.check(frame, refuses=not self._data.allow_changed)
        for note in frame.notes:
            log.info(note)
        size = max(min(_BLOCK_ROWS, _BLOCK_CELLS // encoding.width) // self._size, 1) * self._size
        for rows in (frame.rows[start : start + size] for start in range(0, len(frame.rows), size)):
            inputs = torch.from_numpy(encoding.inputs_of(frame, rows))
            yield _joined(list(self._answers(frame.numbers[rows], lambda at: [inputs[at]])))  # noqa: B023


class TextPredictor(Predictor):
    """A class, an amount or a generated text for each row."""

    def __init__(self, run: StoredRun, info: DataInfo, weights: str, device: torch.device) -> None:
        super().__init__(run, info, weights, device)
        self._facts = facts = info.text or {}
        self._tokenizer: Any = find_tokenizer(self._settings, self.model, facts)
        if self._tokenizer is None:
            raise UserError("this run has no tokenizer to read text with.\nAdd data.tokenizer=NAME")
        length = self._data.max_length or facts["max_length"]
        self._form = Format.of(facts, text=self._data.text, target=None, max_length=length)
        self._of_lines = replace(self._form, text=None, wraps_prompts=bool(facts.get("has_chats")))
        limit = length_limit(getattr(self.model, "config", None), self._tokenizer)
        self._room, self._generation = max(limit or LONGEST_SAMPLE, facts["max_length"]), None
        if facts["task"] not in LABELLED:
            options = checked_options(self._settings.task.get("generate") or {})
            self._generation = Generation(self.model, self._tokenizer, options, facts)

    def of_file(self, source: Path) -> Blocks:
        form, data = self._form, self._data
        if suffix_of(source) == ".txt" and len(names := as_list(data.text) or ["text"]) == 1:
            # It is a table only if the run's file was, and if it has that table's column of text.
            form = self._of_lines
            if (data.text or data.target) and suffix_of(Path(data.path or "")) == ".txt":
                with suppress(UserError):
                    read_rows(source, data, names).require(names[0])
                    form = replace(self._form, text=names[0])
        return self._of_rows(form.read(source, data), form)

    def of_objects(self, items: Any) -> Blocks:
        """A text counts as a line of a .txt file, and a tuple as the cells of data.text."""
        form, names = self._form, as_list(self._data.text)
        if isinstance(items, list):
            if not names[1:] and all(isinstance(item, str) for item in items):
                form, names = self._of_lines, []
            items = [_as_cells(item, names or ["text"]) for item in items]
        return self._of_rows(rows_in_memory(items, self._data, names or _TEXT_COLUMNS), form)

    def _no_rows(self) -> Columns:
        return {"input": [], "prediction": []} if self._generation else super()._no_rows()

    def _of_rows(self, file: Rows, form: Format) -> Blocks:
        encoder, count, cut = Encoder(self._tokenizer, form), 0, 0
        for rows in in_batches(iter(file)):
            encoded = encoder.encode_inputs(rows, self._room, self._data.max_length or 0)
            # Those of like length go together, so that little is padding.
            order = np.argsort([-len(one.sequences[0]) for one in encoded], kind="stable")
            batches = np.split(order, range(self._size, len(order), self._size))
            found = _joined([self._of_batch([encoded[n] for n in batch]) for batch in batches])
            numbers, back = np.array([row.number for row in rows]), order.argsort()
            yield {"input": numbers} | {name: column[back] for name, column in found.items()}
            count, cut = count + len(rows), cut + sum(one.is_cut for one in encoded)
        for empty in encoder.empty_columns if count and not self._data.allow_changed else ():
            refuse_lost_column(file.path, empty, count)
        if cut:
            log.info(f"{cut:,} of {count:,} inputs were cut to {form.max_length:,} tokens.")

    @torch.no_grad()
    def _of_batch(self, encoded: list[Encoded]) -> Columns:
        # An empty text gets its answer too, and no model takes a sample without tokens.
        blank = self._facts.get("pad_token_id", 0)
        inputs = [torch.tensor((~one.sequences[0]).tolist() or [blank]) for one in encoded]
        if self._generation:
            return {"prediction": self._generation.texts_for(self.model, inputs)}
        pairs = zip(inputs, encoded, strict=True)
        batch = Padding(blank)([{"input_ids": ids, "token_type_ids": e.types} for ids, e in pairs])
        outputs = self.model(**{k: v.to(self._device) for k, v in batch.items() if k != "labels"})
        return self._describe(outputs, len(inputs))


def _as_cells(item: Any, names: list[str]) -> Any:
    texts = [item] if isinstance(item, str) else item
    is_texts = isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)
    return dict(zip(names, texts, strict=False)) if is_texts and len(texts) == len(names) else item


class OutputColumns:
    """From a batch's outputs to labels, probabilities and amounts, for any kind of input."""

    def __init__(self, settings: Settings, info: DataInfo) -> None:
        self._kind, self._is_text = task_kind(settings.task), bool(info.text)
        self._classes = info.classes or []
        self._targets = Encoding.of(info.encoding).targets if info.encoding else []

    def __call__(self, outputs: Any, size: int) -> Columns:
        kind, classes = self._kind, self._classes
        if kind == "custom" and not isinstance(outputs, Tensor) and not hasattr(outputs, "logits"):
            named = outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs)
            batches = {k: v for k, v in named if getattr(v, "shape", ())[:1] == (size,)}
            if parts := [_numbered(f"output_{key}", batches[key]) for key in batches]:
                return {name: part[name] for part in parts for name in part}
        values = logits_of(outputs).cpu()
        if size == 1 and values.shape[:1] != (1,):
            values = values[None]  # The model has squeezed the batch's axis away.
        flat = values.reshape(size, -1)
        width = flat.shape[1]
        if self._targets and not classes and width == len(self._targets):
            return self._of_targets(flat)
        is_of_two = len(classes) == 2 and (kind == "auto" or self._targets or self._is_text)
        if width == 1 and (is_of_two or kind == "binary"):
            return _of_classes(flat, classes if len(classes) == 2 else ("0", "1"))
        if kind == "binary":
            return _numbered("probability", flat.sigmoid())
        if self._is_text and width == 1:
            return {"prediction": flat[:, 0].numpy()}
        has_class_axis = values.dim() > 1 and values.shape[1] >= max(len(classes), 2)
        if not classes or kind == "regression" or not has_class_axis:
            return _numbered("output", flat)
        if values.dim() > 2:
            return {"labels": [json.dumps(labels) for labels in values.argmax(1).tolist()]}
        return _of_classes(values, classes)

    def _of_targets(self, outputs: Tensor) -> Columns:
        """Several labels, or amounts in the units of the file."""
        columns: Columns = {}
        for target, values in zip(self._targets, outputs.T, strict=True):
            name = "predicted input" if target.name == "input" else target.name
            name = "prediction" if self._is_text and len(self._targets) == 1 else name
            if classes := target.categories:
                found = _of_classes(values[:, None], classes)
                columns[name], columns[f"{name} probability"] = found["label"], found["probability"]
                columns[f"probability_{name}"] = found[f"probability_{classes[1]}"]
            else:
                columns[name] = values.double().numpy() * target.std + target.mean
        return columns


def _of_classes(logits: Tensor, classes: Sequence[str]) -> Columns:
    """A lone logit is the second class's. The arithmetic is that of the metrics."""
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    if logits.shape[1] > len(
        labels := _typed(tuple(classes))
    ):  # Spare outputs go by their numbers.
        labels = np.array([*labels.tolist(), *range(len(labels), logits.shape[1])], object)
    winners, probabilities = logits.numpy().argmax(1), logits.softmax(1).numpy()
    columns = {"label": labels[winners]}
    columns["probability"] = probabilities[np.arange(len(winners)), winners]
    named = classes if len(classes) <= _MAX_CLASS_COLUMNS else ()
    return columns | {f"probability_{name}": probabilities[:, n] for n, name in enumerate(named)}


@lru_cache
def _typed(classes: tuple[str, ...]) -> np.ndarray:
    """Whole numbers or truth values if all are, so that in Python they equal the user's targets."""
    values = [json.loads(name) if _WHOLE_OR_TRUTH.fullmatch(name) else name for name in classes]
    is_typed = set(map(type, values)) in ({int}, {bool})
    return np.array(values) if is_typed else np.array(classes, object)


def _numbered(name: str, values: Tensor) -> Columns:
    flat = values.reshape(len(values), -1).cpu()
    array = (flat.float() if flat.is_floating_point() and flat.itemsize < 4 else flat).numpy()
    return {f"{name}_{number}": column for number, column in enumerate(array.T.copy())}


def rows_of(columns: Columns) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _joined(blocks: list[Columns]) -> dict[str, np.ndarray]:
    def as_array(column: Any) -> np.ndarray:  # Without `object`, numpy pads texts to one length.
        return np.array(column, object) if isinstance(column, list) else column

    return {name: np.concatenate([as_array(block[name]) for block in blocks]) for name in blocks[0]}
