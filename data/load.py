"""Building the splits that the data settings name."""

import pkgutil
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ..general_util.errors import UserError
from ..general_util.files import json_sha256
from ..general_util.seeding import Stream, derive, permutation
from ..general_util.tensors import digest
from ..trainer.config.schema import DataSettings, Settings
from ..trainer.runs.run_folder import Record
from .checks import check_data_keys, check_lone_transform, held_out_splits
from .folds import Fold
from .held_out import TrainedSamples
from .images import folder, published, synthetic  # noqa: F401 (forked ranks find them imported)
from .mixture import with_sources_apart
from .samples import DatasetSamples, TensorSamples, peek, stream_of
from .source import Source
from .splits import DataInfo, Splits, names_of
from .survey import Survey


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
    trained, source.stored = trained or TrainedSamples(), DataInfo.of(stored)
    source.is_other, source.initial, source.date = is_other, initial, date
    source.inherited, earlier = trained.inherited, known or source.stored
    source.cuts_by_content = not earlier or earlier.cuts_by_content
    at_random = not earlier or earlier.shortens_at_random
    uncut, info = source.load(known)
    info = replace(info, cuts_by_content=source.cuts_by_content, shortens_at_random=at_random)

    splits = _shortened(uncut, data, at_random and data.source.is_users)
    can_be_cut = "train" in uncut and not (is_other and len(uncut["train"]) < 2)
    if can_be_cut and not info.val_is_cut_out and (cut := source.val_cut(uncut)):
        splits, info = _with_val(source, info, splits, cut), replace(info, val_is_cut_out=True)
    splits = {n: splits[n] for kind in ("train", "val", "test") for n in names_of(kind, splits)}

    info, surveys = _surveyed(source, info, splits, uncut, is_training=known is None)
    cut_out = surveys.get("val") if info.val_is_cut_out and not known else None
    trained.add([surveys.pop(name) for name in names_of("train", surveys)], cut_out)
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
    info = replace(info, overlap={name: o._asdict() for name, o in trained.overlaps().items()})

    splits = source.prepare(splits, uncut, info)
    if source.eval_transform and not data.source.is_code:
        inputs = peek([*splits.values()][-1], [[0]])[0][0]
        shape = list(inputs.shape[1:]) if hasattr(inputs, "shape") else None
        info = replace(info, input_shape=shape)
    if bool(source.transform) != bool(source.eval_transform):
        check_lone_transform(splits, known or info, is_for_training=bool(source.transform))
    return splits, info


def _shortened(uncut: Splits, data: DataSettings, at_random: bool) -> Splits:
    """`at_random` is for data that may be sorted, where the first samples would be of one class."""
    splits, tested = dict(uncut), names_of("test", uncut) or names_of("val", uncut)
    for name in [*names_of("train", uncut), *tested]:
        key = "train_size" if name == "train" else "test_size"
        size, count = getattr(data, key), len(uncut[name])
        if size and stream_of(uncut[name]):
            other = "max_steps" if name == "train" else "max_eval_batches"
            raise UserError(f"data.{key} cannot shorten a stream.\nUse trainer.{other}.")
        if size and size < count:
            places = np.arange(size)
            if at_random:
                places = np.sort(permutation(derive(0, Stream.SPLIT, 1), count, 0, size))
            splits[name] = uncut[name].subset(places)
    return splits


def _with_val(source: Source, info: DataInfo, splits: Splits, cut: float | Fold) -> Splits:
    """With a fraction or a fold of the training set held out."""
    whole, key = splits["train"], "data.folds" if isinstance(cut, Fold) else "data.val_fraction"
    if stream_of(whole):
        raise UserError(f"{key} cannot cut a stream.\nName held-out data in data.val._target_.")
    if names_of("val", splits):
        raise UserError(f"this data has a val split of its own.\nLeave {key} out.")
    survey = source.survey("train", whole, info) if source.cuts_by_content else None
    is_val = source.val_rows(cut, survey or Survey(len(whole)), source.groups_of(whole))
    train, val = np.flatnonzero(~is_val), np.flatnonzero(is_val)
    return splits | {"train": whole.subset(train), "val": whole.subset(val)}


def _surveyed(
    source: Source, info: DataInfo, splits: Splits, uncut: Splits, is_training: bool
) -> tuple[DataInfo, dict[str, Survey]]:
    """With the sizes and the checksums."""
    sizes = {
        name: sum(stream.lengths or ()) if (stream := stream_of(samples)) else len(samples)
        for name, samples in splits.items()
    }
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
    if source.data.folds:  # A report on the folds tells by this whether they had the same data.
        checksums["all: uncut: spaced"] = json_sha256(info.fingerprint)
    return replace(info, fingerprint=fingerprint, sizes=sizes, checksums=checksums), surveys
