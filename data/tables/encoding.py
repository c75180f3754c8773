"""From columns to a model's inputs and targets and back, as fitted on the training rows."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...general_util import UserError
from ...trainer.config import DataSettings
from ..rows import Rows, listed, read_table, refuse_lost_column
from .columns import CATEGORIES, DATES, MAX_CELLS, Column, Frame, read_frame
from .labels import keep_labelled_rows

MAX_CATEGORIES = 500_000
_MAX_NAME_BYTES = 32 * 2**20  # Half of what run.json may hold.
_DAY = 86_400
PERIODS = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}
FARTHEST = 1e6
_KNOTS_IN_COLUMN, _KNOTS_IN_TABLE = 128, 8192
_WITHIN_ONE_STD = 0.68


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
    knots: list[float] = field(default_factory=list)
    """Standardised values at quantiles, for a model that takes them. `mean` and `std` are then the
    median and a deviation that outliers do not move."""

    @classmethod
    def fitted(cls, name: str, column: Column, rows: np.ndarray) -> "Feature":
        values = column.values[rows]
        if column.kind == CATEGORIES:
            # What occurs once joins the unseen, whose embedding is then trained too.
            counts = np.bincount(values)
            names = [column.names[place] for place in np.flatnonzero(counts > 1)]
            is_blank = (counts[values] == 1) | column.is_missing[rows]
            return cls(name, CATEGORIES, categories=names, blank_share=float(is_blank.mean()))
        share = float(np.isnan(values).mean())
        values = values[~np.isnan(values)]
        mean, std, cycles = float(values[0]) if len(values) else 0.0, 0.0, []
        if len(values) and values.min() < values.max():
            mean, std = float(values.mean()), float(values.std())
        if column.kind == DATES and std:  # The cycles that they cover twice, at several points.
            covered = [cycle for cycle in PERIODS if np.ptp(values) >= 2 * PERIODS[cycle]]
            cycles = [cycle for cycle in covered if np.ptp(_phases(values, PERIODS[cycle])) > 0]
        return cls(name, column.kind, mean, std, share > 0, column.date_format, cycles, [], share)

    def with_knots(self, values: np.ndarray, most: int) -> "Feature":
        values, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        median = float(_quantiles(values, counts, 0.5))
        # Without the median's own rows, which in a column of mostly zeros would make it 0.
        distances = np.abs(values - median)
        order = np.argsort(distances)[1:]
        spread = float(_quantiles(distances[order], counts[order], _WITHIN_ONE_STD))
        robust = replace(self, mean=median, std=spread)
        if len(values) > most:  # By the counts' roots, so a common value leaves knots for others.
            values = _quantiles(values, np.sqrt(counts), np.linspace(0, 1, most))
        # The model computes in float32, where the knots must still differ.
        knots = np.unique(robust.standardised(values).astype(np.float32))
        return replace(robust, knots=[float(str(knot)) for knot in knots])

    @cached_property
    def _places(self) -> dict[str, int]:
        exact = {name: place for place, name in enumerate(self.categories)}
        return {_as_float32(name): place for name, place in exact.items()} | exact

    def places_of(self, column: Column, rows: np.ndarray) -> np.ndarray:
        """For each row, its place among the categories, or -1."""
        names = (name if name in self._places else _as_float32(name) for name in column.names)
        return np.array([self._places.get(name, -1) for name in names], np.int32)[
            column.values[rows]
        ]

    def with_truth_values(self, column: Column) -> Column:
        """With 0 and 1 as truth values, if the training file had those."""
        if len(self.categories) > 3 or set(self.categories) - {""} != {"false", "true"}:
            return column
        names = [{"0": "false", "1": "true"}.get(name, name) for name in column.names]
        return Column.of_categories(names, column.values)

    def check(self, frame: Frame, refuses: bool) -> None:
        """Notes unseen categories, and refuses a used column that is all empty or unseen."""
        column = frame.inputs[self.name]
        is_blank, problem = column.is_missing[frame.rows], "is empty"
        if self.kind == CATEGORIES:
            is_blank |= (is_unseen := self.places_of(column, frame.rows) < 0)
            if unseen := column.names_in(frame.rows[is_unseen]):
                problem = f"has categories that training saw once or never ({listed(unseen)})"
                frame.notes.append(
                    f"In {is_unseen.sum():,} rows, the column {self.name!r} {problem}."
                )
        is_used = self.categories if self.kind == CATEGORIES else self.std
        if refuses and is_used and is_blank.all():
            share = self.blank_share if self.categories or self.marks_missing else 0
            refuse_lost_column(frame.path, self.name, len(frame.rows), problem, share)

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.mean) / (self.std or math.inf)).clip(-FARTHEST, FARTHEST)

    def numbers(self, values: np.ndarray) -> list[np.ndarray]:
        """What numbers or dates become. All but the mark are 0 where the value is missing."""
        is_missing = np.isnan(values)
        parts = [self.standardised(values)]
        for cycle in self.cycles:
            angles = (2 * math.pi * _phases(values, PERIODS[cycle])).astype(np.float32)
            parts += np.sin(angles), np.cos(angles)
        return [np.where(is_missing, 0, part) for part in parts] + [is_missing] * self.marks_missing

    def recipe(self, one_hot: bool) -> list[dict[str, Any]]:
        """An entry for each number that the model gets of this column."""
        column = {"column": self.name}
        if self.kind == CATEGORIES:
            role, names = ("other", self.categories) if one_hot else ("category", [])
            whole = column | {"as": role, "categories": self.categories}
            return [whole, *(column | {"as": "equals", "category": name} for name in names)]
        unit = {"unit": "seconds since 1970, UTC"} if self.kind == DATES else {}
        waves = [
            {**column, "as": wave, "period": PERIODS[cycle], **unit}
            for cycle in self.cycles
            for wave in ("sin", "cos")
        ]
        mark = [column | {"as": "is_missing"}] if self.marks_missing else []
        return [_scale_entry(self) | {"limit": FARTHEST} | unit, *waves, *mark]

    def describe(self, is_target: bool) -> str:
        """Its line in the log."""
        line = f"numbers, standardised from {self.mean:.6g} ± {self.std:.6g}"
        if self.kind == DATES:
            line = f"dates ({self.date_format}), placed in {', '.join(['time', *self.cycles])}"
        elif self.kind == CATEGORIES:
            line = f"{len(self.categories):,} categories ({listed(self.categories)})"
        if self.blank_share and not is_target:
            line += f"; {self.blank_share:.1%} are missing" + " or too rare" * bool(self.categories)
        return f"Column {self.name!r}: {'the target, ' * is_target}{line}."


def _as_float32(name: str) -> str:
    """0.1 for 0.10000000149011612, which float64 makes of it, and for JSON's 0.1000000015."""
    is_long = re.fullmatch(r"-?\d{1,7}\.\d{6,}", name)
    if is_long and abs(float(np.float32(name)) - float(name)) < 1e-10:
        return np.format_float_positional(np.float32(name), trim="-")
    return name


def _scale_entry(feature: Feature) -> dict[str, Any]:
    return {"column": feature.name, "as": "standardised", "mean": feature.mean, "std": feature.std}


def _quantiles(values: np.ndarray, weights: np.ndarray, shares: Any) -> Any:
    """Of sorted values. Each is one of them."""
    sums = weights.cumsum()
    return values[sums.searchsorted(shares * sums[-1])]


def with_knots(inputs: list[Feature], frame: Frame, rows: np.ndarray) -> list[Feature]:
    """More rows can tell more knots apart. Each costs time and memory in every row."""
    most = round(min(5 * len(rows) ** (1 / 3), _KNOTS_IN_COLUMN, 4 + _KNOTS_IN_TABLE / len(inputs)))
    return [
        f.with_knots(frame.inputs[f.name].values[rows], most)
        if f.kind != CATEGORIES and f.std
        else f
        for f in inputs
    ]


def _phases(seconds: np.ndarray, period: float) -> np.ndarray:
    """The place in the period, from 0 to 1. The operator % is several times slower."""
    return (seconds - np.floor(seconds / period) * period) / period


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
        """`category_sizes` and `knots` are for the model: each of its inputs is in one of them."""
        sizes = [len(f.categories) + 1 for f in self.inputs if f.kind == CATEGORIES]
        knots = [
            feature.knots if entry["as"] == "standardised" else []
            for feature in self.inputs
            for entry in feature.recipe(self.one_hot)
            if entry["as"] != "category"
        ]
        offered = {"category_sizes": None if self.one_hot else sizes}
        return asdict(self) | offered | {"knots": knots if any(knots) else None}

    def recipe(self) -> dict[str, Any]:
        """For an export: each number of the model's input and output."""
        outputs = [_scale_entry(target) for target in self.targets if target.kind != CATEGORIES]
        outputs += [
            {"column": target.name, "as": "logit", "class": name}
            for target in self.targets
            for name in target.categories[self.task == "binary" :]
        ]
        inputs = [entry for feature in self.inputs for entry in feature.recipe(self.one_hot)]
        return {"inputs": inputs, "outputs": outputs}

    def describe(self) -> list[str]:
        return [f.describe(False) for f in self.inputs] + [f.describe(True) for f in self.targets]

    def open(self, path: Path, data: DataSettings) -> Rows:
        return read_table(path, data, [feature.name for feature in self.inputs + self.targets])

    def read(self, file: Rows, with_targets: bool, group: str | None = None) -> Frame:
        """Each column is read as the kind that it was in training."""
        file.na_is_missing &= not self.keeps_na
        targets = self.targets if with_targets else []
        inputs, labels = ({f.name: f.kind for f in side} for side in (self.inputs, targets))
        formats = {f.name: f.date_format for f in self.inputs + targets}
        frame = read_frame(file, inputs, labels, group, formats)
        frame.inputs = {f.name: f.with_truth_values(frame.inputs[f.name]) for f in self.inputs}
        frame.targets = {f.name: f.with_truth_values(frame.targets[f.name]) for f in targets}
        keep_labelled_rows(frame, {target.name: target.categories for target in targets})
        return frame

    @cached_property
    def width(self) -> int:
        """How many numbers the model's input has."""
        return sum(len(feature.recipe(self.one_hot)) for feature in self.inputs)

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
        inputs, at = np.zeros((len(rows), self.width), np.float32), 0
        for feature in self.inputs:
            column, is_category = frame.inputs[feature.name], feature.kind == CATEGORIES
            values = feature.places_of(column, rows) + 1 if is_category else column.values[rows]
            if is_category and self.one_hot:
                inputs[np.arange(len(rows)), at + values] = 1
                at += len(feature.categories) + 1
                continue
            for part in [values] if is_category else feature.numbers(values):
                inputs[:, at] = part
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
            parts.append(target.places_of(column, rows))
            if (unknown := rows[parts[-1] < 0]).size:
                raise UserError(
                    f"in {frame.path}, row {frame.numbers[unknown[0]] + 1:,} of {target.name!r} is "
                    f"{column.names[column.values[unknown[0]]][:80]!r}, a class that the training "
                    "file lacks.\nCorrect it, or name it in data.missing to leave its rows out."
                )
        if self.task == "classification":
            return parts[0].astype(np.int64)
        return np.stack(parts, 1).astype(np.float32)
