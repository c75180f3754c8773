"""The images that a pretrained model expects: their size, mean and deviation."""

import gc
import json
import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from ...general_util import UserError, log
from ...trainer.config import DataSettings, Node
from ...trainer.config.schema import TIMM
from ..splits import DataInfo

LOADING_ERRORS = (OSError, RuntimeError, ValueError, TypeError, KeyError, AssertionError)
"""What timm raises for a wrong name, file or option."""


def find_in_timm(path: str | None, revision: str | None) -> tuple[str, Node]:
    """timm's name for a model, and the `pretrained_cfg` that describes it. Loads no weights."""
    # Two things would each add half a second to the import: the garbage collector, and wandb, which
    # only timm's own training script uses. Importing a module that is listed as None fails.
    is_collecting = gc.isenabled()
    gc.disable()
    sys.modules.setdefault("wandb", cast(Any, None))
    try:
        from timm.models import _hub, get_pretrained_cfg
    except ModuleNotFoundError as error:
        raise UserError("model=timm needs timm.\nRun: pip install timm") from error
    finally:
        if is_collecting:
            gc.enable()
        if sys.modules["wandb"] is None:
            del sys.modules["wandb"]
    if not path:
        raise UserError("model=timm needs a model.\nAdd model.path=resnet18.a1_in1k, or another.")
    try:
        if os.path.isabs(path):
            return f"local-dir:{path}", _hub.load_model_config_from_path(path)[0]
        if "/" in path:
            pinned = f"{path}@{revision}" if revision else path
            return f"hf-hub:{pinned}", _hub.load_model_config_from_hf(pinned)[0]
        if not (cfg := get_pretrained_cfg(path)):
            raise ValueError("timm has no such model")
    except LOADING_ERRORS as error:
        raise UserError(
            f"cannot find the model {path}: {str(error).splitlines()[0].rstrip('.')}.\nGive "
            "model.path a name from timm.list_pretrained(), a repository on the Hugging Face hub, "
            "or a folder with timm's config.json."
        ) from error
    return path, cfg.to_dict()


def timm_cfg(model: Node) -> Node:
    """The `pretrained_cfg` of model=timm, before the model is built. Empty for any other."""
    is_timm = model.get("_target_") == TIMM
    return find_in_timm(model.get("path"), model.get("revision"))[1] if is_timm else {}


def with_timm_config(info: DataInfo, model: Node, earlier: DataInfo | None) -> DataInfo:
    """The run keeps the config.json of a folder, which may be gone or changed later."""
    config = earlier.timm_config if earlier else None
    if not config and model.get("_target_") == TIMM and os.path.isabs(model.get("path") or ""):
        with suppress(OSError, ValueError):  # Building the model says what is wrong with it.
            config = json.loads(Path(model["path"], "config.json").read_bytes())
    return replace(info, timm_config=config)


def with_models_normalization(
    info: DataInfo, model: Any, data: DataSettings, earlier: DataInfo | None = None
) -> DataInfo:
    """With the `data.from_model` of its `pretrained_cfg`. A run that goes on keeps what it had."""
    cfg = getattr(model, "pretrained_cfg", None)
    cfg = cfg if isinstance(cfg, dict) else getattr(cfg, "__dict__", {})
    taken: Node = {key: cfg[key] for key in data.from_model or () if cfg.get(key)}
    if not (taken and info.mean and info.input_shape):
        return info
    if earlier and earlier.mean:
        return replace(info, **{key: getattr(earlier, key) for key in taken})
    for key, values in taken.items():
        # Greyscale images take the colours' average.
        taken[key] = (
            [*map(float, values)] if len(values) == info.input_shape[0] else [fmean(values)]
        )
        log.info(f"data.{key} is {taken[key]}, as in the model's pretrained_cfg.")
    return replace(info, **taken)
