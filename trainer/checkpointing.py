"""When to save, what to keep, and which checkpoint to resume from."""

import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from ..general_util.errors import RunError, UserError
from ..general_util.logger import get_child_logger
from ..general_util.world import World
from .checkpoint import (
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_path,
    open_checkpoint,
    remove_checkpoint,
    saved_steps,
    update_progress,
    write_checkpoint,
)
from .engines import Engine
from .engines.base import Entry
from .progress import Progress
from .records import Records
from .run_folder import CHECKPOINTS

log = get_child_logger("checkpoints")
# An epoch's checkpoint is skipped until training has had this many times the last save's time.
_WORK_PER_SAVE = 20
_MAX_HELD_PARAMETERS = 2**24


class Checkpoints:
    def __init__(self, folder: Path, engine: Engine, records: Records, parameters: int) -> None:
        self._folder, self._engine, self._records = folder, engine, records
        self._world, self._trainer = engine.world, engine.settings.trainer
        self._can_hold = parameters <= _MAX_HELD_PARAMETERS
        self._held_best: tuple[list[Entry], dict[str, Any]] | None = None
        self._saved_step = records.progress.step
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
        self._records.settle()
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
        self._records.sync_metrics()
        if self._held_best and self._held_best[1]["step"] == progress.best_step != progress.step:
            write_checkpoint(self._folder, *self._held_best)
        if is_new:
            write_checkpoint(self._folder, self._finite(progress.step), asdict(progress))
        else:
            update_progress(self._folder, asdict(progress))
        self._records.update(checkpoint_step=progress.step)
        for step in saved_steps(self._folder)[: -self._trainer.keep_checkpoints]:
            if step != progress.best_step:
                remove_checkpoint(self._folder, step)

    def _entries(self) -> Iterator[Entry]:
        return itertools.chain(self._engine.export_weights(), self._engine.export_optimizer())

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


def newest_usable(folder: Path, expected_step: int | None) -> Checkpoint | None:
    """None only for a run that never saved one. Changes nothing in the folder."""
    problems = []
    for step in reversed(saved_steps(folder)):
        try:
            checkpoint = open_checkpoint(checkpoint_path(folder, step))
        except DamagedCheckpoint as error:
            problems.append(str(error))
            continue
        if expected_step and step < expected_step and not problems:
            problems.append(f"the checkpoint of step {expected_step} is missing.")
        for problem in problems:
            log.warning(f"{problem} Using the one of step {step}.")
        return checkpoint
    if problems or expected_step:
        raise UserError(
            f"{folder} has no usable checkpoint: {' '.join(problems) or 'they are missing.'}\n"
            "Restore one from a backup, or start again in another run_dir."
        )
    return None


def set_aside_later(folder: Path, step: int) -> None:
    """Whatever lies beyond the checkpoint being resumed is damaged, and in the way."""
    for later in saved_steps(folder):
        if later > step:
            path = checkpoint_path(folder, later)
            path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))


def from_rank_0(world: World, parts: Iterable[dict[str, Any]]) -> Iterator[Entry]:
    """Rank 0 reads for all, so the other nodes need not share its disk."""
    remaining = iter(parts)
    while (part := world.broadcast(next(remaining, None))) is not None:
        yield from part.items()
