"""model=huggingface: a model of transformers, with the head that the task needs."""

import inspect
from typing import Any

from torch import nn

from ...general_util.errors import UserError, suggestion
from ...general_util.logger import get_child_logger
from ..datasets.tokenizer import cannot_load, checked_path, require

log = get_child_logger("model")
_HEADS = {
    "causal_lm": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "classification": ("AutoModelForSequenceClassification", "SEQ_CLS"),
}
_DTYPES = ("float32", "bfloat16", "float16", "float64", "auto")
_LOADING_KEYS = ("revision", "subfolder", "trust_remote_code", "token", "cache_dir")


def load(
    path: str,
    task: str = "auto",
    dtype: str = "float32",
    pretrained: bool = True,
    lora: dict[str, Any] | None = None,
    num_outputs: int | None = None,
    vocab_size: int | None = None,
    pad_token_id: int | None = None,
    input_shape: tuple[int, ...] | None = None,
    **options: Any,
) -> nn.Module:
    """The data gives the last four. Other options go to the config or to from_pretrained."""
    if len(input_shape or ()) > 1:
        raise UserError("model=huggingface takes tokens.\nAdd data=text data.path=FILE")
    if dtype not in _DTYPES:
        raise UserError(f"model.dtype is {dtype}.\nUse one of {', '.join(_DTYPES)}.")
    path, transformers = checked_path(path), require("transformers")
    transformers.logging.disable_progress_bar()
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
    if head == "classification":
        if num_outputs and num_outputs != config.num_labels:
            config.num_labels, config.problem_type = num_outputs, None
            loading["ignore_mismatched_sizes"] = True
        if pad_token_id is not None:  # A decoder finds a sample's last token by it.
            config.get_text_config().pad_token_id = pad_token_id
    kind = getattr(transformers, _HEADS[head][0])
    try:
        if pretrained and head == "classification":
            model = _with_new_head(kind, path, config=config, dtype=dtype, **loading, **rest)
        elif pretrained:
            model = kind.from_pretrained(path, config=config, dtype=dtype, **loading, **rest)
        else:
            config.vocab_size = vocab_size or config.vocab_size
            typed = {} if dtype == "auto" else {"dtype": dtype}
            trust = options["trust_remote_code"]
            model = kind.from_config(config, trust_remote_code=trust, **typed, **rest)
    except (OSError, ValueError) as error:
        raise cannot_load(f"a model for task={head} from", path, error, "model.path") from error
    return _with_adapter(model, lora, _HEADS[head][1]) if lora else model


def _with_new_head(kind: Any, path: str, **options: Any) -> Any:
    """transformers would call the head untrained even where a run's weights then fill it."""
    logging = require("transformers").logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        model, report = kind.from_pretrained(path, output_loading_info=True, **options)
    finally:
        logging.set_verbosity(level)
    names = [*report["missing_keys"], *(own[0] for own in report["mismatched_keys"])]
    body = [n for n in names if n.startswith(f"{model.base_model_prefix}.") and "pooler" not in n]
    if body:
        log.warning(f"{path} lacks {len(body):,} of the model's weights, such as {min(body)}.")
    return model


def _head_for(task: str, config: Any, outputs: int | None) -> str:
    if task in ("classification", "regression", "binary") or (outputs and task not in _HEADS):
        return "classification"
    if task == "seq2seq" and not config.is_encoder_decoder:
        raise UserError("task=seq2seq needs an encoder-decoder.\nUse task=causal_lm.")
    return "seq2seq" if config.is_encoder_decoder else "causal_lm"


def _with_adapter(model: Any, options: Any, task_type: str) -> nn.Module:
    peft = require("peft")
    if not isinstance(options, dict):
        raise UserError(f"model.lora is {options!r}.\nGive it peft's keys, as in +model.lora.r=8")
    known = inspect.signature(peft.LoraConfig).parameters
    for key in sorted(options.keys() - known.keys()):
        raise UserError(f"model.lora.{key} is no key of LoraConfig.\n{suggestion(key, known)}")
    is_transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    defaults = {"task_type": task_type, "fan_in_fan_out": is_transposed}
    if model.config.model_type not in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        defaults["target_modules"] = "all-linear"
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | options))
