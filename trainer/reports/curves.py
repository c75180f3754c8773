"""Turning the lines of metrics.jsonl into curves."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from ...general_util.errors import UserError
from ..storage.metric_keys import MetricKey
from ..storage.run_folder import open_run
from .history import Line, history_bytes, lines_at, sampled_lines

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
