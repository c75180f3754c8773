"""Showing on the user's own code that cutting a batch changes neither the loss nor the state.

Some of a step's samples go through the task together, and then in two parts. The parts' losses,
weighed as training weighs them, must give the whole one. Nothing of these passes remains.
"""

import math
import statistics
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from ...data.batch import Batch, MicroBatch
from ...general_util import compat
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...general_util.seeding import keeping_generators
from ..tasks.language import router_weights
from ..tasks.task import BALANCING_LOSS, read_scores
from .forward_state import ForwardState
from .model.holders import is_stored_buffer
from .model.modules import replaced, switch_off_dropout
from .model.snapshot import Snapshot
from .model.still import HeldStill, Jittered
from .task_step import StepCall

log = get_child_logger("engine")
_LARGEST_PART = 10
_RELATIVE, _ABSOLUTE = 1e-4, 1e-6
# A difference must keep its sign under this many seeds, and lie this far beyond its own spread.
_SEEDS, _DEVIATIONS = 16, 2.0
_ACCEPT = "trainer.approximate=true accepts a result that depends on the cut."


def is_due(step: int, last_step: int) -> bool:
    """A fault may not show at the initial weights, or while some term's weight is still zero."""
    return step in (0, 1, 4, 16, 64, 256, 512, last_step) or step % 1000 == 0


class _Way(NamedTuple):
    """How the passes run. Some code needs autocast, or differentiates within its step."""

    holds_still: bool = True
    autocast: bool = False
    gradients: bool = False


_WAYS = (_Way(), _Way(holds_still=False), _Way(autocast=True), _Way(True, True, True))


class _Unusable(Exception):
    """The passes give no number to compare."""


class CutCheck:
    """Collective. All ranks run the same samples, and go by the last rank's numbers."""

    def __init__(self, state: ForwardState, compares: bool) -> None:
        """Without `compares`, it only finds out which state a forward pass changes."""
        self._state, self._rehearse, self._cut = state, state.rehearsal, state.cut
        self._task, self._world = state.rehearsal.inference.task, state.world
        self._compares, self._is_owed, self._has_warned = compares, True, False

    def before_step(self, batch: Batch) -> None:
        """Checks now and then, and in each attempt's first step that is cut."""
        self._is_owed |= is_due(batch.step, self._cut.last_step)
        if not self._is_owed or self._cut.micro_batches_in(batch) < 2:
            return
        first = min(self._cut.micro_batch_size, _LARGEST_PART)
        # Unequal parts show a wrong divisor even where all samples are alike.
        second = min(first, max(first - 2, 2), _LARGEST_PART - 4, batch.size - first)
        self._sizes = [first, second]
        self._is_owed, self._step = False, batch.step
        self._state.compare_copies()
        original = self._state.snapshot()
        # cuDNN would tune itself for each of these shapes.
        untuned = replaced(torch.backends.cudnn, "benchmark", False)
        with keeping_generators(), self._rehearse.prepared(), untuned:
            problem = None
            for self._way in _WAYS:
                try:
                    self._check()
                    return
                except _Unusable as error:
                    problem = problem or str(error)
                finally:
                    original.restore()
        if problem and not self._has_warned:  # A real fault will show in the step itself.
            self._has_warned = True
            log.warning(f"the loss could not be checked on parts of the batch: {problem}")

    def _check(self) -> None:
        self._neutralise()
        self._start = self._state.snapshot()
        whole, *parts = self._samples(0)
        self._state.example = parts[-1]
        collectives = compat.count_collectives()
        passed = self._pass(whole, 0)
        communicates = compat.count_collectives() != collectives
        after = self._state.snapshot()
        has_changes = self._state.note_changes(self._start, after)
        together, has_changes = self._agreed([passed], has_changes)
        self._state.has_changes |= has_changes
        if not math.isfinite(together):
            raise _Unusable("")  # The step's own loss will tell.
        if not self._compares:
            return
        if has_changes and self._state.runs_in_order:
            self._start = after  # A layer that sets itself up from its first samples has done so.
            together = self._loss([whole], 0)
        elif has_changes:
            self._compare_states(after, parts[-1], communicates)
        in_parts = self._loss(parts, 0)
        if not _are_close(together, in_parts) and self._difference_persists():
            raise UserError(
                f"the loss is no mean over samples: it is {together:.6g} for {whole.size} samples "
                f"together, and {in_parts:.6g} from parts of {parts[0].size} and {parts[1].size}. "
                "The result would depend on the micro-batches and the ranks.\n"
                f"{self._task._advice_on_cuts} The model must mask any padding. {_ACCEPT}"
            )

    def _samples(self, seed: int) -> list[MicroBatch]:
        """Those that fit in no one batch, as images of many sizes, have no whole to compare."""
        try:
            samples = self._cut.whole_and_parts(self._step, self._sizes, seed)
        except Exception:
            samples = []
        if not all(self._world.gather(bool(samples))):
            raise _Unusable("")
        return samples

    def _neutralise(self) -> None:
        """Switch off what depends on the cut by nature."""
        for holder in self._state.holders.values():
            if isinstance(holder, torch.nn.Module):
                switch_off_dropout(holder, recurse=False)
                vars(holder).update(dict.fromkeys(vars(holder).keys() & router_weights(holder), 0))

    def _compare_states(self, after_whole: Snapshot, part: MicroBatch, communicates: bool) -> None:
        """What a pass leaves behind must not depend on its samples, if it is saved or used."""
        self._loss([part], 0)
        after_part, holders = self._state.snapshot(), self._state.holders
        keys = after_whole.differences(after_part, is_exact=False)
        names = after_whole.different_parameters(after_part, is_exact=False)
        names += [".".join(key) for key in keys if is_stored_buffer(holders[key[0]], key[1])]
        # Code that reduces its state over the ranks is judged by the ranks' real copies.
        if communicates and self._state.is_replicated:
            names = []
        elif any(self._world.gather(bool(keys and not names))):
            losses, start = [], self._start
            for self._start in (after_whole, after_part):
                losses.append(self._loss([part], 0))
            self._start = start
            names += [] if _are_close(*losses) else [".".join(key) for key in keys]
        for of_rank in filter(None, self._world.gather(names)):
            raise self._state.refusal(of_rank[0])

    def _difference_persists(self) -> bool:
        """Whether it is more than the loss's own draws and rounding can explain."""
        differences: list[float] = []
        for seed in range(1, _SEEDS + 1):
            whole, *parts = self._samples(seed)
            together, in_parts = self._loss([whole], seed), self._loss(parts, seed)
            differences.append(together - in_parts)
            is_mixed = min(differences) < 0 < max(differences)
            if is_mixed or _are_close(together, in_parts) or not math.isfinite(together):
                return False
        if not all(map(math.isfinite, differences)):
            return True
        return abs(statistics.fmean(differences)) > _DEVIATIONS * statistics.stdev(differences)

    def _loss(self, parts: list[MicroBatch], seed: int) -> float:
        return self._agreed([self._pass(part, seed) for part in parts])[0]

    def _pass(self, part: MicroBatch, seed: int) -> tuple[StepCall, Any] | Exception:
        self._start.restore()
        way = self._way
        contexts: list[AbstractContextManager[Any]] = [
            torch.enable_grad() if way.gradients else nullcontext(),
            self._rehearse.precision.autocast() if way.autocast else nullcontext(),
            # First, so that its own draws are not held.
            Jittered(seed << 8 | part.size) if seed else nullcontext(),
            HeldStill(part.size) if way.holds_still else nullcontext(),
        ]
        try:
            return self._rehearse(part, self._step, seed, *contexts)
        except Exception as error:
            if self._world.mesh.pipeline > 1:
                raise  # The other stages wait for this one.
            return error

    def _agreed(self, passes: list[Any], flag: bool = False) -> tuple[float, bool]:
        """The passes' joint loss, and whether any rank has raised the flag."""
        errors = [own for own in passes if isinstance(own, Exception)]
        try:
            outcome: Any = errors[0] if errors else self._joint_loss(passes)
        except Exception as error:
            outcome = error
        if isinstance(outcome, Exception):
            outcome = (
                "" if isinstance(outcome, UserError) else f"{type(outcome).__name__}: {outcome}"
            )
        outcomes, flags = zip(*self._world.gather((outcome, flag)), strict=True)
        for problem in (own for own in outcomes if isinstance(own, str)):
            raise _Unusable(problem)
        return outcomes[-1], any(flags)

    @torch.no_grad()
    def _joint_loss(self, passes: list[tuple[StepCall, Any]]) -> float:
        if passes[0][1] is None:
            return math.nan
        size = sum(call.part.size for call, _ in passes)
        if self._task._combines:
            rows = {name: torch.cat([own[name] for _, own in passes]) for name in passes[0][1]}
            self._rehearse.seed(self._step, 0)
            with HeldStill(size):
                return float(read_scores(self._task.combine(rows), size, size).loss.mean())
        total, loss = math.fsum(call.count for call, _ in passes), 0.0
        for call in (call for call, _ in passes if call.count):
            scores = call.scores
            share = 1 / size if scores.units is None else scores.units / total
            loss += float(scores.loss.sum()) * share
            loss -= float(scores.sums.get(BALANCING_LOSS, 0)) / total
        return loss


def _are_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_RELATIVE, abs_tol=_ABSOLUTE)
