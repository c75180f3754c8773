"""Reading metrics.jsonl in bounded memory, however long it is. Its lines are in order of step."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from ..runs import MetricKey
from ..runs.run_folder import METRICS

Line = dict[str, Any]
Curve = list[tuple[float, float]]

RUN_BUDGET_BYTES = 8 * 2**20
_RARE_LINES, _MAX_CURVES = 1000, 200
_TAIL_BYTES, _MAX_LINE_BYTES = 8192, 2**18
_MAX_VALUE = 1e150  # Leaves out NaN and infinity, and keeps sums and axis ranges from overflowing.
SPEEDS = ("samples_per_s", "tokens_per_s")


def history_bytes(folder: Path) -> int:
    """0 if there is no file to read. Opening a pipe of that name would wait for ever."""
    return os.path.getsize(folder / METRICS) if os.path.isfile(folder / METRICS) else 0


def all_lines(folder: Path, start: int = 0, containing: bytes = b'"step"') -> Iterator[Line]:
    """The sound lines from this byte on. A piece of a torn or overlong one is no JSON."""
    if not history_bytes(folder):
        return
    with (folder / METRICS).open("rb") as file:
        file.seek(max(start, 0))
        while text := file.readline(_MAX_LINE_BYTES):
            with suppress(ValueError, RecursionError):
                line = json.loads(text.decode()) if containing in text else None
                if isinstance(line, dict) and type(line.get("step")) in (int, float):
                    yield line


def last_lines(folder: Path) -> Iterator[Line]:
    return all_lines(folder, history_bytes(folder) - _TAIL_BYTES)


def read_curves(folder: Path) -> dict[str, Curve]:
    """A run's curves. A long log is sampled, but for its end and its rarer kinds of line."""
    every, seen = history_bytes(folder) // RUN_BUDGET_BYTES + 1, Counter[int]()

    def is_kept(line: Line) -> bool:
        seen[kind := hash(tuple(line))] += 1
        return seen[kind] <= _RARE_LINES or seen[kind] % every == 0

    return curves_of(chain(filter(is_kept, all_lines(folder)), last_lines(folder)))


def curves_of(history: Iterable[Line]) -> dict[str, Curve]:
    """Each metric's finite (step, value) points, in order. Of a repeated step, the last."""
    points: dict[str, dict[float, float]] = defaultdict(dict)
    for line in history:
        for name, value in line.items():
            if isinstance(value, (float, int)) and abs(value) < _MAX_VALUE:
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
