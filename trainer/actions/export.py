"""`anyrank export`: a run's model in a form that needs no anyrank."""

import importlib.util
import io
import json
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from ...data.splits import DataInfo
from ...data.tables.describing import recipe
from ...data.tables.encoding import Encoding
from ...general_util.distributed.failure import explain_lack_of_room
from ...general_util.errors import UserError
from ..config.checks import check_config
from ..storage.outputs import check_folder, explaining_write, note_written, writing
from ..storage.run_folder import Run
from ..storage.weights import write_weights
from ..weights.stored_model import load_model, stored_info
from .export_text import save_with_tokenizer


def export(run: Run, kind: str, output: Path, weights: str) -> str:
    """Returns a sentence on what the exported model takes."""
    if kind == "onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise UserError("--format onnx needs two packages.\nRun: pip install onnx onnxscript")
    model, info = load_model(run, weights), stored_info(run)
    if kind == "huggingface":
        return _save_pretrained(model, run, output)
    inputs, columns = _inputs_of(info), output.with_name(f"{output.name}.columns.json")
    if info.table:
        check_folder(columns.parent, columns.name)
    with writing(output, is_named=True) as scratch:
        if kind == "state_dict" and output.suffix == ".safetensors":
            write_weights(model.state_dict().items(), scratch)
        elif kind == "state_dict":
            with _PatientFile(scratch, "w") as file:
                torch.save(model.state_dict(), file)
        elif not inputs:
            raise UserError(
                f"--format {kind} needs samples that are tuples of tensors.\n"
                "Use --format state_dict."
            )
        else:
            examples = [torch.zeros(2, *shape, dtype=getattr(torch, own)) for shape, own in inputs]
            _trace(model, tuple(examples), kind, scratch)
    if info.table:
        return _describe_columns(Encoding.of(info.table), columns)
    if len(inputs) > 1:
        listed = " and ".join(f"{dtype} of shape {shape}" for shape, dtype in inputs)
        return f"It takes {len(inputs)} inputs, in batches of any size: {listed} per sample."
    if info.input_shape is None:
        return "Load it with model.load_state_dict."
    scaling = f", as (pixel / 255 - {info.mean}) / {info.std}" if info.mean else ""
    if (run.config["data"].get("eval_transform") or {}).get("_target_"):
        scaling = ", as data.eval_transform prepares them"
    return f"It takes batches of any size, of shape {info.input_shape} per sample{scaling}."


def _inputs_of(info: DataInfo) -> list[tuple[list[int], str]]:
    """The shape and the type of each, where they are known."""
    if info.input_shape is not None:
        return [(info.input_shape, info.input_dtype)]
    return [(own["shape"], own["dtype"]) for own in info.several_inputs or ()]


def _describe_columns(encoding: Encoding, path: Path) -> str:
    with writing(path) as scratch:
        scratch.write_text(json.dumps(recipe(encoding), indent=1) + "\n")
    names = [repr(own.name) for own in encoding.inputs]
    listed = ", ".join(names[:20]) + (", …" if names[20:] else "")
    gives = "standardised amounts" if encoding.task == "regression" else "logits"
    return (
        f"It takes batches of any size, of {encoding.width} float32 numbers per row, prepared from "
        f"{listed}, and gives {gives}. {path} says what each number is."
    )


class _PatientFile(io.FileIO):
    """Raises a failed write only on closing: torch's zip writer would abort the process."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self._error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error
        return len(whole)

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        if self._error:
            raise self._error


def _save_pretrained(model: Any, run: Run, folder: Path) -> str:
    if not hasattr(model, "save_pretrained"):
        raise UserError(
            f"--format huggingface needs a model from transformers or peft, and this is a "
            f"{type(model).__name__}.\nUse --format state_dict."
        )
    # Written aside first, so that a failure leaves no half of a model in the folder.
    place = folder if folder.is_dir() else folder.parent
    with (
        explaining_write(folder),
        tempfile.TemporaryDirectory(prefix=".partial-", dir=place) as scratch,
    ):
        remark = save_with_tokenizer(model, check_config(run.config), stored_info(run), scratch)
        files = [path for path in sorted(Path(scratch).rglob("*")) if path.is_file()]
        names = [str(path.relative_to(scratch)) for path in files]
        check_folder(folder, *names)
        for path, name in zip(files, names, strict=True):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            note_written(folder / name, path)
        for path, name in zip(files, names, strict=True):
            path.replace(folder / name)
    if hasattr(model, "peft_config"):
        return f"It is the adapter alone: load it with peft.PeftModel.from_pretrained.{remark}"
    return f"Load it with from_pretrained.{remark}"


def _trace(model: torch.nn.Module, examples: tuple[Any, ...], kind: str, path: Path) -> None:
    shapes = torch.export.ShapesCollection()  # Unlike a tuple, this fits forward(*inputs) too.
    for example in examples:
        shapes[example] = {0: torch.export.Dim.DYNAMIC}
    inputs = [f"input_{n}" for n in range(len(examples))] if examples[1:] else ["input"]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(model, examples, dynamic_shapes=shapes)
            if kind == "pt2":
                with _PatientFile(path, "w") as file:
                    torch.export.save(program, file)
            else:
                names = {"input_names": inputs, "output_names": ["output"]}
                torch.onnx.export(program, f=path, external_data=False, verbose=False, **names)  # type: ignore[arg-type]
    except Exception as error:
        if isinstance(error, OSError) or explain_lack_of_room(error):
            raise
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"torch cannot export this model: {cause}\nUse --format state_dict."
        ) from error
