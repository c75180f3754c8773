"""data=table: which columns the model gets, what the targets ask for, and the splits."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...general_util.errors import UserError
from ...trainer.config.schema import DataSettings, Settings, is_set, task_kind
from ...trainer.config.targets import offers_taken
from .. import log
from ..hash_samples import Keys, Survey, checksum_of_keys, fixed_places, text_key
from ..read_samples import TensorSamples
from ..rows import plain_name, read_rows
from ..source import Source
from ..splits import DataInfo, Splits
from .columns import CATEGORIES, DATES, NUMBERS, Column, Frame, as_list, override, read_frame
from .encoding import Encoding, Feature
from .labels import classes_of, keep_labelled_rows

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FEW_VALUES = 20
_TARGET_KINDS = {"classification": CATEGORIES, "binary": CATEGORIES, "regression": NUMBERS}
# With the names that the reader, pandas and R give a column without one.
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(u?u?id|idx)|id[\W_].*|index|level_\d|key|n[or]\.?|#|row[\W_]?(n\w*|id|index)?)"
    r"|.*[a-z]I[dD]|column0+|Unnamed: [\d.]+|\.\.\.\d+"
)
_TIME_NAME = re.compile(r"(?i)(.*[\W_])?(t|time|year|month|week|day|hour|step|epoch|period|age)s?")


class Table(Source):
    """Cuts val out in `load`, since the encoding must be fitted on the training rows alone."""

    def load(self) -> tuple[Splits, DataInfo]:
        data, known, encoding = self.data, self.known, self._stored_encoding()
        given = {"train": data.path, "val": data.val_path, "test": data.test_path}
        paths = {name: path for name, path in given.items() if path}
        cut = None if "val" in paths else self.val_cut(paths)
        # A run's files have been checked when it began.
        checks_columns = not data.allow_changed and (self.is_other or not encoding)
        frames = self._frames = dict[str, Frame]()
        if not encoding:
            initial = self.initial and self.initial.table
            fitter = _Fitter(self.settings, Encoding.of(initial) if initial else None)
            frames["train"] = fitter.frame
        elif known and self.is_other and data.path:
            frame = self._read(data.path, encoding, with_group=False)
            if _checksum(frame, frame.rows, encoding) != encoding.checksum:
                frame.notes.append(f"All rows of {data.path} are evaluated, as test.")
                frames["test"], paths = frame, {}
            else:  # The run's file has moved.
                frames["train"] = self._read(data.path, encoding) if data.group else frame
        elif data.path and (cut or not known):
            frames["train"] = self._read(data.path, encoding)

        splits: Splits = {}
        if train := frames.get("train"):
            parts = self._cut(train, cut)
            encoding = encoding or fitter.fit(parts["train"])
            encoding = replace(encoding, checksum=_checksum(train, train.rows, encoding))
            splits = {name: _samples(train, rows, encoding) for name, rows in parts.items()}
            train.notes += [] if known else encoding.describe(train)
        assert encoding
        for name in ("val", "test"):
            if name in paths:
                frames[name] = self._read(paths[name], encoding, with_group=not known)
            if held_out := frames.get(name):
                for feature in encoding.inputs:
                    feature.check(held_out, refuses=checks_columns)
                if train and not known and not data.allow_overlap:
                    _refuse_shared_groups(train, held_out)
                splits[name] = _samples(held_out, held_out.rows, encoding)

        notes = [note for frame in frames.values() for note in frame.notes]
        for note in notes if known else ():
            log.info(note)
        self._encoding, table = encoding, encoding.as_json()
        if table["category_sizes"] and is_set(data.batch_transform):
            raise UserError(
                "data.batch_transform would take the numbers of categories for amounts.\n"
                "Add '+model.category_sizes=[]', which gives the model one-hot columns instead."
            )
        checksums = {"train: source size": str(len(train.rows))} if train else {}
        info = DataInfo([encoding.width], encoding.num_outputs, encoding.classes, table=table)
        info = replace(info, fingerprint=encoding.checksum, checksums=checksums, notes=notes)
        return splits, replace(info, val_is_cut_out=bool(train and cut))

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        frame, rows = self._frames.get(split) or self._frames["train"], samples.indices
        checksums = {"rows": _checksum(frame, rows, self._encoding)}
        return Survey(len(rows), checksums, {"samples": _input_hashes(frame, rows)})

    def _stored_encoding(self) -> Encoding | None:
        """A run keeps what it has fitted, since its weights go with that."""
        known, earlier = self.known, self.earlier
        if not known and not (self.data.path and self.data.target):
            raise UserError(
                "data=table needs a file, and the column to predict.\n"
                "Add data.path=FILE data.target=COLUMN"
            )
        if known and not known.table:
            raise UserError("this run was not trained on a table.\nChoose data that fits.")
        if not (earlier and earlier.table):
            return None
        encoding = Encoding.of(earlier.table)
        for key, names in _choosing_keys(self.data).items():
            if names != encoding.chosen_by[key] and (names or not known):
                raise UserError(
                    f"the run's weights go with data.{key}={encoding.chosen_by[key]}, so that "
                    "cannot change.\nLeave it as it was, or train a new run."
                )
        return encoding

    def _read(self, path: str, encoding: Encoding, with_group: bool = True) -> Frame:
        file = encoding.open(Path(path), self.data)
        return encoding.read(file, with_targets=True, group=self.data.group if with_group else None)

    def _cut(self, train: Frame, cut: Any) -> dict[str, np.ndarray]:
        """The rows of train and of val."""
        rows = train.rows
        if (size := self.data.train_size) and size < len(rows):
            rows = rows[np.sort(fixed_places(len(rows), size))]
        if not cut:
            return {"train": rows}
        survey = Survey(len(rows), keys={"samples": _input_hashes(train, rows)})
        is_val = self.val_rows(cut, survey, train.group.values[rows] if train.group else None)
        return {"train": rows[~is_val], "val": rows[is_val]}


def _samples(frame: Frame, rows: np.ndarray, encoding: Encoding) -> TensorSamples:
    targets = torch.from_numpy(encoding.targets_of(frame, rows))
    inputs = torch.from_numpy(encoding.inputs_of(frame, rows))
    return TensorSamples(inputs, targets, rows, row_numbers=frame.numbers)


def _checksum(frame: Frame, rows: np.ndarray, encoding: Encoding) -> str:
    """Of the values as they were read, which no spelling or rounding changes."""
    columns, keys = frame.inputs | frame.targets, np.zeros(len(rows), np.uint64)
    for feature in encoding.inputs + encoding.targets:
        values = _hashable(columns[feature.name], rows)
        if values.dtype.kind == "f":  # One NaN and one zero.
            values = np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)
        keys ^= values
        keys ^= keys >> np.uint64(32)
        keys *= _HASH_MULTIPLIER
    return checksum_of_keys(keys)


def _input_hashes(frame: Frame, rows: np.ndarray) -> Keys:
    """For finding copies. A row that was trained on stays so under a renamed or recoded target.

    They decide the cut, so they must be the same before and after the encoding is fitted.
    """
    names = [name for name, column in frame.inputs.items() if not column.is_missing.all()]
    columns = [frame.inputs[name] for name in sorted(sorted(names), key=plain_name)]

    def values_at(places: Any) -> Iterator[np.ndarray]:
        for column in columns or [Column(NUMBERS, np.zeros(len(frame.numbers)))]:
            values = _hashable(column, rows[places])
            # In float32, dates within minutes of each other would be equal.
            yield np.nan_to_num(values).astype(np.int64) if column.kind == DATES else values

    keys = np.zeros(len(rows), np.uint64)
    for values in values_at(slice(None)):
        if values.dtype.kind == "f":  # In float32, as the model gets them. One NaN and one zero.
            with np.errstate(over="ignore"):
                values = values.astype(np.float32) + np.float32(0)
            values = np.where(np.isnan(values), np.uint32(2**32 - 1), values.view(np.uint32))
        keys = (keys ^ values.astype(np.uint64, copy=False)) * _HASH_MULTIPLIER
        keys ^= keys >> np.uint64(32)
    return Keys(keys, lambda places: list(np.stack(list(values_at(places)), 1)))


def _hashable(column: Column, rows: np.ndarray) -> np.ndarray:
    """With a hash of each category's name in place of its number."""
    hashes, values = np.fromiter(map(text_key, column.names), np.uint64), column.values[rows]
    return hashes[values] if column.kind == CATEGORIES else values


def _refuse_shared_groups(train: Frame, held_out: Frame) -> None:
    ours, theirs = ({*f.group.names_in(f.rows)} if f.group else set() for f in (train, held_out))
    if shared := ours & theirs - {""}:
        raise UserError(
            f"{len(shared):,} values of data.group, such as {min(shared)[:80]!r}, are in both "
            f"{train.path} and {held_out.path}.\nKeep each group in one file, or score them "
            "regardless with data.allow_overlap=true."
        )


def _choosing_keys(data: DataSettings) -> dict[str, list[str]]:
    """The keys that choose the columns and their kinds, with the names that they hold."""
    keys = ("target", "drop", "group", "categorical", "numeric")
    return {key: as_list(getattr(data, key)) for key in keys}


class _Fitter:
    """Reads data.path into `frame`. `fit` follows once val is cut out of that.

    `initial` is the encoding of the run whose weights this one starts from.
    """

    def __init__(self, settings: Settings, initial: Encoding | None) -> None:
        self._settings, self._initial, self._task = settings, initial, task_kind(settings.task)
        data, self._keys = settings.data, _choosing_keys(settings.data)
        hoped_for = self._keys["drop"] + self._keys["target"]
        file = read_rows(Path(str(data.path)), data, hoped_for).with_all_names()
        file.na_is_missing &= not (initial and initial.keeps_na)
        self._na_is_missing = file.na_is_missing
        # The columns that each key names, as the file spells them.
        named = {key: [*dict.fromkeys(map(file.require, self._keys[key]))] for key in self._keys}
        for first, second in (("target", "drop"), ("target", "group"), ("categorical", "numeric")):
            if both := set(named[first]) & set(named[second]):
                raise UserError(
                    f"data.{first} and data.{second} both name {min(both)!r}.\nLeave it out of one."
                )
        # This file alone may not show a column's kind, as where it is empty.
        kinds = {file.find(f.name): f.kind for f in (initial.inputs if initial else ())}
        kinds = {name: kind for name, kind in kinds.items() if name not in named["target"]}
        kinds |= dict.fromkeys(named["categorical"], CATEGORIES)
        kinds |= dict.fromkeys(named["numeric"], NUMBERS)
        targets = {n: _TARGET_KINDS.get(self._task, kinds.get(n)) for n in named["target"]}

        indexes = [name for name in file.index_names if name not in {*kinds, *targets}]
        unused = dict.fromkeys(indexes, "left out, since it is pandas' index")
        unused |= dict.fromkeys(named["drop"], "left out, by data.drop")
        unused |= dict.fromkeys(named["group"], "the groups, and no input")
        inputs = {n: kinds.get(n) for n in file.names if not (n in unused or n in targets)}
        self.frame = frame = read_frame(file, inputs, targets, next(iter(named["group"]), None), {})
        for feature in initial.inputs if initial else ():
            if (name := file.find(feature.name)) in inputs and kinds[name] == feature.kind:
                frame.inputs[name] = feature.with_truth_values(frame.inputs[name])

        known = {file.find(f.name) or "": f.categories for f in initial.targets} if initial else {}
        for name, column in frame.targets.items():
            if column.kind == DATES or not targets[name]:
                frame.targets[name] = self._as_target(name, column)
        keep_labelled_rows(frame, known, exact=named["categorical"])
        # Ids go before val is cut, since they would tell the copies of a row apart.
        for name in [name for name in inputs if name not in kinds]:
            if reason := _reason_to_leave_out(name, frame):
                unused[name] = f"left out, since it {reason}"
                del frame.inputs[name]
        frame.notes += [f"Column {name!r}: {what}." for name, what in unused.items()]
        if not frame.inputs:
            raise UserError(
                f"{frame.path} has no column to learn from, apart from ids and empty ones.\n"
                "Check data.drop. For a column of sentences, use data=text."
            )

    def _as_target(self, name: str, column: Column) -> Column:
        """Whole numbers become classes, stay amounts, or are asked about."""
        if column.kind == DATES:
            raise UserError(f"the target {name!r} holds dates.\nSave them as numbers, as of days.")
        present = column.values[self.frame.rows][~column.is_missing[self.frame.rows]]
        if column.kind == CATEGORIES or not present.size or (present % 1).any():
            return column
        values, counts = np.unique(present, return_counts=True)
        if len(values) <= 2:
            names = [*(str(int(value)) for value in values), ""]
            return Column.of_categories(names, values.searchsorted(column.values))
        # Classes recur, or else are numbered without gaps.
        has_gaps = values[-1] - values[0] >= len(values)
        if len(values) > _FEW_VALUES and has_gaps and 10 * (counts == 1).sum() >= len(values):
            return column
        answers = "task=classification", "task=regression"
        if self._task != "auto":
            answers = f"{name!r} to data.categorical", "to data.numeric"
        raise UserError(
            f"the target {name!r} has {len(values):,} whole numbers from {values[0]:.0f} to "
            f"{values[-1]:.0f}, which may be classes or amounts.\nAdd {answers[0]} for classes, or "
            f"{answers[1]} for amounts."
        )

    def fit(self, training: np.ndarray) -> Encoding:
        frame, settings = self.frame, self._settings
        targets = [_fitted_target(name, frame, training) for name in frame.targets]
        copies = {
            name: f"the column {name!r} equals the target {target!r}"
            for name, column in frame.inputs.items()
            for target, other in frame.targets.items()
            if column.is_copy_of(other, frame.rows[:100]) and column.is_copy_of(other, frame.rows)
        }
        if copies:
            listed = "; ".join([*copies.values()][:10])
            raise UserError(f"{listed}.\nAdd {override('drop', [*self._keys['drop'], *copies])}")
        inputs = [Feature.fitted(name, column, training) for name, column in frame.inputs.items()]
        inputs.sort(key=lambda feature: feature.kind == CATEGORIES)
        if initial := self._initial:
            if kept := _matched(initial.inputs, inputs):
                inputs = kept
                frame.notes.append("The columns are prepared as for the weights of init_from.")
                for feature in kept:
                    feature.check(frame, refuses=False)
            elif not settings.init_skip:
                raise _other_columns(initial.inputs, inputs)
            targets = self._inherited_targets(initial.targets, targets)
        one_hot = not offers_taken(settings.model, "model", {"category_sizes": []})
        keeps_na = not self._na_is_missing and any("NA" in f.categories for f in inputs + targets)
        task = _task_of(targets, self._task)
        return Encoding(inputs, one_hot, task, targets, self._keys, keeps_na=keeps_na)

    def _inherited_targets(self, earlier: list[Feature], fitted: list[Feature]) -> list[Feature]:
        """As the head of init_from knows them, unless they are others or have new classes."""
        kept = {target.name: target for target in _matched(earlier, fitted) or fitted}
        for target in fitted:
            if new := set(target.categories) - set(kept[target.name].categories):
                if self._settings.init_skip:
                    return fitted
                raise UserError(
                    f"the weights of init_from know no class {min(new)[:80]!r} of {target.name!r}."
                    "\nName the model's last layer in init_skip."
                )
        return list(kept.values())


def _fitted_target(name: str, frame: Frame, training: np.ndarray) -> Feature:
    """The classes are those of all rows, so that every fold has the same."""
    column, rows = frame.targets[name], frame.rows
    if column.kind == CATEGORIES:
        classes = classes_of(column, rows)
        feature = Feature(name, CATEGORIES, categories=classes)
    else:
        classes, feature = [], Feature.fitted(name, column, training)
    if len(classes) == 1 or not feature.std:
        raise UserError(
            f"the target {name!r} is {classes[0] if classes else feature.mean!r} in every "
            "training row, so there is nothing to learn.\nCheck data.target."
        )
    if len(classes) > max(_FEW_VALUES, len(rows) // 2):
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
    odd = [target for target in targets if len(target.categories) != 2]
    if not odd and asked != "classification":
        return "binary"
    if len(targets) == 1:
        raise UserError(
            f"task=binary needs two classes, and {odd[0].name!r} has {len(odd[0].categories):,}.\n"
            "Use task=classification."
        )
    raise UserError(
        "several targets must all be amounts, or each have two classes.\nUse task=regression or "
        "task=binary, or train a run for each target."
    )


def _reason_to_leave_out(name: str, frame: Frame) -> str | None:
    """For a column that says nothing about a row but which one it is."""
    column, rows = frame.inputs[name], frame.rows
    if column.is_missing.all():
        return "is empty"
    if len(column.names) >= len(rows) and np.bincount(column.values[rows]).max() == 1:
        return "has another text in every row"
    if _ID_NAME.fullmatch(name) and column.kind != DATES:
        values = column.values[rows]
        # The index of joined frames starts again with each.
        is_id = 2 * len(np.unique(values)) >= len(rows) or (np.diff(values) == 1).mean() > 0.9
        if is_id and not (values % 1 > 0).any():
            return "is an id"
    may_count = column.kind == NUMBERS and len(frame.inputs) > 1 and not _TIME_NAME.fullmatch(name)
    return "numbers the rows" if may_count and _numbers_rows(name, frame) else None


def _numbers_rows(name: str, frame: Frame) -> bool:
    """Whole numbers that never recur may be ids. They are refused if a target is sorted by them."""
    column = frame.inputs[name]
    rows = frame.rows[~column.is_missing[frame.rows]]
    values = column.values[rows]
    for some in (values[:1000], values):  # The first few are quick, and settle most columns.
        if len(some) < _FEW_VALUES or (some % 1).any() or len(np.unique(some)) < len(some):
            return False
    order, is_dense = np.argsort(values), bool(np.ptp(values) < 2 * len(rows))
    counts_rows = is_dense and values.min() in (0, 1)
    for target, answers in frame.targets.items():
        if answers.kind == CATEGORIES:
            is_sorted = _are_classes_sorted(answers.values[rows[order]], is_dense)
        else:
            is_sorted = _are_amounts_sorted(answers.values[rows[order]], values[order], counts_rows)
        if is_sorted:
            raise UserError(
                f"the column {name!r} looks like a row number or an id, and the target {target!r} "
                "is sorted along it, which would give the answer away.\nName it in data.drop, or "
                "in data.numeric if new rows will have it with the same meaning."
            )
    return counts_rows and bool((np.diff(values) > 0).all())


def _are_classes_sorted(classes: np.ndarray, is_dense: bool) -> bool:
    """Numbers with wide gaps may be measurements, so only a nearly perfect order counts there."""
    counts, changes = np.bincount(classes), np.count_nonzero(np.diff(classes))
    by_chance = len(classes) - (counts**2).sum() / len(classes)
    is_perfect = changes < max(np.count_nonzero(counts), by_chance / 50)
    return bool(changes < by_chance / 2 and (is_dense or is_perfect))


def _are_amounts_sorted(amounts: np.ndarray, numbers: np.ndarray, counts_rows: bool) -> bool:
    """Along a measurement, amounts are noisy or follow a smooth curve. Sorted ones do neither."""
    steps = np.diff(amounts)
    if (steps**2).mean() >= amounts.var():  # A random order gives twice the variance.
        return False
    slopes = steps / np.diff(numbers)
    is_smooth = np.median(np.abs(np.diff(slopes))) < np.median(np.abs(slopes)) / 10
    is_one_way = min((steps > 0).sum(), (steps < 0).sum()) <= np.count_nonzero(steps) / 50
    return bool(counts_rows or (is_one_way and not is_smooth))


def _other_columns(earlier: list[Feature], fitted: list[Feature]) -> UserError:
    now, before = ({(plain_name(f.name), f.kind) for f in side} for side in (fitted, earlier))
    odd = [f for f in fitted + earlier if (plain_name(f.name), f.kind) in now ^ before]
    listed = ", ".join(f"{feature.name!r} as {feature.kind}" for feature in odd[:6])
    return UserError(
        f"the weights of init_from go with other columns. Only one of the runs has {listed}.\n"
        "Make them alike with data.drop, data.numeric or data.categorical, or name the layers "
        "that read the columns in init_skip."
    )


def _matched(earlier: list[Feature], fitted: list[Feature]) -> list[Feature] | None:
    """The earlier features in their order, as this file spells them, if it has just those."""
    exact = {feature.name: feature for feature in fitted}
    alike = {plain_name(feature.name): feature for feature in fitted}
    kept = [
        replace(old, name=new.name, date_format=new.date_format or old.date_format)
        for old in earlier
        if (new := exact.get(old.name) or alike.get(plain_name(old.name))) and new.kind == old.kind
    ]
    return kept if len(earlier) == len({feature.name for feature in kept}) == len(fitted) else None
