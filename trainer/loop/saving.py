"""When to save a checkpoint, and which ones to keep."""

import itertools
import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...general_util.errors import RunError
from ...general_util.logger import get_child_logger
from ...general_util.tensors import cpu_copy, dense_parts, is_sparse
from ..engines.base import Engine
from ..engines.state import Entry
from ..runs.checkpoint import saved_steps
from ..runs.checkpoint_writer import BackgroundWrite, Draft, free_memory, remove_checkpoints
from ..runs.progress import Length, Progress
from ..runs.run_folder import CHECKPOINTS
from ..runs.weights import decode, encode
from .metrics_log import Diverged, MetricsLog
from .run_files import RunFiles

log = get_child_logger("checkpoints")
# An epoch's checkpoint is skipped until training has had this many times the last save's time.
_WORK_PER_SAVE = 20
_MAX_HELD_PARAMETERS = 2**24
# A smaller model's checkpoint takes a moment, so rank 0 writes it alone and at once.
_MIN_LARGE_PARAMETERS = 2**22


class Checkpoints:
    """A write may still be under way when `save` returns. Leaving the `with` block waits for it."""

    def __init__(
        self,
        files: RunFiles,
        engine: Engine,
        log: MetricsLog,
        length: Length,
        parameters: int,
        frozen: Container[str],
    ) -> None:
        self._folder, self._files, self._engine, self._log = files.job.folder, files, engine, log
        self._world, self._trainer = engine.world, engine.settings.trainer
        self._length, self._frozen = length, frozen
        self._can_hold = parameters <= _MAX_HELD_PARAMETERS
        self._is_large = parameters >= _MIN_LARGE_PARAMETERS
        self._held_best: tuple[list[Entry], dict[str, Any]] | None = None
        self._saved = _version_of(log.progress)
        self._saved_at, self._cost_s = time.monotonic(), 0.0
        self._pending: BackgroundWrite | None = None
        # The writing threads need a group of their own, since training goes on using the others.
        has_threads = self._is_large and self._world.size > 1
        self._group: Any = dist.new_group(backend="gloo") if has_threads else self._world.control

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, failure: BaseException | None, _traceback: object) -> None:
        try:
            self._finish_pending()
        except Exception as error:
            if not failure:
                raise
            log.warning(str(error))

    def is_overdue(self) -> bool:
        """By this rank's clock, so the ranks have to agree on it."""
        return time.monotonic() - self._saved_at > self._trainer.checkpoint_minutes * 60

    def is_due_at(self, step: int) -> bool:
        """Asked before each step, so a write that has failed meanwhile is raised here."""
        if self._pending and not self._pending.is_alive():
            self._finish_pending()
        every = self._trainer.checkpoint_every
        return every is not None and step % every == 0

    def after_evaluation(self, progress: Progress) -> None:
        """Save, unless epochs are short. A skipped best waits in memory for the next save."""
        worthwhile = time.monotonic() - self._saved_at > _WORK_PER_SAVE * self._cost_s
        worthwhile &= not (self._pending and self._pending.is_alive())
        if self._world.broadcast(worthwhile) or (progress.is_best and not self._can_hold):
            self.save(progress)
        elif progress.is_best:
            self._held_best = list(self._entries([0])), asdict(progress)

    def save(self, progress: Progress) -> None:
        # The seed alone gives the state of step 0.
        if progress.step == 0 or _version_of(progress) == self._saved:
            return
        self._finish_pending()
        started = time.monotonic()
        self._log.settle()
        self._engine.forward_state.compare_copies()
        draft = self._on_all(partial(self._begin, progress), first_only=True)[0]
        self._saved, self._held_best = _version_of(progress), None
        entries = _finite(self._entries(self._writers), progress.step)
        snapshot = deque[Entry]()
        goes_on = not self._length.is_over(progress)
        if self._is_large and goes_on and self._copy_to_memory(entries, snapshot):
            self._saved_at = time.monotonic()
            self._pending = BackgroundWrite(partial(self._write, draft, _drain(snapshot), started))
        else:
            self._write(draft, itertools.chain(_drain(snapshot), entries), started)

    def _finish_pending(self) -> None:
        if pending := self._pending:
            self._pending = None
            pending.finish()

    def _copy_to_memory(self, entries: Iterator[Entry], snapshot: deque[Entry]) -> bool:
        """Whether all fit. The snapshots on a node may take half of its free memory."""
        hosts = self._world.hosts
        neighbours = sum(hosts[rank] == hosts[self._world.rank] for rank in self._writers)
        room = free_memory() // (2 * max(neighbours, 1))
        for key, value in entries:
            snapshot.append((key, value))
            room -= value.nbytes if isinstance(value, Tensor) and not is_sparse(value) else 0
            if room < 0:
                return False
        return True

    def _begin(self, progress: Progress) -> Draft:
        self._files.sync_metrics()
        if self._held_best and self._held_best[1]["step"] == progress.best_step != progress.step:
            entries, best_progress = self._held_best
            with closing(Draft.begin(self._folder, best_progress)) as best:
                best.commit([best.write(entries, self._frozen)])
        return Draft.begin(self._folder, asdict(progress))

    def _write(self, draft: Draft, entries: Iterator[Entry], started: float) -> None:
        def write_share() -> dict[str, Any]:
            try:
                return draft.write(entries, self._frozen, self._world.rank)
            except OSError:
                deque(entries, maxlen=0)  # The other ranks still need this one's slices.
                raise

        try:
            parts = self._on_all(write_share)
            self._on_all(partial(self._commit, draft, parts), first_only=True)
        finally:
            if self._world.rank == 0:
                draft.close()
        self._saved_at = time.monotonic()
        self._cost_s = self._saved_at - started

    def _commit(self, draft: Draft, parts: list[dict[str, Any]]) -> None:
        draft.commit(parts, choices=self._files.choices)
        self._files.update_record(checkpoint_step=draft.progress["step"])
        old = saved_steps(self._folder)[: -self._trainer.keep_checkpoints]
        # A fork's steps can be rebuilt only from the one that it started at.
        parent = self._files.earlier.stored.parent if self._files.earlier else None
        kept = {draft.progress["best_step"], parent["step"] if parent else None}
        remove_checkpoints(self._folder, set(old) - kept)

    def _on_all(self, action: Callable[[], Any], first_only: bool = False) -> list[Any]:
        """Each rank's result. If the disk fails one rank, they all fail."""
        try:
            outcome = None if first_only and self._world.rank else action()
        except OSError as error:
            outcome = error
        outcomes = [outcome] * self._world.size
        if self._world.size > 1:
            dist.all_gather_object(outcomes, outcome, self._group)
        for failure in outcomes:
            if isinstance(failure, OSError):
                raise RunError(
                    f"cannot write a checkpoint in {self._folder / CHECKPOINTS}: {failure}\n"
                    "The earlier ones are whole. Make room, then resume."
                ) from failure
        return outcomes

    @cached_property
    def _writers(self) -> list[int]:
        """The ranks that find a file which rank 0 has just made, and so share its disk."""
        world = self._world
        if not self._is_large or world.size == 1:
            return [0]
        probe = self._folder / CHECKPOINTS / world.broadcast(f".probe-{uuid.uuid4().hex}")
        self._on_all(probe.touch, first_only=True)
        shares = world.gather(os.access(probe, os.W_OK))
        if world.rank == 0:
            with suppress(OSError):
                probe.unlink()
        return [rank for rank in range(world.size) if shares[rank] or rank == 0]

    def _entries(self, writers: list[int]) -> Iterator[Entry]:
        yield from self._engine.state.export_share(writers)
        for key, state in self._engine.saved.entries():
            if self._world.rank == 0:
                # A copy, which deepcopy could not make of a tensor that has a gradient function.
                yield key, decode(encode(state, key, cpu_copy), lambda tensor: tensor)


def _drain(snapshot: deque[Entry]) -> Iterator[Entry]:
    while snapshot:
        yield snapshot.popleft()


def _finite(entries: Iterator[Entry], step: int) -> Iterator[Entry]:
    """Weights that have just blown up must not push the sound checkpoints out."""
    for key, value in entries:
        is_weight = key.startswith("model/") and isinstance(value, Tensor)
        if is_weight and dense_parts(value)[-1].isnan().any():
            raise Diverged(f"the weight {key.removeprefix('model/')} is NaN", step)
        yield key, value


def _version_of(progress: Progress) -> tuple[int, int]:
    """An evaluation changes a step's progress, and perhaps the callbacks' state."""
    return progress.step, progress.evaluated_step
