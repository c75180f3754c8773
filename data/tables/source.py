"""data=table: which columns the model gets, what the targets ask for, and the splits."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...general_util import UserError, log
from ...trainer.config import Settings, is_set
from ...trainer.config.targets import offers_taken
from ..hash_samples import Keys, Survey, fixed_places
from ..held_out import Labels
from ..read_samples import TensorSamples
from ..rows import Rows, plain_name, read_table
from ..source import Source
from ..splits import DataInfo, Splits
from .columns import CATEGORIES, DATES, NUMBERS, Column, Frame, as_list, override
from .encoding import Encoding, Feature, with_knots
from .targets import (
    FEW_VALUES,
    HASH_MULTIPLIER,
    checksum_of_rows,
    fit_targets,
    group_keys,
    hashable,
    if_present,
    labels_at,
    matched,
    named_columns,
    read_labelled,
    refuse_other_columns,
)

# With the names that the reader, pandas and R give a column without one.
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(u?u?id|idx)|id[\W_].*|index|level_\d|key|n[or]\.?|#|row[\W_]?(n\w*|id|index)?)"
    r"|.*[a-z]I[dD]|column0+|Unnamed: [\d.]+|\.\.\.\d+"
)
_TIME_NAME = re.compile(r"(?i)(.*[\W_])?(t|time|year|month|week|day|hour|step|epoch|period|age)s?")


class Table(Source):
    """Cuts val out in `load`, since the encoding must be fitted on the training rows alone."""

    def load(self) -> tuple[Splits, DataInfo]:
        data, known, stored = self.data, self.known, self._stored_encoding()
        given = {"train": data.path, "val": data.val_path, "test": data.test_path}
        paths = {name: Path(path) for name, path in given.items() if path}
        cut = None if "val" in paths else self.val_cut(paths)
        frames = self._frames = dict[str, Frame]()
        if not stored:
            table = self.initial.table if self.initial else None
            initial = Encoding.of(table) if table else None
            file, frames["train"] = _read_new(self.settings, initial)
        elif data.path and (cut or not known or self.is_other):
            file = stored.open(paths["train"], data)
            frame = stored.read(file, True, if_present(file, data.group, not self.is_other))
            frames["train"] = frame
            # The run's own file may have moved.
            if self.is_other and checksum_of_rows(frame, frame.rows, stored) != stored.checksum:
                frame.notes.append(f"All rows of {data.path} are evaluated, as test.")
                frames["test"], paths = frames.pop("train"), {}

        encoding, rows = stored, {}
        if train := frames.get("train"):
            fitted = stored or fit_targets(train, train.rows, self.settings, initial)
            targets = fitted.targets_of(train, train.rows)
            self.labels = labels_at(targets, file, train, train.rows, data.time)
            rows = self._cut(train, cut)
            fitted = stored or _fitted(file, train, rows["train"], self.settings, initial)
            encoding = replace(fitted, checksum=checksum_of_rows(train, train.rows, fitted))
            train.notes += [] if known else encoding.describe()
        assert encoding
        for name in ("val", "test"):
            if name in paths:
                file = encoding.open(paths[name], data)
                frames[name] = encoding.read(file, True, if_present(file, data.group, not known))
            if held_out := frames.get(name):
                for feature in encoding.inputs:  # A run's files have been checked when it began.
                    feature.check(
                        held_out, not data.allow_changed and (self.is_other or not stored)
                    )
                rows[name] = held_out.rows

        notes = [note for frame in frames.values() for note in frame.notes]
        for note in notes if known else ():
            log.info(note)
        self._encoding, table = encoding, encoding.as_json()
        if table["category_sizes"] and is_set(data.batch_transform):
            raise UserError(
                "data.batch_transform would take the numbers of categories for amounts.\n"
                "Add '+model.category_sizes=[]', which gives the model one-hot columns instead."
            )
        return {name: self._samples(name, rows[name]) for name in rows}, DataInfo(
            [encoding.width],
            encoding.num_outputs,
            encoding.classes,
            table=table,
            notes=notes,
            fingerprint=encoding.checksum,
            checksums={"train: source size": str(len(train.rows))} if train else {},
            val_is_cut_out=bool(train and cut),
        )

    def _samples(self, split: str, rows: np.ndarray) -> TensorSamples:
        frame = self._frames.get(split) or self._frames["train"]
        targets = torch.from_numpy(self._encoding.targets_of(frame, rows))
        inputs = torch.from_numpy(self._encoding.inputs_of(frame, rows))
        return TensorSamples(inputs, targets, rows, row_numbers=frame.numbers)

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        frame, rows = self._frames.get(split) or self._frames["train"], samples.indices
        checksums = {"rows": checksum_of_rows(frame, rows, self._encoding)}
        survey = Survey(len(rows), checksums, {"samples": _input_hashes(frame, rows)})
        return survey.with_groups(group_keys(frame, rows))

    def _stored_encoding(self) -> Encoding | None:
        """A run keeps what it has fitted, since its weights go with that."""
        known, earlier = self.known, self.earlier
        if not known and not (self.data.path and self.data.target):
            keys = "data.target=COLUMN" if self.data.path else "data.path=FILE data.target=COLUMN"
            raise UserError(f"data=table needs a file, and the column to predict.\nAdd {keys}")
        if known and not known.table:
            raise UserError("this run was not trained on a table.\nChoose data that fits.")
        if not (earlier and earlier.table):
            return None
        refuse_other_columns(encoding := Encoding.of(earlier.table), self)
        return encoding

    def labels_of(self, samples: Any) -> Labels:
        return Labels(samples.targets.numpy())

    def _cut(self, train: Frame, cut: Any) -> dict[str, np.ndarray]:
        """The rows of train and of val."""
        rows, labels = train.rows, self.labels
        if (size := self.data.train_size) and size < len(rows):
            places = np.sort(fixed_places(len(rows), size))
            rows, labels = rows[places], labels.at(places)
        if not cut:
            return {"train": rows}
        survey = Survey(len(rows), keys={"samples": _input_hashes(train, rows)})
        trained, val = self.cut_val(cut, survey.with_groups(labels.group_keys), labels)
        return {"train": rows[trained], "val": rows[val]}


def _input_hashes(frame: Frame, rows: np.ndarray) -> Keys:
    """For finding copies. A row that was trained on stays so under a renamed or recoded target.

    They decide the cut, so they must be the same before and after the encoding is fitted.
    """
    names = [name for name, column in frame.inputs.items() if not column.is_missing.all()]
    columns = [frame.inputs[name] for name in sorted(sorted(names), key=plain_name)]

    def values_at(places: Any) -> Iterator[np.ndarray]:
        for column in columns or [Column(NUMBERS, np.zeros(len(frame.numbers)))]:
            values = hashable(column, rows[places])
            # In float32, dates within minutes of each other would be equal.
            yield np.nan_to_num(values).astype(np.int64) if column.kind == DATES else values

    keys = np.zeros(len(rows), np.uint64)
    for values in values_at(slice(None)):
        if values.dtype.kind == "f":  # In float32, as the model gets them. One NaN and one zero.
            with np.errstate(over="ignore"):
                values = values.astype(np.float32) + np.float32(0)
            values = np.where(np.isnan(values), np.uint32(2**32 - 1), values.view(np.uint32))
        keys = (keys ^ values.astype(np.uint64, copy=False)) * HASH_MULTIPLIER
        keys ^= keys >> np.uint64(32)
    return Keys(keys, lambda places: list(np.stack(list(values_at(places)), 1)))


def _read_new(settings: Settings, initial: Encoding | None) -> tuple[Rows, Frame]:
    """data.path of a new run. `initial` is the encoding of the run whose weights it starts from."""
    data = settings.data
    hoped_for = as_list(data.drop) + as_list(data.target)
    file = read_table(Path(str(data.path)), data, hoped_for)
    file.na_is_missing &= not (initial and initial.keeps_na)
    named = named_columns(file)
    # This file alone may not show a column's kind, as where it is empty.
    earlier = {file.find(f.name): f for f in (initial.inputs if initial else ())}
    declared = {*earlier, *named["categorical"], *named["numeric"], *named["target"]}

    unused = {
        n: "left out, since it is pandas' index" for n in file.index_names if n not in declared
    }
    unused |= dict.fromkeys(named["drop"], "left out, by data.drop")
    unused |= dict.fromkeys(named["group"], "the groups, and no input")
    names = [name for name in file.names if not (name in unused or name in named["target"])]
    kinds = {name: earlier[name].kind if name in earlier else None for name in names}
    frame = read_labelled(file, kinds, settings, initial)
    for name in names:
        if name in earlier and frame.inputs[name].kind == earlier[name].kind:
            frame.inputs[name] = earlier[name].with_truth_values(frame.inputs[name])
        # Ids go before val is cut, since they would tell the copies of a row apart.
        if name not in declared and (
            why := _reason_to_leave_out(name, frame, name in named["time"])
        ):
            unused[name] = f"left out, since it {why}"
            del frame.inputs[name]
    frame.notes += [f"Column {name!r}: {what}." for name, what in unused.items()]
    if not frame.inputs:
        raise UserError(
            f"{frame.path} has no column to learn from, apart from ids and empty ones.\n"
            "Check data.drop. For a column of sentences, use data=text."
        )
    return file, frame


def _fitted(
    file: Rows, frame: Frame, training: np.ndarray, settings: Settings, initial: Encoding | None
) -> Encoding:
    """On the `training` rows of what `_read_new` has read."""
    encoding = fit_targets(frame, training, settings, initial)
    if copies := {
        name: f"the column {name!r} equals the target {target!r}"
        for name, column in frame.inputs.items()
        for target, other in frame.targets.items()
        if column.is_copy_of(other, frame.rows[:100]) and column.is_copy_of(other, frame.rows)
    }:
        fix = override("drop", [*as_list(settings.data.drop), *copies])
        raise UserError(f"{'; '.join([*copies.values()][:10])}.\nAdd {fix}")
    inputs = [Feature.fitted(name, column, training) for name, column in frame.inputs.items()]
    if offers_taken(settings.model, "model", {"knots": []}):
        inputs = with_knots(inputs, frame, training)
    inputs.sort(key=lambda feature: feature.kind == CATEGORIES)
    if initial and (kept := matched(initial.inputs, inputs)):
        inputs = kept
        frame.notes.append("The columns are prepared as for the weights of init_from.")
        for feature in kept:
            feature.check(frame, refuses=False)
    elif initial and not settings.init_skip:
        now, before = ({(plain_name(f.name), f.kind) for f in s} for s in (inputs, initial.inputs))
        odd = [f for f in inputs + initial.inputs if (plain_name(f.name), f.kind) in now ^ before]
        raise UserError(
            "the weights of init_from go with other columns. Only one of the runs has "
            + ", ".join(f"{feature.name!r} as {feature.kind}" for feature in odd[:6])
            + ".\nMake them alike with data.drop, data.numeric or data.categorical, or name the "
            "layers that read the columns in init_skip."
        )
    one_hot = not offers_taken(settings.model, "model", {"category_sizes": []})
    has_na = any("NA" in feature.categories for feature in inputs + encoding.targets)
    keeps_na = has_na and not file.na_is_missing
    return replace(encoding, inputs=inputs, one_hot=one_hot, keeps_na=keeps_na)


def _reason_to_leave_out(name: str, frame: Frame, is_time: bool) -> str | None:
    """For a column that says nothing about a row but which one it is."""
    column, rows = frame.inputs[name], frame.rows
    if column.is_missing.all():
        return "is empty"
    if len(column.names) >= len(rows) and np.bincount(column.values[rows]).max() == 1:
        return "has a different text in every row"
    if _ID_NAME.fullmatch(name) and column.kind != DATES:
        values = column.values[rows]
        # The index of joined frames starts again with each.
        is_id = 2 * len(np.unique(values)) >= len(rows) or (np.diff(values) == 1).mean() > 0.9
        if is_id and not (values % 1 > 0).any():
            return "is an id"
    is_time |= bool(_TIME_NAME.fullmatch(name))
    may_count = column.kind == NUMBERS and len(frame.inputs) > 1 and not is_time
    return "numbers the rows" if may_count and _numbers_rows(name, frame) else None


def _numbers_rows(name: str, frame: Frame) -> bool:
    """Whole numbers that never recur may be ids. They are refused if a target is sorted by them."""
    column = frame.inputs[name]
    rows = frame.rows[~column.is_missing[frame.rows]]
    values = column.values[rows]
    for some in (values[:1000], values):  # The first few are quick, and settle most columns.
        if len(some) < FEW_VALUES or (some % 1).any() or len(np.unique(some)) < len(some):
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
