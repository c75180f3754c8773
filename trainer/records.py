"""Turning each step's sums into metrics.jsonl, run.json, the display and the user's logger."""

import json
import math
import os
import time
from typing import Any

from ..data.feed import Batch
from ..general_util.errors import RunError
from ..general_util.world import World
from .display import Display
from .progress import Length, Objective, Progress
from .run_folder import METRICS
from .run_record import RunRecord
from .tally import Tally
from .tasks import Sums

_MAX_UNSETTLED_STEPS = 250
_RECORD_INTERVAL_S = 5.0


class Records:
    """Every rank keeps the same `progress`; only rank 0 has a record, and writes."""

    def __init__(
        self,
        world: World,
        progress: Progress,
        length: Length,
        objective: Objective,
        log_every: int,
        record: RunRecord | None,
        logger: Any,
    ) -> None:
        self.progress, self._length, self._objective = progress, length, objective
        self._log_every, self._record, self._logger = log_every, record, logger
        self._tally = Tally(world)
        self._unsettled: dict[int, int] = {}
        self._display = Display(length, progress.step, speaks=record is not None)
        self._file = None
        if record:
            self._file = (record.folder / METRICS).open("a+b", buffering=0)
            self._rewind(self._file)
        self._opened_at = self._recorded_at = self._timed_from = time.monotonic()
        self._timed_samples = 0

    def _rewind(self, file: Any) -> None:
        """Drop the lines after the checkpoint, which training is about to write again."""
        size = self.progress.metrics_bytes
        if os.fstat(file.fileno()).st_size < size:
            file.seek(0)
            size = self.progress.metrics_bytes = file.read().rfind(b"\n") + 1
        file.truncate(size)

    def trained(self, batch: Batch, sums: list[Sums], rate: float) -> None:
        step = self.progress.step = batch.step + 1
        for of_part in sums:
            self._tally.add(step, of_part)
        self._unsettled[step] = batch.size
        self._timed_samples += batch.size
        self._display.stepped()
        if step % self._log_every == 0 or self._length.evaluates_after(step):
            self._log_training(rate)
        elif len(self._unsettled) >= _MAX_UNSETTLED_STEPS:
            self.settle()

    def settle(self) -> None:
        """Fetch the waiting sums from all ranks. Added a step at a time, they resume exactly."""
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
        self._write({**line, "lr": rate, "samples_per_s": round(speed, 1)})

    def evaluated(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if name.endswith("/loss") and not math.isfinite(value):
                raise _diverged(name, value, self.progress.step)
        self.progress.evaluated_step, self.progress.metrics = self.progress.step, metrics
        self._objective.judge(self.progress)
        self._write(metrics)

    def _write(self, metrics: dict[str, float]) -> None:
        step = self.progress.step
        if self._file:
            line = {"step": step, "epoch": self._length.epoch_of(step), **_as_json(metrics)}
            encoded = json.dumps(line).encode() + b"\n"
            try:
                if self._file.write(encoded) != len(encoded):
                    raise OSError("No space left on device")
            except OSError as error:
                raise RunError(f"cannot write {self._file.name}: {error}\nMake room.") from error
            self.progress.metrics_bytes += len(encoded)
            if self._logger:
                self._logger.log(step, dict(metrics))
            if time.monotonic() - self._recorded_at > _RECORD_INTERVAL_S:
                self.update()
        self._display.show(step, metrics)
        self._timed_from, self._timed_samples = time.monotonic(), 0

    def sync_metrics(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def update(self, **fields: Any) -> None:
        """Bring run.json up to date."""
        if self._record:
            progress, self._recorded_at = self.progress, time.monotonic()
            attempt = self._record.content["attempts"][-1]
            attempt["seconds"] = round(self._recorded_at - self._opened_at, 3)
            self._record.update(
                step=progress.step,
                epoch=self._length.epoch_of(progress.step),
                metrics=_as_json(progress.metrics),
                best_step=progress.best_step,
                best_value=_as_json({"best": progress.best_value})["best"],
                stale_evaluations=progress.stale_evaluations,
                **fields,
            )

    def close(self) -> None:
        self._display.close()
        if self._file:
            self._file.close()
        if hasattr(self._logger, "close"):
            self._logger.close()


def _as_json(metrics: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {k: v if v is not None and math.isfinite(v) else None for k, v in metrics.items()}


def _diverged(name: str, value: float, step: int) -> RunError:
    return RunError(
        f"the {name} is {value} at step {step}: it has stopped being finite.\n"
        "Lower optimizer.lr, or set trainer.clip_grad_norm, and start in a new run_dir."
    )
