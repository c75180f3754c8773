"""From columns to a model's inputs and targets and back, as fitted on the training rows."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...trainer.config.schema import DataSettings
from ..rows import FileOptions, Rows, read_rows, refuse_lost_column
from .columns import CATEGORIES, DATES, MAX_CELLS, Column, Frame, Wanted, read_frame
from .labels import keep_labelled_rows, label_rows
from .spelling import Spelling

MAX_CATEGORIES = 500_000
_MAX_NAME_BYTES = 32 * 2**20  # Half of what run.json may hold.
_DAY = 86_400
PERIODS = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}
FARTHEST, _ROWS_AT_ONCE = 1e6, 2**14


@dataclass(frozen=True)
class Feature:
    """What is done with one column."""

    name: str
    kind: str
    mean: float = 0.0
    std: float = 1.0
    """0 where the training rows had one value, which leaves nothing to learn."""
    marks_missing: bool = False
    date_format: str | None = None
    cycles: list[str] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    """An input's are numbered from 1, with 0 for all others. A target's are its classes, from 0."""
    blank_share: float = 1.0
    """The share of training rows whose value was missing, or too rare to be a category."""

    @classmethod
    def fitted(cls, name: str, column: Column, rows: np.ndarray) -> "Feature":
        values = column.values[rows]
        if column.kind == CATEGORIES:
            # What occurs once joins the unseen, whose embedding is then trained too.
            counts = np.bincount(values)
            names = [column.names[place] for place in np.flatnonzero(counts > 1)]
            is_blank = (counts[values] == 1) | column.is_missing[rows]
            return cls(name, CATEGORIES, categories=names, blank_share=float(is_blank.mean()))
        is_missing = np.isnan(values)
        values = values[~is_missing] if (has_missing := bool(is_missing.any())) else values
        mean, std, cycles = float(values[0]) if len(values) else 0.0, 0.0, []
        if len(values) and values.min() < values.max():
            mean, std = float(values.mean()), float(values.std())
        if column.kind == DATES and std:
            cycles = [cycle for cycle, period in PERIODS.items() if _recurs(values, period)]
        share = float(is_missing.mean())
        return cls(name, column.kind, mean, std, has_missing, column.date_format, cycles, [], share)

    def respelt(self, column: Column) -> Column:
        """With 0 and 1 as truth values, if the training file had those."""
        if set(self.categories) - {""} != {"false", "true"}:
            return column
        names = [{"0": "false", "1": "true"}.get(name, name) for name in column.names]
        return Column.of_categories(names, column.values)

    def refuse_if_lost(self, frame: Frame) -> None:
        """If the model uses the column, and it is missing or unseen in all of the frame's rows."""
        column, problem = frame.inputs[self.name], "is empty"
        is_blank, is_used = column.is_missing, bool(self.std)
        if self.kind == CATEGORIES:
            is_blank |= (column.places_in(self.categories) < 0)[column.values]
            is_used = bool(self.categories)
        if not (is_used and is_blank[frame.rows].all()):
            return
        if seen := [name for name in column.names if name]:
            problem = f"has values such as {seen[0][:80]!r} that training never saw"
            problem += f" (it had {self.categories[-1][:80]!r})"
        share = self.blank_share if self.categories or self.marks_missing else 0
        refuse_lost_column(frame.path, self.name, len(frame.rows), problem, share)

    def standardised(self, values: np.ndarray) -> np.ndarray:
        scaled = values - self.mean
        scaled /= self.std or math.inf
        return scaled.clip(-FARTHEST, FARTHEST, out=scaled)

    def numbers(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """What numbers or dates become. All but the mark are 0 where the value is missing."""
        is_missing = np.isnan(values)
        parts = [self.standardised(values)]
        for cycle in self.cycles:
            angles = (2 * math.pi * _phases(values, PERIODS[cycle])).astype(np.float32)
            parts += np.sin(angles), np.cos(angles)
        for part in parts:
            part[is_missing] = 0
            yield part
        if self.marks_missing:
            yield is_missing


def _phases(seconds: np.ndarray, period: float) -> np.ndarray:
    """From 0 to 1. It takes a fraction of the time of %."""
    return (seconds - np.floor(seconds / period) * period) / period


def _recurs(seconds: np.ndarray, period: float) -> bool:
    """Whether the dates go through this cycle more than once, and meet it at several points."""
    return bool(np.ptp(seconds) >= 2 * period and np.ptp(_phases(seconds, period)) > 0)


def some_of(names: list[str]) -> str:
    return ", ".join(repr(name[:30]) for name in names[:5]) + ", …" * (len(names) > 5)


@dataclass(frozen=True)
class Encoding:
    """A run stores this as `data.table` in run.json."""

    inputs: list[Feature]
    """In the order of the model's input: numbers and dates, then categories."""
    one_hot: bool
    """If not, a category is one number, for the model to look up."""
    task: str
    """classification, binary or regression."""
    targets: list[Feature]
    chosen_by: dict[str, list[str]]
    """The keys of `data` that chose the columns and their kinds."""
    checksum: str = ""
    """Of the rows of data.path."""
    keeps_na: bool = True
    """Whether NA is read as text even in a file from R, because the model may know it as such."""

    def __post_init__(self) -> None:
        names = [name for feature in self.inputs + self.targets for name in feature.categories]
        if len(names) > MAX_CATEGORIES or len(json.dumps(names)) > _MAX_NAME_BYTES:
            largest = max(self.inputs, key=lambda feature: len(feature.categories))
            raise UserError(
                f"the table has {len(names):,} categories, and anyrank takes {MAX_CATEGORIES:,}, "
                f"whose names fill up to {_MAX_NAME_BYTES // 2**20} MiB.\nThe column "
                f"{largest.name!r} has the most. Add it to data.drop."
            )

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Encoding":
        values: dict[str, Any] = {k.name: stored[k.name] for k in fields(cls) if k.name in stored}
        values |= {key: [Feature(**f) for f in stored[key]] for key in ("inputs", "targets")}
        return cls(**values)

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"category_sizes": None if self.one_hot else self.category_sizes}

    def open(self, path: Path, data: DataSettings) -> Rows:
        names = [feature.name for feature in self.inputs + self.targets]
        return read_rows(path, FileOptions.of(data), names).with_all_names()

    def read(
        self, file: Rows, data: DataSettings, with_targets: bool, group: str | None = None
    ) -> Frame:
        """Each column is read as the kind that it was in training."""
        file.na_is_missing &= not self.keeps_na
        spelling, targets = Spelling.of(data), self.targets if with_targets else []
        wanted = {f.name: Wanted(f.kind, f.date_format) for f in self.inputs}
        frame = read_frame(file, spelling, wanted, {f.name: Wanted(f.kind) for f in targets}, group)
        frame.inputs = {f.name: f.respelt(frame.inputs[f.name]) for f in self.inputs}
        frame.targets = {f.name: f.respelt(frame.targets[f.name]) for f in targets}
        keep_labelled_rows(frame, {target.name: target.categories for target in targets})
        return frame

    def check(self, frame: Frame, refuses: bool) -> None:
        """For rows that it was not fitted on: notes unseen categories, and refuses lost columns."""
        for feature in self.inputs:
            if refuses:
                feature.refuse_if_lost(frame)
            if feature.kind != CATEGORIES:
                continue
            column = frame.inputs[feature.name]
            places = column.values[frame.rows]
            if (new := places[column.places_in(feature.categories)[places] < 0]).size:
                frame.notes.append(
                    f"Column {feature.name!r}: {len(new):,} rows have categories that training saw "
                    f"once or never ({some_of([column.names[place] for place in np.unique(new)])})."
                )

    def encode(self, file: Rows, data: DataSettings) -> tuple[np.ndarray, np.ndarray]:
        """For predicting: the rows' numbers, and the model's inputs."""
        frame = self.read(file, data, with_targets=False)
        self.check(frame, refuses=not data.allow_changed)
        for note in frame.notes:
            get_child_logger("data").info(note)
        return frame.numbers[frame.rows], self.inputs_of(frame, frame.rows)

    def decode(self, outputs: torch.Tensor) -> list[dict[str, Any]]:
        """For each row: its class and probability, or its amounts in the units of the file."""
        outputs = outputs.reshape(len(outputs), -1)
        if self.classes:
            return label_rows(outputs, self.classes)
        rows: list[dict[str, Any]] = [{} for _ in range(len(outputs))]
        for target, values in zip(self.targets, outputs.cpu().double().T, strict=True):
            name = "predicted input" if target.name == "input" else target.name
            if target.categories:
                labels = label_rows(values[:, None], target.categories)
                for row, found in zip(rows, labels, strict=True):
                    row |= {name: found["label"], f"{name} probability": found["probability"]}
            else:
                amounts = (values * target.std + target.mean).tolist()
                for row, amount in zip(rows, amounts, strict=True):
                    row[name] = f"{amount:.12g}"
        return rows

    @property
    def category_sizes(self) -> list[int]:
        """For each number at the end of the input that stands for a category."""
        sizes = [len(f.categories) + 1 for f in self.inputs if f.kind == CATEGORIES]
        return [] if self.one_hot else sizes

    @property
    def width(self) -> int:
        """How many numbers the model's input has."""
        one_hot = sum(len(feature.categories) for feature in self.inputs) if self.one_hot else 0
        return one_hot + sum(1 + 2 * len(f.cycles) + f.marks_missing for f in self.inputs)

    @property
    def classes(self) -> list[str] | None:
        return (self.targets[0].categories or None) if len(self.targets) == 1 else None

    @property
    def num_outputs(self) -> int:
        return len(self.classes or ()) if self.task == "classification" else len(self.targets)

    def inputs_of(self, frame: Frame, rows: np.ndarray) -> np.ndarray:
        if self.one_hot and len(rows) * self.width > MAX_CELLS:
            raise UserError(
                f"with a number for each category, the table would have {len(rows):,} × "
                f"{self.width:,} cells, and anyrank takes {MAX_CELLS:,}.\nUse model=mlp, or a "
                "model that takes category_sizes."
            )
        inputs = np.zeros((len(rows), self.width), np.float32)
        codes = {f.name: frame.inputs[f.name].places_in(f.categories) + 1 for f in self.inputs}
        # A block of rows stays in the processor's cache while its columns are filled.
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            block, at = inputs[start : start + _ROWS_AT_ONCE], 0
            for feature in self.inputs:
                values = frame.inputs[feature.name].values[rows[start : start + _ROWS_AT_ONCE]]
                is_category = feature.kind == CATEGORIES
                if is_category and self.one_hot:
                    block[np.arange(len(block)), at + codes[feature.name][values]] = 1
                    at += len(feature.categories) + 1
                    continue
                parts = [codes[feature.name][values]] if is_category else feature.numbers(values)
                for part in parts:
                    block[:, at] = part
                    at += 1
        return inputs

    def targets_of(self, frame: Frame, rows: np.ndarray) -> np.ndarray:
        """Class numbers, or floats with a column for each target."""
        parts = []
        for target in self.targets:
            column = frame.targets[target.name]
            if target.kind != CATEGORIES:
                parts.append(target.standardised(column.values[rows]))
                continue
            parts.append(column.places_in(target.categories)[column.values[rows]])
            for row in rows[parts[-1] < 0][:1]:
                raise UserError(
                    f"in {frame.path}, row {frame.numbers[row] + 1:,} of {target.name!r} is "
                    f"{column.names[column.values[row]][:80]!r}, a class that the training file "
                    "lacks.\nCorrect it, or name it in data.missing to leave its rows out."
                )
        if self.task == "classification":
            return parts[0].astype(np.int64)
        return np.stack(parts, 1).astype(np.float32)
