"""Reading metrics.jsonl in bounded memory, however long it is. Its lines are in order of step."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from ...general_util.errors import UserError
from ..runs.metrics import MetricKey
from ..runs.run_folder import METRICS
from ..runs.stored_run import open_run

Line = dict[str, Any]
Curve = list[tuple[float, float]]

RUN_BUDGET_BYTES = 8 * 2**20
_STRETCHES, _STRETCH_BYTES = 1000, 6 * 2**10  # They leave a quarter of the budget to evaluations.
_MAX_EVALUATIONS = 100
_MAX_CURVES = 200
_MAX_LINE_BYTES = 2**18
_BLOCK_BYTES = 1024
# Leaves out NaN and infinity, and keeps sums and axis ranges from overflowing.
_MAX_VALUE = 1e150
SPEEDS = ("samples_per_s", "tokens_per_s")


def history_bytes(folder: Path) -> int:
    """0 if there is no file to read. Opening a pipe of that name would wait for ever."""
    path = folder / METRICS
    return os.path.getsize(path) if os.path.isfile(path) else 0


def all_lines(
    folder: Path, start: int = 0, end: int = 2**63, containing: bytes = b""
) -> Iterator[Line]:
    """The sound lines that begin in this range of bytes. Torn and overlong ones are left out."""
    if not (end := min(end, history_bytes(folder))):
        return
    with (folder / METRICS).open("rb", buffering=_BLOCK_BYTES) as file:
        position, is_at_start = file.seek(max(start - 1, 0)), start <= 0
        while position < end:
            limit = _MAX_LINE_BYTES if is_at_start else min(_MAX_LINE_BYTES, end - position)
            if not (text := file.readline(limit)):
                return
            position += len(text)
            is_wanted, is_at_start = is_at_start and containing in text, text.endswith(b"\n")
            try:
                line = json.loads(text.decode()) if is_wanted and b'"step"' in text else None
            except (ValueError, RecursionError):
                continue
            if isinstance(line, dict) and type(line.get("step")) in (int, float):
                yield line


def lines_at(folder: Path, steps: Iterable[int]) -> Iterator[Line]:
    """The lines of these steps, each found by bisection."""
    for step in steps:
        low, high = 0, history_bytes(folder)
        while high - low > _BLOCK_BYTES:
            middle = (low + high) // 2
            first = next(all_lines(folder, middle, min(middle + _MAX_LINE_BYTES, high)), None)
            low, high = (middle, high) if first and first["step"] < step else (low, middle)
        for line in all_lines(folder, low, high + 2 * _MAX_LINE_BYTES):
            if line["step"] > step:
                break
            if line["step"] == step:
                yield line


def read_curves(folder: Path) -> dict[str, Curve]:
    """A run's curves. Of a long log, they come from evenly spaced stretches and both ends."""
    if (size := history_bytes(folder)) <= RUN_BUDGET_BYTES:
        return curves_of(all_lines(folder))
    starts = ((size - _STRETCH_BYTES) * index // (_STRETCHES - 1) for index in range(_STRETCHES))
    stretches = [all_lines(folder, start, start + _STRETCH_BYTES) for start in starts]
    # Evaluations are few, and most would fall between the stretches.
    with suppress(UserError, KeyError, AttributeError, TypeError, ValueError):
        run = open_run(folder)
        every = run.config["trainer"].get("eval_every") or run.stored.steps_per_epoch
        steps = range(every, run.stored.step + 1, every)
        spaced = steps[:: len(steps) // _MAX_EVALUATIONS + 1]
        stretches.append(lines_at(folder, filter(None, [*spaced, run.stored.best_step])))
    return curves_of(chain(*stretches))


def curves_of(history: Iterable[Line]) -> dict[str, Curve]:
    """Each metric's finite (step, value) points, in order. Of a repeated step, the last."""
    points: dict[str, dict[float, float]] = defaultdict(dict)
    for line in history:
        for name, value in line.items() if abs(line["step"]) < _MAX_VALUE else ():
            if isinstance(value, (float, int)) and -_MAX_VALUE < value < _MAX_VALUE:
                points[name][line["step"]] = value
    # A callback may log any number of names. The built-in ones come first.
    keys = {name: MetricKey.parse(name) for name in points if name not in ("step", "epoch")}
    names = [name for name, key in keys.items() if not key.is_count]
    names.sort(key=lambda name: name != "lr" and not keys[name].is_measured)
    return {name: sorted(points[name].items()) for name in names[:_MAX_CURVES]}


def thinned(curve: Curve, limit: int) -> Curve:
    """At most `limit` points: both ends as they are, and means of neighbours between them."""
    if len(curve) <= limit:
        return curve
    edges = [1 + index * (len(curve) - 2) // (limit - 2) for index in range(limit - 1)]
    buckets = (zip(*curve[start:end], strict=True) for start, end in pairwise(edges))
    return [curve[0], *((round(fmean(steps)), fmean(ys)) for steps, ys in buckets), curve[-1]]
