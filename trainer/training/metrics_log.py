"""Turning each step's sums, and each evaluation, into lines of metrics."""

import math
import time
from collections.abc import Callable

from ...data.batch import Batch
from ...general_util.distributed.world import World
from ...general_util.errors import RunError
from ..tasks.supervised import Sums
from .progress import Length, Objective, Progress
from .tally import Tally

_MAX_UNSETTLED_STEPS = 250


class MetricsLog:
    """Every rank has one, and they all keep the same `progress`."""

    def __init__(
        self,
        world: World,
        progress: Progress,
        length: Length,
        objective: Objective,
        log_every: int,
        write_line: Callable[[dict[str, float]], None],
    ) -> None:
        self.progress, self._length, self._objective = progress, length, objective
        self._log_every, self._write_line = log_every, write_line
        self.training_line: dict[str, float] | None = None
        """The line that the latest step wrote, if it wrote one."""
        self._tally = Tally(world)
        self._unsettled: dict[int, int] = {}
        self._timed_from, self._timed_samples = time.monotonic(), 0

    def trained(self, batch: Batch, sums: list[Sums], rate: float) -> None:
        step = self.progress.step = batch.step + 1
        for of_part in sums:
            self._tally.add(step, of_part)
        self._unsettled[step] = batch.size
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
        for step, count in self._unsettled.items():
            if not math.isfinite(totals[step]["loss"]):
                raise _diverged("loss", totals[step]["loss"], step)
            for name, value in (*totals[step].items(), ("count", count)):
                unlogged[name] = unlogged.get(name, 0) + value
        self._unsettled.clear()

    def _log_training(self, rate: float) -> None:
        self.settle()
        count = self.progress.unlogged.pop("count")
        line = {f"train/{name}": total / count for name, total in self.progress.unlogged.items()}
        speed = self._timed_samples / max(time.monotonic() - self._timed_from, 1e-9)
        self.progress.unlogged = {}
        self.training_line = {**line, "lr": rate, "samples_per_s": round(speed, 1)}
        self._write(self.training_line)

    def evaluated(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if name.endswith("/loss") and not math.isfinite(value):
                raise _diverged(name, value, self.progress.step)
        self.progress.evaluated_step, self.progress.metrics = self.progress.step, metrics
        self._objective.judge(self.progress)
        self._write(metrics)

    def _write(self, metrics: dict[str, float]) -> None:
        self._write_line(metrics)
        self._timed_from, self._timed_samples = time.monotonic(), 0


def _diverged(name: str, value: float, step: int) -> RunError:
    return RunError(
        f"the {name} is {value} at step {step}: it has stopped being finite.\n"
        "Lower optimizer.lr, or set trainer.clip_grad_norm, and start in a new run_dir."
    )
