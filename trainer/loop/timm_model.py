"""model=timm: an image model of timm, with a head for the data."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from ...data.images.pretrained import LOADING_ERRORS, find_in_timm
from ...general_util import UserError
from .head_only import freeze_body
from .huggingface import building


def load(
    path: str,
    pretrained: bool = True,
    head_only: bool | None = None,
    revision: str | None = None,
    num_classes: int | None = None,
    input_shape: tuple[int, ...] | None = None,
    timm_config: dict[str, Any] | None = None,
    **options: Any,
) -> nn.Module:
    """The run gives the last three. Other options go to timm.create_model."""
    if timm_config and building.has_stored_weights:
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(timm_config))
            return load(folder, pretrained, head_only, None, num_classes, input_shape, **options)
    if input_shape and len(input_shape) != 3:
        raise UserError("model=timm takes images.\nAdd data=image_folder data.root=FOLDER")
    if head_only and (idle := [key for key in options if "drop_" in key and options[key]]):
        raise UserError(
            f"model.{idle[0]} has no effect with model.head_only, whose body is in eval mode.\n"
            "Leave it out. optimizer.weight_decay regularises a head."
        )
    name, cfg = find_in_timm(path, revision)
    from timm import create_model

    if input_shape:
        options.setdefault("in_chans", input_shape[0])
        if cfg.get("fixed_input_size") and input_shape[1:] != tuple(cfg["input_size"][1:]):
            options.setdefault("img_size", input_shape[1:])  # timm resamples the positions.
    if revision and name == path:
        repository = f"timm/{path}" if "." in path else cfg["hf_hub_id"]
        options.setdefault("pretrained_cfg_overlay", {})["hf_hub_id"] = f"{repository}@{revision}"
    loads = pretrained and not building.has_stored_weights
    try:
        model: Any = create_model(name, loads, num_classes=num_classes, **options)
        if input_shape and "img_size" in options and not building.has_stored_weights:
            with torch.no_grad():  # Only a pass shows whether its patches and windows fit.
                model.eval()(torch.zeros(1, *input_shape))
    except LOADING_ERRORS as error:
        raise UserError(
            f"timm cannot build {path} for inputs of shape {list(input_shape or ())}: "
            f"{' '.join(str(error).split())[:300].rstrip('.')}.\nCheck the model's keys and "
            "data.image_size. Pretrained weights need the network once, or a folder in model.path."
        ) from error
    heads = model.get_classifier()
    heads = heads if isinstance(heads, tuple) else (heads,)  # A distilled transformer has two.
    # timm keeps a head that happens to have the right size. On a frozen body a new one starts near
    # zero, as a logistic regression does. That would slow a short run that trains the body too.
    for head in heads if pretrained and num_classes else ():
        for parameter in [*head.modules()][-1].parameters():
            nn.init.normal_(parameter, std=1e-3 if head_only else 0.02)
    if head_only:
        freeze_body(model, heads, _from_features)
    return model


def _from_features(model: Any, features: Tensor) -> Tensor:
    head = model.get_classifier()
    return head(features[..., None, None] if isinstance(head, nn.Conv2d) else features).flatten(1)
