"""Building the splits that the data settings name."""

import os
import pkgutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..general_util.errors import UserError
from ..general_util.files import json_sha256
from ..general_util.tensors import digest, tensors_in
from ..trainer.config.data_nodes import is_set, named_nodes
from ..trainer.config.identity import flatten
from ..trainer.config.schema import DataSettings, Settings
from ..trainer.runs.record import Record
from .batch import is_pair
from .checks import held_out_splits
from .custom import peek
from .feed import Normalizer
from .folds import Fold
from .held_out import TrainedSamples
from .images import source as images  # noqa: F401 (forked ranks then find the built-in sources imported)
from .mixture import with_sources_apart
from .samples import DatasetSamples, Samples, TensorSamples, size_of
from .source import Source
from .splits import DataInfo, Splits, cut_splits, names_of
from .survey import Survey, fixed_places

# Refusing data keys that would be ignored, or would leave the splits prepared differently.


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


def load_data(
    settings: Settings,
    known: DataInfo | None = None,
    stored: Record | None = None,
    *,
    is_other: bool = False,
    initial: DataInfo | None = None,
    trained: TrainedSamples | None = None,
    date: str | None = None,
) -> tuple[Splits, DataInfo]:
    """`known` describes a stored run to evaluate. Its classes and image size then hold.

    `stored` is the record of a run that goes on, which keeps its splits. `is_other` says that the
    user has named another folder of images than the run's. `initial` describes the run that
    `init_from` names. `trained` is what the weights know so far, and the splits are added to it.
    """
    data = settings.data
    check_data_keys(settings, is_training=known is None)
    source: Source = pkgutil.resolve_name(f"{__package__}.{data.source.reader}")(settings)
    source.stored = DataInfo(**stored.data) if stored and stored.data else None
    source.is_other, source.initial, source.date = is_other, initial, date
    trained, earlier = trained or TrainedSamples(), known or source.stored
    source.inherited = trained.inherited
    source.cuts_by_content = earlier.cuts_by_content if earlier else True
    at_random = earlier.shortens_at_random if earlier else True
    uncut, info = source.load(known)
    val = source.val_cut(uncut)
    if info.val_is_cut_out or (is_other and len(uncut.get("train", ())) < 2):
        val = None
    val_rows = partial(_val_rows, source, info)
    splits = cut_splits(
        uncut, data.train_size, data.test_size, val, val_rows, at_random and data.source.is_users
    )
    is_cut_out = info.val_is_cut_out or ("val" in splits and "val" not in uncut)
    info = replace(
        info,
        shortens_at_random=at_random,
        val_is_cut_out=is_cut_out,
        cuts_by_content=source.cuts_by_content,
    )
    info, surveys = _surveyed(source, info, splits, uncut, is_training=known is None)
    trained.add([surveys.pop(name) for name in names_of("train", surveys)])
    if known:
        splits = held_out_splits(splits, uncut, data, info, known, is_other)
    for name, samples in splits.items():
        # A folder of classes that is evaluated whole was no held-out split until now.
        if name != "train" and (survey := surveys.get(name) or source.survey(name, samples, info)):
            trained.held_out[name] = survey
        if isinstance(samples, DatasetSamples):
            samples.hashes.clear()
            if samples.stream:
                splits[name] = replace(samples, on_read=partial(trained.add_streamed, name))
    info = replace(info, overlap={name: own._asdict() for name, own in trained.overlaps().items()})
    splits = source.prepare(splits, uncut, info)
    if source.eval_transform and not data.source.is_code:
        inputs = peek([*splits.values()][-1], [[0]])[0][0]
        info = replace(
            info, input_shape=list(inputs.shape[1:]) if hasattr(inputs, "shape") else None
        )
    if bool(source.transform) != bool(source.eval_transform):
        check_lone_transform(splits, known or info, is_for_training=bool(source.transform))
    return splits, info


def _val_rows(source: Source, info: DataInfo, cut: float | Fold, whole: Samples) -> np.ndarray:
    survey = source.survey("train", whole, info) if source.cuts_by_content else None
    return source.val_rows(cut, survey or Survey(len(whole)), source.groups_of(whole))


def _surveyed(
    source: Source, info: DataInfo, splits: Splits, uncut: Splits, is_training: bool
) -> tuple[DataInfo, dict[str, Survey]]:
    """With the sizes and the checksums."""
    sizes = {name: size_of(samples) for name, samples in splits.items()}
    fingerprint = json_sha256([info.fingerprint, sizes])
    checksums, surveys = {"all: spaced": fingerprint}, {}
    if "train" in uncut:
        checksums["train: source size"] = str(len(uncut["train"]))
    checksums |= info.checksums or {}  # A source that cuts val itself knows its size better.
    if info.val_is_cut_out:
        places = splits["val"].dataset_indices(np.arange(sizes["val"]))
        checksums["val: places"] = digest(torch.from_numpy(places))
    if isinstance(splits.get("val"), TensorSamples):
        checksums["val: source"] = json_sha256(info.fingerprint)
    apart = with_sources_apart(splits)
    for name, samples in apart.items():
        is_needed = is_training or name not in names_of("train", apart)
        if is_needed and (survey := source.survey(name, samples, info)):
            surveys[name] = survey
            checksums |= {f"{name}: {what}": value for what, value in survey.checksums.items()}
    if source.fingerprints_by_survey:
        fingerprint = json_sha256(checksums)
    return replace(info, fingerprint=fingerprint, sizes=sizes, checksums=checksums), surveys
