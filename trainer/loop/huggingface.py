"""model=huggingface: a model of transformers, with the head that the task needs."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from ...data.tables.labels import fits_head
from ...data.text.tokenizer import ACCESS_KEYS, cannot_load, checked_path, require
from ...general_util import UserError, log, replaced, suggestion
from ..config.targets import parameters_of
from .head_only import freeze_body

_HEADS = {
    "causal_lm": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "classification": ("AutoModelForSequenceClassification", "SEQ_CLS"),
}
_DTYPES = ("float32", "bfloat16", "float16", "float64", "auto")
_LOADING_KEYS = ("revision", "subfolder", "trust_remote_code", *ACCESS_KEYS)
# Checkpoints are published without these, since their own task did not use them.
_OFTEN_LEFT_OUT = re.compile(r"pooler|mask_token|masked_spec_embed")
_MAY_RESIZE = "ignore_mismatched_sizes"
building = SimpleNamespace(has_stored_weights=False)


def load(
    path: str,
    task: str = "auto",
    dtype: str = "float32",
    pretrained: bool = True,
    lora: dict[str, Any] | None = None,
    head_only: bool | None = None,
    num_outputs: int | None = None,
    vocab_size: int | None = None,
    pad_token_id: int | None = None,
    input_shape: tuple[int, ...] | None = None,
    class_names: list[str] | None = None,
    **options: Any,
) -> nn.Module:
    """The data gives the last five. Other options go to the config or to from_pretrained."""
    if len(input_shape or ()) > 1:
        raise UserError("model=huggingface takes tokens.\nAdd data=text data.path=FILE")
    if dtype not in _DTYPES:
        raise UserError(f"model.dtype is {dtype}.\nUse one of {', '.join(_DTYPES)}.")
    path, transformers = checked_path(path), require("transformers")
    options = {"trust_remote_code": False, **options}
    loading = {key: options[key] for key in _LOADING_KEYS if key in options}
    try:
        config, rest = transformers.AutoConfig.from_pretrained(
            path, return_unused_kwargs=True, **options
        )
    except (OSError, ValueError) as error:
        raise cannot_load("the model", path, error, "model.path") from error
    rest = {key: rest[key] for key in rest if key in options and key not in loading}
    head = _head_for(task, config, num_outputs)
    if head_only and (lora or head != "classification"):
        raise UserError(
            "model.head_only trains a classifier's head and nothing else.\n"
            "Leave it out for a language model, or with model.lora."
        )
    keeps_head = head != "classification" or _has_classes(config, num_outputs, class_names)
    if not keeps_head:
        config.id2label = {number: f"LABEL_{number}" for number in range(num_outputs or 0)}
        config.label2id = {name: number for number, name in config.id2label.items()}
        config.problem_type = None
    if head == "classification" and pad_token_id is not None:
        # A decoder finds a sample's last token by it.
        config.get_text_config().pad_token_id = pad_token_id
    kind = getattr(transformers, _HEADS[head][0])
    try:
        if pretrained:
            rest |= loading | {_MAY_RESIZE: True, "output_loading_info": True}
            with quietly():
                model, report = kind.from_pretrained(path, config=config, dtype=dtype, **rest)
            check_loaded(model, report, options, trains_head=not lora)
            if not (keeps_head or building.has_stored_weights):
                _renew_last_layer(model, report)
        else:
            config.vocab_size = vocab_size or config.vocab_size
            typed = {} if dtype == "auto" else {"dtype": dtype}
            model = kind.from_config(
                config, trust_remote_code=options["trust_remote_code"], **typed, **rest
            )
    except (OSError, ValueError) as error:
        raise cannot_load(f"a model for task={head} from", path, error, "model.path") from error
    if head_only:
        heads = [child for child in model.children() if child is not model.base_model]
        freeze_body(model, heads, _from_features)
    return _with_adapter(model, lora, _HEADS[head][1]) if lora else model


def _from_features(model: Any, features: Tensor) -> Any:
    """The model's own head, on a body that gives the features as those of a single token."""
    kind = require("transformers.modeling_outputs").BaseModelOutputWithPoolingAndCrossAttentions
    outputs = kind(last_hidden_state=features[:, None], pooler_output=features)
    ones = features.new_ones(len(features), 1).long()
    with replaced(model.base_model, "forward", lambda *_, **__: outputs):
        return type(model).forward(model, input_ids=ones, attention_mask=ones)


def for_stored_weights() -> AbstractContextManager[None]:
    """While building a model whose every weight a run will fill, so that none can be missing."""
    return replaced(building, "has_stored_weights", True)


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' report on loading, which calls a head new that a run then fills."""
    logging = require("transformers").logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def check_loaded(
    model: Any, report: dict[str, Any], options: dict[str, Any], trains_head: bool = True
) -> None:
    """Refuses a model that is not the pretrained one, and logs a head that is new."""
    if building.has_stored_weights:
        return
    path, kind = model.name_or_path, type(model).__name__
    parameters = dict(model.named_parameters(remove_duplicate=False))
    body = set(model.base_model.parameters())
    # A language model's head is pretrained too.
    may_add_head = not model.can_generate() or (trains_head and options.get(_MAY_RESIZE))

    def is_needed(name: str) -> bool:
        is_weight = name in parameters and not _OFTEN_LEFT_OUT.search(name)
        return is_weight and (parameters[name] in body or not may_add_head)

    resized = [] if options.get(_MAY_RESIZE) else [name for name, *_ in report["mismatched_keys"]]
    if missing := sorted(filter(is_needed, [*report["missing_keys"], *resized])):
        raise UserError(
            f"{path} lacks {len(missing):,} of the weights of a {kind} or has them in other sizes, "
            f"such as {missing[0]}.\nChoose a checkpoint that fits the model and the task. To "
            f"start a head or other sizes at random, add +model.{_MAY_RESIZE}=true"
        )
    dropped = [
        name for name in report["unexpected_keys"] if _belongs_in_layers(name, model.base_model)
    ]
    if dropped and not any(re.search("layer|bias", key) for key in options):
        raise UserError(
            f"a {kind} has no place for {len(dropped):,} of the weights in the layers of {path}, "
            f"such as {min(dropped)}.\nCorrect its config.json. To leave layers out on purpose, "
            "say so in an override, such as +model.num_hidden_layers=2"
        )
    if any(parameters[name] not in body for name in parameters.keys() & _drawn_at_random(report)):
        log.info(f"The head starts anew, since {path} has none that fits the task and the data.")


def _drawn_at_random(report: dict[str, Any]) -> set[str]:
    return {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def _belongs_in_layers(name: str, body: Any) -> bool:
    """Unlike another task's head, or a mask that an old version of transformers saved."""
    name, modules = name.removeprefix(f"{body.base_model_prefix}."), dict(body.named_modules())
    if not (match := re.fullmatch(r"((.+?)\.\d+\..+)\.(weight|bias)", name)):
        return False
    is_of_a_layer = match[3] == "weight" or hasattr(modules.get(match[1]), "weight")
    return match[2] in modules and is_of_a_layer


def _has_classes(config: Any, outputs: int | None, names: list[str] | None) -> bool:
    """Whether a head with this config scores the run's classes. Numbers stand for its outputs."""
    if not outputs or outputs != config.num_labels:
        return not outputs
    head = [str(config.id2label.get(number)) for number in range(outputs)]
    return outputs == 1 or names is None or fits_head(head, names)


def _renew_last_layer(model: Any, report: dict[str, Any]) -> None:
    """For other classes. transformers keeps any last layer that happens to have the right size."""
    body = set(model.base_model.modules())
    head = [(n, m) for n, m in model.named_modules() if m not in body and isinstance(m, nn.Linear)]
    for name, layer in head[-1:]:
        if f"{name}.weight" not in _drawn_at_random(report):
            log.info(f"The head starts anew, since that of {model.name_or_path} has other classes.")
            nn.init.normal_(layer.weight, std=getattr(model.config, "initializer_range", 0.02))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def _head_for(task: str, config: Any, outputs: int | None) -> str:
    if task in ("classification", "regression", "binary") or (outputs and task not in _HEADS):
        return "classification"
    return "seq2seq" if config.is_encoder_decoder else "causal_lm"


def _with_adapter(model: Any, options: Any, task_type: str) -> nn.Module:
    peft = require("peft")
    if not isinstance(options, dict):
        raise UserError(f"model.lora is {options!r}.\nGive it peft's keys, as in +model.lora.r=8")
    known = parameters_of(peft.LoraConfig)
    for key in sorted(options.keys() - known.keys()):
        raise UserError(f"model.lora.{key} is no key of LoraConfig.\n{suggestion(key, known)}")
    is_transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    defaults = {"task_type": task_type, "fan_in_fan_out": is_transposed}
    if model.config.model_type not in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        defaults["target_modules"] = "all-linear"
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | options))
