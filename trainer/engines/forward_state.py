"""One policy, under all engines, for what a forward pass changes: buffers and attributes.

By default a forward pass stands for the whole batch. Each micro-batch then starts from the step's
state, and all must leave the same. Where trainer.micro_batch_size is set, they follow each
other as on one rank. State that follows the samples cannot do that across ranks, and is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from ...data.batch import Batch, MicroBatch
from ...general_util import compat
from ...general_util.errors import UserError
from ...general_util.seeding import generators_in, keeping_generators
from ...general_util.tensors import checksum, is_dense, map_tensors
from ..config.schema import Settings
from .batch_norm import RunningStatistics
from .collectives import broadcast_all
from .guards import before_writes, lost_write, watching_gathered_weights
from .inference import Rehearsal
from .inputs import Cut
from .modules import replaced
from .state_tree import (
    Holders,
    Kept,
    Place,
    StateSnapshot,
    StateTree,
    assign,
    differs,
    has_extra_state,
    is_stored_buffer,
    smallest,
    users_scopes,
)
from .traits import traits_of

_SAMPLED_VALUES = 256


class ForwardState:
    """Every method is collective."""

    example: MicroBatch
    """A few samples, from the latest check."""

    def __init__(self, rehearsal: Rehearsal, cut: Cut, settings: Settings) -> None:
        self.rehearsal, self.cut, self.world = rehearsal, cut, rehearsal.inference.world
        self.settings = settings
        step, trainer, ranks = rehearsal.inference.step, settings.trainer, self.world.mesh.data
        self.holders: dict[str, Any] = {}
        self._scripted = [
            named
            for name, module in step.model.named_modules()
            if isinstance(module, torch.jit.ScriptModule)
            for named in (*module.named_parameters(name, False), *module.named_buffers(name, False))
        ]
        """TorchScript's modules are no holders, so all their tensors count as parameters."""
        self.is_approximate, self._is_bitwise = trainer.approximate, trainer.bitwise
        is_forced = trainer.bitwise and trainer.approximate
        self._isolates = is_forced or not cut.micro_batch_size_is_set
        """Whether each micro-batch starts from the step's state."""
        self.runs_in_order = ranks == 1 and not self._isolates
        self.is_replicated = ranks == self.world.size and not traits_of(settings).shards_weights
        self._statistics = self._in_order = RunningStatistics(step.with_task(), self.world)
        self._averaged = RunningStatistics(step.with_task(), self.world, in_order=False)
        self._changing: set[str] = set()
        """The holders and parameters that a forward pass has been seen to change."""
        self.has_changes = False
        """Whether there are such on any rank."""
        self.find_holders()
        self._starts: list[StateSnapshot] = []
        self._ends: list[StateSnapshot] = []
        """The state that each micro-batch starts from, and the one that it must leave."""
        self._chains = False
        self._mismatches: dict[str, Tensor] = {}
        self._compared = True
        self._first_samples = self._frozen_samples()

    def find_holders(self) -> None:
        """Again before passes that must leave no trace, since the steps may have made new ones."""
        step = self.rehearsal.inference.step
        of_model, self._task_holders = Holders(step.model), Holders(step.task.user_object, "task")
        self.holders |= of_model | self._task_holders
        self.opaque = of_model.opaque + self._task_holders.opaque
        self._select_volatile()

    def _parameters(self) -> list[tuple[str, Tensor]]:
        return [*_parameters_of(self.holders), *self._scripted]

    def _select_volatile(self) -> None:
        self._volatile = {
            name: holder
            for name, holder in self.holders.items()
            if name in self._changing or name == "task" or _holds_state(holder)
        }
        self._volatile_parameters = [(n, p) for n, p in self._parameters() if n in self._changing]

    @cached_property
    def _scopes(self) -> list[Any]:
        return users_scopes()

    def snapshot(self) -> StateSnapshot:
        """Of everything, which is too slow for each step."""
        parameters = dict(smallest(self._parameters())) | dict(self._volatile_parameters)
        return StateSnapshot(self.holders, parameters.items(), self._scopes)

    @contextmanager
    def trying(self) -> Iterator[StateSnapshot]:
        """Around rehearsals of which nothing remains. Yields the state before them."""
        self.find_holders()
        before = self.snapshot()
        generators = [(found, found.state()) for found in generators_in(*self.holders.values())]
        # cuDNN would tune itself for each new shape.
        untuned = replaced(torch.backends.cudnn, "benchmark", False)
        try:
            # TF32 keeps 10 bits, and the kernels for different sizes round to them differently.
            with keeping_generators(), self.rehearsal.prepared(), untuned, compat.exact_fp32():
                yield before
        finally:
            before.restore()
            for generator, state in generators:
                generator.set_state(state)

    def completing(self, snapshot: StateSnapshot) -> AbstractContextManager[None]:
        """Meanwhile, a parameter that was too large for the snapshot joins it if it is changed."""
        rest = [named for named in self._parameters() if named[0] not in snapshot.parameters]
        return before_writes(rest, snapshot.keep)

    def note_changing(self, names: set[str]) -> None:
        if names - self._changing:
            self._changing |= names
            self._select_volatile()

    def _volatile_snapshot(self) -> StateSnapshot:
        return StateSnapshot(self._volatile, self._volatile_parameters)

    def note_changes(self, before: StateSnapshot, after: StateSnapshot) -> bool:
        changed = {name for name, _ in before.differences(after)}
        changed = {name for name in changed if not isinstance(self.holders[name], _NormBase)}
        changed |= set(before.different_parameters(after))
        self.note_changing(changed)
        return bool(changed)

    def refusal(self, name: str) -> UserError:
        return UserError(
            f"the forward pass changes {name.lstrip('.')} by the samples that it sees, so ranks "
            "and micro-batches would each leave another value.\nTrain on one data rank, where "
            "trainer.micro_batch_size makes it see each micro-batch in order. "
            "trainer.approximate=true goes on with the first one's value."
        )

    @contextmanager
    def step(self, batch: Batch) -> Iterator[None]:
        count, ranks = self.cut.micro_batches_in(batch), self.world.mesh.data
        norms_see_batch = self.cut.norms_see_batch and count > 1
        self._statistics = self._averaged if norms_see_batch else self._in_order
        self._chains = (ranks > 1 or self._is_bitwise) and bool(self._statistics)
        self._compared = False
        self.start_from_here(batch)
        yield
        if self._ends:
            self._ends[-1].restore()
        if self._chains:
            self._statistics.end_step(self.cut.sizes_in(batch))
        if ranks > 1 and (count < ranks or self.is_approximate):
            self._copy_from_first_rank()  # Some have had only fillers, or have gone their own way.

    def start_from_here(self, batch: Batch) -> None:
        """The present state is the one before the batch's micro-batches."""
        count, ranks = self.cut.micro_batches_in(batch), self.world.mesh.data
        if self._chains:
            self._statistics.begin_step()
        self._starts, self._ends = [], []
        if self._isolates and len(batch.parts) > 1 and (self._volatile or self.has_changes):
            self._starts = [self._volatile_snapshot()] * count
        elif self.has_changes and not (self._isolates or self.is_approximate) and ranks > 1:
            self._rehearse_starts(batch.step, count)

    @property
    def surrounds_micro_batches(self) -> bool:
        """Whether this step's forward passes must each run within `micro_batch`."""
        return self._chains or bool(self._starts) or self._is_bitwise

    def _rehearse_starts(self, step: int, count: int) -> None:
        """What does not depend on the samples, as spectral norm's vectors, follows from any."""
        states = [self._volatile_snapshot()]
        with self.rehearsal.prepared():
            for number in range(count):
                self.rehearsal(self.example, step, number, self.rehearsal.precision.autocast())
                states.append(self._volatile_snapshot())
        self._starts, self._ends = states[:-1], states[1:]

    @contextmanager
    def micro_batch(self, part: MicroBatch) -> Iterator[None]:
        """Around its forward pass, and around its backward pass if that follows at once."""
        number, is_real = part.span.number, not part.span.is_filler
        # A filler is a rank's last, and must leave the state as its last real one did.
        is_undone = not is_real and not self._ends and number >= self.world.mesh.data
        kept = self._volatile_snapshot() if is_undone else None
        self.begin(part)
        with self._statistics.micro_batch(number) if self._chains else nullcontext():
            yield
        if kept:
            kept.restore()
        elif self._starts and is_real and not self._ends:
            self._ends = [self._volatile_snapshot()] * len(self._starts)
        elif self._starts and is_real and not self.is_approximate:
            self._note_mismatches(self._ends[number])

    def begin(self, part: MicroBatch) -> None:
        """Go to the state that this micro-batch starts from."""
        if self._starts:
            self._starts[0 if part.span.is_filler else part.span.number].restore()

    @contextmanager
    def leaving_no_trace(self) -> Iterator[Callable[[], AbstractContextManager[None]]]:
        """For a step's passes without a graph. Yields a context whose changes last all the same."""
        norms = {n: h for n, h in self.holders.items() if isinstance(h, _NormBase)}
        holders, lasting = self._volatile | norms, dict[Place, Kept]()
        before = StateSnapshot(holders, self._volatile_parameters)

        @contextmanager
        def keeping() -> Iterator[None]:
            start = StateSnapshot(holders)
            yield
            end = StateSnapshot(holders)
            lasting.update((k, end.values[k]) for k in start.differences(end) if k in end.values)

        yield keeping
        before.restore()
        for (name, key), kept in lasting.items():
            assign(holders[name], key, kept.restore())

    def _note_mismatches(self, expected: StateSnapshot) -> None:
        """On the device, which nothing here waits for."""
        for (name, key), kept in expected.values.items():
            holder = self.holders[name]
            if is_stored_buffer(holder, key) and is_dense(kept.content):
                has_parted, label = differs(holder._buffers[key], kept.content), f"{name}.{key}"
                self._mismatches[label] = has_parted | self._mismatches.get(label, False)

    def _copy_from_first_rank(self) -> None:
        if not self._volatile:
            return
        group, is_first = self.world.data_group, self.world.mesh.data_rank == 0
        everything = StateTree(self._volatile, self.world.device, since_start=False)
        box = [map_tensors(Tensor.cpu, everything.state_dict()) if is_first else None]
        dist.broadcast_object_list(box, dist.get_global_rank(group, 0) if group else 0, group)
        if not is_first:
            everything.load_state_dict(box[0] or {})

    def compare_copies(self) -> None:
        """Refuse stored tensors that have parted, before anything is evaluated or saved."""
        if self._compared:
            return
        self._compared, world = True, self.world
        parted = [name for name, has_parted in self._mismatches.items() if has_parted]
        if world.mesh.data > 1:
            parted += self._parted_between_ranks()
        for names in filter(None, world.gather([] if self.is_approximate else parted)):
            raise self.refusal(names[0])

    def _parted_between_ranks(self) -> list[str]:
        """Those that differ only by rounding, as on a GPU, get data rank 0's values."""
        world, stride = self.world, self.world.size // self.world.mesh.data
        tensors = {f"{name}.{key}": buffer for name, key, buffer in _stored_buffers(self.holders)}
        tensors |= {name: tensor for name, tensor in self._parameters() if is_dense(tensor)}
        sums = [checksum(tensor).to(world.device) for tensor in tensors.values()]
        sums = torch.stack(sums).tolist() if sums else []
        local = {n: (t.shape, total) for (n, t), total in zip(tensors.items(), sums, strict=True)}
        first, *others = world.gather(local)[world.rank % stride :: stride]
        names = sorted({n for other in others for n, _ in first.items() ^ other.items()})
        resized = [n for n in names if len({of.get(n, [None])[0] for of in [first, *others]}) > 1]
        before = {name: tensors[name].detach().clone() for name in names if name not in resized}
        broadcast_all([tensors[name].data for name in before], world.data_group)
        # Only a callback can have parted a norm's statistics, as it may where it samples on rank 0.
        return resized + [
            name
            for name, values in before.items()
            if not isinstance(self.holders.get(name.rpartition(".")[0]), _NormBase)
            and differs(values, tensors[name])
        ]

    def _frozen_in_task(self) -> dict[str, Tensor]:
        named = _parameters_of(self._task_holders)
        return {name: p for name, p in named if is_dense(p) and not p.requires_grad}

    def _frozen_samples(self) -> dict[str, Tensor]:
        """Enough to tell a teacher that moves from one that need not be copied."""
        frozen = self._frozen_in_task().items()
        return {name: p.detach().flatten()[:_SAMPLED_VALUES].clone() for name, p in frozen}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Held-out samples change neither the task nor the model's stored buffers."""
        self.compare_copies()
        self._task_holders = Holders(self.rehearsal.inference.task.user_object, "task")
        frozen, samples = self._frozen_in_task(), self._frozen_samples()
        moving = [n for n, now in samples.items() if differs(self._first_samples.get(n), now, True)]
        kept = dict(smallest(frozen.items())) | {name: frozen[name] for name in moving}
        task = StateSnapshot(self._task_holders, kept.items())
        of_model = {
            n: holder for n, holder in self._volatile.items() if n not in self._task_holders
        }
        buffers = [(of_model[n], key, b, b.clone()) for n, key, b in _stored_buffers(of_model)]
        yield
        task.restore()
        for holder, key, buffer, values in buffers:
            # One that has grown is a cache, whose size its module has noted.
            if getattr(holder._buffers[key], "shape", None) == values.shape == buffer.shape:
                holder._buffers[key] = buffer
                if differs(buffer, values, is_exact=True):
                    buffer.data.copy_(values)


def refuse_writes_in_rehearsal(state: ForwardState, batch: Batch) -> None:
    """For a sharded model that runs only on its device, where no trial could watch its weights."""
    rehearsal = state.rehearsal
    with state.trying(), rehearsal.on_local_samples(), torch.enable_grad():
        rehearsal.seed(batch.step, 0)
        with watching_gathered_weights(rehearsal.inference.step) as written:
            rehearsal.run(batch.parts[0], None)
    for names in filter(None, state.world.gather(written)):
        raise lost_write(names[0].removeprefix("model."))


def _stored_buffers(holders: dict[str, Any]) -> Iterator[tuple[str, str, Tensor]]:
    for name, holder in holders.items():
        for key, buffer in getattr(holder, "_buffers", {}).items():
            if is_stored_buffer(holder, key) and is_dense(buffer):
                yield name, key, buffer


def _parameters_of(holders: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, holder in holders.items():
        named = holder._parameters if isinstance(holder, nn.Module) else {}
        yield from ((f"{name}.{key}", p) for key, p in named.items() if p is not None)


def _holds_state(holder: Any) -> bool:
    """Norms are left out, since their statistics have a policy of their own."""
    if not isinstance(holder, nn.Module) or isinstance(holder, _NormBase):
        return False
    return has_extra_state(holder) or any(is_stored_buffer(holder, key) for key in holder._buffers)
