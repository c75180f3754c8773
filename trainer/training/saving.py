"""When to save a checkpoint, and which ones to keep."""

import itertools
import time
from collections.abc import Container, Iterator
from dataclasses import asdict
from typing import Any

from torch import Tensor

from ...general_util.errors import RunError
from ...general_util.tensors import cpu_copy
from ..engines import Engine
from ..engines.state import Entry
from ..storage.checkpoint import saved_steps
from ..storage.checkpoint_writer import remove_checkpoints, write_checkpoint
from ..storage.run_folder import CHECKPOINTS
from .hooks import Hooks
from .metrics_log import Diverged, MetricsLog
from .progress import Progress
from .run_files import RunFiles

# An epoch's checkpoint is skipped until training has had this many times the last save's time.
_WORK_PER_SAVE = 20
_MAX_HELD_PARAMETERS = 2**24


class Checkpoints:
    def __init__(
        self,
        files: RunFiles,
        engine: Engine,
        log: MetricsLog,
        hooks: Hooks,
        parameters: int,
        frozen: Container[str],
    ) -> None:
        self._folder, self._files, self._engine, self._log = files.job.folder, files, engine, log
        self._world, self._trainer = engine.world, engine.settings.trainer
        self._hooks, self._frozen = hooks, frozen
        self._can_hold = parameters <= _MAX_HELD_PARAMETERS
        self._held_best: tuple[list[Entry], dict[str, Any]] | None = None
        self._saved = _moment_of(log.progress)
        self._saved_at, self._cost_s = time.monotonic(), 0.0

    def is_overdue(self) -> bool:
        """By this rank's clock, so the ranks have to agree on it."""
        return time.monotonic() - self._saved_at > self._trainer.checkpoint_minutes * 60

    def is_due_at(self, step: int) -> bool:
        every = self._trainer.checkpoint_every
        return every is not None and step % every == 0

    def after_evaluation(self, progress: Progress) -> None:
        """Save, unless epochs are short. A skipped best waits in memory for the next save."""
        worthwhile = time.monotonic() - self._saved_at > _WORK_PER_SAVE * self._cost_s
        if self._world.broadcast(worthwhile) or (progress.is_best and not self._can_hold):
            self.save(progress)
        elif progress.is_best:
            keep = self._world.rank == 0
            entries = [(key, cpu_copy(value)) for key, value in self._entries() if keep]
            self._held_best = entries, asdict(progress)

    def save(self, progress: Progress) -> None:
        # The seed alone gives the state of step 0.
        if progress.step == 0 or _moment_of(progress) == self._saved:
            return
        started = time.monotonic()
        self._log.settle()
        if self._world.rank == 0:
            try:
                self._write(progress)
            except OSError as error:
                raise RunError(
                    f"cannot write a checkpoint in {self._folder / CHECKPOINTS}: {error}\n"
                    "The earlier ones are whole. Make room, then resume."
                ) from error
        else:
            for _ in self._entries():
                pass
        self._saved, self._held_best = _moment_of(progress), None
        self._saved_at = time.monotonic()
        self._cost_s = self._saved_at - started

    def _write(self, progress: Progress) -> None:
        self._files.sync_metrics()
        if self._held_best and self._held_best[1]["step"] == progress.best_step != progress.step:
            write_checkpoint(self._folder, *self._held_best, self._frozen)
        write_checkpoint(self._folder, self._finite(progress.step), asdict(progress), self._frozen)
        self._files.update_record(checkpoint_step=progress.step)
        old = saved_steps(self._folder)[: -self._trainer.keep_checkpoints]
        remove_checkpoints(self._folder, [step for step in old if step != progress.best_step])

    def _entries(self) -> Iterator[Entry]:
        state = self._engine.state
        return itertools.chain(
            state.export_weights(), state.export_optimizer(), self._hooks.states()
        )

    def _finite(self, step: int) -> Iterator[Entry]:
        """Weights that have just blown up must not push the sound checkpoints out."""
        for key, value in self._entries():
            is_weight = key.startswith("model/") and isinstance(value, Tensor)
            if is_weight and value.isnan().any():
                raise Diverged(f"the weight {key.removeprefix('model/')} is NaN", step)
            yield key, value


def _moment_of(progress: Progress) -> tuple[int, int]:
    """An evaluation changes a step's progress, and perhaps the callbacks' state."""
    return progress.step, progress.evaluated_step
