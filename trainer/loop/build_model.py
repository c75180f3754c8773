"""Building the model, with the arguments that the data can supply."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from textwrap import shorten
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from ...data.batch import MicroBatch
from ...data.samples import DatasetSamples
from ...data.splits import DataInfo, Splits
from ...general_util.accelerator import CPU
from ...general_util.errors import RunError, UserError
from ...general_util.logger import get_child_logger
from ...general_util.trial import TrialFailed, try_on_copy
from ..config.schema import Node
from ..config.targets import build, offers_taken
from ..engines.precision import HALF_TYPES, convert_buffers, widen
from ..engines.task_step import run_on_example
from ..tasks.kernels import adapt_kernels
from ..tasks.task import TaskRunner
from ..tasks.task_parts import PREFIX
from .huggingface import check_loaded

log = get_child_logger("model")


def offered_by(info: DataInfo) -> Node:
    shape = info.input_shape
    return {
        "input_shape": tuple(shape) if shape else None,
        "in_channels": shape[0] if shape else None,
        "in_features": math.prod(shape) if shape else None,
        "num_classes": info.num_outputs,
        "num_outputs": info.num_outputs,
        "class_names": info.classes,
        "category_sizes": (info.table or {}).get("category_sizes"),
        "vocab_size": (info.text or {}).get("vocab_size"),
        "pad_token_id": (info.text or {}).get("pad_token_id"),
    }


def filled_in(node: Node, info: DataInfo) -> Node:
    """The constructor's arguments that the config leaves open and the data supplies."""
    taken = offers_taken(node, "model", offered_by(info))
    if _is_from_torchvision(node) and "num_classes" not in node and info.num_outputs:
        taken["num_classes"] = info.num_outputs
    return taken


def _is_from_torchvision(node: Node) -> bool:
    """Those models take num_classes through **kwargs."""
    return str(node["_target_"]).startswith("torchvision.models.")


def describe_filled_in(arguments: Node) -> str:
    listed = ", ".join(f"{name}={shorten(str(value), 200)}" for name, value in arguments.items())
    overrides = " ".join(f"+model.{name}=…" for name in arguments)
    return f"From the data, the model was given {listed}. To change that, add {overrides}"


def build_model(node: Node, info: DataInfo, seed: int) -> nn.Module:
    """The same on every rank, and the same as a script's after torch.manual_seed(seed)."""
    arguments = filled_in(node, info)  # This imports the user's module, which may draw at random.
    CPU.seed_everything(seed)
    if "num_classes" in arguments and _is_from_torchvision(node):
        node = {"num_classes": arguments["num_classes"], **node}
    try:
        if re.fullmatch(r"transformers\.\w+\.from_pretrained", str(node["_target_"])):
            model, report = build(node | {"output_loading_info": True}, "model", **arguments)
            check_loaded(model, report, node)
        else:
            model = build(node, "model", **arguments)
    except Exception as error:
        if arguments and not isinstance(error, RunError):
            error.add_note(describe_filled_in(arguments))
        raise
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_={node['_target_']} gave no nn.Module.")
    facts = info.text or {}
    adapt_kernels(model, lengths_vary=facts.get("mean_length", 0) < facts.get("longest", 1))
    model.train()  # Pretrained models come in eval mode.
    return model


def with_models_precision(splits: Splits, model: nn.Module) -> Splits:
    """float64 samples stay float64 for a model that is."""
    if not any(parameter.dtype == torch.float64 for parameter in model.parameters()):
        return splits
    return {
        name: replace(split, keeps_float64=True) if isinstance(split, DatasetSamples) else split
        for name, split in splits.items()
    }


def size_lazy_layers(model: nn.Module, task: TaskRunner, example: Callable[[], MicroBatch]) -> None:
    """A copy shows what each lazy layer is given. Only those layers then see it in the model."""
    lazy: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, LazyModuleMixin) and cast(Any, layer).has_uninitialized_params()
    }
    if not lazy:
        return
    part = example()

    def first_inputs(copy: nn.Module) -> dict[str, Any]:
        seen: dict[str, Any] = {}

        def note(name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
            seen.setdefault(name, (args, kwargs))

        for name in lazy:
            layer = copy.get_submodule(name)
            layer.register_forward_pre_hook(partial(note, name), with_kwargs=True)
        try:
            run_on_example(task, part, copy)
        except Exception:
            if len(seen) < len(lazy):
                raise
        return seen

    try:
        inputs = try_on_copy(model, first_inputs)
    except TrialFailed as error:
        raise UserError(f"cannot size the model's lazy layers on the CPU: {error}") from error
    for name, (args, kwargs) in inputs.items():
        lazy[name]._infer_parameters(lazy[name], args, kwargs)


class Masters:
    """Trained weights that are stored in half precision become fp32.

    The model then computes like any other. If it cannot, it sees them in their stored types.
    """

    def __init__(self, freeze: list[str] | None, earlier: Node) -> None:
        self._freeze, self._earlier = freeze or [], earlier.get("masters")
        self._types: dict[str, torch.dtype] = {}
        self._buffer_types: dict[str, torch.dtype] = {}
        self.kind: str | None = None
        """For `Choices.masters`."""

    def widen(self, model: nn.Module) -> None:
        """Before any stored weights are loaded, which half precision would round."""
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if any(fnmatchcase(name, pattern) for pattern in self._freeze):
                parameter.requires_grad_(False)
        self._types = widen(model)
        is_mixed = any(parameter.dtype in HALF_TYPES for parameter in model.parameters())
        if self._types:
            self.kind = self._earlier or ("as_stored" if is_mixed else "fp32")
        if self.kind == "fp32" and not is_mixed:
            buffers = model.named_buffers()
            self._buffer_types = {name: b.dtype for name, b in buffers if b.dtype in HALF_TYPES}
            convert_buffers(model, dict.fromkeys(self._buffer_types, torch.float32))

    def widen_task(self, of_task: nn.Module, model: nn.Module) -> None:
        if types := widen(of_task):
            self._types |= {f"{PREFIX}.{name}": dtype for name, dtype in types.items()}
            self.compute_as_stored(model)

    def compute_as_stored(self, model: nn.Module) -> None:
        self.kind = "as_stored"
        convert_buffers(model, self._buffer_types)

    @property
    def needs_trial(self) -> bool:
        """The model's code or its data may name the half type, and then fails in fp32."""
        return self.kind == "fp32" and not self._earlier

    @property
    def stored_types(self) -> dict[str, torch.dtype]:
        return self._types if self.kind == "as_stored" else {}
