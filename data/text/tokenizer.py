"""Finding a run's tokenizer, keeping it with the run, and what transformers knows of its model."""

import gc
import importlib
import inspect
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...general_util import UserError, json_sha256, replacing
from ...trainer.config import DataSettings, Node, Settings, is_set
from ...trainer.config.schema import HUGGINGFACE
from ...trainer.config.secrets import revealed
from ..source import build_dataset, callable_for

ACCESS_KEYS = ("token", "cache_dir", "local_files_only", "proxies", "force_download")
_REPOSITORY_KEYS = ("revision", "code_revision", "subfolder", "trust_remote_code")
# These number their positions from above the id of the pad token.
_OFFSET_POSITIONS = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "xmod"),
    *("data2vec-text", "ibert", "longformer", "luke", "mpnet", "esm", "markuplm"),
)
_MAX_DEPTH, _MAX_ITEMS = 5, 64


def require(package: str) -> Any:
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # It would ask the hub at each change of mode.
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise UserError(f"this needs {package}.\nRun: pip install transformers peft") from error


def cannot_load(what: str, name: str, error: Exception, key: str) -> UserError:
    cause = " ".join(str(error).split())[:300].rstrip(".")
    return UserError(
        f"cannot load {what} {name}: {cause}.\nGive {key} a name on the Hugging Face hub, or a "
        "folder that save_pretrained wrote."
    )


def checked_path(path: Any) -> str:
    if not path:
        raise UserError("model=huggingface needs a model.\nAdd model.path=NAME_OR_FOLDER")
    return str(path)


def pretrained_source(node: Node) -> tuple[str, Node] | None:
    """The name or folder that a model's node loads from, and the options for reaching it."""
    # Only these targets count: a stranger's run needs --trust for them, as for trust_remote_code.
    name = checked_path(node.get("path")) if node.get("_target_") == HUGGINGFACE else None
    if str(node.get("_target_")).endswith(".from_pretrained"):
        name = (node.get("_args_") or [node.get("pretrained_model_name_or_path")])[0]
    if isinstance(name, str):
        options = {key: node[key] for key in (*ACCESS_KEYS, *_REPOSITORY_KEYS) if key in node}
        return name, {"trust_remote_code": False, **revealed(options, "model")}
    inner = (pretrained_source(child) for child in node.values() if isinstance(child, dict))
    return next(filter(None, inner), None)


def models_config(settings: Settings) -> Any:
    """None unless the model comes from transformers."""
    if source := pretrained_source(settings.model):
        with suppress(OSError, ValueError):  # Building the model says what is wrong.
            return require("transformers").AutoConfig.from_pretrained(source[0], **source[1])
    return None


def length_limit(config: Any, tokenizer: Any = None) -> int | None:
    """How many tokens the model reads, if its config or its tokenizer says."""
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    positions = getattr(config, "max_position_embeddings", None)
    if positions and getattr(config, "model_type", None) in _OFFSET_POSITIONS:
        positions -= 2 if config.model_type == "mpnet" else (config.pad_token_id or 0) + 1
    limits = positions, getattr(tokenizer, "model_max_length", None)  # 1e30 stands for none.
    return min((n for n in limits if isinstance(n, int) and 1 < n < 2**32), default=None)


def tokenizer_checksum(tokenizer: Any) -> str:
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        rules |= {"truncation": None, "padding": None}  # Each call sets these.
    else:
        rules = [type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer("a B")["input_ids"]]
    special = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
    return json_sha256([rules, special, tokenizer.chat_template, tokenizer.truncation_side])


def _load(name: str, options: Node, key: str = "data.tokenizer") -> Any:
    options = {"trust_remote_code": False, **options}
    try:
        tokenizer = require("transformers").AutoTokenizer.from_pretrained(name, **options)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise cannot_load("the tokenizer of", name, error, key) from error
    # From a folder with a model alone, transformers makes one of special tokens, without a word.
    if len(tokenizer) <= len({*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}) + 1:
        raise UserError(f"{name} holds no tokenizer's vocabulary.\nName one in data.tokenizer.")
    return tokenizer


def find_tokenizer(settings: Settings, model: Any, facts: Node | None = None) -> Any:
    """The one that made the tokens of the run whose `DataInfo.text` is `facts`.

    That is the run's copy, or else the original if it is unchanged. None if there is neither.
    """
    facts = facts or {}
    if (copy := stored_tokenizer(settings, facts)) is not None:
        return copy
    tokenizer = _original_tokenizer(settings, model)
    is_checked = tokenizer is not None and "tokenizer" in facts and not settings.data.allow_changed
    if is_checked and not tokenizer_checksum(tokenizer).startswith(facts["tokenizer"]):
        raise UserError(
            f"the tokenizer {tokenizer.name_or_path} or its chat template is not the one that the "
            "run began with.\nRestore it. If only transformers has changed, save the tokenizer "
            f"into {_folder_of_copy(settings, facts)} with save_pretrained."
        )
    return tokenizer


def _folder_of_copy(settings: Settings, facts: Node) -> Path:
    return Path(settings.run_dir or "") / f"tokenizer-{facts['tokenizer'][:12]}"


def stored_tokenizer(settings: Settings, facts: Node) -> Any:
    """The copy in the run's folder. None if there is none, or if data.tokenizer names another."""
    given, source = settings.data.tokenizer, pretrained_source(settings.model)
    if "tokenizer" not in facts or given not in (None, facts.get("tokenizer_name", given)):
        return None
    options = {"trust_remote_code": source[1]["trust_remote_code"]} if source else {}
    folder = _folder_of_copy(settings, facts)
    return _load(str(folder), options) if folder.is_dir() else None


def keep_tokenizer(settings: Settings, facts: Node | None) -> None:
    """Writes the run's copy, unless an earlier attempt has."""
    if facts and "tokenizer" in facts and not (folder := _folder_of_copy(settings, facts)).is_dir():
        with replacing(folder) as scratch:
            find_tokenizer(settings, None, facts).save_pretrained(scratch)


def _original_tokenizer(settings: Settings, model: Any) -> Any:
    """That of data.tokenizer, else one that the user's data code holds, else the model's."""
    data, given = settings.data, settings.data.tokenizer
    name, options = pretrained_source(settings.model) or (None, {})
    if given and given != name:  # The model's revision is none of another repository's.
        name, options = given, {key: options[key] for key in ACCESS_KEYS if key in options}
    if data.name == "text" and not name:
        raise UserError(
            "this model comes with no tokenizer.\nName one on the hub or in a folder, as in "
            "data.tokenizer=openai-community/gpt2"
        )
    if name and (given or data.name == "text"):
        return _load(name, options, "data.tokenizer" if given else "model.path or data.tokenizer")
    for found in _held_by_users_code(data) if data.source.is_code else ():
        if isinstance(found, require("transformers").PreTrainedTokenizerBase):
            return found
    name = name or getattr(getattr(model, "config", None), "name_or_path", None)
    with suppress(UserError):
        return _load(name, options) if name else None
    return None


def _held_by_users_code(data: DataSettings) -> Iterator[Any]:
    for key in ("collate", "transform", "eval_transform"):
        yield from _within(callable_for(data, key), _MAX_DEPTH)
    if data.train and is_set(data.train):
        with suppress(Exception):  # A run is often exported where its data is not.
            yield from _within(build_dataset(data.train, "train"), _MAX_DEPTH)


def _within(value: Any, depth: int) -> Iterator[Any]:
    """The value and what it holds. Of code, that is its defaults and the names that it uses."""
    yield value
    if not depth or inspect.ismodule(value) or inspect.isclass(value):
        return
    code = value if inspect.isfunction(value) else inspect.getattr_static(value, "__call__", None)
    inside = [] if code is value else gc.get_referents(value)
    if inspect.isfunction(code):
        with suppress(ValueError):  # A cell of its closure is empty.
            used = inspect.getclosurevars(code)
            inside += [*used.nonlocals.values(), *used.globals.values(), code.__defaults__]
    for item in inside[:_MAX_ITEMS]:
        yield from _within(item, depth - 1)
