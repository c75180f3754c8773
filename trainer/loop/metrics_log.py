"""Turning each step's sums, and each evaluation, into lines of metrics."""

import math
import time
from collections.abc import Callable

from ...data.batch import Batch
from ...general_util.errors import RunError
from ...general_util.logger import MISSING, table_lines
from ..engines.base import Engine
from ..runs.metrics import MetricKey
from ..runs.progress import Length, Progress
from ..tasks.task import Sums, means_of
from .evaluation import Objective, Tally

_MAX_UNSETTLED_STEPS = 250


class Diverged(RunError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(f"{what} at step {step}: it has stopped being finite.")
        self.step = step


class MetricsLog:
    """Every rank has one, and they all keep the same `progress`."""

    def __init__(
        self,
        engine: Engine,
        progress: Progress,
        length: Length,
        objective: Objective,
        write_line: Callable[[dict[str, float]], None],
        counts_after: Callable[[int], dict[str, int]],
    ) -> None:
        self.progress, self._length, self.objective = progress, length, objective
        self._task, self._log_every = engine.task, engine.settings.trainer.log_every
        self._write_line, self._counts_after = write_line, counts_after
        self.training_line: dict[str, float] | None = None
        """The line that the latest step wrote, if it wrote one."""
        self._tally = Tally(engine.world)
        self._unsettled: list[int] = []
        self._timed_from, self._timed_samples = time.monotonic(), 0
        self._tokens_before = progress.tokens

    def trained(self, batch: Batch, sums: list[Sums], rate: float) -> None:
        step = self.progress.step = batch.step + 1
        for of_part in sums:
            self._tally.add(step, of_part)
        self._unsettled.append(step)
        self._timed_samples += batch.size
        self.training_line = None
        if step % self._log_every == 0 or self._length.evaluates_after(step):
            self._log_training(rate)
        elif len(self._unsettled) >= _MAX_UNSETTLED_STEPS:
            self.settle()

    def settle(self) -> None:
        """Fetch the waiting sums from all ranks. Adding them by step keeps resuming exact."""
        if not self._unsettled:
            return
        totals, unlogged = self._tally.collect(), self.progress.unlogged
        for step in self._unsettled:
            of_step = totals.get(step, {})
            if not math.isfinite(loss := of_step.get("loss", 0)):
                raise Diverged(f"the loss is {loss}", step)
            if self._task.counts_tokens:
                self.progress.tokens += round(of_step.get("loss/count", 0))
            for name, value in of_step.items():
                unlogged[name] = unlogged.get(name, 0) + value
        self._unsettled.clear()

    def _log_training(self, rate: float) -> None:
        self.settle()
        means = means_of(self._task, self.progress.unlogged)
        line = {f"train/{name}": value for name, value in means.items()}
        for source, count in self._counts_after(self.progress.step).items():
            line[f"train/{source}/samples"] = count
        seconds = max(time.monotonic() - self._timed_from, 1e-9)
        speed = self._timed_samples / seconds
        self.progress.unlogged = {}
        self.training_line = {**line, "lr": rate, "samples_per_s": round(speed, 3)}
        if self._task.counts_tokens:
            tokens = self.training_line["train/tokens"] = self.progress.tokens
            self.training_line["tokens_per_s"] = round((tokens - self._tokens_before) / seconds, 1)
            self._tokens_before = tokens
        self._write(self.training_line)

    def evaluated(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if name.endswith("/loss") and not math.isfinite(value):
                raise Diverged(f"the {name} is {value}", self.progress.step)
        if self.objective.metric is None:
            self.objective.settle(metrics)
        self.progress.evaluated_step, self.progress.metrics = self.progress.step, metrics
        self.objective.judge(self.progress)
        if metrics:  # A run may have no held-out data.
            self._write(metrics)

    def _write(self, metrics: dict[str, float]) -> None:
        self._write_line(metrics)
        self._timed_from, self._timed_samples = time.monotonic(), 0


def result_lines(
    objective: Objective, metrics: dict[str, float], baseline: dict[str, float]
) -> list[str]:
    """All final values beside the baseline's, unless a line of progress has said everything."""
    keys = [key for key in metrics if not MetricKey.parse(key).is_count]
    columns = [["metric", *keys]]
    for heading, values in {"model": metrics, "baseline": baseline}.items():
        cells = [
            format(values[key], ".2%" if key.endswith("acc") else ".4g")
            if key in values
            else MISSING
            for key in keys
        ]
        columns += [[heading, *cells]] if values else []
    lines = table_lines(columns) if baseline or objective.brief(metrics) != metrics else []
    answer = "commonest class" if any(key.endswith("/acc") for key in baseline) else "mean"
    subject = "The baseline"
    if worse := objective.not_better(metrics, baseline):
        subject = f"In {', '.join(worse)}, the model does no better than the baseline, which"
    return [*lines, f"{subject} always answers the training set's {answer}."] if baseline else lines
