"""Finding the first logged step at which two runs differ."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from ..storage.metric_keys import MetricKey
from .history import all_lines, near_first_difference


@dataclass(frozen=True)
class Parting:
    last_same_step: int | None
    step: int | None = None
    values: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """The metrics that differ at `step`."""


@dataclass(frozen=True)
class _Logged:
    step: int
    values: dict[str, Any]
    averaged_since: int
    """The training values are means over the steps after this one."""


def find_parting(a: Path, b: Path) -> Parting:
    start_a, start_b = near_first_difference(a, b)
    steps_b = _logged_steps(b, start_b)
    theirs, last_same_step = next(steps_b, None), None
    for ours in _logged_steps(a, start_a):
        while theirs and theirs.step < ours.step:
            theirs = next(steps_b, None)
        if theirs is None:
            break
        if theirs.step > ours.step:
            continue
        same_span = ours.averaged_since == theirs.averaged_since
        pairs = {
            name: (value, theirs.values[name])
            for name, value in ours.values.items()
            if name in theirs.values and (same_span or MetricKey.parse(name).split != "train")
        }
        if differing := {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}:
            return Parting(last_same_step, ours.step, differing)
        # Equal rates alone are no sign that the runs are the same.
        if pairs.keys() - {"lr"}:
            last_same_step = ours.step
    return Parting(last_same_step)


def _is_compared(key: MetricKey) -> bool:
    """Speeds, and whatever else a callback measures, may differ between runs that learn alike."""
    return key.is_measured or key.split == "lr"


def _logged_steps(folder: Path, start: int) -> Iterator[_Logged]:
    averaged_since = 0
    for step, lines in groupby(all_lines(folder, start=start), key=lambda line: line["step"]):
        values = {
            name: None if isinstance(value, float) and math.isnan(value) else value
            for line in lines
            for name, value in line.items()
            if _is_compared(MetricKey.parse(name))
        }
        yield _Logged(step, values, averaged_since)
        if "train/loss" in values:
            averaged_since = step
