"""Tensors that one phase keeps for a later one, as a GAN's fakes, in the task or in the model.

A phase runs all its micro-batches before the next begins, so each micro-batch is given back what
was kept of it. A graph cannot be kept, so a later phase that would train through one is refused.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...data.batch import Batch, MicroBatch
from ...general_util.errors import UserError
from ...general_util.tensors import map_tensors
from .forward_state import Rehearsal
from .guards import Watching
from .losses import leaves_of, nodes_of
from .state_tree import Place, StateSnapshot, assign, held_tensors, tensors_inside
from .task_step import StepCall
from .update import Update, training_only


class _Finding(NamedTuple):
    place: Place
    writer: str
    is_read: bool
    """By a later phase of the step."""
    needs_graph: bool
    """Whether such a phase would train its parameters through it."""


class _Turn(NamedTuple):
    update: Update
    written: dict[Place, list[Tensor]]
    """The tensors that the phase has newly kept."""
    read: set[Place]
    differentiated: set[Place]
    """Those of the read ones that are in the graph of its loss."""


class Handover:
    """Every method is collective."""

    def __init__(self, rehearsal: Rehearsal, updates: list[Update], watchers: list[Any]) -> None:
        self._rehearsal, self._watchers = rehearsal, watchers
        self._updates = {update.plan.phase: update for update in updates if update.plan.phase}
        self.phases = list(self._updates)
        self._trained = list({p: None for update in updates for p in update.parameters})
        self._writers = set[str]()
        self._has_looked, self._has_failed = False, False
        self.places: set[Place] = set()
        self._kept: dict[int, dict[Place, Any]] = {}
        """By micro-batch, from the step's finished turns."""
        self._of_turn: dict[int, dict[Place, Any]] = {}

    def before_step(self, batch: Batch) -> None:
        self._kept = {}
        is_due = not self._has_looked or self._rehearsal.cut.is_checked(batch.step)
        if len(self._updates) < 2 or not is_due:
            return
        try:
            found = self._look(batch)
        except Exception:
            if self._has_failed:
                raise
            found = None  # The step itself will show the fault. If not, the next look does.
        everyone = self._rehearsal.world.gather(found)
        self._has_failed = None in everyone
        if self._has_failed:
            self._has_looked = False
            return
        for finding in sorted(findings := set[_Finding]().union(*filter(None, everyone))):
            self._refuse_if_wrong(finding)
        self._has_looked = True
        self._writers |= {finding.writer for finding in findings}
        if findings and not self.places:
            self._watchers.append(self._around_pass)
            self._rehearsal.lead_in = self._lead_in
        self.places |= {finding.place for finding in findings}

    def _refuse_if_wrong(self, finding: _Finding) -> None:
        name = ".".join(finding.place).lstrip(".")
        if finding.needs_graph:
            raise UserError(
                f"the phase {finding.writer} keeps {name} for a later phase that trains through "
                "it, but a graph ends with its phase.\nCompute it again in the later phase, or "
                "detach it if no gradient is meant to flow."
            )
        is_late = self._has_looked and finding.place not in self.places and finding.is_read
        if is_late and self._rehearsal.cut.may_cut:
            raise UserError(
                f"the phase {finding.writer} has begun to keep {name} for a later one in mid-run, "
                "which has since got only a part of it.\nKeep it in the task from the start."
            )

    def _look(self, batch: Batch) -> set[_Finding]:
        """Goes through the phases twice, since only then is there a former value to be read."""
        with (
            self._rehearsal.trying() as before,
            self._rehearsal.completing(before),
            torch.enable_grad(),
        ):
            self._rehearsal.seed(batch.step, 0)
            changing = {place for turn in self._turns(batch, set()) for place in turn.written}
            if not any(self._rehearsal.world.gather(bool(changing))):
                return set()
            turns = list(self._turns(batch, changing))
        findings, carried = set(), set[Place]()
        for number, turn in enumerate(turns):
            # What is read before the step has written it is state, and comes from the last step.
            carried |= turn.read.difference(*(earlier.written for earlier in turns[:number]))
            for place in turn.written.keys() - carried:
                if finding := self._finding(place, turn, turns[number + 1 :]):
                    findings.add(finding)
        return findings

    def _turns(self, batch: Batch, watched: set[Place]) -> Iterator[_Turn]:
        used = set[int]()
        noting = Watching(lambda _, operands: used.update(map(id, tensors_inside(operands))))
        for phase, update in self._updates.items():
            before = held_tensors(self._rehearsal.holders)
            used.clear()
            # Only if all require gradients does a kept tensor show whose it would pass on.
            trained = self._trained if watched else update.parameters
            with training_only(trained, self._trained), noting:
                result = self._rehearsal.run_local(batch.parts[0], phase)
            read = {place for place in watched if used.intersection(map(id, before.get(place, ())))}
            graph = {node for output in tensors_inside(result) for node in nodes_of(output)}
            in_graph = {place for place in read if any(t.grad_fn in graph for t in before[place])}
            written = {}
            for place, tensors in held_tensors(self._rehearsal.holders).items():
                former = set(map(id, before.get(place, ())))
                is_history = watched and former and len(tensors) > len(before[place])
                if not is_history and (new := [t for t in tensors if id(t) not in former]):
                    written[place] = new
            yield _Turn(update, written, read, in_graph)

    def _finding(self, place: Place, turn: _Turn, later: list[_Turn]) -> _Finding | None:
        writer, readers = turn.update, [other.update for other in later if place in other.read]
        # A task's may be read only in later steps. A model's are mostly kept to look at, and large.
        if not later or not (readers or place[0].partition(".")[0] == "task"):
            return None
        leaves = {leaf for tensor in turn.written[place] for leaf in leaves_of(tensor)}
        trained = [other.update.parameters for other in later if place in other.differentiated]
        # Gathered weights cannot be told apart.
        is_apart = self._rehearsal.is_replicated and all(map(leaves.isdisjoint, trained))
        needs_graph = bool(trained) and not is_apart
        if not needs_graph and any(reader.plan.every % writer.plan.every for reader in readers):
            return None  # It outlasts its step, and so is state.
        return _Finding(place, str(writer.plan.phase), bool(readers), needs_graph)

    def end_turn(self) -> None:
        self._kept, self._of_turn = self._of_turn, {}

    @contextmanager
    def _around_pass(self, _step: int, call: StepCall) -> Iterator[None]:
        self._put(self._kept.get(number := call.part.span.number, {}))
        yield
        self._of_turn[number] = self._take()

    def _lead_in(self, part: MicroBatch) -> None:
        earlier = self.phases[: self.phases.index(str(self._rehearsal.step.phase))]
        if not (writers := [phase for phase in earlier if phase in self._writers]):
            return
        before = StateSnapshot(self._rehearsal.holders)
        with torch.no_grad():
            for phase in writers:
                self._rehearsal.run(part, phase)
        kept = self._take()
        before.restore()
        self._put(kept)

    def _take(self) -> dict[Place, Any]:
        """Copies, since the next micro-batch may be written into the same tensor."""
        return {
            (name, key): _copied(_detached_copy, namespace[key])
            for name, key in self.places
            if key in (namespace := vars(self._rehearsal.holders[name]))
        }

    def _put(self, values: dict[Place, Any]) -> None:
        for (name, key), value in values.items():  # In new containers, since a pass may pop.
            assign(self._rehearsal.holders[name], key, _copied(lambda tensor: tensor, value))


def _copied(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) is deque:
        return deque(map_tensors(change, list(value)), value.maxlen)
    return map_tensors(change, value)


def _detached_copy(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
