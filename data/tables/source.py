"""data=table: files of rows, with columns that are numbers, dates or categories."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...trainer.config.data_nodes import is_set
from ..rows import plain_name, refuse_transforms
from ..samples import TensorSamples
from ..source import Source
from ..splits import DataInfo, Splits
from ..survey import Keys, Survey, checksum_of_keys, fixed_places, keys_of, text_key
from .columns import CATEGORIES, DATES, Column, Frame
from .encoding import Encoding
from .fitting import Fitter, choosing_keys

log = get_child_logger("data")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, kw_only=True)
class TableSamples(TensorSamples):
    numbers: np.ndarray

    def row_numbers(self, indices: list[int]) -> np.ndarray:
        """Each sample's row in its file."""
        return self.numbers[indices]


class Table(Source):
    """Cuts val out in `load`, since the encoding must be fitted on the training rows alone."""

    fingerprints_by_survey = True

    def load(self, known: DataInfo | None) -> tuple[Splits, DataInfo]:
        data, encoding = self.data, self._stored_encoding(known)
        given = {"train": data.path, "val": data.val_path, "test": data.test_path}
        paths = {name: path for name, path in given.items() if path}
        cut = None if "val" in paths else self.val_cut(paths)
        # A run's files have been checked when it began.
        checks_columns = not data.allow_changed and (self.is_other or not encoding)
        frames: dict[str, Frame] = {}
        if not encoding:
            initial = self.initial and self.initial.table
            fitter = Fitter(self.settings, Encoding.of(initial) if initial else None)
            frames["train"] = fitter.frame
        elif known and self.is_other and data.path:
            frame = self._read(data.path, encoding, with_group=False)
            if checksum_of_keys(_row_keys(frame, encoding)[frame.rows]) != encoding.checksum:
                frame.notes.append(f"All rows of {data.path} are evaluated, as test.")
                frames, paths = {"test": frame}, {}
            else:  # The run's file has moved.
                frames["train"] = self._read(data.path, encoding) if data.group else frame
        elif data.path and (cut or not known):
            frames["train"] = self._read(data.path, encoding)

        splits: Splits = {}
        self._keys: dict[str, tuple[np.ndarray, Keys]] = {}
        checksums = {}
        if train := frames.get("train"):
            hashes = _input_hashes(train)
            parts = self._cut(train, cut, hashes)
            encoding = encoding or fitter.fit(parts["train"])
            keys = _row_keys(train, encoding)
            encoding = replace(encoding, checksum=checksum_of_keys(keys[train.rows]))
            splits = {name: _samples(train, rows, encoding) for name, rows in parts.items()}
            self._keys = dict.fromkeys(parts, (keys, hashes))
            checksums["train: source size"] = str(len(train.rows))
            train.notes += [] if known else encoding.describe(train)
        assert encoding
        is_cut_out = "val" in splits
        for name in ("val", "test"):
            if name in paths:
                frames[name] = self._read(paths[name], encoding, with_group=not known)
            if held_out := frames.get(name):
                for feature in encoding.inputs:
                    feature.check(held_out, refuses=checks_columns)
                if train and not known and not data.allow_overlap:
                    _refuse_shared_groups(train, held_out)
                splits[name] = _samples(held_out, held_out.rows, encoding)
                self._keys[name] = _row_keys(held_out, encoding), _input_hashes(held_out)

        notes = [note for frame in frames.values() for note in frame.notes]
        for note in notes if known else ():
            log.info(note)
        table = encoding.as_json()
        if table["category_sizes"] and is_set(data.batch_transform):
            raise UserError(
                "data.batch_transform would take the numbers of categories for amounts.\n"
                "Add '+model.category_sizes=[]', which gives the model one-hot columns instead."
            )
        shape, outputs, classes = [encoding.width], encoding.num_outputs, encoding.classes
        info = DataInfo(shape, outputs, classes, None, None, encoding.checksum, notes=notes)
        return splits, replace(info, table=table, val_is_cut_out=is_cut_out, checksums=checksums)

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        keys, hashes = self._keys[split]
        checksums = {"rows": checksum_of_keys(keys[samples.indices])}
        return Survey(len(samples), checksums, {"samples": hashes.subset(samples.indices)})

    def _stored_encoding(self, known: DataInfo | None) -> Encoding | None:
        """A run keeps what it has fitted, since its weights go with that."""
        refuse_transforms(self.data)
        if not known and not (self.data.path and self.data.target):
            raise UserError(
                "data=table needs a file, and the column to predict.\n"
                "Add data.path=FILE data.target=COLUMN"
            )
        if known and not known.table:
            raise UserError("this run was not trained on a table.\nChoose data that fits.")
        if not ((earlier := known or self.stored) and earlier.table):
            return None
        encoding = Encoding.of(earlier.table)
        for key, names in choosing_keys(self.data).items():
            if names != encoding.chosen_by[key] and (names or not known):
                raise UserError(
                    f"the run's weights go with data.{key}={encoding.chosen_by[key]}, so that "
                    "cannot change.\nLeave it as it was, or train a new run."
                )
        return encoding

    def _read(self, path: str, encoding: Encoding, with_group: bool = True) -> Frame:
        file = encoding.open(Path(path), self.data)
        return encoding.read(file, self.data, True, self.data.group if with_group else None)

    def _cut(self, train: Frame, cut: Any, hashes: Keys) -> dict[str, np.ndarray]:
        """The rows of train and of val."""
        rows = train.rows
        if (size := self.data.train_size) and size < len(rows):
            rows = rows[np.sort(fixed_places(len(rows), size))]
        if not cut:
            return {"train": rows}
        survey = Survey(len(rows), keys={"samples": hashes.subset(rows)})
        is_val = self.val_rows(cut, survey, train.group.values[rows] if train.group else None)
        return {"train": rows[~is_val], "val": rows[is_val]}


def _samples(frame: Frame, rows: np.ndarray, encoding: Encoding) -> TensorSamples:
    targets = torch.from_numpy(encoding.targets_of(frame, rows))
    inputs = torch.from_numpy(encoding.inputs_of(frame, rows))
    return TableSamples(inputs, targets, rows, numbers=frame.numbers)


def _row_keys(frame: Frame, encoding: Encoding) -> np.ndarray:
    """For checksums: of the values as they were read, which no spelling or rounding changes."""
    columns, keys = frame.inputs | frame.targets, np.zeros(len(frame.numbers), np.uint64)
    for column in (columns[feature.name] for feature in encoding.inputs + encoding.targets):
        if column.kind == CATEGORIES:
            keys ^= _category_keys(column)
        else:  # One NaN and one zero.
            keys ^= np.where(column.is_missing, np.nan, column.values + 0.0).view(np.uint64)
        keys ^= keys >> np.uint64(32)
        keys *= _HASH_MULTIPLIER
    return keys


def _input_hashes(frame: Frame) -> Keys:
    """For finding copies. A row that was trained on stays so under a renamed or recoded target.

    They decide the cut, so they must be the same before and after the encoding is fitted.
    """
    names = [name for name, column in frame.inputs.items() if not column.is_missing.all()]
    arrays = []
    for column in (frame.inputs[name] for name in sorted(sorted(names), key=plain_name)):
        if column.kind == CATEGORIES:
            arrays.append(_category_keys(column))
        elif column.kind == DATES:  # In float32, dates within minutes of each other would be equal.
            arrays.append(np.nan_to_num(column.values).astype(np.int64))
        else:
            arrays.append(column.values)
    return keys_of(arrays or [np.zeros(len(frame.numbers))])


def _category_keys(column: Column) -> np.ndarray:
    keys: np.ndarray = np.fromiter(map(text_key, column.names), np.uint64)[column.values]
    return keys


def _refuse_shared_groups(train: Frame, held_out: Frame) -> None:
    if shared := _groups_in(train) & _groups_in(held_out) - {""}:
        raise UserError(
            f"{len(shared):,} values of data.group, such as {min(shared)[:80]!r}, are in both "
            f"{train.path} and {held_out.path}.\nKeep each group in one file, or score them "
            "regardless with data.allow_overlap=true."
        )


def _groups_in(frame: Frame) -> set[str]:
    group = frame.group
    return {group.names[place] for place in np.unique(group.values[frame.rows])} if group else set()
