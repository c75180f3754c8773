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
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from ...data.batch import Batch, MicroBatch
from ...general_util import UserError, compat, replaced, seeding, user_code
from ...general_util.tensors import checksum, is_dense, map_tensors
from ..tasks.task import copy_of, count_of
from . import guards, losses, state_tree
from .batch_norm import BatchNorms, RunningStatistics
from .collectives import broadcast_all
from .inputs import EngineInputs
from .state_tree import Holders, Kept, Place, StateSnapshot, differs, dotted, tensors_inside
from .task_step import Inference, Precision, StepCall
from .update import Update, UpdatePlan, training_only

_SAMPLED_VALUES = 256


class Rehearsal:
    """Forward passes of the live model in training mode, of which nothing remains.

    Every rank must make the same passes, since they may gather weights or cross stages.
    """

    lead_in: Callable[[MicroBatch], None] | None = None
    """Gives a phase what the earlier ones would have kept for it, of the same samples."""

    def __init__(
        self,
        inputs: EngineInputs,
        inference: Inference,
        seed: Callable[[int, int], None],
        norms: BatchNorms,
    ) -> None:
        self.task, self.world, self.cut = inputs.task, inputs.world, inputs.cut
        self.step, self.inference, self.seed, self.norms = inference.step, inference, seed, norms
        self.precision = Precision(inputs.precision, self.world.device)
        is_split = self.world.mesh.data < self.world.size
        self.is_replicated = not (is_split or inputs.traits.shards_weights)
        self.holders, self.volatile = dict[str, Any](), dict[str, Any]()
        """The volatile ones are those that a pass may change. Each step copies them."""
        self.volatile_parameters: dict[Place, Tensor] = {}
        # TorchScript's modules are no holders, so their buffers count as parameters.
        self.scripted = {
            (name, key): buffer
            for name, module in inputs.model.named_modules()
            if isinstance(module, torch.jit.ScriptModule)
            for key, buffer in module.named_buffers(recurse=False)
        }
        self.find_holders()

    def find_holders(self) -> None:
        """Again before each trial, since the steps may have made new ones."""
        of_model, of_task = Holders(self.step.model), Holders(self.task.user_object, "task")
        self.holders |= of_model | of_task
        self.opaque = of_model.opaque + of_task.opaque
        self.volatile = {
            name: holder
            for name, holder in self.holders.items()
            if name in self.volatile or name == "task" or _holds_state(holder)
        }

    def note_changes(self, before: StateSnapshot, after: StateSnapshot) -> bool:
        """What differs is volatile from now on, but for norms. Returns whether there was any."""
        places = before.differences(after)
        places = [p for p in places if p in after.parameters or not _is_norm(self.holders[p[0]])]
        for place in places:
            if place in after.parameters:
                self.volatile_parameters[place] = after.parameters[place].value
            else:
                self.volatile[place[0]] = self.holders[place[0]]
        return bool(places)

    def volatile_snapshot(self) -> StateSnapshot:
        return StateSnapshot(self.volatile, self.volatile_parameters)

    def snapshot(self) -> StateSnapshot:
        """Of everything, within a trial. That is too slow for each step."""
        snapshot = StateSnapshot(self.holders, self.scripted | self._written)
        snapshot.numbers = _numbers_in_users_code()
        self._snapshots.append(snapshot)
        return snapshot

    @contextmanager
    def trying(self) -> Iterator[StateSnapshot]:
        """Surrounds the passes of a trial. Yields the state before them, and goes back to it."""
        self.find_holders()
        self._written: dict[Place, Tensor] = {}
        self._snapshots: list[StateSnapshot] = []
        unwritten = {id(p): place for place, p in state_tree.parameters_of(self.holders).items()}

        def keep(parameter: Tensor) -> None:
            """Parameters are too large to copy, unless one is about to change."""
            if place := unwritten.pop(id(parameter), None):
                self._written[place], kept = parameter, Kept(parameter)
                for snapshot in self._snapshots:
                    snapshot.parameters[place] = kept

        with ExitStack() as undoing:
            for generator in seeding.generators_in(*self.holders.values()):
                undoing.callback(generator.set_state, generator.state())
            undoing.callback(self._snapshots.clear)
            undoing.callback((before := self.snapshot()).restore)
            with (
                seeding.keeping_generators(),
                self.uncompiled(),
                # cuDNN would tune itself for each new shape.
                replaced(torch.backends.cudnn, "benchmark", False),
                # TF32 keeps 10 bits, and kernels for different sizes round to them differently.
                compat.exact_fp32(),
                guards.WatchingWrites(keep),
            ):
                yield before

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        may_compile = "torch._dynamo" in sys.modules
        eager = torch.compiler.set_stance("force_eager") if may_compile else nullcontext()
        with eager, replaced(self.step, "runs_compiled", False):
            yield
        self.inference.release_parameters()

    def run(self, part: MicroBatch, phase: str | None) -> tuple[StepCall, Any]:
        """The call, and what it gave: None on a pipeline's earlier stages. No phase means all."""
        part = copy_of(part)
        call = StepCall(part, part.size if self.task.combines else count_of(self.task, part))
        with self.norms.rehearsing(part.size), replaced(self.step, "phase", phase):
            return call, self.inference.forward(call)

    def run_seeded(self, part: MicroBatch, step: int, number: int) -> tuple[StepCall, Any]:
        """A pass of the present phase, where all ranks have the same samples."""
        self.seed(step, number)
        if self.lead_in:
            self.lead_in(part)
        return self.run(part, self.step.phase)

    def run_local(self, part: MicroBatch, phase: str | None = None) -> Any:
        """Where each rank has other samples, and so may call other layers."""
        with self.inference.in_order("rehearsal"), self.precision.autocast():
            return self.run(part, phase)[1]


def _numbers_in_users_code() -> list[tuple[Any, str, float]]:
    """In the user's modules and their classes, where a loss may keep a counter."""
    modules = {name: sys.modules[name] for name in user_code.users_modules()}
    members = [value for name in modules for value in user_code.module_attributes(name).values()]
    classes = [c for c in members if issubclass(type(c), type) and c.__module__ in modules]
    return [
        (scope, key, value)
        for scope in (*modules.values(), *classes)
        for key, value in list(vars(scope).items())
        if type(value) in (int, float)
    ]


def _is_norm(holder: Any) -> bool:
    """Their statistics have a policy of their own."""
    return isinstance(holder, _NormBase)


def _holds_state(holder: Any) -> bool:
    has_buffers = bool(state_tree.stored_buffers({"": holder}))
    return not _is_norm(holder) and (has_buffers or state_tree.has_extra_state(holder))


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
        self._shards_weights, self._is_compared = inputs.traits.shards_weights, True
        is_forced = trainer.bitwise and trainer.approximate
        self._isolates = is_forced or not self._cut.micro_batch_size_is_set
        """Whether each micro-batch starts from the step's state."""
        self.runs_in_order = self._ranks == 1 and not self._isolates
        self._in_order = RunningStatistics(rehearsal.step.with_task(), self._world)
        self._averaged = RunningStatistics(rehearsal.step.with_task(), self._world, in_order=False)
        self._starts, self._ends = list[StateSnapshot](), list[StateSnapshot]()
        """The state that each micro-batch starts from, and the one that it must leave."""
        self._mismatches: dict[Place, Any] = {}
        """Whether each buffer has differed from that. On the device, so that no step waits."""
        frozen = _frozen_in(Holders(inputs.task.user_object, "task"))
        self._first_samples = {place: _sample_of(parameter) for place, parameter in frozen.items()}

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
            self._statistics.begin_step(len(batch.parts))
        self._starts, self._ends = [], []
        if self._isolates and len(batch.parts) > 1 and (rehearsal.volatile or self.has_changes):
            self._starts = [rehearsal.volatile_snapshot()] * count
        elif self.has_changes and not (self._isolates or self.is_approximate) and self._ranks > 1:
            # What does not depend on the samples, as spectral norm's vectors, follows from any.
            states = [rehearsal.volatile_snapshot()]
            with self.leaving_no_trace(), rehearsal.uncompiled(), torch.no_grad():
                for number in range(count):
                    with rehearsal.precision.autocast():
                        rehearsal.run_seeded(self.example, batch.step, number)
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
                kept = self._ends[number].values.get(place)
                if kept and is_dense(kept.content) and is_dense(buffer):
                    earlier = self._mismatches.get(place, False)
                    self._mismatches[place] = differs(buffer, kept.content) | earlier

    def begin(self, part: MicroBatch) -> None:
        """Go to the state that this micro-batch starts from."""
        if self._starts:
            self._starts[0 if part.span.is_filler else part.span.number].restore()

    @contextmanager
    def leaving_no_trace(self) -> Iterator[Callable[[], AbstractContextManager[None]]]:
        """For a step's passes without a graph. Yields a context whose changes last all the same."""
        norms = {name: h for name, h in self.rehearsal.holders.items() if _is_norm(h)}
        holders = self.rehearsal.volatile | norms
        before = StateSnapshot(holders, self.rehearsal.volatile_parameters)

        @contextmanager
        def keeping() -> Iterator[None]:
            start = StateSnapshot(holders)
            yield
            end = StateSnapshot(holders)
            before.values |= {k: end.values[k] for k in start.differences(end) if k in end.values}

        yield keeping
        before.restore()

    def _copy_from_first_rank(self) -> None:
        group, is_first = self._world.data_group, self._world.mesh.data_rank == 0
        tree = state_tree.StateTree(self.rehearsal.volatile, self._world.device, since_start=False)
        box = [map_tensors(Tensor.cpu, tree.state_dict()) if is_first else {}]
        dist.broadcast_object_list(box, group=group, group_src=0)
        if not is_first:
            tree.load_state_dict(box[0])

    def compare_copies(self) -> None:
        """Refuse stored tensors that have come to differ, before any is evaluated or saved."""
        if not self._is_compared:
            self._is_compared = True
            places = [place for place, is_different in self._mismatches.items() if is_different]
            places += self._different_between_ranks() if self._ranks > 1 else []
            self.refuse([] if self.is_approximate else places)

    def _different_between_ranks(self) -> list[Place]:
        """Those that differ only by rounding, as on a GPU, get data rank 0's values."""
        world, holders = self._world, self.rehearsal.holders
        held = state_tree.stored_buffers(holders) | state_tree.parameters_of(holders)
        held = {at: t for at, t in (held | self.rehearsal.scripted).items() if is_dense(t)}
        local = {place: (tensor.shape, int(checksum(tensor))) for place, tensor in held.items()}
        stride = world.size // self._ranks
        first, *others = world.gather(local)[world.rank % stride :: stride]
        places = sorted({place for other in others for place, _ in first.items() ^ other.items()})
        resized = [p for p in places if len({of.get(p, [None])[0] for of in [first, *others]}) > 1]
        before = {place: held[place].detach().clone() for place in places if place not in resized}
        broadcast_all([held[place].data for place in before], world.data_group)
        # Only a callback makes a norm's statistics differ, as it may where it samples on rank 0.
        judged = [place for place in before if not _is_norm(holders.get(place[0]))]
        return resized + [place for place in judged if differs(before[place], held[place])]

    def refuse(self, places: list[Place]) -> None:
        """If any rank names state that depends on the samples."""
        for place, *_ in filter(None, self._world.gather(places)):
            raise UserError(
                f"the forward pass changes {dotted(*place)} by the samples that it sees, so "
                "ranks and micro-batches would each leave another value.\nTrain on one data rank, "
                "where trainer.micro_batch_size makes it see each micro-batch in order. "
                "trainer.approximate=true goes on with the first one's value."
            )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Held-out samples change neither the task nor the model's stored buffers."""
        self.compare_copies()
        of_task = Holders(self.rehearsal.task.user_object, "task")
        frozen, first = _frozen_in(of_task), self._first_samples
        if sum(map(torch.numel, frozen.values())) > state_tree.MAX_COPIED_VALUES:
            frozen = {at: p for at, p in frozen.items() if _sample_of(p) != first.get(at)}
        task = StateSnapshot(of_task, frozen)
        of_model = {n: h for n, h in self.rehearsal.volatile.items() if n not in of_task}
        buffers = state_tree.stored_buffers(of_model)
        copies = {at: (b.shape, Kept(b)) for at, b in buffers.items() if is_dense(b)}
        yield
        task.restore()
        for (name, key), (shape, kept) in copies.items():
            # One that has grown is a cache, whose size its module has noted.
            if getattr(of_model[name]._buffers[key], "shape", None) == shape:
                of_model[name]._buffers[key] = kept.restore()


def _frozen_in(holders: dict[str, Any]) -> dict[Place, Tensor]:
    return {at: p for at, p in state_tree.parameters_of(holders).items() if not p.requires_grad}


def _sample_of(parameter: Tensor) -> list[float]:
    """Enough to tell a large teacher that moves from one that need not be copied."""
    return parameter.flatten()[:_SAMPLED_VALUES].tolist()


_Turn = tuple[UpdatePlan, set[Place], set[Place]]
"""A phase, the places whose tensors it reads, and those in which it keeps new ones."""


class Handover:
    """Tensors that one phase keeps for a later one, as a GAN's fakes. Every method is collective.

    A phase runs all its micro-batches before the next begins, so each micro-batch is given back
    what was kept of it. A graph cannot be kept, so a later phase that would train through one is
    refused.
    """

    def __init__(self, state: ForwardState, updates: list[Update], watchers: list[Any]) -> None:
        self._rehearsal, self._updates, self._watchers = state.rehearsal, updates, watchers
        self._is_approximate = state.is_approximate
        self._trained = list({p: None for update in updates for p in update.parameters})
        self._places: dict[str | None, set[Place]] = {}
        """By phase, in their order: where it keeps tensors for later ones."""

    def before_step(self, batch: Batch) -> None:
        self._kept: dict[tuple[str | None, int], dict[Place, Any]] = {}
        """By phase and micro-batch."""
        rehearsal, gather = self._rehearsal, self._rehearsal.world.gather
        if len(self._updates) < 2 or (self._places and not rehearsal.cut.is_checked(batch.step)):
            return
        with rehearsal.trying(), torch.enable_grad():
            rehearsal.seed(batch.step, 0)
            turns = self._turns(batch.parts[0], trains_all=False)
            # Only now are there former values to be read, and only if all parameters require
            # gradients does a kept tensor show whose it would pass on.
            if any(gather(any(written for *_, written in turns))):
                turns = self._turns(batch.parts[0], trains_all=True)
        state = _read_in_later_steps(turns)
        is_cut = len(batch.parts) > 1 and not self._is_approximate
        for number, (plan, _, written) in enumerate(turns):
            later = turns[number + 1 :]
            read_later = set[Place]().union(*(places for _, places, _ in later))
            # A task's may be read only after some steps. A model's are mostly there to look at.
            of_task = {at for at in written if later and at[0].partition(".")[0] == "task"}
            handed = (written & (read_later | of_task)) - state
            late = (handed & read_later) - self._places.get(plan.phase, handed)
            for place in late if is_cut else ():
                raise UserError(
                    f"the phase {plan.phase} has begun to keep {dotted(*place)} for a later one, "
                    "which has got only the last micro-batch's.\nKeep it from the first step on."
                )
            self._places.setdefault(plan.phase, set()).update(*gather(handed))
        if any(self._places.values()) and not rehearsal.lead_in:
            self._watchers.append(self._around_pass)
            rehearsal.lead_in = self._lead_in

    def _turns(self, part: MicroBatch, trains_all: bool) -> list[_Turn]:
        turns, used = list[_Turn](), set[int]()
        noting = guards.Watching(lambda _, operands: used.update(map(id, tensors_inside(operands))))
        for update in self._updates:
            before = self._held_tensors()
            used.clear()
            self._rehearsal.inference.release_parameters()  # Gathered copies have their own flags.
            trained = self._trained if trains_all else update.parameters
            with training_only(trained, self._trained), noting:
                result = self._rehearsal.run_local(part, update.plan.phase)
            graph = losses.nodes_of(*tensors_inside(result))
            read = {place for place in before if used.intersection(map(id, before[place]))}
            for writer, place in ((plan, at) for plan, _, kept in turns for at in kept & read):
                if self._would_train(update, before[place], graph):
                    raise UserError(
                        f"the phase {writer.phase} keeps {dotted(*place)} for a later phase that "
                        "trains through it, but a graph ends with its phase.\nCompute it again "
                        "there, or detach it if no gradient is meant to flow."
                    )
            written = set()
            for place, tensors in self._held_tensors().items():
                former = set(map(id, before.get(place, ())))
                is_history = trains_all and 0 < len(former) < len(tensors)
                if not (is_history or former.issuperset(map(id, tensors))):
                    written.add(place)
            turns.append((update.plan, read, written))
        return turns

    def _would_train(self, update: Update, kept: list[Tensor], graph: set[Any]) -> bool:
        leaves = losses.leaves_of(*(tensor for tensor in kept if tensor.grad_fn in graph))
        masters = self._rehearsal.inference.masters()
        return not {masters.get(leaf, leaf) for leaf in leaves}.isdisjoint(update.parameters)

    def _held_tensors(self) -> dict[Place, list[Tensor]]:
        """Those in each attribute, also within an object or a closure that a pass has made."""
        known, found = set(map(id, self._rehearsal.holders.values())), {}
        for name, holder in self._rehearsal.holders.items():
            for key, value in state_tree.attributes_of(holder).items():
                is_new = hasattr(value, "__dict__") and id(value) not in known
                inside = tensors_inside([value, state_tree.attributes_of(value) if is_new else 0])
                found[name, key] = [t for t in inside if not isinstance(t, nn.Parameter)]
        return found

    def _earlier_phases(self) -> list[str | None]:
        phases = list(self._places)
        return phases[: phases.index(self._rehearsal.step.phase)]

    @contextmanager
    def _around_pass(self, _step: int, call: StepCall) -> Iterator[None]:
        number, phase = call.part.span.number, self._rehearsal.step.phase
        for earlier in self._earlier_phases():
            self._put(self._kept.get((earlier, number), {}))
        yield
        self._kept[phase, number] = self._take(phase)

    def _lead_in(self, part: MicroBatch) -> None:
        for phase in filter(self._places.get, self._earlier_phases()):
            before = StateSnapshot(self._rehearsal.holders)
            with torch.no_grad():
                self._rehearsal.run(part, phase)
            kept = self._take(phase)
            before.restore()
            self._put(kept)

    def _take(self, phase: str | None) -> dict[Place, Any]:
        return {
            (name, key): _copy(attributes[key])
            for name, key in self._places[phase]
            if key in (attributes := state_tree.attributes_of(self._rehearsal.holders[name]))
        }

    def _put(self, values: dict[Place, Any]) -> None:
        for (name, key), value in values.items():
            state_tree.assign(self._rehearsal.holders[name], key, _copy(value))


def _read_in_later_steps(turns: list[_Turn]) -> set[Place]:
    """What outlasts its step is state, and no micro-batch's own."""
    state, writers = set[Place](), dict[Place, UpdatePlan]()
    for plan, read, written in turns:
        state |= {at for at in read if at not in writers or plan.every % writers[at].every}
        writers |= dict.fromkeys(written, plan)
    return state


def _copy(value: Any) -> Any:
    """A pass may pop from a container, or write into a tensor."""
    if type(value) is deque:
        return deque(_copy(list(value)), value.maxlen)
    return map_tensors(lambda t: t if isinstance(t, nn.Parameter) else t.detach().clone(), value)
