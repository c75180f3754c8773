"""Building the splits that the data settings name."""

import pkgutil
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ...data.folds import Fold
from ...data.mixture import with_sources_apart
from ...data.samples import DatasetSamples, Samples, TensorSamples, size_of
from ...data.splits import RULES, DataInfo, Splits, cut_splits, names_of
from ...data.survey import Survey
from ...general_util.files import json_sha256
from ...general_util.tensors import digest
from ..config.schema import DataSettings, Settings
from ..storage.record import Record
from . import images  # noqa: F401 (forked ranks then find the built-in sources imported)
from .checks import held_out_splits
from .keys import check_data_keys, check_lone_transform
from .own import peek
from .source import Source
from .trained import TrainedSamples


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
    data, rules = settings.data, known.rules if known else _rules_of(stored, settings.data)
    if is_strict := rules > 1:
        check_data_keys(settings, is_training=known is None)
    source: Source = pkgutil.resolve_name(f"{__package__}.{data.source.reader}")(
        settings, is_strict
    )
    source.stored = DataInfo(**stored.data) if stored and stored.data else None
    source.is_other, source.initial, source.date = is_other, initial, date
    trained, earlier = trained or TrainedSamples(), known or source.stored
    trained.refuses &= is_strict
    source.inherited = trained.inherited
    source.cuts_by_content = earlier.cuts_by_content if earlier else is_strict
    uncut, info = source.load(known)
    val = source.val_cut(uncut)
    if info.val_is_cut_out or (is_other and len(uncut.get("train", ())) < 2):
        val = None
    at_random = data.source.is_users and is_strict
    val_rows = partial(_val_rows, source, info)
    splits = cut_splits(uncut, data.train_size, data.test_size, val, val_rows, at_random)
    is_cut_out = info.val_is_cut_out or ("val" in splits and "val" not in uncut)
    info = replace(
        info, rules=rules, val_is_cut_out=is_cut_out, cuts_by_content=source.cuts_by_content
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
    if is_strict and bool(source.transform) != bool(source.eval_transform):
        check_lone_transform(splits, known or info, is_for_training=bool(source.transform))
    return splits, info


def _rules_of(stored: Record | None, data: DataSettings) -> int:
    if stored and stored.data:
        return DataInfo(**stored.data).rules
    # Where run.json was lost, a val split that nothing asks for shows the earlier rules.
    is_alone = data.source.is_code and not (data.val_fraction or (data.val or {}).get("_target_"))
    return 1 if stored and is_alone and "val/count" in stored.metrics else RULES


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
    if source.fingerprints_by_survey and info.is_strict:
        fingerprint = json_sha256(checksums)
    return replace(info, fingerprint=fingerprint, sizes=sizes, checksums=checksums), surveys
