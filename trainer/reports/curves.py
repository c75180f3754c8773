"""Turning the lines of metrics.jsonl into curves."""

from collections import defaultdict
from typing import Any

Curve = list[tuple[float, float]]

# Leaves out NaN and infinity, and keeps sums and axis ranges from overflowing.
_LIMIT = 1e150


def curves_of(history: list[dict[str, Any]]) -> dict[str, Curve]:
    """Each metric's finite (step, value) points, in order. Of a repeated step, the last."""
    points: dict[str, dict[float, float]] = defaultdict(dict)
    for line in history:
        step = line.get("step")
        if not isinstance(step, int | float) or not -_LIMIT < step < _LIMIT:
            continue
        for name, value in line.items():
            if isinstance(value, (float, int)) and -_LIMIT < value < _LIMIT:
                points[name][step] = value
    return {
        name: sorted(values.items())
        for name, values in points.items()
        if name not in ("step", "epoch") and not name.endswith("/count")
    }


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
