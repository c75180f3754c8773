"""The callbacks that show a run: its progress, its curves, and its profile."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from ...general_util.logger import FILE_ONLY, get_child_logger
from ...general_util.terminal import speed
from ..reports.history import read_curves
from ..runs.metrics import MetricKey
from ..runs.progress import Length
from .callbacks import Callback, LiveRun
from .metrics_log import MetricsLog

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
    """A bar on a terminal, and plain lines everywhere."""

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


class Plots(Callback):
    def on_end(self, run: LiveRun) -> None:
        try:
            from ..reports.plots import plot_curves  # matplotlib is slow to import.

            plot_curves(read_curves(run.folder), run.folder / "curves.png")
        except Exception as error:  # The run's results do not depend on the picture.
            log.warning(f"cannot draw curves.png: {error}")


class Profiler(Callback):
    def __init__(self, total_steps: int, cleanup: ExitStack) -> None:
        self._total_steps, self._cleanup = total_steps, cleanup

    def on_start(self, run: LiveRun) -> None:
        path, warmup = run.folder / "trace.json", min(2, (self._total_steps - run.step) // 2)
        self._cleanup.callback(log.info, f"The trace is {path}; open it in Perfetto.")
        self._profiler = torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=warmup, active=5, repeat=1),
            on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
            record_shapes=True,
        )
        self._cleanup.enter_context(self._profiler)

    def after_step(self, run: LiveRun) -> None:
        self._profiler.step()
