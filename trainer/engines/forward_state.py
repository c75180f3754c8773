"""What a forward pass changes besides its outputs, such as buffers, counters and a codebook.

A `Rehearsal` makes trial passes and undoes their changes. `ForwardState` is the one policy for the
real passes, under all engines. By default a forward pass stands for the whole batch: each
micro-batch starts from the step's state, and all must leave the same. Where
trainer.micro_batch_size is set, they follow each other as on one rank. State that depends on the
samples cannot do that across ranks, and is refused.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from ...data.batch import Batch, MicroBatch
from ...general_util import compat
from ...general_util.errors import UserError
from ...general_util.patches import replaced
from ...general_util.seeding import generators_in, keeping_generators
from ...general_util.tensors import checksum, is_dense, map_tensors
from ..tasks.task import copy_of, count_of
from . import state_tree
from .batch_norm import BatchNorms, RunningStatistics
from .collectives import broadcast_all
from .guards import Watching, before_writes
from .inputs import EngineInputs
from .losses import leaves_of, nodes_of
from .state_tree import (
    Holders,
    Kept,
    Place,
    StateSnapshot,
    StateTree,
    differs,
    held_tensors,
    tensors_inside,
)
from .task_step import Inference, Precision, StepCall
from .update import Update, training_only

_SAMPLED_VALUES = 256


class Rehearsal:
    """Forward passes of the live model in training mode, of which nothing remains.

    Every rank must make the same passes, since they may gather weights or cross stages.
    """

    lead_in: Callable[[MicroBatch], None] | None = None
    """Gives a phase what the earlier ones would have kept for it, of the same samples."""
    compares_norms = True
    """Whether the next real pass must call each BatchNorm as often as these passes do."""

    def __init__(
        self,
        inputs: EngineInputs,
        inference: Inference,
        seed: Callable[[int, int], None],
        norms: BatchNorms,
    ) -> None:
        self.task, self.world, self.cut = inputs.task, inputs.world, inputs.cut
        self.step, self._inference, self.seed, self.norms = inference.step, inference, seed, norms
        self.precision = Precision(inputs.precision, self.world.device)
        is_split = self.world.mesh.data < self.world.size
        self.is_replicated = not (is_split or inputs.traits.shards_weights)
        self.holders: dict[str, Any] = {}
        self._changing, self._scopes = set[str](), list[Any]()
        # TorchScript's modules are no holders, so all their tensors count as parameters.
        self._scripted = [
            named
            for name, module in inputs.model.named_modules()
            if isinstance(module, torch.jit.ScriptModule)
            for named in (*module.named_parameters(name, False), *module.named_buffers(name, False))
        ]
        self.find_holders()

    def find_holders(self) -> None:
        """Again before each trial, since the steps may have made new ones."""
        of_model, of_task = Holders(self.step.model), Holders(self.task.user_object, "task")
        self.holders |= of_model | of_task
        self.opaque = of_model.opaque + of_task.opaque
        self.note_changing(set())

    def note_changing(self, names: set[str]) -> None:
        """These holders and parameters are volatile from now on: each step copies them."""
        self._changing |= names
        self.volatile = {
            name: holder
            for name, holder in self.holders.items()
            if name in self._changing or name == "task" or _holds_state(holder)
        }
        self.volatile_parameters = {n: p for n, p in self.parameters() if n in self._changing}

    def parameters(self) -> list[tuple[str, Tensor]]:
        return [*_parameters_of(self.holders), *self._scripted]

    def snapshot(self) -> StateSnapshot:
        """Of everything, within a trial. That is too slow for each step."""
        parameters = state_tree.smallest(self.parameters()) | self.volatile_parameters
        return StateSnapshot(self.holders, parameters, self._scopes)

    def volatile_snapshot(self) -> StateSnapshot:
        return StateSnapshot(self.volatile, self.volatile_parameters)

    @contextmanager
    def trying(self) -> Iterator[StateSnapshot]:
        """Surrounds the passes of a trial. Yields the state before them, and goes back to it."""
        self.find_holders()
        self._scopes = self._scopes or state_tree.users_scopes()
        before = self.snapshot()
        with ExitStack() as undoing:
            for generator in generators_in(*self.holders.values()):
                undoing.callback(generator.set_state, generator.state())
            undoing.callback(before.restore)
            # cuDNN would tune itself for each new shape.
            untuned = replaced(torch.backends.cudnn, "benchmark", False)
            # TF32 keeps 10 bits, and the kernels for different sizes round to them differently.
            with keeping_generators(), self.uncompiled(), untuned, compat.exact_fp32():
                yield before

    def completing(self, snapshot: StateSnapshot) -> AbstractContextManager[None]:
        """Meanwhile, a parameter that was too large for the snapshot joins it if it is changed."""
        kept = snapshot.parameters
        rest = [named for named in self.parameters() if named[0] not in kept]
        return before_writes(rest, lambda name, parameter: kept.setdefault(name, Kept(parameter)))

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        may_compile = "torch._dynamo" in sys.modules
        eager = torch.compiler.set_stance("force_eager") if may_compile else nullcontext()
        with eager, replaced(self.step, "runs_compiled", False):
            yield
        self._inference.release_parameters()

    def run(self, part: MicroBatch, phase: str | None) -> tuple[StepCall, Any]:
        """The call, and what it gave: None on a pipeline's earlier stages. No phase means all."""
        part, is_compared = copy_of(part), phase == self.step.phase and self.compares_norms
        call = StepCall(part, part.size if self.task.combines else count_of(self.task, part))
        with self.norms.rehearsing(part.size, is_compared), replaced(self.step, "phase", phase):
            return call, self._inference.forward(call)

    def run_seeded(
        self, part: MicroBatch, step: int, number: int, *contexts: AbstractContextManager[Any]
    ) -> tuple[StepCall, Any]:
        """A pass of the present phase, without a graph unless one of the contexts asks for it."""
        self.seed(step, number)
        with torch.no_grad(), ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            if self.lead_in:
                self.lead_in(part)
            return self.run(part, self.step.phase)

    def run_local(self, part: MicroBatch, phase: str | None = None) -> Any:
        """Where each rank has other samples, and so may call other layers."""
        in_order, autocast = self._inference.in_order("rehearsal"), self.precision.autocast()
        with replaced(self, "compares_norms", False), in_order, autocast:
            return self.run(part, phase)[1]


class ForwardState:
    """Every method is collective."""

    example: MicroBatch
    """A few samples, from the latest check of the cut."""
    has_changes = False
    """Whether that check has seen a forward pass change anything, on any rank."""
    _chains = False
    """Whether this step must put the norms' running statistics together from its micro-batches."""

    def __init__(self, inputs: EngineInputs, rehearsal: Rehearsal) -> None:
        self.rehearsal, self._cut, self._world = rehearsal, inputs.cut, inputs.world
        trainer, self._ranks = inputs.settings.trainer, inputs.world.mesh.data
        self.is_approximate, self._is_bitwise = trainer.approximate, trainer.bitwise
        self._shards_weights = inputs.traits.shards_weights
        is_forced = trainer.bitwise and trainer.approximate
        self._isolates = is_forced or not self._cut.micro_batch_size_is_set
        """Whether each micro-batch starts from the step's state."""
        self.runs_in_order = self._ranks == 1 and not self._isolates
        self._in_order = RunningStatistics(rehearsal.step.with_task(), self._world)
        self._averaged = RunningStatistics(rehearsal.step.with_task(), self._world, in_order=False)
        self._starts: list[StateSnapshot] = []
        self._ends: list[StateSnapshot] = []
        """The state that each micro-batch starts from, and the one that it must leave."""
        self._mismatches: dict[str, Tensor] = {}
        """Whether each buffer has differed from that. On the device, so that no step waits."""
        self._is_compared = True
        frozen = _frozen_in(Holders(inputs.task.user_object, "task"))
        self._first_samples = {name: _sample_of(parameter) for name, parameter in frozen.items()}

    @contextmanager
    def step(self, batch: Batch) -> Iterator[None]:
        count, has_peers = self._cut.micro_batches_in(batch), self._ranks > 1
        norms_see_batch = self._cut.norms_see_batch and count > 1
        self._statistics = self._averaged if norms_see_batch else self._in_order
        self._chains = (has_peers or self._is_bitwise) and bool(self._statistics.norms)
        self._is_compared = False
        self.start_from_here(batch)
        yield
        if has_peers and self.is_approximate and batch.step == 0 and not self._shards_weights:
            # Layers such as ActNorm have set themselves from their rank's first samples.
            weights = filter(is_dense, self.rehearsal.step.model.parameters())
            broadcast_all(weights, self._world.data_group)
        if self._ends:
            self._ends[-1].restore()
        if self._chains:
            self._statistics.end_step(self._cut.sizes_in(batch))
        if has_peers and self.rehearsal.volatile and (count < self._ranks or self.is_approximate):
            self._copy_from_first_rank()  # Some have had only fillers, or have gone their own way.

    def start_from_here(self, batch: Batch) -> None:
        """The present state is the one before the batch's micro-batches."""
        count, rehearsal = self._cut.micro_batches_in(batch), self.rehearsal
        if self._chains:
            self._statistics.begin_step()
        self._starts, self._ends = [], []
        if self._isolates and len(batch.parts) > 1 and (rehearsal.volatile or self.has_changes):
            self._starts = [rehearsal.volatile_snapshot()] * count
        elif self.has_changes and not (self._isolates or self.is_approximate) and self._ranks > 1:
            # What does not depend on the samples, as spectral norm's vectors, follows from any.
            states, autocast = [rehearsal.volatile_snapshot()], rehearsal.precision.autocast
            with rehearsal.uncompiled():
                for number in range(count):
                    rehearsal.run_seeded(self.example, batch.step, number, autocast())
                    states.append(rehearsal.volatile_snapshot())
            self._starts, self._ends = states[:-1], states[1:]

    @property
    def surrounds_micro_batches(self) -> bool:
        """Whether this step's forward passes must each run within `micro_batch`."""
        return self._chains or bool(self._starts) or self._is_bitwise

    @contextmanager
    def micro_batch(self, part: MicroBatch) -> Iterator[None]:
        """Around its forward pass, and around its backward pass if that follows at once."""
        number, is_real = part.span.number, not part.span.is_filler
        # A filler is a rank's last, and must leave the state as its last real one did.
        is_undone = not is_real and not self._ends and number >= self._ranks
        before = self.rehearsal.volatile_snapshot() if is_undone else None
        self.begin(part)
        with self._statistics.micro_batch(number) if self._chains else nullcontext():
            yield
        if before:
            before.restore()
        elif self._starts and is_real and not self._ends:
            self._ends = [self.rehearsal.volatile_snapshot()] * len(self._starts)
        elif self._starts and is_real and not self.is_approximate:
            for place, buffer in state_tree.stored_buffers(self.rehearsal.volatile).items():
                if (kept := self._ends[number].values.get(place)) and is_dense(kept.content):
                    earlier = self._mismatches.get(name := ".".join(place), False)
                    self._mismatches[name] = differs(buffer, kept.content) | earlier

    def begin(self, part: MicroBatch) -> None:
        """Go to the state that this micro-batch starts from."""
        if self._starts:
            self._starts[0 if part.span.is_filler else part.span.number].restore()

    @contextmanager
    def leaving_no_trace(self) -> Iterator[Callable[[], AbstractContextManager[None]]]:
        """For a step's passes without a graph. Yields a context whose changes last all the same."""
        norms = {n: h for n, h in self.rehearsal.holders.items() if isinstance(h, _NormBase)}
        holders, lasting = self.rehearsal.volatile | norms, dict[Place, Kept]()
        before = StateSnapshot(holders, self.rehearsal.volatile_parameters)

        @contextmanager
        def keeping() -> Iterator[None]:
            start = StateSnapshot(holders)
            yield
            end = StateSnapshot(holders)
            lasting.update((k, end.values[k]) for k in start.differences(end) if k in end.values)

        yield keeping
        before.restore()
        for (name, key), kept in lasting.items():
            state_tree.assign(holders[name], key, kept.restore())

    def _copy_from_first_rank(self) -> None:
        group, is_first = self._world.data_group, self._world.mesh.data_rank == 0
        everything = StateTree(self.rehearsal.volatile, self._world.device, since_start=False)
        box = [map_tensors(Tensor.cpu, everything.state_dict()) if is_first else None]
        dist.broadcast_object_list(box, dist.get_global_rank(group, 0) if group else 0, group)
        if not is_first:
            everything.load_state_dict(box[0] or {})

    def compare_copies(self) -> None:
        """Refuse stored tensors that have come to differ, before anything is evaluated or saved."""
        if not self._is_compared:
            self._is_compared = True
            names = [name for name, is_different in self._mismatches.items() if is_different]
            names += self._different_between_ranks() if self._ranks > 1 else []
            self.refuse([] if self.is_approximate else names)

    def refuse(self, names: list[str]) -> None:
        """If any rank names state that depends on the samples."""
        for name, *_ in filter(None, self._world.gather(names)):
            raise UserError(
                f"the forward pass changes {name.lstrip('.')} by the samples that it sees, so "
                "ranks and micro-batches would each leave another value.\nTrain on one data rank, "
                "where trainer.micro_batch_size makes it see each micro-batch in order. "
                "trainer.approximate=true goes on with the first one's value."
            )

    def _different_between_ranks(self) -> list[str]:
        """Those that differ only by rounding, as on a GPU, get data rank 0's values."""
        world, holders = self._world, self.rehearsal.holders
        tensors = {".".join(place): b for place, b in state_tree.stored_buffers(holders).items()}
        tensors |= {name: p for name, p in self.rehearsal.parameters() if is_dense(p)}
        sums = [checksum(tensor).to(world.device) for tensor in tensors.values()]
        sums = torch.stack(sums).tolist() if sums else []
        local = {n: (t.shape, total) for (n, t), total in zip(tensors.items(), sums, strict=True)}
        stride = world.size // self._ranks
        first, *others = world.gather(local)[world.rank % stride :: stride]
        names = sorted({n for other in others for n, _ in first.items() ^ other.items()})
        resized = [n for n in names if len({of.get(n, [None])[0] for of in [first, *others]}) > 1]
        before = {name: tensors[name].detach().clone() for name in names if name not in resized}
        broadcast_all([tensors[name].data for name in before], world.data_group)
        # Only a callback makes a norm's statistics differ, as it may where it samples on rank 0.
        owners = {name: holders.get(name.rpartition(".")[0]) for name in before}
        judged = [name for name in before if not isinstance(owners[name], _NormBase)]
        return resized + [name for name in judged if differs(before[name], tensors[name])]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Held-out samples change neither the task nor the model's stored buffers."""
        self.compare_copies()
        of_task = Holders(self.rehearsal.task.user_object, "task")
        frozen, first = _frozen_in(of_task), self._first_samples
        moving = {n: p for n, p in frozen.items() if differs(first.get(n), _sample_of(p), True)}
        task = StateSnapshot(of_task, state_tree.smallest(frozen.items()) | moving)
        of_model = {n: h for n, h in self.rehearsal.volatile.items() if n not in of_task}
        buffers = [(*at, b, b.clone()) for at, b in state_tree.stored_buffers(of_model).items()]
        yield
        task.restore()
        for name, key, buffer, values in buffers:
            # One that has grown is a cache, whose size its module has noted.
            if getattr(of_model[name]._buffers[key], "shape", None) == values.shape == buffer.shape:
                of_model[name]._buffers[key] = buffer
                if differs(buffer, values, is_exact=True):
                    buffer.data.copy_(values)


def _parameters_of(holders: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, holder in holders.items():
        named = holder._parameters if isinstance(holder, nn.Module) else {}
        yield from ((f"{name}.{key}", p) for key, p in named.items() if p is not None)


def _frozen_in(holders: dict[str, Any]) -> dict[str, Tensor]:
    return {name: p for name, p in _parameters_of(holders) if is_dense(p) and not p.requires_grad}


def _sample_of(parameter: Tensor) -> Tensor:
    """Enough to tell a teacher that moves from one that need not be copied."""
    return parameter.detach().flatten()[:_SAMPLED_VALUES].clone()


def _holds_state(holder: Any) -> bool:
    """Norms are left out, since their statistics have a policy of their own."""
    if not isinstance(holder, nn.Module) or isinstance(holder, _NormBase):
        return False
    stored = holder._buffers.keys() - holder._non_persistent_buffers_set
    return bool(stored) or state_tree.has_extra_state(holder)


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
    """Tensors that one phase keeps for a later one, as a GAN's fakes. Every method is collective.

    A phase runs all its micro-batches before the next begins, so each micro-batch is given back
    what was kept of it. A graph cannot be kept, so a later phase that would train through one is
    refused.
    """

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
            copied = _copied(lambda tensor: tensor, value)
            state_tree.assign(self._rehearsal.holders[name], key, copied)


def _copied(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) is deque:
        return deque(map_tensors(change, list(value)), value.maxlen)
    return map_tensors(change, value)


def _detached_copy(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
