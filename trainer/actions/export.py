"""`anyrank export`: a run's model in a form that needs no anyrank."""

import importlib.util
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from ...general_util.errors import UserError
from ...general_util.files import replacing
from ..builders.stored_model import load_model, stored_info
from ..storage.run_folder import Run
from ..storage.weights import write_weights


def export(run: Run, kind: str, output: Path, weights: str) -> str:
    """Returns a sentence on what the exported model takes."""
    if kind == "onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise UserError("--format onnx needs two packages.\nRun: pip install onnx onnxscript")
    model, info = load_model(run, weights), stored_info(run)
    if kind == "huggingface":
        return _save_pretrained(model, output)
    with replacing(output) as scratch:
        if kind == "state_dict" and output.suffix == ".safetensors":
            write_weights(model.state_dict().items(), scratch)
        elif kind == "state_dict":
            torch.save(model.state_dict(), scratch)
        elif info.input_shape is None:
            raise UserError(f"--format {kind} needs one input tensor.\nUse --format state_dict.")
        else:
            example = torch.zeros(2, *info.input_shape, dtype=getattr(torch, info.input_dtype))
            _trace(model, example, kind, scratch)
    if info.input_shape is None:
        return "Load it with model.load_state_dict."
    scaling = f", as (pixel / 255 - {info.mean}) / {info.std}" if info.mean else ""
    if (run.config["data"].get("eval_transform") or {}).get("_target_"):
        scaling = ", as data.eval_transform prepares them"
    return f"It takes batches of any size, of shape {info.input_shape} per sample{scaling}."


def _save_pretrained(model: Any, folder: Path) -> str:
    if not hasattr(model, "save_pretrained"):
        raise UserError(
            f"--format huggingface needs a model from transformers or peft, and this is a "
            f"{type(model).__name__}.\nUse --format state_dict."
        )
    # Written beside the folder first, so that a failure leaves no half of a model in it.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        model.save_pretrained(scratch)
        folder.mkdir(exist_ok=True)
        for path in sorted(Path(scratch).rglob("*")):
            target = folder / path.relative_to(scratch)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                path.replace(target)
    if hasattr(model, "peft_config"):
        return "It is the adapter alone: load it with peft.PeftModel.from_pretrained."
    return "Load it with from_pretrained."


def _trace(model: torch.nn.Module, example: torch.Tensor, kind: str, path: Path) -> None:
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(model, (example,), dynamic_shapes=shapes)
            if kind == "pt2":
                with path.open("wb") as file:
                    torch.export.save(program, file)
            else:
                names = {"input_names": ["input"], "output_names": ["output"]}
                torch.onnx.export(program, f=path, external_data=False, verbose=False, **names)  # type: ignore[arg-type]
    except OSError:
        raise
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"torch cannot export this model: {cause}\nUse --format state_dict."
        ) from error
