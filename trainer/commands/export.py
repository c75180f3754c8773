"""`anyrank export`: a run's model in a form that needs no anyrank, checked by loading it back.

The check runs the code that is printed for the user. Only a `_Reference` outlives the run's model,
so the two models are never in memory together. Its samples are drawn at random, since a run is
often exported where its data is not.
"""

import gc
import inspect
import io
import json
import logging
import os
import re
import secrets
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ...data.images.pixels import fitting_of
from ...data.images.pretrained import find_in_timm
from ...data.splits import DataInfo
from ...data.tables.encoding import Encoding
from ...data.text.encoding import LABELLED
from ...data.text.tokenizer import find_tokenizer, pretrained_source
from ...general_util import UserError, log
from ...general_util.accelerator import CPU
from ...general_util.distributed.failure import explain_lack_of_room
from ...general_util.tensors import digest, map_tensors, tensors_in
from ..config import check_config, import_modules, is_set, schema, task_kind
from ..loop import huggingface, timm_model
from ..loop.stored_model import load_model, model_inputs, stored_info, untrained_model
from ..runs import StoredRun, outputs
from ..runs.weights import open_weights, write_weights
from ..tasks.generating import stop_tokens
from .opening import MODEL, ChosenWeights

# Stands for the export's path in the code that loads it, which runs before the export is moved.
PATH = "\0"
Batch = tuple[tuple[Tensor, ...], dict[str, Tensor]]
# Shares of the outputs' standard deviation that rounding may account for.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2
_DIFFERS = "loaded back, the export is not the run's model"
_BATCH_SIZES, _MAX_BATCH_SIZE, _TOKENS = (1, 3, 9), 256, 8
_COLUMNS, _IMAGES = "columns.json", "images.json"
_ONNX_PACKAGES = "onnx onnxscript onnxruntime"
_ONNX_RUNTIME = f"""import onnxruntime
model = onnxruntime.InferenceSession("{PATH}", providers=["CPUExecutionProvider"])"""
# On a CPU, onnxruntime lacks many kernels for other types than float32.
_ONNX_EVALUATOR = f'import onnx.reference\nmodel = onnx.reference.ReferenceEvaluator("{PATH}")'
# load_state_dict has no place for a buffer that is None until training fills it.
_FILLING = """for name in weights.keys() - model.state_dict().keys():
    owner, _, buffer = name.rpartition(".")
    setattr(model.get_submodule(owner), buffer, weights[name])
"""
# Never a token or a proxy's address, which are secrets.
_PRINTED_OPTIONS = ("revision", "subfolder", "cache_dir", "local_files_only")
_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "binary": "multi_label_classification",
    "regression": "regression",
}


def export(chosen: ChosenWeights, kind: str, output: Path, merge: bool) -> int:
    is_pretrained = kind == "huggingface"
    if merge and not is_pretrained:
        raise UserError(f"--merge has no effect on --format {kind}.\nUse --format huggingface.")
    if kind == "onnx" and not all(map(find_spec, _ONNX_PACKAGES.split())):
        raise UserError(f"--format onnx needs three packages.\nRun: pip install {_ONNX_PACKAGES}")
    (outputs.check_model_folder if is_pretrained else outputs.check_named_file)(output)
    with (
        # Looking for the tokenizer builds the collate function and the dataset.
        chosen.opened((*MODEL, "data") if is_pretrained else MODEL) as (run, job),
        warnings.catch_warnings(action="ignore"),  # The comparison shows whether any mattered.
    ):
        import_modules(run.config.get("imports"))
        if is_pretrained:
            description, code = _export_pretrained(run, output, job.weights, merge)
        else:
            description, code = _export_file(run, kind, output, job.weights)
    log.info(f"Wrote {output}. {description}\n\n{_with_path(code, output)}")
    return 0


def _export_file(run: StoredRun, kind: str, output: Path, weights: str) -> tuple[str, str]:
    """Returns what the exported model takes, and the code that loads it."""
    recipes = _recipes(run)
    outputs.check_folder(output.parent, *(f"{output.name}.{name}" for name in recipes))
    write = _write_state_dict if kind == "state_dict" else partial(_write_graph, kind)
    with outputs.writing(output, is_named=True) as scratch:
        reference, code = write(run, weights, scratch)
    said = [f"It takes batches of {t} of shape {s}." for s, t in model_inputs(stored_info(run))]
    for name in (_COLUMNS, _IMAGES):
        outputs.remove_earlier(path := output.with_name(f"{output.name}.{name}"))
        if name in recipes:
            with outputs.writing(path) as scratch:
                scratch.write_text(recipes[name])
            said.append(f"{path} says how to prepare them, and what each output is.")
    return " ".join([*said, reference.verdict]), code


def _write_state_dict(run: StoredRun, weights: str, path: Path) -> tuple["_Reference", str]:
    model = load_model(run, weights)
    if path.suffix == ".safetensors":
        write_weights(model.state_dict().items(), path)
        code = f'import safetensors.torch\nweights = safetensors.torch.load_file("{PATH}")\n'
    else:
        with path.open("wb") as file:  # Given a path, torch does not say why a write fails.
            torch.save(model.state_dict(), file)
        code = f'import torch\nweights = torch.load("{PATH}", weights_only=True)\n'
    names, reference = set(model.state_dict()), _Reference(model, stored_info(run))
    del model
    model = untrained_model(run)
    code += _building_code(model, run) + (_FILLING if names - model.state_dict().keys() else "")
    code += "model.load_state_dict(weights)\nmodel.eval()"
    with _refusing_on_failure(
        "Keep all that training changes in parameters and persistent buffers. Extra state needs "
        "a .pt file. For this run, use --format pt2 or anyrank.load_model."
    ):
        reference.compare(_run_code(code, path, model=model)["model"])
    return reference, code


def _building_code(model: Any, run: StoredRun) -> str:
    """The call that builds a model of timm without anyrank. For any other, a comment."""
    node, info = run.config["model"], stored_info(run)
    own_keys = ("name", "_target_", *inspect.signature(timm_model.load).parameters)
    given = {key: node[key] for key in node if key not in own_keys}
    if node["_target_"] != schema.TIMM or not info.input_shape or "_target_" in str(given):
        return (
            f"# `model` is a new {type(model).__name__} with the run's arguments. If it draws "
            f"random constants, build it after torch.manual_seed({run.config['seed']}).\n"
        )
    stored = info.timm_config or {}  # The folder that it came from may be gone.
    name = stored.get("architecture") or find_in_timm(node["path"], node.get("revision"))[0]
    options = {"num_classes": model.num_classes, "in_chans": info.input_shape[0]}
    if model.pretrained_cfg.get("fixed_input_size"):
        options["img_size"] = tuple(info.input_shape[1:])
    listed = _listed(repr(name), **stored.get("model_args", {}) | options | given)
    return f"import timm\nmodel = timm.create_model({listed})\n"


def _listed(*arguments: str, **options: Any) -> str:
    return ", ".join([*arguments, *(f"{key}={value!r}" for key, value in options.items())])


def _write_graph(kind: str, run: StoredRun, weights: str, path: Path) -> tuple["_Reference", str]:
    info, advice = stored_info(run), "Use --format state_dict."
    if info.text or not (inputs := model_inputs(info)):
        raise UserError(
            f"--format {kind} is for tensors of one shape, and these samples are text or dicts.\n"
            "Use --format huggingface for a model from transformers, or --format state_dict."
        )
    model = load_model(run, weights)
    examples = tuple(torch.zeros(2, *shape, dtype=getattr(torch, dtype)) for shape, dtype in inputs)
    names = [f"input_{n}" for n in range(len(examples))] if examples[1:] else ["input"]
    with _refusing_on_failure(advice, "torch cannot export this model"):
        beyond_limits = _trace(model, examples, names, kind, path)
    # onnxruntime has a generator of its own.
    reference = _Reference(model, info, [*_BATCH_SIZES, *beyond_limits], kind == "onnx")
    if not reference.batches:
        raise UserError(f"the model gives no numbers for random inputs to check by.\n{advice}")
    code = f'import torch\nmodel = torch.export.load("{PATH}").module()'
    if kind == "onnx":
        is_float32 = all(weight.dtype == torch.float32 for weight in model.parameters())
        code = _ONNX_RUNTIME if is_float32 else _ONNX_EVALUATOR
    del model

    def run_onnx(*inputs: Tensor) -> list[Tensor]:
        from onnx_ir.tensor_adapters import TorchTensor  # Unlike Tensor.numpy, it takes bf16.

        feed = {name: TorchTensor(x).numpy() for name, x in zip(names, inputs, strict=True)}
        return [torch.from_numpy(output.astype("float64")) for output in loaded.run(None, feed)]

    with _refusing_on_failure(advice):
        loaded = _run_code(code, path)["model"]
        reference.compare(loaded if kind == "pt2" else run_onnx)
    return reference, code


def _trace(
    model: nn.Module, examples: tuple[Tensor, ...], names: list[str], kind: str, path: Path
) -> list[int]:
    """Returns batch sizes that the graph is not known to hold for, as after `if len(x) > 64`."""
    shapes = torch.export.ShapesCollection()  # Unlike a tuple, this fits forward(*inputs) too.
    for example in examples:
        shapes[example] = {0: torch.export.Dim.DYNAMIC}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program = torch.export.export(model, examples, dynamic_shapes=shapes)
    if kind == "pt2":
        # In memory first, since a failed write of this archive would abort the process.
        torch.export.save(program, archive := io.BytesIO())
        path.write_bytes(archive.getbuffer())
    else:
        naming = {"input_names": names, "output_names": ["output"]}
        torch.onnx.export(program, f=path, external_data=False, verbose=False, **naming)  # type: ignore[arg-type]
    limits = {sizes.upper for sizes in program.range_constraints.values()}
    return [int(limit) + 1 for limit in limits if 1 < limit <= _MAX_BATCH_SIZE]


def _recipes(run: StoredRun) -> dict[str, str]:
    """The JSON file that says what a model takes and gives, by its name, if it needs one."""
    info, data = stored_info(run), run.config["data"]
    columns = Encoding.of(info.encoding).recipe() if info.encoding else {}
    if is_set(transform := data.get("eval_transform")):
        images = {"eval_transform": transform, "image_size": data.get("image_size")}
    elif info.mean and len(info.input_shape or ()) == 3:
        images = fitting_of(info) | {"mean": info.mean, "std": info.std}
        images["resize"] = [int(side / images["crop_ratio"]) for side in images["size"]]
    else:
        return {_COLUMNS: json.dumps(columns, indent=1) + "\n"} if columns else {}
    names = (info.classes or [])[info.num_outputs == 1 :]  # A lone logit is the second's.
    logits = [{"as": "logit", "class": name} for name in names]
    images |= {"classes": info.classes, "outputs": columns.get("outputs", logits)}
    return {_IMAGES: json.dumps(images, indent=1) + "\n"}


# --format huggingface: a whole model or an adapter, with its tokenizer.


def _export_pretrained(run: StoredRun, folder: Path, weights: str, merge: bool) -> tuple[str, str]:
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
    with outputs.writing_model_folder(folder) as scratch, huggingface.quietly():
        reference = _Reference(model.float() if is_widened else model, info)
        # Buffers that no file holds may have been rounded with the weights.
        reference.is_half |= is_widened or bool(run.stored.choices.get("masters"))
        if is_adapter and not merge:
            holds = "the adapter, with every weight that is not its base's"
            checksums, (code, file) = _checksums_of(model), _save_adapter(model, run, scratch)
        else:
            holds = "the whole model" + (", in float32" if is_widened else "")
            model = _merged(model) if merge else model
            model.save_pretrained(scratch)
            call = _class_call(model, run, "from_pretrained", f'"{PATH}"')
            checksums, code = {}, f"model = {call}.eval()"
        for name, recipe in _recipes(run).items():
            (scratch / name).write_text(recipe)
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)
        if type(tokenizer).__module__.startswith("transformers."):
            code += f'\ntokenizer = transformers.AutoTokenizer.from_pretrained("{PATH}")'
        modules = sorted(set(re.findall(r"= ([\w.]+)\.\w+\._?from_\w+\(", code)))
        code = f"import {', '.join(modules)}\n{code}"
        needs_base = bool(checksums) and not hasattr(model, "main_input_name")
        del model

        def load() -> dict[str, Any]:
            # Under another seed than the run's, as its user will build it.
            new: Any = untrained_model(run, run.config["seed"] + 1) if needs_base else None
            return _run_code(code, scratch, base=new.unload() if needs_base else None)

        with _refusing_on_failure(f"Use {'--merge or ' if checksums else ''}--format state_dict."):
            if checksums:
                _add_missing_weights(file, load()["model"], checksums, run, weights)
            loaded = load()
            reference.compare(loaded["model"])
            if "tokenizer" in loaded and _reading(loaded["tokenizer"]) != _reading(tokenizer):
                raise ValueError("its tokenizer reads text otherwise")
    return f"It is {holds}.{tokenizer_note}\n{reference.verdict}", code


def _tokenizer_for(model: Any, run: StoredRun, info: DataInfo) -> tuple[Any, str]:
    """And a sentence on it. The model learns at which tokens the run's answers ended."""
    if not _reads_tokens(model, info):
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
    if facts.get("task") in LABELLED:  # A language model reads more than it was trained on.
        tokenizer.model_max_length = facts["max_length"]
    cutting = f" The run has called it with truncation=True, max_length={facts.get('max_length')}."
    is_cut = facts.get("task") in (*LABELLED, "seq2seq")
    return tokenizer, f" The tokenizer is there too.{cutting if is_cut else ''}"


def _reading(tokenizer: Any) -> tuple[Any, ...]:
    text = "A short Text, with 2 lines:\n café."
    return tokenizer.encode(text), len(tokenizer), tokenizer.pad_token_id, tokenizer.chat_template


def _describe_outputs(config: Any, run: StoredRun, info: DataInfo) -> None:
    """transformers' pipelines go by these, which are still those of the base model."""
    task = task_kind(run.config["task"])
    if task == "auto" and info.text:
        task = info.text["task"]
    elif task == "auto" and model_inputs(info):  # On dicts, the loss has followed the config.
        task = "classification" if info.classes else "regression"
    if task in _PROBLEM_TYPES and hasattr(config, "problem_type"):
        is_sigmoid = task == "classification" and config.num_labels == 1
        config.problem_type = _PROBLEM_TYPES["binary" if is_sigmoid else task]
    targets = (info.encoding or {}).get("targets", ())
    classes = info.classes or [target["name"] for target in targets]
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
    return f"{module}.{name}.{method}({_listed(*arguments, **options)})"


def _save_adapter(model: Any, run: StoredRun, folder: Path) -> tuple[str, Path]:
    """Returns the code that loads it, and the file of its weights."""
    base, settings, adapter = model.get_base_model(), model.active_peft_config, model.active_adapter
    is_pretrained = run.config["model"].get("pretrained", True)
    source = getattr(base, "name_or_path", "") if is_pretrained else ""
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
        if source:
            options["ignore_mismatched_sizes"] = True  # The adapter has those, such as a new head.
            call = _class_call(base, run, "from_pretrained", repr(source), *arguments, **options)
        else:
            call = _class_call(base, run, "_from_config", *arguments)
        config = f'transformers.AutoConfig.from_pretrained("{PATH}/base_config.json")'
        code = f"config = {config}\nbase = {call}"
    if getattr(base, "generation_config", None):
        base.generation_config.to_json_file(folder / "generation_config.json")
        generation = f'transformers.GenerationConfig.from_pretrained("{PATH}")'
        code += f"\nbase.generation_config = {generation}"
    inner, naming = ("", "") if adapter == "default" else (f"/{adapter}", f", {adapter!r}")
    code += f'\nmodel = peft.PeftModel.from_pretrained(base, "{PATH}{inner}"{naming})'
    return code, Path(f"{folder}{inner}/adapter_model.safetensors")


def _add_missing_weights(
    file: Path, loaded: nn.Module, checksums: dict[str, str], run: StoredRun, which: str
) -> None:
    """peft saves only its own layers and the head, but loads whatever else the file has."""
    differing = {
        name
        for name, checksum in _checksums_of(loaded).items()
        # The head that peft has replaced with its own copy is never called.
        if checksums.get(name, checksum) != checksum and ".original_module." not in name
    }
    if differing:
        entries = open_weights(run, which).entries(loaded)
        weights = load_file(file) | {name: value for name, value in entries if name in differing}
        write_weights(weights.items(), file)


# Checking an export.


def _with_path(code: str, path: Path) -> str:
    return code.replace(PATH, json.dumps(str(path.absolute()), ensure_ascii=False)[1:-1])


def _run_code(code: str, path: Path, **variables: Any) -> dict[str, Any]:
    """Returns its variables."""
    gc.collect()  # An earlier model may hang in a cycle.
    # As in a new process. Under the run's seed, a weight that is left out would be drawn right.
    CPU.seed_everything(secrets.randbits(32))
    exec(_with_path(code, path), variables)
    return variables


@contextmanager
def _refusing_on_failure(advice: str, problem: str = _DIFFERS) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if explain_lack_of_room(error):
            raise
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise UserError(f"{problem}, so it was not written: {cause}.\n{advice}") from error


class _Reference:
    """A model's outputs on a few batches, or its weights' checksums where no batch is known."""

    def __init__(
        self, model: Any, info: DataInfo, sizes: Sequence[int] = (3,), draws_anew: bool = False
    ) -> None:
        """Where the export `draws_anew`, a model that samples may differ as two draws do."""
        self.batches, found = list[Batch](), []
        for batches in _candidate_batches(model, info, sizes):
            for batch in batches:
                with suppress(Exception):  # It may refuse such values, or so many.
                    if not torch.cat(given := _outputs_of(model, [batch])).isnan().any():
                        self.batches.append(batch)
                        found.append(given)
            if self.batches:
                break
        self._outputs = _joined(found)
        self._checksums = {} if self.batches else _checksums_of(model)
        self._noise = [0.0] * len(self._outputs)
        # A model whose outputs change under one seed keeps state, which is no excuse.
        if draws_anew and all(map(torch.equal, self._outputs, _outputs_of(model, self.batches))):
            others = _outputs_of(model, self.batches, seed=1)
            self._noise = list(map(_largest_gap, self._outputs, others))
        self.is_half = any(p.dtype in (torch.bfloat16, torch.float16) for p in model.parameters())
        compared = "outputs" if self.batches else "weights"
        self.verdict = f"Loaded as follows, it has the run's {compared}."

    def compare(self, model: Any) -> None:
        if self._checksums and (wrong := self._checksums.items() - _checksums_of(model).items()):
            raise ValueError(f"its {min(wrong)[0]} is not the run's")
        found = _outputs_of(model, self.batches)
        if list(map(len, found)) != list(map(len, self._outputs)):
            raise ValueError("its outputs have other shapes than the run's")
        tolerance = _HALF_TOLERANCE if self.is_half else _TOLERANCE
        for expected, actual, noise in zip(self._outputs, found, self._noise, strict=True):
            # Masked logits, at or near minus infinity, must not widen the margin of the others.
            spread = expected[expected.abs() < 1e8].std(correction=0).nan_to_num().item()
            margin = tolerance * spread + 3 * noise
            if not actual.allclose(expected, tolerance / 10, margin):
                raise ValueError(f"its outputs are up to {_largest_gap(actual, expected):.3g} off")


def _checksums_of(model: nn.Module) -> dict[str, str]:
    return {name: digest(value) for name, value in model.state_dict().items()}


def _reads_tokens(model: Any, info: DataInfo) -> bool:
    return bool(info.text) or getattr(model, "main_input_name", None) == "input_ids"


def _largest_gap(a: Tensor, b: Tensor) -> float:
    return max((a - b).nan_to_num(0).abs().tolist(), default=0.0)


@torch.no_grad()
def _outputs_of(model: Any, batches: list[Batch], seed: int = 0) -> list[Tensor]:
    """Each output over all batches. Flat, since a graph keeps an axis that `squeeze` may take."""
    found = []
    for args, named in map_tensors(torch.clone, batches):  # A model may change its input.
        CPU.seed_everything(seed)
        found.append([t.to_dense().flatten().double() for t in tensors_in(model(*args, **named))])
    return _joined(found)


def _joined(by_batch: list[list[Tensor]]) -> list[Tensor]:
    """A model may give a list with an output for each sample."""
    return list(map(torch.cat, zip_longest(*by_batch, fillvalue=torch.empty(0))))


def _candidate_batches(model: Any, info: DataInfo, sizes: Sequence[int]) -> Iterator[list[Batch]]:
    """From varied values to those that any model takes, as logarithms and embeddings need."""
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: Sequence[int], dtype: torch.dtype, high: int | None) -> Tensor:
        if high is None and dtype.is_floating_point:
            return torch.randn(*shape, generator=generator).to(dtype)
        values = torch.rand(*shape, generator=generator) * (high or 32)
        return (values if dtype.is_floating_point else values.floor()).to(dtype)

    kinds = [(shape, getattr(torch, dtype)) for shape, dtype in model_inputs(info)]
    for high in (None, 2, 1) if kinds else ():
        yield [(tuple(drawn([n, *shape], t, high) for shape, t in kinds), {}) for n in sizes]
    if _reads_tokens(model, info):
        config: Any = getattr(model, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        count = getattr(config, "vocab_size", None) or (info.text or {}).get("highest_id", 1) + 1
        ids = drawn([2, _TOKENS], torch.int64, count)
        yield [((), _token_batch(ids[:rows], config)) for rows in (1, 2)]
        yield [((ids,), {})]


def _token_batch(ids: Tensor, config: Any) -> dict[str, Tensor]:
    """A second row ends in padding, by which a decoder's classifier finds its last token."""
    mask = torch.ones_like(ids)
    mask[1:, _TOKENS // 2 :] = 0
    ids = ids.masked_fill(mask == 0, getattr(config, "pad_token_id", None) or 0)
    if not getattr(config, "is_encoder_decoder", False):
        return {"input_ids": ids, "attention_mask": mask}
    if isinstance(end := getattr(config, "eos_token_id", None), int):  # Its classifier reads there.
        ids[torch.arange(len(ids)), mask.sum(1) - 1] = end
    return {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids}
