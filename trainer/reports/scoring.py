"""Which evaluation stands for a run, and by which metric it asks to be judged."""

import math
from collections.abc import Iterable
from typing import Any

from ..config.directions import mode_of
from ..storage.metric_keys import MetricKey
from ..storage.run_folder import Run
from .history import all_lines, lines_at


def goal_of(metrics: Iterable[str], wanted: str | None, mode: str | None) -> tuple[str, str] | None:
    """The metric, without its split, and the direction by which a run asks to be judged."""
    wanted = MetricKey.parse(wanted or "").name or wanted or ""
    held_out = [key.name for key in map(MetricKey.parse, metrics) if key.is_held_out]
    of_sets = (name for last in ("/acc", "/loss") for name in held_out if name.endswith(last))
    for name in (wanted, "acc", "loss", *of_sets):
        if name in held_out:
            if name == wanted and mode in ("max", "min"):
                return name, str(mode)
            return name, mode_of(name.rpartition("/")[2]) or mode_of(name) or "max"
    return None


def best_evaluation(run: Run) -> tuple[int, dict[str, Any]] | None:
    """The step with the best validation score, and its metrics. Never chosen on the test set."""
    record = run.stored
    validated = [name for name in run.metrics if MetricKey.parse(name).split == "val"]
    if not (goal := goal_of(validated, record.optimized_metric, record.optimized_mode)):
        return None
    metric, step = f"val/{goal[0]}", record.best_step
    if metric == record.optimized_metric and step is not None:
        # run.json has this much, even if metrics.jsonl has lost the line.
        values = {metric: record.best_value}
    elif (step := _best_step(run, metric, goal[1])) is not None:
        values = {}
    else:
        return None
    if step == record.step:
        return step, run.metrics
    for line in lines_at(run.path, [step]):
        values |= {name: line[name] for name in run.metrics if name in line}
    return step, values


def _best_step(run: Run, metric: str, mode: str) -> int | None:
    sign = -1 if mode == "max" else 1
    scores = (
        (sign * line[metric], line["step"])
        for line in all_lines(run.path, containing=b'"val/')
        if isinstance(line.get(metric), int | float) and math.isfinite(line[metric])
    )
    return min(scores, default=(0, None))[1]
