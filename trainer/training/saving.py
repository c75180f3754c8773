"""When to save a checkpoint, and which ones to keep."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from torch import Tensor

from ...general_util.errors import RunError
from ..engines import Engine
from ..engines.state import Entry
from ..storage.checkpoint import (
    remove_checkpoint,
    saved_steps,
    update_progress,
    write_checkpoint,
)
from ..storage.run_folder import CHECKPOINTS
from .metrics_log import MetricsLog
from .progress import Progress
from .run_files import RunFiles

# An epoch's checkpoint is skipped until training has had this many times the last save's time.
_WORK_PER_SAVE = 20
_MAX_HELD_PARAMETERS = 2**24


class Checkpoints:
    def __init__(self, files: RunFiles, engine: Engine, log: MetricsLog, parameters: int) -> None:
        self._folder, self._files, self._engine, self._log = files.job.folder, files, engine, log
        self._world, self._trainer = engine.world, engine.settings.trainer
        self._can_hold = parameters <= _MAX_HELD_PARAMETERS
        self._held_best: tuple[list[Entry], dict[str, Any]] | None = None
        self._saved_step = log.progress.step
        self._saved_at, self._cost_s = time.monotonic(), 0.0

    def is_overdue(self) -> bool:
        """By this rank's clock, so the ranks have to agree on it."""
        return time.monotonic() - self._saved_at > self._trainer.checkpoint_minutes * 60

    def is_due_at(self, step: int) -> bool:
        every = self._trainer.checkpoint_every
        return every is not None and step % every == 0 and step != self._saved_step

    def after_evaluation(self, progress: Progress) -> None:
        """Save, unless epochs are short. A skipped best waits in memory for the next save."""
        worthwhile = time.monotonic() - self._saved_at > _WORK_PER_SAVE * self._cost_s
        if self._world.broadcast(worthwhile) or (progress.is_best and not self._can_hold):
            self.save(progress)
        elif progress.is_best:
            keep = self._world.rank == 0
            entries = [(key, _copied(value)) for key, value in self._entries() if keep]
            self._held_best = entries, asdict(progress)

    def save(self, progress: Progress) -> None:
        if progress.step == 0:
            return  # The seed alone gives this state.
        started = time.monotonic()
        self._log.settle()
        is_new = progress.step != self._saved_step
        if self._world.rank == 0:
            try:
                self._write(progress, is_new)
            except OSError as error:
                raise RunError(
                    f"cannot write a checkpoint in {self._folder / CHECKPOINTS}: {error}\n"
                    "The earlier ones are whole. Make room, then resume."
                ) from error
        elif is_new:
            for _ in self._entries():
                pass
        self._saved_step, self._held_best = progress.step, None
        self._saved_at = time.monotonic()
        self._cost_s = self._saved_at - started

    def _write(self, progress: Progress, is_new: bool) -> None:
        self._files.sync_metrics()
        if self._held_best and self._held_best[1]["step"] == progress.best_step != progress.step:
            write_checkpoint(self._folder, *self._held_best)
        if is_new:
            write_checkpoint(self._folder, self._finite(progress.step), asdict(progress))
        else:
            update_progress(self._folder, asdict(progress))
        self._files.update_record(checkpoint_step=progress.step)
        for step in saved_steps(self._folder)[: -self._trainer.keep_checkpoints]:
            if step != progress.best_step:
                remove_checkpoint(self._folder, step)

    def _entries(self) -> Iterator[Entry]:
        return itertools.chain(
            self._engine.state.export_weights(), self._engine.state.export_optimizer()
        )

    def _finite(self, step: int) -> Iterator[Entry]:
        """Weights that have just blown up must not push the sound checkpoints out."""
        for key, value in self._entries():
            is_weight = key.startswith("model/") and isinstance(value, Tensor)
            if is_weight and value.isnan().any():
                raise RunError(
                    f"the weights stopped being finite at step {step}.\n"
                    "Lower optimizer.lr, or set trainer.clip_grad_norm."
                )
            yield key, value


def _copied(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
