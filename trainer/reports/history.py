"""Reading metrics.jsonl in bounded memory, however long it is. Its lines are in order of step."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, dropwhile, takewhile
from pathlib import Path
from typing import Any, BinaryIO

from ...general_util.errors import UserError
from ..runs.metrics import MetricKey
from ..runs.run_folder import METRICS
from ..runs.stored_run import open_run

Line = dict[str, Any]

_MAX_LINE_BYTES = 2**18
_WINDOWS = 1000
_BLOCK_BYTES = 1024
_SPEED = re.compile(rb', "(?:samples|tokens)_per_s": [^,}]*')


def history_bytes(folder: Path) -> int:
    """0 if there is no file to read. Opening a pipe of that name would wait for ever."""
    path = folder / METRICS
    return os.path.getsize(path) if os.path.isfile(path) else 0


def all_lines(folder: Path, containing: bytes = b"", start: int = 0) -> Iterator[Line]:
    if size := history_bytes(folder):
        with (folder / METRICS).open("rb") as file:
            yield from _lines(file, start, size, containing)


def sampled_lines(folder: Path, budget: int) -> Iterator[Line]:
    """The lines in `budget` bytes: all if they fit, else evenly spaced stretches and both ends."""
    size = history_bytes(folder)
    if size <= budget:
        yield from all_lines(folder)
        return
    width = max(budget // _WINDOWS, 4 * _BLOCK_BYTES)
    windows = max(budget // width, 2)
    with (folder / METRICS).open("rb", buffering=_BLOCK_BYTES) as file:
        for index in range(windows):
            start = max(size - width, 0) * index // (windows - 1)
            yield from _lines(file, start, start + width)


def last_lines(folder: Path) -> list[Line]:
    if not (size := history_bytes(folder)):
        return []
    with (folder / METRICS).open("rb") as file:
        return list(_lines(file, max(size - 8 * _BLOCK_BYTES, 0), size))


def lines_at(folder: Path, steps: Iterable[int]) -> Iterator[Line]:
    """The lines of these steps, each found by bisection."""
    if not (size := history_bytes(folder)):
        return
    with (folder / METRICS).open("rb", buffering=_BLOCK_BYTES) as file:
        for step in steps:
            yield from _lines_of_step(file, size, step)


def near_first_difference(a: Path, b: Path) -> tuple[int, int]:
    """The place in each log of the last training line but one that they share, speeds aside.

    Comparing text is many times quicker than parsing it.
    """
    earlier = latest = (0, 0)
    if history_bytes(a) and history_bytes(b):
        with (a / METRICS).open("rb") as file_a, (b / METRICS).open("rb") as file_b:
            at_a = at_b = 0
            while (ours := file_a.readline(_MAX_LINE_BYTES)).endswith(b"\n"):
                theirs = file_b.readline(_MAX_LINE_BYTES)
                if _SPEED.sub(b"", ours) != _SPEED.sub(b"", theirs):
                    break
                if b'"train/loss"' in ours:
                    earlier, latest = latest, (at_a, at_b)
                at_a, at_b = at_a + len(ours), at_b + len(theirs)
    return earlier


def _lines_of_step(file: BinaryIO, size: int, step: int) -> Iterator[Line]:
    low, high = 0, size
    while high - low > _BLOCK_BYTES:
        middle = (low + high) // 2
        line = next(_lines(file, middle, min(middle + _MAX_LINE_BYTES, high)), None)
        low, high = (middle, high) if line and line["step"] < step else (low, middle)
    following = _lines(file, low, min(high + 2 * _MAX_LINE_BYTES, size))
    from_step = dropwhile(lambda line: line["step"] < step, following)
    return takewhile(lambda line: line["step"] == step, from_step)


def _lines(file: BinaryIO, start: int, end: int, containing: bytes = b"") -> Iterator[Line]:
    """The sound lines that begin in this range of bytes. Torn and overlong ones are left out."""
    position = file.seek(max(start - 1, 0))
    is_at_start = start == 0
    while position < end:
        limit = _MAX_LINE_BYTES if is_at_start else min(_MAX_LINE_BYTES, end - position)
        if not (text := file.readline(limit)):
            return
        position += len(text)
        is_wanted, is_at_start = is_at_start and containing in text, text.endswith(b"\n")
        if not is_wanted or b'"step"' not in text:
            continue
        try:
            line = json.loads(text.decode())
        except (ValueError, RecursionError):
            continue
        if isinstance(line, dict) and type(line.get("step")) in (int, float):
            yield line


# Turning the lines of metrics.jsonl into curves.


Curve = list[tuple[float, float]]

# Leaves out NaN and infinity, and keeps sums and axis ranges from overflowing.
_LIMIT = 1e150
RUN_BUDGET_BYTES = 8 * 2**20
_MAX_EVALUATIONS = 100
_MAX_CURVES = 200


def read_curves(folder: Path) -> dict[str, Curve]:
    """A run's curves, from about RUN_BUDGET_BYTES of its metrics.jsonl at most."""
    if history_bytes(folder) <= RUN_BUDGET_BYTES:
        return curves_of(sampled_lines(folder, RUN_BUDGET_BYTES))
    # Evaluations are few, and most would fall between the stretches that are sampled.
    evaluations = lines_at(folder, _evaluation_steps(folder))
    return curves_of(chain(evaluations, sampled_lines(folder, RUN_BUDGET_BYTES * 3 // 4)))


def _evaluation_steps(folder: Path) -> list[int]:
    with suppress(UserError, KeyError, AttributeError, TypeError, ValueError):
        run = open_run(folder)
        every = run.config["trainer"].get("eval_every") or run.stored.steps_per_epoch
        steps = range(every, run.stored.step + 1, every)
        best = [run.stored.best_step] if run.stored.best_step else []
        return [*steps[:: len(steps) // _MAX_EVALUATIONS + 1], *best]
    return []


def curves_of(history: Iterable[Line]) -> dict[str, Curve]:
    """Each metric's finite (step, value) points, in order. Of a repeated step, the last."""
    points: dict[str, dict[float, float]] = defaultdict(dict)
    for line in history:
        step = line.get("step")
        if not isinstance(step, int | float) or not -_LIMIT < step < _LIMIT:
            continue
        for name, value in line.items():
            if isinstance(value, (float, int)) and -_LIMIT < value < _LIMIT:
                points[name][step] = value
    # A callback may log any number of names. The built-in ones come first.
    keys = {name: MetricKey.parse(name) for name in points if name not in ("step", "epoch")}
    names = [name for name, key in keys.items() if not key.is_count]
    names.sort(key=lambda name: name != "lr" and not keys[name].is_measured)
    return {name: sorted(points[name].items()) for name in names[:_MAX_CURVES]}


def thinned(curve: Curve, limit: int) -> Curve:
    """At most `limit` points: both ends as they are, and means of neighbours between them."""
    if len(curve) <= limit:
        return curve
    inner, buckets = curve[1:-1], limit - 2
    means = []
    for index in range(buckets):
        bucket = inner[index * len(inner) // buckets : (index + 1) * len(inner) // buckets]
        steps, values = zip(*bucket, strict=True)
        means.append((round(sum(steps) / len(steps)), sum(values) / len(values)))
    return [curve[0], *means, curve[-1]]
