"""From a file's columns of labels to targets, groups and times, for tables, text and images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...general_util import UserError
from ...trainer.config import DataSettings, Settings, task_kind
from ..hash_samples import checksum_of_keys, text_key
from ..held_out import Labels
from ..rows import Rows, plain_name, read_table
from ..source import Source
from ..splits import DataInfo
from .columns import CATEGORIES, DATES, NUMBERS, Column, Frame, Kinds, as_list, read_frame
from .encoding import Encoding, Feature
from .labels import classes_of, keep_labelled_rows, positive_of

HASH_MULTIPLIER, FEW_VALUES = np.uint64(0x9E3779B97F4A7C15), 20
_TARGET_KINDS = {"classification": CATEGORIES, "binary": CATEGORIES, "regression": NUMBERS}


class LabelFile(NamedTuple):
    """The labels of samples that are not a table's rows. Each array is for the labelled rows."""

    keys: list[str]
    numbers: np.ndarray
    labels: Labels
    encoding: Encoding
    checksum: str
    notes: list[str]

    def described(self, info: DataInfo) -> DataInfo:
        return replace(
            info,
            num_outputs=self.encoding.num_outputs,
            classes=self.encoding.classes,
            labels=self.encoding.as_json(),
            notes=[*(info.notes or ()), *self.notes],
        )


def read_labels(
    source: Source, path: Path, key: str | None = None, encoding: Encoding | None = None
) -> LabelFile:
    """`key` is the column that names each row's sample. `encoding` is the training file's."""
    data, names = source.data, as_list(source.data.target)
    if not names:
        raise UserError(f"which column of {path} holds the labels?\nAdd data.target=COLUMN")
    file = read_table(path, data, [*names, *as_list(key)])
    is_cut = not (encoding or source.is_other)
    if encoding := encoding or _labels_in(source.earlier, names):
        refuse_other_columns(encoding, source)
        frame = encoding.read(file, True, if_present(file, data.group, is_cut))
    else:
        initial = _labels_in(source.initial, names)
        frame = read_labelled(file, {}, source.settings, initial)
        encoding = fit_targets(frame, frame.rows, source.settings, initial)
        frame.notes += encoding.describe()
    numbers, keys = frame.numbers[frame.rows], []
    if key:
        parts = (batch[file.require(key)].cast("string") for _, batch in file.batches())
        written = [cell or "" for part in parts for cell in part.to_pylist()]
        keys = [written[row] for row in frame.rows]
        if "" in keys:
            row = numbers[keys.index("")] + 1
            raise UserError(f"row {row:,} of {path} has no {key!r}.\nFill it in, or remove it.")
    time = if_present(file, data.time, is_cut)
    labels = labels_at(encoding.targets_of(frame, frame.rows), file, frame, frame.rows, time)
    checksum = checksum_of_rows(frame, frame.rows, encoding)
    return LabelFile(keys, numbers, labels, encoding, checksum, frame.notes)


def _labels_in(run: DataInfo | None, names: list[str]) -> Encoding | None:
    """A run on class folders has classes, and no column for them."""
    if not (run and run.classes and len(names) == 1) or run.labels:
        return Encoding.of(run.labels) if run and run.labels else None
    task = "binary" if run.num_outputs == 1 else "classification"
    return Encoding([], False, task, [Feature(names[0], CATEGORIES, categories=run.classes)], {})


def if_present(file: Rows, name: str | None, is_needed: bool) -> str | None:
    """A file that is only scored need not have the column of groups or of times."""
    return name if name and (is_needed or file.find(name)) else None


def labels_at(
    targets: np.ndarray | None, file: Rows, frame: Frame, rows: np.ndarray, time: str | None
) -> Labels:
    """With the groups and the times of these rows of the frame."""
    groups = frame.group.values[rows] if frame.group else None
    if not time:
        return Labels(targets, groups, None, group_keys(frame, rows))
    kind = NUMBERS if file.require(time) in map(file.find, as_list(file.options.numeric)) else None
    if (column := read_frame(file, {time: kind}, {}, None, {}).inputs[time]).kind == CATEGORIES:
        raise UserError(
            f"data.time needs dates or numbers, and {time!r} has texts such as "
            f"{column.names[-1][:40]!r}.\nName their form, as in data.date_format='\"%Y-%m\"'."
        )
    if (lacking := rows[column.is_missing[rows]]).size:
        raise UserError(
            f"row {frame.numbers[lacking[0]] + 1:,} of {file.path} has no {time!r}, so data.time "
            "cannot place it.\nFill it in, or remove the row."
        )
    return Labels(targets, groups, column.values[rows], group_keys(frame, rows))


def choosing_keys(data: DataSettings) -> dict[str, list[str]]:
    """The keys that choose the columns and their kinds, with the names that they hold."""
    keys = ("target", "drop", "group", "categorical", "numeric")
    return {key: as_list(getattr(data, key)) for key in keys}


def refuse_other_columns(stored: Encoding, source: Source) -> None:
    for key, names in choosing_keys(source.data).items():
        if names != stored.chosen_by.get(key, names) and (names or not source.known):
            raise UserError(
                f"the run's weights go with data.{key}={stored.chosen_by[key]}, so that "
                "cannot change.\nLeave it as it was, or train a new run."
            )


def named_columns(file: Rows) -> Mapping[str, Sequence[str]]:
    """The columns that each key names, as the file spells them."""
    keys = choosing_keys(file.options) | {"time": as_list(file.options.time)}
    named = {key: [*dict.fromkeys(map(file.require, keys[key]))] for key in keys}
    apart = [("target", key) for key in ("drop", "group", "time")] + [("categorical", "numeric")]
    for first, second in apart:
        if both := set(named[first]) & set(named[second]):
            raise UserError(
                f"data.{first} and data.{second} both name {min(both)!r}.\nLeave it out of one."
            )
    return named


def read_labelled(file: Rows, inputs: Kinds, settings: Settings, initial: Encoding | None) -> Frame:
    """A new run's file. `initial` is the encoding of the run whose weights it starts from.

    data.categorical and data.numeric overrule the kinds in `inputs`.
    """
    named, task = named_columns(file), task_kind(settings.task)
    kinds: dict[str, str | None] = dict.fromkeys(file.category_names, CATEGORIES)
    kinds |= {name: kind for name, kind in inputs.items() if kind}
    kinds |= dict.fromkeys(named["categorical"], CATEGORIES)
    kinds |= dict.fromkeys(named["numeric"], NUMBERS)
    inputs = {name: kinds.get(name) for name in inputs}
    targets = {name: _TARGET_KINDS.get(task, kinds.get(name)) for name in named["target"]}
    frame = read_frame(file, inputs, targets, next(iter(named["group"]), None), {})
    for name, column in frame.targets.items():
        if column.kind == DATES or not targets[name]:
            frame.targets[name] = _as_target(name, column, frame.rows)
    known = {file.find(f.name) or "": f.categories for f in initial.targets} if initial else {}
    keep_labelled_rows(frame, known, exact=named["categorical"])
    return frame


def _as_target(name: str, column: Column, rows: np.ndarray) -> Column:
    """Whole numbers become classes, stay amounts, or are asked about."""
    if column.kind == DATES:
        raise UserError(f"the target {name!r} holds dates.\nSave them as numbers, as of days.")
    present = column.values[rows][~column.is_missing[rows]]
    if column.kind == CATEGORIES or not present.size or (present % 1).any():
        return column
    values, counts = np.unique(present, return_counts=True)
    if len(values) <= 2:
        names = [*(str(int(value)) for value in values), ""]
        return Column.of_categories(names, values.searchsorted(column.values))
    # Classes recur, or else are numbered without gaps.
    has_gaps = values[-1] - values[0] >= len(values)
    if len(values) > FEW_VALUES and has_gaps and 10 * (counts == 1).sum() >= len(values):
        return column
    raise UserError(
        f"the target {name!r} has {len(values):,} whole numbers from {values[0]:.0f} to "
        f"{values[-1]:.0f}, which may be classes or amounts.\nAdd task=classification for "
        "classes, or task=regression for amounts. With a task of your own, name it in "
        "data.categorical or data.numeric."
    )


def fit_targets(
    frame: Frame, training: np.ndarray, settings: Settings, initial: Encoding | None
) -> Encoding:
    """An encoding without inputs. It keeps the targets of `initial` if they are the same."""
    fitted = [_fitted_target(name, frame, training, settings.data) for name in frame.targets]
    kept = {f.name: f for f in (initial and matched(initial.targets, fitted)) or fitted}
    new = [(name, f.name) for f in fitted for name in {*f.categories} - {*kept[f.name].categories}]
    if new and not settings.init_skip:
        raise UserError(
            f"the weights of init_from know no class {min(new)[0][:80]!r} of {min(new)[1]!r}."
            "\nName the model's last layer in init_skip."
        )
    targets = fitted if new else list(kept.values())
    task = _task_of(targets, task_kind(settings.task))
    return Encoding([], False, task, targets, choosing_keys(settings.data))


def _fitted_target(name: str, frame: Frame, training: np.ndarray, data: DataSettings) -> Feature:
    """The classes are those of all rows, so that every fold has the same."""
    column, rows = frame.targets[name], frame.rows
    if column.kind == CATEGORIES:
        classes = classes_of(column, rows)
        if len(frame.targets) > 1 and len(classes) == 2:  # A label's logit is its positive's.
            share = column.places_in(classes)[column.values[rows]].mean()
            classes = classes if positive_of(classes, data.positive, share) else classes[::-1]
        feature = Feature(name, CATEGORIES, categories=classes)
    else:
        classes, feature = [], Feature.fitted(name, column, training)
    if len(classes) == 1 or not feature.std:
        raise UserError(
            f"the target {name!r} is {classes[0] if classes else feature.mean!r} in every "
            "training row, so there is nothing to learn.\nCheck data.target."
        )
    if len(classes) > max(FEW_VALUES, len(rows) // 2):
        raise UserError(
            f"the target {name!r} has {len(classes):,} classes in {len(rows):,} rows, so few of "
            "them recur.\nCheck data.target. For amounts, use task=regression."
        )
    return feature


def _task_of(targets: list[Feature], asked: str) -> str:
    """`asked` is the config's task, which has decided the targets' kinds if it is a built-in."""
    if all(target.kind == NUMBERS for target in targets):
        return "regression"
    if len(targets) == 1 and asked != "binary":
        return "classification"
    counts = [len(target.categories) for target in targets]
    if set(counts) == {2} and asked != "classification":
        return "binary"
    raise UserError(
        "task=binary needs two classes, and several targets must all be amounts or each have two "
        f"classes. These have {', '.join(map(str, counts))}.\nUse task=classification, with a run "
        "for each target, or else task=regression or task=binary."
    )


def matched(earlier: list[Feature], fitted: list[Feature]) -> list[Feature] | None:
    """The earlier features in their order, as this file spells them, if it has just those."""
    exact = {feature.name: feature for feature in fitted}
    alike = {plain_name(feature.name): feature for feature in fitted}
    kept = [
        replace(old, name=new.name, date_format=new.date_format or old.date_format)
        for old in earlier
        if (new := exact.get(old.name) or alike.get(plain_name(old.name))) and new.kind == old.kind
    ]
    return kept if len(earlier) == len({feature.name for feature in kept}) == len(fitted) else None


def checksum_of_rows(frame: Frame, rows: np.ndarray, encoding: Encoding) -> str:
    """Of the values as they were read, which no spelling or rounding changes."""
    columns, keys = frame.inputs | frame.targets, np.zeros(len(rows), np.uint64)
    for feature in encoding.inputs + encoding.targets:
        values = hashable(columns[feature.name], rows)
        if values.dtype.kind == "f":  # One NaN and one zero.
            values = np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)
        keys ^= values
        keys ^= keys >> np.uint64(32)
        keys *= HASH_MULTIPLIER
    return checksum_of_keys(keys)


def hashable(column: Column, rows: np.ndarray) -> np.ndarray:
    """With a hash of each category's name in place of its number."""
    hashes, values = np.fromiter(map(text_key, column.names), np.uint64), column.values[rows]
    return hashes[values] if column.kind == CATEGORIES else values


def group_keys(frame: Frame, rows: np.ndarray) -> np.ndarray | None:
    """As in `Labels`."""
    if not frame.group:
        return None
    return np.where(frame.group.is_missing[rows], np.uint64(0), hashable(frame.group, rows))
