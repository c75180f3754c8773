"""From columns to a model's inputs and targets and back, as fitted on the training rows."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
import torch

from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..rows import Rows
from .columns import CATEGORIES, DATES, MAX_CELLS, Column, Wanted, read_columns
from .labels import label_rows
from .spelling import Spelling

MAX_CATEGORIES = 500_000
_MAX_NAME_BYTES = 32 * 2**20  # Half of what run.json may hold.
_DAY = 86_400
PERIODS = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}
FARTHEST, _ROWS_AT_ONCE = 1e6, 2**14
# Rows come in runs of like ones, so even what training never saw is given this share.
_LEAST_SHARE, _LEAST_CHANCE = 0.2, 1e-6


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

    def is_lost_in(self, column: Column) -> bool:
        """Whether it is missing or unseen in all rows, and chance does not explain that."""
        is_blank = column.is_missing
        if self.kind == CATEGORIES:
            is_blank |= (column.places_in(self.categories) < 0)[column.values]
        share = self.blank_share if self.categories or self.marks_missing else 0
        is_used = self.categories if self.kind == CATEGORIES else self.std
        is_unlikely = max(share, _LEAST_SHARE) ** len(is_blank) < _LEAST_CHANCE
        return bool(is_used and is_unlikely and is_blank.all())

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

    def read(
        self, file: Rows, spelling: Spelling, with_targets: bool, groups: Sequence[str] = ()
    ) -> tuple[dict[str, Column], np.ndarray]:
        """As `read_columns`, with each column as the kind that it was in training."""
        file.na_is_missing &= not self.keeps_na
        features = self.inputs + self.targets * with_targets
        wanted = {feature.name: Wanted(feature.kind, feature.date_format) for feature in features}
        return read_columns(file, wanted | dict.fromkeys(groups, Wanted(CATEGORIES)), spelling)

    def encode(
        self, file: Rows, spelling: Spelling, checks: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows' numbers and inputs. With `checks`, a column that is lost is refused."""
        columns, numbers = self.read(file, spelling, with_targets=False)
        rows = np.arange(len(numbers))
        for feature in self.inputs if checks else ():
            if feature.is_lost_in(column := columns[feature.name]):
                found = "is empty"
                if seen := [name for name in column.names if name]:
                    found = f"has values such as {seen[0][:80]!r} that training never saw"
                    found += f" (it had {feature.categories[-1][:80]!r})"
                raise UserError(
                    f"in all {len(numbers):,} rows of {file.path}, the column {feature.name!r} "
                    f"{found}.\nFill it as in the training file, or predict without it by adding "
                    "data.allow_changed=true."
                )
        for line in self.unseen_lines(columns, rows):
            get_child_logger("data").info(line)
        return numbers, self.inputs_of(columns, rows)

    def decode(self, outputs: torch.Tensor) -> list[dict[str, Any]]:
        """For each row: its class and probability, or its amounts in their own units."""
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

    def unseen_lines(self, columns: Mapping[str, Column], rows: np.ndarray) -> list[str]:
        lines = []
        for feature in (feature for feature in self.inputs if feature.kind == CATEGORIES):
            column = columns[feature.name]
            places = column.values[rows]
            if (new := places[column.places_in(feature.categories)[places] < 0]).size:
                lines.append(
                    f"Column {feature.name!r}: {len(new):,} rows have categories that training saw "
                    f"once or never ({some_of([column.names[place] for place in np.unique(new)])})."
                )
        return lines

    @property
    def category_sizes(self) -> list[int]:
        """For each number at the end of the input that stands for a category."""
        sizes = [len(own.categories) + 1 for own in self.inputs if own.kind == CATEGORIES]
        return [] if self.one_hot else sizes

    def width_of(self, own: Feature) -> int:
        """How many numbers of the model's input the column becomes."""
        if own.kind == CATEGORIES:
            return len(own.categories) + 1 if self.one_hot else 1
        return 1 + 2 * len(own.cycles) + own.marks_missing

    @property
    def width(self) -> int:
        return sum(map(self.width_of, self.inputs))

    @property
    def classes(self) -> list[str] | None:
        return (self.targets[0].categories or None) if len(self.targets) == 1 else None

    @property
    def num_outputs(self) -> int:
        return len(self.classes or ()) if self.task == "classification" else len(self.targets)

    def inputs_of(self, columns: Mapping[str, Column], rows: np.ndarray) -> np.ndarray:
        width = self.width
        if self.one_hot and len(rows) * width > MAX_CELLS:
            raise UserError(
                f"with a number for each category, the table would have {len(rows):,} × {width:,} "
                f"cells, and anyrank takes {MAX_CELLS:,}.\nUse model=mlp, or a model "
                "that takes category_sizes."
            )
        inputs = np.zeros((len(rows), width), np.float32)
        numbers = {f.name: columns[f.name].places_in(f.categories) + 1 for f in self.inputs}

        def fill(start: int) -> None:
            block, at = inputs[start : start + _ROWS_AT_ONCE], 0
            for own in self.inputs:
                values = columns[own.name].values[rows[start : start + _ROWS_AT_ONCE]]
                if own.kind == CATEGORIES and self.one_hot:
                    block[np.arange(len(block)), at + numbers[own.name][values]] = 1
                    at += len(own.categories) + 1
                    continue
                is_category = own.kind == CATEGORIES
                for part in [numbers[own.name][values]] if is_category else own.numbers(values):
                    block[:, at] = part
                    at += 1

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill, range(0, len(rows), _ROWS_AT_ONCE)))
        return inputs

    def targets_of(self, columns: Mapping[str, Column], rows: np.ndarray) -> np.ndarray:
        """Class numbers, or floats with a column for each target. An unknown class is -1."""
        parts = []
        for own in self.targets:
            column = columns[own.name]
            values = column.values[rows]
            is_class = own.kind == CATEGORIES
            parts.append(
                column.places_in(own.categories)[values] if is_class else own.standardised(values)
            )
        if self.task == "classification":
            return parts[0].astype(np.int64)
        return np.stack(parts, 1).astype(np.float32)
