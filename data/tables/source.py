"""data=table: files of rows, with columns that are numbers, dates or categories."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...trainer.config.schema import DataSettings
from ...trainer.config.targets import offers_taken
from ...trainer.config.task_kinds import task_kind
from ..content import text_key
from ..rows import FileOptions, Rows, plain_name, read_rows
from ..samples import TensorSamples
from ..source import Source
from ..splits import DataInfo, Splits
from ..survey import Keys, Survey, fixed_places, keys_of
from . import describing, fitting
from .columns import CATEGORIES, NUMBERS, Column, Wanted, read_columns
from .encoding import Encoding, Feature
from .inheriting import inherited
from .labels import as_classes
from .spelling import Spelling

log = get_child_logger("data")
_CHOOSING_KEYS = ("target", "drop", "group", "categorical", "numeric")
_TARGET_KINDS = {"classification": CATEGORIES, "binary": CATEGORIES, "regression": NUMBERS}
_ODD = np.uint64(0x9E3779B97F4A7C15)


def open_table(path: Path, data: DataSettings, columns: Sequence[str]) -> Rows:
    options = FileOptions(data.encoding, data.delimiter, data.skip_rows)
    return read_rows(path, options, columns).with_all_names()


def spelling_of(data: DataSettings) -> Spelling:
    return Spelling(data.decimal, data.date_format, _listed(data.missing))


def _listed(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []


@dataclass(frozen=True, kw_only=True)
class TableSamples(TensorSamples):
    row_numbers: np.ndarray
    """By `indices`."""


@dataclass
class _Read:
    path: str
    columns: dict[str, Column]
    targets: list[str]
    rows: np.ndarray
    """Those that have all targets."""
    numbers: np.ndarray
    """Each row's number in the file, where empty ones count too."""
    group: Column | None
    na_is_missing: bool


class Table(Source):
    """It cuts val itself, since the encoding is fitted on the rest."""

    fingerprints_by_survey = True

    def load(self, known: DataInfo | None) -> tuple[Splits, DataInfo]:
        data, encoding = self.data, self._earlier_encoding(known)
        given = {"train": data.path, "val": data.val_path, "test": data.test_path}
        paths = {name: path for name, path in given.items() if path}
        cut = None if "val" in paths else self.val_cut(paths)
        if known and not (cut or self.is_other):
            paths.pop("train", None)
        self._notes: list[str] = []
        self._keys: dict[str, np.ndarray] = {}
        self._hashes: dict[str, Keys] = {}
        splits: Splits = {}
        checksums, train = {}, None
        if path := paths.pop("train", None):
            train = self._read(path, encoding, with_group=not (known and self.is_other))
            if known and encoding and self.is_other:
                if _checksum(_row_keys(train, encoding)[train.rows]) != encoding.checksum:
                    self._notes.append(f"All rows of {path} are evaluated, as test.")
                    paths, train = {"test": path}, None
                elif data.group:  # The run's own file has moved.
                    train = self._read(path, encoding)
        if train:
            hashes = _hashes(train)
            parts = self._cut(train, cut, hashes)
            self._hashes = dict.fromkeys(parts, hashes)
            encoding = encoding or self._fit(train, parts["train"])
            self._keys = dict.fromkeys(parts, _row_keys(train, encoding))
            encoding = replace(encoding, checksum=_checksum(self._keys["train"][train.rows]))
            splits = {name: _samples(train, rows, encoding) for name, rows in parts.items()}
            checksums["train: source size"] = str(len(train.rows))
            self._notes += [] if known else _column_lines(train, encoding)
        assert encoding
        is_cut_out = "val" in splits
        for name, path in paths.items():
            held_out = self._read(path, encoding, with_group=not known)
            if train and not known and not data.allow_overlap:
                _refuse_shared_groups(train, held_out)
            splits[name] = _samples(held_out, held_out.rows, encoding)
            self._keys[name] = _row_keys(held_out, encoding)
            self._hashes[name] = _hashes(held_out)
            self._notes += encoding.unseen_lines(held_out.columns, held_out.rows)
        for note in dict.fromkeys(self._notes) if known else ():
            log.info(note)
        if encoding.category_sizes and (data.batch_transform or {}).get("_target_"):
            raise UserError(
                "data.batch_transform would take the numbers of categories for amounts.\n"
                "Add '+model.category_sizes=[]', which gives the model one-hot columns instead."
            )
        shape, outputs, classes = [encoding.width], encoding.num_outputs, encoding.classes
        info = DataInfo(shape, outputs, classes, None, None, encoding.checksum, notes=self._notes)
        table = encoding.as_json()
        return splits, replace(info, table=table, val_is_cut_out=is_cut_out, checksums=checksums)

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        keys = self._keys[split][samples.indices]
        found = self._hashes[split].subset(samples.indices)
        return Survey(len(samples), {"rows": _checksum(keys)}, {"samples": found})

    def prepare(self, splits: dict[str, Any], uncut: Splits, info: DataInfo) -> Splits:
        return splits

    def _earlier_encoding(self, known: DataInfo | None) -> Encoding | None:
        """A run keeps what it has fitted, since its weights go with that."""
        if self.transform or self.eval_transform:
            raise UserError(
                "data=table prepares its rows itself, and takes no data.transform or "
                "data.eval_transform.\nLeave them out. data.batch_transform gets each batch."
            )
        if not known and not (self.data.path and self.data.target):
            raise UserError(
                "data=table needs a file, and the column to predict.\n"
                "Add data.path=FILE data.target=COLUMN"
            )
        earlier = known or self.stored
        if known and not known.table:
            raise UserError("this run was not trained on a table.\nChoose data that fits.")
        if not (earlier and earlier.table):
            return None
        encoding = Encoding.of(earlier.table)
        for key, names in self._chosen_by().items():
            if names != encoding.chosen_by[key] and (names or not known):
                raise UserError(
                    f"the run's weights go with data.{key}={encoding.chosen_by[key]}, so that "
                    "cannot change.\nLeave it as it was, or train a new run."
                )
        return encoding

    @cached_property
    def _initial_encoding(self) -> Encoding | None:
        return Encoding.of(self.initial.table) if self.initial and self.initial.table else None

    def _chosen_by(self) -> dict[str, list[str]]:
        return {key: _listed(getattr(self.data, key)) for key in _CHOOSING_KEYS}

    def _read(self, path: str, encoding: Encoding | None, with_group: bool = True) -> _Read:
        spelling, group = spelling_of(self.data), self.data.group if with_group else None
        hoped_for = [f.name for f in encoding.inputs] if encoding else _listed(self.data.drop)
        file = open_table(Path(path), self.data, [*hoped_for, *_listed(self.data.target)])
        groups = [file.require(name) for name in _listed(group)]
        if encoding:
            columns, numbers = encoding.read(file, spelling, True, groups)
            classes = {target.name: target.categories for target in encoding.targets}
        else:
            columns, numbers, classes = self._read_to_fit(file, spelling, groups)
        has_targets = np.ones(len(numbers), bool)
        for name, known in classes.items():
            if columns[name].kind == CATEGORIES:
                columns[name] = as_classes(columns[name], known)
            has_targets &= ~columns[name].is_missing
        if not (rows := np.flatnonzero(has_targets)).size:
            raise UserError(f"no row of {path} has a target.\nCheck data.target.")
        if lacking := len(numbers) - len(rows):
            self._notes.append(
                f"Rows without a target are left out: {lacking:,} of {len(numbers):,}."
            )
        if (totals := fitting.row_of_totals(columns, len(numbers))) is not None:
            self._notes.append(f"Row {numbers[totals] + 1:,} of {path} is left out as totals.")
            rows = rows[rows != totals]
        group_column = columns.pop(groups[0]) if groups else None
        read = _Read(path, columns, list(classes), rows, numbers, group_column, file.na_is_missing)
        if not encoding:
            self._leave_out_ids(read)
        return read

    def _read_to_fit(
        self, file: Rows, spelling: Spelling, groups: list[str]
    ) -> tuple[dict[str, Column], np.ndarray, dict[str, list[str]]]:
        """The columns, the rows' numbers, and for each target the classes to keep as spelt."""
        if self._initial_encoding:
            file.na_is_missing &= not self._initial_encoding.keeps_na
        wanted, named = self._wanted(file)
        wanted |= dict.fromkeys(groups, Wanted(CATEGORIES))
        columns, numbers = read_columns(file, wanted, spelling)
        earlier = self._initial_encoding.targets if self._initial_encoding else []
        known = {file.find(target.name): target.categories for target in earlier}
        is_auto, classes = task_kind(self.settings.task) == "auto", {}
        for name in named["target"]:
            columns[name] = fitting.as_target(name, columns[name], bool(wanted[name].kind), is_auto)
            words = [word for word in columns[name].names if not spelling.means_no_number(word)]
            classes[name] = words if name in named["categorical"] else known.get(name, [])
        return columns, numbers, classes

    def _leave_out_ids(self, read: _Read) -> None:
        """Before val is cut, since an id would tell the copies of a row apart."""
        targets = {name: read.columns[name] for name in read.targets}
        for name in [name for name in read.columns if name not in {*targets, *self._declared}]:
            column = read.columns[name]
            reason = fitting.reason_to_leave_out(name, column, read.rows)
            has_others = len(read.columns) > len(targets) + 1
            if not reason and has_others and fitting.numbers_rows(name, column, targets, read.rows):
                reason = "numbers the rows"
            if reason:
                self._notes.append(f"Column {name!r}: left out, since it {reason}.")
                del read.columns[name]
        if len(read.columns) == len(targets):
            raise UserError(
                f"{read.path} has no column to learn from, apart from ids and empty ones.\n"
                "Check data.drop. For a column of sentences, use data=text."
            )

    def _wanted(self, file: Rows) -> tuple[dict[str, Wanted], dict[str, list[str]]]:
        """The columns to read, and those that each key names, as the file spells them."""
        named = {
            key: list(dict.fromkeys(map(file.require, names)))
            for key, names in self._chosen_by().items()
        }
        for first, second in (("target", "drop"), ("target", "group"), ("categorical", "numeric")):
            if both := set(named[first]) & set(named[second]):
                raise UserError(
                    f"data.{first} and data.{second} both name {min(both)!r}.\nLeave it out of one."
                )
        # This file alone may not show a column's kind, as where it is empty.
        earlier = self._initial_encoding.inputs if self._initial_encoding else []
        kinds = {
            name: feature.kind
            for feature in earlier
            if (name := file.find(feature.name)) and name not in named["target"]
        }
        kinds |= dict.fromkeys(named["categorical"], CATEGORIES)
        kinds |= dict.fromkeys(named["numeric"], NUMBERS)
        self._declared = set(kinds)
        if kind := _TARGET_KINDS.get(task_kind(self.settings.task)):
            kinds |= dict.fromkeys(named["target"], kind)
        self._notes += [f"Column {name!r}: left out, by data.drop." for name in named["drop"]]
        self._notes += [f"Column {name!r}: the groups, and no input." for name in named["group"]]
        left_out = {*named["drop"], *named["group"]}
        for name in file.index_names:
            if name not in {*left_out, *kinds, *named["target"]}:
                self._notes.append(f"Column {name!r}: left out, since it is pandas' index.")
                left_out.add(name)
        wanted = {name: Wanted(kinds.get(name)) for name in file.names if name not in left_out}
        return wanted, named

    def _cut(self, train: _Read, cut: Any, hashes: Keys) -> dict[str, np.ndarray]:
        rows = train.rows
        if (size := self.data.train_size) and size < len(rows):
            rows = rows[np.sort(fixed_places(len(rows), size))]
        if not cut:
            return {"train": rows}
        survey = Survey(len(rows), keys={"samples": hashes.subset(rows)})
        is_val = self.val_rows(cut, survey, train.group.values[rows] if train.group else None)
        return {"train": rows[~is_val], "val": rows[is_val]}

    def _fit(self, train: _Read, training: np.ndarray) -> Encoding:
        outputs = {name: train.columns[name] for name in train.targets}
        targets = [fitting.fitted_target(*own, train.rows, training) for own in outputs.items()]
        inputs = {name: own for name, own in train.columns.items() if name not in outputs}
        fitting.refuse_copies_of_targets(inputs, outputs, train.rows, _listed(self.data.drop))
        features = [Feature.fitted(name, own, training) for name, own in inputs.items()]
        features.sort(key=lambda own: own.kind == CATEGORIES)
        if earlier := self._initial_encoding:
            kept, targets = inherited(earlier, features, targets, bool(self.settings.init_skip))
            if kept:
                features = kept
                self._notes.append("The columns are prepared as for the weights of init_from.")
                self._notes += replace(earlier, inputs=kept).unseen_lines(inputs, train.rows)
        task = fitting.task_of(targets, task_kind(self.settings.task))
        one_hot = not offers_taken(self.settings.model, "model", {"category_sizes": []})
        keeps_na = not train.na_is_missing and any("NA" in f.categories for f in features + targets)
        return Encoding(features, one_hot, task, targets, self._chosen_by(), keeps_na=keeps_na)


def _column_lines(train: _Read, encoding: Encoding) -> list[str]:
    columns, rows, one_hot = train.columns, train.rows, encoding.one_hot
    lines = [describing.input_line(f, columns[f.name], rows, one_hot) for f in encoding.inputs]
    return [*lines, *map(describing.target_line, encoding.targets)]


def _samples(read: _Read, rows: np.ndarray, encoding: Encoding) -> TensorSamples:
    for own in (own for own in encoding.targets if own.kind == CATEGORIES):
        column = read.columns[own.name]
        if (strays := rows[column.places_in(own.categories)[column.values[rows]] < 0]).size:
            raise UserError(
                f"in {read.path}, row {read.numbers[strays[0]] + 1:,} of {own.name!r} is "
                f"{column.names[column.values[strays[0]]][:80]!r}, a class that the training file "
                "lacks.\nCorrect it, or name it in data.missing to leave its rows out."
            )
    arrays = encoding.inputs_of(read.columns, rows), encoding.targets_of(read.columns, rows)
    inputs, targets = map(torch.from_numpy, arrays)
    return TableSamples(inputs, targets, rows, row_numbers=read.numbers)


def _row_keys(read: _Read, encoding: Encoding) -> np.ndarray:
    """From the values as they were read, which no spelling and no processor's rounding changes."""
    keys = np.zeros(len(read.columns[read.targets[0]].values), np.uint64)
    scratch = np.empty(len(keys))
    for column in (read.columns[own.name] for own in encoding.inputs + encoding.targets):
        if column.kind == CATEGORIES:
            keys ^= np.fromiter(map(text_key, column.names), np.uint64)[column.values]
        else:  # One NaN and one zero.
            np.add(column.values, 0.0, out=scratch)[column.is_missing] = np.nan
            keys ^= scratch.view(np.uint64)
        keys ^= np.right_shift(keys, np.uint64(32), out=scratch.view(np.uint64))
        keys *= _ODD
    return keys


def _hashes(read: _Read) -> Keys:
    """They decide the cut, so they must be the same before and after the encoding is fitted."""
    names = [name for name, column in read.columns.items() if not column.is_missing.all()]
    arrays = []
    for column in (read.columns[name] for name in sorted(sorted(names), key=plain_name)):
        if column.kind == CATEGORIES:
            arrays.append(np.fromiter(map(text_key, column.names), np.uint64)[column.values])
        elif column.kind == NUMBERS:
            arrays.append(column.values)
        else:  # In float32, dates within minutes of each other would be equal.
            arrays.append(np.nan_to_num(column.values).astype(np.int64))
    return keys_of(arrays)


def _checksum(keys: np.ndarray) -> str:
    return hashlib.sha256(keys.data).hexdigest()[:32]


def _refuse_shared_groups(train: _Read, held_out: _Read) -> None:
    if train.group and held_out.group:
        ours, theirs = (
            {own.group.names[place] for place in np.unique(own.group.values[own.rows])}
            for own in (train, held_out)
            if own.group
        )
        if shared := ours & theirs - {""}:
            raise UserError(
                f"{len(shared):,} values of data.group, such as {min(shared)[:80]!r}, are in both "
                f"{train.path} and {held_out.path}.\nKeep each group in one file, or score them "
                "regardless with data.allow_overlap=true."
            )
