"""`anyrank export`: a run's model in a form that needs no anyrank, checked by loading it back."""

import io
import json
import logging
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...data.splits import DataInfo
from ...data.tables.describing import recipe
from ...data.tables.encoding import Encoding
from ...general_util.distributed.failure import explain_lack_of_room
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..config.user_folder import import_modules
from ..loop.stored_model import load_model, stored_info, untrained_model
from ..runs import opening
from ..runs.outputs import (
    check_folder,
    check_model_folder,
    check_named_file,
    remove_earlier,
    writing,
)
from ..runs.stored_run import StoredRun
from ..runs.weights import write_weights
from .export_check import PATH, Reference, inputs_of, refusing_on_failure, run_code, with_path
from .export_huggingface import export_pretrained
from .weights import ChosenWeights

log = get_child_logger("export")
_BATCH_SIZES, _MAX_BATCH_SIZE = (1, 3, 9), 256
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_ONNX_RUNTIME = f"""import onnxruntime
model = onnxruntime.InferenceSession("{PATH}", providers=["CPUExecutionProvider"])"""
# On a CPU, onnxruntime lacks many kernels for other types than float32.
_ONNX_EVALUATOR = f'import onnx.reference\nmodel = onnx.reference.ReferenceEvaluator("{PATH}")'
# load_state_dict has no place for a buffer that is None until training fills it.
_FILLING = """for name in weights.keys() - model.state_dict().keys():
    owner, _, buffer = name.rpartition(".")
    setattr(model.get_submodule(owner), buffer, weights[name])
"""


def export(chosen: ChosenWeights, kind: str, output: Path, merge: bool) -> int:
    is_pretrained = kind == "huggingface"
    if merge and not is_pretrained:
        raise UserError(f"--merge has no effect on --format {kind}.\nUse --format huggingface.")
    if kind == "onnx" and not all(map(find_spec, _ONNX_PACKAGES)):
        packages = " ".join(_ONNX_PACKAGES)
        raise UserError(f"--format onnx needs three packages.\nRun: pip install {packages}")
    (check_model_folder if is_pretrained else check_named_file)(output)
    # Looking for the tokenizer builds the collate function and the dataset.
    with chosen.opened((*opening.MODEL, "data") if is_pretrained else opening.MODEL) as (run, job):
        import_modules(run.config.get("imports"))
        with warnings.catch_warnings(action="ignore"):  # The comparison shows whether any mattered.
            if is_pretrained:
                description, code = export_pretrained(run, output, job.weights, merge)
            else:
                description, code = _export_file(run, kind, output, job.weights)
    log.info(f"Wrote {output}. {description}\n\n{with_path(code, output)}")
    return 0


def _export_file(run: StoredRun, kind: str, output: Path, weights: str) -> tuple[str, str]:
    """Returns what the exported model takes, and the code that loads it."""
    info, columns = stored_info(run), output.with_name(f"{output.name}.columns.json")
    if info.table:
        check_folder(columns.parent, columns.name)
    with writing(output, is_named=True) as scratch:
        if kind == "state_dict":
            reference, code = _write_state_dict(run, weights, info, scratch)
        else:
            reference, code = _write_graph(run, weights, info, kind, scratch)
    if info.table:
        return f"{_describe_columns(Encoding.of(info.table), columns)}\n{reference.verdict}", code
    remove_earlier(columns)
    return f"{_describe_inputs(run, info)}\n{reference.verdict}", code


def _write_state_dict(
    run: StoredRun, weights: str, info: DataInfo, path: Path
) -> tuple[Reference, str]:
    model = load_model(run, weights)
    if path.suffix == ".safetensors":
        write_weights(model.state_dict().items(), path)
        code = f'import safetensors.torch\nweights = safetensors.torch.load_file("{PATH}")\n'
    else:
        with _PatientFile(path, "w") as file:
            torch.save(model.state_dict(), file)
        code = f'import torch\nweights = torch.load("{PATH}", weights_only=True)\n'
    names, reference = set(model.state_dict()), Reference(model, info)
    del model
    model = untrained_model(run)
    code += (
        f"# `model` is a new {type(model).__name__} with the run's arguments. If it draws random "
        f"constants, build it after torch.manual_seed({run.config['seed']}).\n"
        f"{_FILLING if names - model.state_dict().keys() else ''}"
        "model.load_state_dict(weights)\nmodel.eval()"
    )
    with refusing_on_failure(
        "Keep all that training changes in parameters and persistent buffers. Extra state needs "
        "a .pt file. For this run, use --format pt2 or anyrank.load_model."
    ):
        reference.compare(run_code(code, path, model=model)["model"])
    return reference, code


def _write_graph(
    run: StoredRun, weights: str, info: DataInfo, kind: str, path: Path
) -> tuple[Reference, str]:
    advice = "Use --format state_dict."
    if info.text:
        raise UserError(
            f"--format {kind} is for samples of one shape, and this run's are text.\n"
            "Use --format huggingface for a model from transformers, or else --format state_dict."
        )
    if not (inputs := inputs_of(info)):
        raise UserError(f"--format {kind} needs samples that are tuples of tensors.\n{advice}")
    model = load_model(run, weights)
    examples = tuple(torch.zeros(2, *shape, dtype=getattr(torch, dtype)) for shape, dtype in inputs)
    names = [f"input_{n}" for n in range(len(examples))] if examples[1:] else ["input"]
    beyond_limits = _trace(model, examples, names, kind, path)
    reference = Reference(model, info, [*_BATCH_SIZES, *beyond_limits])
    if not reference.batches:
        raise UserError(f"the model gives no numbers for random inputs to check by.\n{advice}")
    code = f'import torch\nmodel = torch.export.load("{PATH}").module()'
    if kind == "onnx":
        reference.allow_other_draws(model)
        is_float32 = all(weight.dtype == torch.float32 for weight in model.parameters())
        code = _ONNX_RUNTIME if is_float32 else _ONNX_EVALUATOR
    del model
    with refusing_on_failure(advice):
        loaded = run_code(code, path)["model"]
        reference.compare(loaded if kind == "pt2" else _as_function(loaded, names))
    return reference, code


def _as_function(session: Any, names: list[str]) -> Callable[..., list[Tensor]]:
    from onnx_ir.tensor_adapters import TorchTensor  # Unlike Tensor.numpy, it takes bf16.

    def outputs(*inputs: Tensor) -> list[Tensor]:
        feed = {name: TorchTensor(x).numpy() for name, x in zip(names, inputs, strict=True)}
        return [torch.from_numpy(output.astype("float64")) for output in session.run(None, feed)]

    return outputs


def _describe_inputs(run: StoredRun, info: DataInfo) -> str:
    if len(inputs := inputs_of(info)) > 1:
        listed = " and ".join(f"{dtype} of shape {shape}" for shape, dtype in inputs)
        return f"It takes {len(inputs)} inputs, in batches of any size: {listed} per sample."
    if info.input_shape is None:
        return "It holds the model's weights."
    scaling = f", as (pixel / 255 - {info.mean}) / {info.std}" if info.mean else ""
    if (run.config["data"].get("eval_transform") or {}).get("_target_"):
        scaling = ", as data.eval_transform prepares them"
    return f"It takes batches of any size, of shape {info.input_shape} per sample{scaling}."


def _describe_columns(encoding: Encoding, path: Path) -> str:
    with writing(path) as scratch:
        scratch.write_text(json.dumps(recipe(encoding), indent=1) + "\n")
    names = [repr(column.name) for column in encoding.inputs]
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


def _trace(
    model: nn.Module, examples: tuple[Tensor, ...], names: list[str], kind: str, path: Path
) -> list[int]:
    """Returns batch sizes that the graph is not known to hold for, as after `if len(x) > 64`."""
    shapes = torch.export.ShapesCollection()  # Unlike a tuple, this fits forward(*inputs) too.
    for example in examples:
        shapes[example] = {0: torch.export.Dim.DYNAMIC}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        program = torch.export.export(model, examples, dynamic_shapes=shapes)
        if kind == "pt2":
            with _PatientFile(path, "w") as file:
                torch.export.save(program, file)
        else:
            naming = {"input_names": names, "output_names": ["output"]}
            torch.onnx.export(program, f=path, external_data=False, verbose=False, **naming)  # type: ignore[arg-type]
    except Exception as error:
        if isinstance(error, OSError) or explain_lack_of_room(error):
            raise
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"torch cannot export this model: {cause}\nUse --format state_dict."
        ) from error
    limits = {sizes.upper for sizes in program.range_constraints.values()}
    return [int(limit) + 1 for limit in limits if 1 < limit <= _MAX_BATCH_SIZE]
