"""Turning each step's sums, and each evaluation, into lines of metrics."""

import math
import time
from collections.abc import Callable

from ...data.batch import Batch
from ...general_util import RunError, table_lines
from ...general_util.logger import MISSING
from ..engines.base import Engine
from ..runs import Length, MetricKey, Progress
from ..tasks.task import Sums, means_of
from .evaluation import Objective, totals_of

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
        self._world, self._unsettled = engine.world, dict[int, list[Sums]]()
        self._timed_from, self._timed_samples = time.monotonic(), 0
        self._tokens_before = progress.tokens

    def trained(self, batch: Batch, sums: list[Sums], rate: float) -> None:
        step = self.progress.step = batch.step + 1
        self._unsettled[step] = sums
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
        totals = totals_of(self._world, [*self._unsettled.values()])
        for step, of_step in zip(self._unsettled, totals, strict=True):
            if not math.isfinite(loss := of_step.get("loss", 0)):
                raise Diverged(f"the loss is {loss}", step)
            if self._task.counts_tokens:
                self.progress.tokens += round(of_step.get("loss/count", 0))
            for name, value in of_step.items():
                self.progress.unlogged[name] = self.progress.unlogged.get(name, 0) + value
        self._unsettled.clear()

    def _log_training(self, rate: float) -> None:
        self.settle()
        progress, seconds = self.progress, max(time.monotonic() - self._timed_from, 1e-9)
        means, progress.unlogged = means_of(self._task, progress.unlogged), {}
        line = {f"train/{name}": value for name, value in means.items()}
        line |= {f"train/{k}/samples": n for k, n in self._counts_after(progress.step).items()}
        line |= {"lr": rate, "samples_per_s": round(self._timed_samples / seconds, 3)}
        if self._task.counts_tokens:
            speed = (progress.tokens - self._tokens_before) / seconds
            line |= {"train/tokens": progress.tokens, "tokens_per_s": round(speed, 1)}
        self.training_line, self._tokens_before = line, progress.tokens
        self._write(line)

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


def shown_value(name: str, value: float) -> str:
    return format(value, ".2%" if name.endswith("acc") else ".4g")


def result_lines(
    objective: Objective, metrics: dict[str, float], baseline: dict[str, float]
) -> list[str]:
    """All final values beside the baseline's, unless a line of progress has said everything."""
    keys = [key for key in metrics if not MetricKey.parse(key).is_count]
    columns = [["metric", *keys]]
    for heading, values in {"model": metrics, "baseline": baseline}.items():
        cells = [shown_value(key, values[key]) if key in values else MISSING for key in keys]
        columns += [[heading, *cells]] if values else []
    lines = table_lines(columns) if baseline or objective.brief(metrics) != metrics else []
    answer = "commonest class" if any(key.endswith("/acc") for key in baseline) else "mean"
    subject = "The baseline"
    if worse := objective.not_better(metrics, baseline):
        subject = f"In {', '.join(worse)}, the model does no better than the baseline, which"
    return [*lines, f"{subject} always answers the training set's {answer}."] if baseline else lines
