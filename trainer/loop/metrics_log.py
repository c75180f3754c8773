"""Turning each step's sums, and each evaluation, into lines of metrics, and showing those."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ...data.batch import Batch
from ...general_util import RunError, in_notebook, log, table_lines
from ...general_util.logger import FILE_ONLY, MISSING, speed
from ..runs import MetricKey
from ..tasks.task import Sums, means_of
from .callbacks import Callback, LiveRun
from .evaluation import Objective, totals_of
from .parts import TrainingParts

_MAX_UNSETTLED_STEPS = 250


class Diverged(RunError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(f"{what} at step {step}: it has stopped being finite.")
        self.step = step


class MetricsLog:
    """Every rank has one, and they all keep the same `progress`."""

    def __init__(self, parts: TrainingParts, write_line: Callable[[dict], None]) -> None:
        self._parts, self._progress, self._task = parts, parts.progress, parts.engine.task
        self._write_line, self._log_every = write_line, parts.engine.settings.trainer.log_every
        self.training_line: dict[str, float] | None = None
        """The line that the latest step wrote, if it wrote one."""
        self._unsettled: dict[int, list[Sums]] = {}
        self._timed_from, self._timed_samples = time.monotonic(), 0
        self._tokens_before = parts.progress.tokens

    def trained(self, batch: Batch, sums: list[Sums], rate: float) -> None:
        step = self._progress.step = batch.step + 1
        self._unsettled[step] = sums
        self._timed_samples += batch.size
        self.training_line = None
        if step % self._log_every == 0 or self._parts.length.evaluates_after(step):
            self._log_training(rate)
        elif len(self._unsettled) >= _MAX_UNSETTLED_STEPS:
            self.settle()

    def settle(self) -> None:
        """Fetch the waiting sums from all ranks. Adding them by step keeps resuming exact."""
        totals = totals_of(self._parts.engine.world, [*self._unsettled.values()])
        for step, of_step in zip(self._unsettled, totals, strict=True):
            if not math.isfinite(loss := of_step.get("loss", 0)):
                raise Diverged(f"the loss is {loss}", step)
            if self._task.counts_tokens:
                self._progress.tokens += round(of_step.get("loss/count", 0))
            for name, value in of_step.items():
                self._progress.unlogged[name] = self._progress.unlogged.get(name, 0) + value
        self._unsettled.clear()

    def _log_training(self, rate: float) -> None:
        self.settle()
        progress, seconds = self._progress, max(time.monotonic() - self._timed_from, 1e-9)
        means, progress.unlogged = means_of(self._task, progress.unlogged), {}
        counts = self._parts.feed.counts_after(progress.step)
        line = {f"train/{name}": value for name, value in means.items()}
        line |= {f"train/{source}/samples": count for source, count in counts.items()}
        line |= {"lr": rate, "samples_per_s": round(self._timed_samples / seconds, 3)}
        if self._task.counts_tokens:
            per_second = (progress.tokens - self._tokens_before) / seconds
            line |= {"train/tokens": progress.tokens, "tokens_per_s": round(per_second, 1)}
        self.training_line, self._tokens_before = line, progress.tokens
        self._write(line)

    def evaluated(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if name.endswith("/loss") and not math.isfinite(value):
                raise Diverged(f"the {name} is {value}", self._progress.step)
        if self._parts.objective.metric is None:
            self._parts.objective.settle(metrics)
        self._progress.evaluated_step, self._progress.metrics = self._progress.step, metrics
        self._parts.objective.judge(self._progress)
        if metrics:  # A run may have no held-out data.
            self._write(metrics)

    def _write(self, metrics: dict[str, float]) -> None:
        self._write_line(metrics)
        self._timed_from, self._timed_samples = time.monotonic(), 0


class _NotebookLine:
    """A file for tqdm: one output of the cell, which each write replaces."""

    encoding = "utf-8"

    def __init__(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        if text.strip():
            self._output.update({"text/plain": text.strip()}, raw=True)


class Display(Callback):
    """A bar on a terminal or in a notebook, and plain lines elsewhere."""

    def __init__(self, parts: TrainingParts, metrics_log: MetricsLog, cleanup: ExitStack) -> None:
        self._parts, self._metrics_log = parts, metrics_log
        self._bar: Any = None
        self._latest: dict[str, float] = {}
        if parts.engine.world.rank == 0 and (in_notebook() or sys.stdout.isatty()):
            from tqdm import tqdm

            file: Any = _NotebookLine() if in_notebook() else sys.stdout
            self._bar = tqdm(
                total=parts.length.pause_at or parts.length.total_steps,
                initial=parts.progress.step,
                file=file,
                dynamic_ncols=not in_notebook(),
                bar_format="{percentage:3.0f}%|{bar:20}| {remaining} left{postfix}",
            )
            cleanup.callback(self._bar.close)

    def after_step(self, run: LiveRun) -> None:
        if line := self._metrics_log.training_line:
            self._show(run, line, in_bar=True)
        if self._bar:
            self._bar.update()

    def after_evaluation(self, run: LiveRun, metrics: dict[str, float]) -> None:
        if metrics:  # A notebook has no scrollback to spare.
            self._show(run, self._parts.objective.brief(metrics), in_bar=in_notebook())

    def _show(self, run: LiveRun, values: dict[str, float], in_bar: bool) -> None:
        place = f"epoch {run.epoch}  step {run.step}/{self._parts.length.total_steps}"
        extra = FILE_ONLY if self._bar and in_bar else None
        log.info(f"{place}  {format_metrics(values)}", extra=extra)
        if extra:
            self._latest |= {k.removeprefix("train/"): v for k, v in values.items() if k != "lr"}
            self._bar.set_postfix_str(f"epoch {run.epoch}  {format_metrics(self._latest)}", False)


def _shown(name: str, value: float) -> str:
    return format(value, ".2%" if name.endswith("acc") else ".4g")


def format_metrics(metrics: dict[str, float]) -> str:
    texts = []
    for name, value in metrics.items():
        if name in ("samples_per_s", "tokens_per_s"):
            texts.append(f"{speed(value)} {name.removesuffix('_per_s')}/s")
        elif not MetricKey.parse(name).is_count:
            texts.append(f"{name} {_shown(name, value)}")
    return "  ".join(texts)


def result_lines(
    objective: Objective, metrics: dict[str, float], baseline: dict[str, float]
) -> list[str]:
    """All final values beside the baseline's, unless a line of progress has said everything."""
    keys = [key for key in metrics if not MetricKey.parse(key).is_count]
    columns = [["metric", *keys]]
    for heading, values in {"model": metrics, "baseline": baseline}.items():
        cells = [_shown(key, values[key]) if key in values else MISSING for key in keys]
        columns += [[heading, *cells]] if values else []
    lines = table_lines(columns) if baseline or objective.brief(metrics) != metrics else []
    answer = "commonest class" if any(key.endswith("/acc") for key in baseline) else "mean"
    subject = "The baseline"
    if worse := objective.not_better(metrics, baseline):
        subject = f"In {', '.join(worse)}, the model does no better than the baseline, which"
    return [*lines, f"{subject} always answers the training set's {answer}."] if baseline else lines
