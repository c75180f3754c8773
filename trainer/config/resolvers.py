"""The interpolations with which a pretrained model's file chooses its recipe."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf


def register_resolvers() -> None:
    for resolver in (if_set, if_architecture):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)


def if_set(key: str, value: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    return value if OmegaConf.select(_root_, key) else otherwise


def if_architecture(pattern: str, value: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """By the start of timm's name for the model, which a folder has in its config.json."""
    name = str(OmegaConf.select(_root_, "model.path")).removeprefix("local-dir:")
    with suppress(OSError, ValueError, KeyError, RuntimeError):
        name = json.loads(Path(name, "config.json").expanduser().read_bytes())["architecture"]
    return value if re.match(pattern, Path(name).name) else otherwise
