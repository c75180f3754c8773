"""What a person sees of a run: a bar on a terminal, and plain lines everywhere."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ...general_util.logger import FILE_ONLY, get_child_logger
from ..attempts.progress import Length
from ..reports.text import speed
from ..storage.metric_keys import MetricKey
from ..training.hooks import Callback, LiveRun
from ..training.metrics_log import MetricsLog

log = get_child_logger("train")


def format_metrics(metrics: Mapping[str, float]) -> str:
    def shown(name: str, value: float) -> str:
        if name in ("samples_per_s", "tokens_per_s"):
            return f"{speed(value)} {name.removesuffix('_per_s')}/s"
        return f"{name} {value:.2%}" if name.endswith("acc") else f"{name} {value:.4g}"

    return "  ".join(
        shown(*item) for item in metrics.items() if not MetricKey.parse(item[0]).is_count
    )


class Display(Callback):
    def __init__(self, length: Length, metrics_log: MetricsLog, cleanup: ExitStack) -> None:
        self._length, self._metrics_log, self._cleanup = length, metrics_log, cleanup
        self._bar: Any = None

    def on_start(self, run: LiveRun) -> None:
        if run.rank == 0 and sys.stdout.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                desc=f"epoch {self._length.epoch_of(run.step + 1)}",
                total=self._length.pause_at or self._length.total_steps,
                initial=run.step,
                file=sys.stdout,
                leave=False,
                dynamic_ncols=True,
                bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}",
            )
            self._cleanup.callback(self._bar.close)

    def after_step(self, run: LiveRun) -> None:
        if line := self._metrics_log.training_line:
            log.info(self._describe(run, line), extra=FILE_ONLY if self._bar else None)
        if self._bar and line:
            brief = {name.removeprefix("train/"): line[name] for name in line if name != "lr"}
            self._bar.set_description_str(f"epoch {run.epoch}", refresh=False)
            self._bar.set_postfix_str(format_metrics(brief), refresh=False)
        if self._bar:
            self._bar.update()

    def after_evaluation(self, run: LiveRun, metrics: dict[str, float]) -> None:
        if metrics:
            log.info(self._describe(run, metrics))
        elif self._bar and (line := self._metrics_log.training_line):
            # With nothing held out, only this outlasts the bar.
            self._bar.write(self._describe(run, line))

    def _describe(self, run: LiveRun, metrics: Mapping[str, float]) -> str:
        place = f"epoch {run.epoch}  step {run.step}/{self._length.total_steps}"
        return f"{place}  {format_metrics(metrics)}"
