"""`anyrank export --format huggingface`: a whole model or an adapter, with its tokenizer."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from ...data.splits import DataInfo
from ...data.text.tokenizer import find_tokenizer, pretrained_source
from ...general_util.errors import UserError
from ..config.checks import check_config
from ..config.task_kinds import task_kind
from ..loop.huggingface import quietly
from ..loop.stored_model import load_model, stored_info, untrained_model
from ..runs.outputs import writing_model_folder
from ..runs.stored_run import StoredRun
from ..runs.stored_weights import open_weights
from ..runs.weights import write_weights
from ..tasks.generating import stop_tokens
from .export_check import (
    PATH,
    Reference,
    checksums_of,
    inputs_of,
    reads_tokens,
    refusing_on_failure,
    run_code,
)

# Never a token or a proxy's address, which are secrets.
_PRINTED_OPTIONS = ("revision", "subfolder", "cache_dir", "local_files_only")
_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "binary": "multi_label_classification",
    "regression": "regression",
}
_TEXT = "A short Text, with 2 lines:\n café."


def export_pretrained(run: StoredRun, folder: Path, weights: str, merge: bool) -> tuple[str, str]:
    """Returns what the folder holds, and the code that loads it."""
    model: Any = load_model(run, weights)
    info = stored_info(run)
    if not hasattr(model, "save_pretrained"):
        raise UserError(
            f"--format huggingface needs a model from transformers or peft, and this is a "
            f"{type(model).__name__}.\nUse --format state_dict."
        )
    is_adapter = hasattr(model, "get_base_model")
    if merge and not (is_adapter and hasattr(model, "merge_and_unload")):
        raise UserError(f"{run.path} has no adapter that can be merged.\nLeave --merge out.")
    tokenizer, tokenizer_note = _tokenizer_for(model, run, info)
    _describe_outputs(getattr(model, "config", None), run, info)
    # Most of what an adapter adds is less than a step of bf16, and would be rounded away.
    is_widened = merge and any(weight.dtype.itemsize == 2 for weight in model.parameters())
    with writing_model_folder(folder) as scratch, quietly():
        reference = Reference(model.float() if is_widened else model, info)
        # Buffers that no file holds may have been rounded with the weights.
        reference.is_half |= is_widened or bool(run.stored.choices.get("masters"))
        if is_adapter and not merge:
            holds = "the adapter, with every weight that is not its base's"
            checksums, (code, file) = checksums_of(model), _save_adapter(model, run, scratch)
        else:
            holds = "the whole model" + (", in float32" if is_widened else "")
            checksums, code = {}, _save_whole(_merged(model) if merge else model, run, scratch)
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)
        if type(tokenizer).__module__.startswith("transformers."):
            code += f'\ntokenizer = transformers.AutoTokenizer.from_pretrained("{PATH}")'
        modules = sorted(set(re.findall(r"= ([\w.]+)\.\w+\._?from_\w+\(", code)))
        code = f"import {', '.join(modules)}\n{code}"
        needs_base = bool(checksums) and not hasattr(model, "main_input_name")
        del model

        def load() -> dict[str, Any]:
            return run_code(code, scratch, base=_without_adapter(run) if needs_base else None)

        with refusing_on_failure(f"Use {'--merge or ' if checksums else ''}--format state_dict."):
            if checksums:
                _add_missing_weights(file, load()["model"], checksums, run, weights)
            loaded = load()
            reference.compare(loaded["model"])
            if "tokenizer" in loaded and _reading(loaded["tokenizer"]) != _reading(tokenizer):
                raise ValueError("its tokenizer reads text otherwise")
    return f"It is {holds}.{tokenizer_note}\n{reference.verdict}", code


def _tokenizer_for(model: Any, run: StoredRun, info: DataInfo) -> tuple[Any, str]:
    """And a sentence on it. The model learns at which tokens the run's answers ended."""
    if not reads_tokens(model, info):
        return None, ""
    tokenizer, facts = find_tokenizer(check_config(run.config), model, info.text), info.text or {}
    if tokenizer is None:
        return None, (
            " No tokenizer was found in the run's config, collate function, transforms or dataset, "
            "so none is written: save yours into that folder with tokenizer.save_pretrained."
        )
    if facts.get("stop_token") is not None and getattr(model, "generation_config", None):
        model.generation_config.eos_token_id = stop_tokens(model, tokenizer, facts)
    if facts.get("pad_token_id", tokenizer.pad_token_id) != tokenizer.pad_token_id:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(facts["pad_token_id"])
    template = " with its chat template" if tokenizer.chat_template else ""
    return tokenizer, f" The tokenizer{template} is there too."


def _reading(tokenizer: Any) -> tuple[Any, ...]:
    return tokenizer.encode(_TEXT), len(tokenizer), tokenizer.pad_token_id, tokenizer.chat_template


def _describe_outputs(config: Any, run: StoredRun, info: DataInfo) -> None:
    """transformers' pipelines go by these, which are still those of the base model."""
    task = task_kind(run.config["task"])
    if task == "auto" and info.text:
        task = info.text["task"]
    elif task == "auto" and inputs_of(info):  # On dicts, the model's loss has followed its config.
        task = "classification" if info.classes else "regression"
    if task in _PROBLEM_TYPES and hasattr(config, "problem_type"):
        is_sigmoid = task == "classification" and config.num_labels == 1
        config.problem_type = _PROBLEM_TYPES["binary" if is_sigmoid else task]
    classes = info.classes or []
    are_numbers = classes == [str(number) for number in range(len(classes))]
    if len(classes) == getattr(config, "num_labels", None) and (info.text or not are_numbers):
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: number for number, name in enumerate(classes)}


def _merged(model: Any) -> Any:
    """A layer whose weight is tied gets its own first, or its adapter would change the others."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    layers = [module.base_layer for module in model.modules() if "base_layer" in module._modules]
    for layer in layers:
        if uses[id(getattr(layer, "weight", None))] > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone())
    return model.merge_and_unload()


def _class_call(model: Any, run: StoredRun, method: str, *arguments: str, **options: Any) -> str:
    """The code that calls a method of the model's class, with the options that no file holds."""
    module, name = type(model).__module__, type(model).__name__
    if module.startswith("transformers_modules."):  # Code from the hub has no name to import.
        name = next((auto for auto, to in model.config.auto_map.items() if f".{name}" in to), name)
        options["trust_remote_code"] = True
    if run.config["model"].get("attn_implementation") == "eager":  # Only it caps Gemma's scores.
        options["attn_implementation"] = "eager"
    if module.startswith(("transformers.", "transformers_modules.")):
        module = "transformers"
    listed = ", ".join([*arguments, *(f"{key}={value!r}" for key, value in options.items())])
    return f"{module}.{name}.{method}({listed})"


def _save_whole(model: Any, run: StoredRun, folder: Path) -> str:
    model.save_pretrained(folder)
    return "model = " + _class_call(model, run, "from_pretrained", f'"{PATH}"') + ".eval()"


def _save_adapter(model: Any, run: StoredRun, folder: Path) -> tuple[str, Path]:
    """Returns the code that loads it, and the file of its weights."""
    base, settings, adapter = model.get_base_model(), model.active_peft_config, model.active_adapter
    source = (
        getattr(base, "name_or_path", "") if run.config["model"].get("pretrained", True) else ""
    )
    source = os.path.abspath(source) if os.path.isdir(source) else source
    _, options = pretrained_source(run.config["model"]) or (source, {})
    options = {key: options[key] for key in _PRINTED_OPTIONS if options.get(key)}
    settings.base_model_name_or_path = source or None
    settings.revision = options.get("revision", settings.revision)
    model.save_pretrained(str(folder), save_embedding_layers=False)  # Added if they have changed.

    code = "# `base` is your model, newly built, without the adapter."
    if hasattr(base, "main_input_name"):
        # Not as config.json, by which transformers would take the folder for a whole model.
        base.config.to_json_file(folder / "base_config.json")
        arguments = ["config=config", f"dtype={str(base.dtype).removeprefix('torch.')!r}"]
        code = (
            f'config = transformers.AutoConfig.from_pretrained("{PATH}/base_config.json")\nbase = '
        )
        if source:
            options["ignore_mismatched_sizes"] = True  # The adapter has those, such as a new head.
            code += _class_call(base, run, "from_pretrained", repr(source), *arguments, **options)
        else:
            code += _class_call(base, run, "_from_config", *arguments)
    if getattr(base, "generation_config", None):
        base.generation_config.to_json_file(folder / "generation_config.json")
        code += (
            f'\nbase.generation_config = transformers.GenerationConfig.from_pretrained("{PATH}")'
        )
    inner, naming = ("", "") if adapter == "default" else (f"/{adapter}", f", {adapter!r}")
    code += f'\nmodel = peft.PeftModel.from_pretrained(base, "{PATH}{inner}"{naming})'
    return code, Path(f"{folder}{inner}/adapter_model.safetensors")


def _without_adapter(run: StoredRun) -> nn.Module:
    """Under another seed than the run's, as its user will build it."""
    model: Any = untrained_model(run, run.config["seed"] + 1)
    return model.unload()


def _add_missing_weights(
    file: Path, loaded: nn.Module, checksums: dict[str, str], run: StoredRun, which: str
) -> None:
    """peft saves only its own layers and the head, but loads whatever else the file has."""
    differing = {
        name
        for name, checksum in checksums_of(loaded).items()
        # The head that peft has replaced with its own copy is never called.
        if checksums.get(name, checksum) != checksum and ".original_module." not in name
    }
    if differing:
        entries = open_weights(run, which).entries(loaded)
        weights = load_file(file) | {name: value for name, value in entries if name in differing}
        write_weights(weights.items(), file)
