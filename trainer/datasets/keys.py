"""Refusing data keys that would be ignored, or would leave the splits prepared differently."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data.batch import is_pair
from ...data.samples import Samples
from ...data.splits import DataInfo, Splits
from ...data.survey import fixed_places
from ...data.transforms import Normalizer
from ...general_util.errors import UserError
from ...general_util.tensors import digest, tensors_in
from ..config.data_nodes import is_set, named_nodes
from ..config.identity import flatten
from ..config.schema import DataSettings, Settings
from .own import peek

_COMPARED_SAMPLES = 32


def check_data_keys(settings: Settings, is_training: bool) -> None:
    data = settings.data
    for name in ("train", "val", "test"):
        node, named = getattr(data, name) or {}, named_nodes(data, name)
        given = [key for key in node if not key.startswith("_") and node[key] is not None]
        idle = [key for key in given if key not in named]
        # An evaluation may switch a split off with a null, and leave its arguments.
        if idle and not is_set(node) and is_training:
            raise UserError(
                f"data.{name}.{idle[0]} has no effect without data.{name}._target_.\nName a "
                f"dataset there, or several in data.{name}.NAME._target_, or leave the key out: "
                f"~data.{name}.{idle[0]}"
            )
    _check_folds(data, is_training)
    key = "flip" if data.flip else "crop_padding" if data.crop_padding else None
    if key and is_training and is_set(data.transform):
        raise UserError(
            f"data.{key} has no effect, since data.transform replaces the built-in "
            "augmentation.\nDo that in the transform, and leave the key out or switch it off."
        )
    if is_training and data.root and not data.source.reads_root and not _is_passed_on(settings):
        raise UserError(
            f"data.root has no effect with data={data.name}.\nFor a folder of images, add "
            "data=image_folder. A dataset of your own takes it as '+data.train.root=${data.root}'."
        )


def _check_folds(data: DataSettings, is_training: bool) -> None:
    if data.folds is None:
        if data.fold is not None:
            raise UserError("data.fold has no effect without data.folds.\nAdd data.folds=5.")
    elif data.fold is None or data.fold >= data.folds:
        raise UserError(
            f"data.folds={data.folds} needs a data.fold from 0 to {data.folds - 1}.\n"
            f"Name one, or run them all with -m 'data.fold=range({data.folds})'"
        )
    # An evaluation may leave the fold out with data.val_fraction=0.
    elif data.val_fraction or (is_training and data.val_fraction == 0):
        raise UserError(
            "data.folds and data.val_fraction both say what val is.\nAdd data.val_fraction=null."
        )


def _is_passed_on(settings: Settings) -> bool:
    """Whether another key names data.root or a path in it, as one that interpolates it does."""
    root, values = Path(str(settings.data.root)), flatten(asdict(settings))
    del values["data.root"], values["run_dir"]
    texts = [v for own in values.values() for v in (own if isinstance(own, list) else [own])]
    paths = [Path(os.path.expanduser(text)) for text in texts if isinstance(text, str)]
    # data.root has been made absolute, perhaps in another working directory than this.
    return any(
        root.name in path.parts or (path.exists() and path.resolve().is_relative_to(root.resolve()))
        for path in paths
        if len(str(path)) < 256
    )


class _Inputs(NamedTuple):
    checksum: str
    form: list[tuple[int, bool]]
    mean: float
    deviation: float

    def resemble(self, other: "_Inputs | None") -> bool:
        if other is None or self.form != other.form:
            return False
        low, high = sorted((self.deviation, other.deviation))
        return not (abs(self.mean - other.mean) > high / 2 or high > 1.5 * low)


def check_lone_transform(splits: Splits, info: DataInfo, is_for_training: bool) -> None:
    """One transform without the other is right for an augmentation, and wrong for a preparation."""
    given, missing = ("transform", "eval_transform")[:: 1 if is_for_training else -1]
    if "train" not in splits:  # An evaluation. Training has compared them, if it held any out.
        is_fine = len(info.sizes or ()) > 1 or not is_for_training
    elif len(splits) == 1:
        is_fine = True
    else:
        train, held_out = list(splits.values())[:2]
        own, other = (train, held_out) if is_for_training else (held_out, train)
        is_fine = _needs_no_counterpart(own, other, info, is_for_training)
    if not is_fine:
        plain = (
            ""
            if info.mean
            else f" If they need none, set data.{missing}._target_=torch.nn.Identity"
        )
        raise UserError(
            f"data.{given} is set and data.{missing} is not, so the training and the held-out "
            f"samples would be prepared differently.\nSet data.{missing} to the same preparation."
            f"{plain}"
        )


def _needs_no_counterpart(own: Any, other: Samples, info: DataInfo, is_for_training: bool) -> bool:
    if (after := _inputs(own, info)) is None:
        return True  # The first step reports what is wrong with it.
    if info.mean:  # The other splits get the built-in normalisation.
        return after.resemble(_inputs(other, info))
    before = _inputs(replace(own, transform=None), info)
    if not after.resemble(before):
        return after.resemble(_inputs(other, info))
    # What changes every training sample in the same way each time is no augmentation.
    again = _inputs(own, info, key=1)
    is_fixed = before and again and before.checksum != after.checksum == again.checksum
    return not (is_for_training and is_fixed)


def _inputs(samples: Samples, info: DataInfo, key: int = 0) -> _Inputs | None:
    """What the model would get from a few samples, or None if they make no batch."""
    places = fixed_places(len(samples), _COMPARED_SAMPLES).tolist()
    try:
        batches = peek(samples, [[place] for place in places], key)
    except Exception:  # Such as images that only the transform turns into tensors.
        return None
    inputs = [batch[0] if is_pair(batch) else batch for batch in batches]
    if info.mean and info.std and not getattr(samples, "transform", None):
        normalizer = Normalizer(info.mean, info.std, torch.device("cpu"), torch.contiguous_format)
        inputs = [normalizer(pixels) for pixels in inputs]
    tensors: list[Tensor] = [tensor.to_dense().flatten().float() for tensor in tensors_in(inputs)]
    values = torch.cat([torch.zeros(0), *tensors]).nan_to_num()
    form = [(tensor.dim(), tensor.is_floating_point()) for tensor in tensors_in(inputs[0])]
    mean = values.mean()
    return _Inputs(digest(inputs), form, mean.item(), (values - mean).square().mean().sqrt().item())
