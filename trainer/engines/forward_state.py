"""One policy, under all engines, for what a forward pass changes: buffers and attributes.

By default a forward pass stands for the whole batch. Each micro-batch then starts from the step's
state, and all must leave the same. With the user's own trainer.micro_batch_size, they follow each
other as on one rank. State that follows the samples cannot do that across ranks, and is refused.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from ...data.batch import Batch, MicroBatch
from ...general_util import compat
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.seeding import generators_in, keeping_generators
from ...general_util.tensors import checksum, is_dense, map_tensors
from ..config.schema import Settings
from ..tasks.task import copy_of, count_of
from .batch_norm import BatchNorms
from .collectives import broadcast_all
from .guards import before_writes
from .inference import Inference
from .inputs import Cut
from .modules import replaced
from .precision import Precision
from .state_tree import (
    Holders,
    Kept,
    Place,
    Snapshot,
    StateTree,
    differs,
    has_extra_state,
    is_stored_buffer,
    smallest,
    users_scopes,
)
from .task_step import StepCall
from .traits import traits_of

# Forward passes in training mode that are no part of training, and have no backward pass.


@dataclass
class Rehearsal:
    """Every rank must make the same passes, since they may gather weights or cross stages."""

    inference: Inference
    precision: Precision
    """That of training."""
    seed: Callable[[int, int], None]
    norms: BatchNorms
    lead_in: Callable[[MicroBatch], None] | None = None
    """Gives a phase what the earlier ones would have kept for it, of the same samples."""
    compares_norms: bool = True
    """Whether the next real pass must call each BatchNorm as often as these passes do."""

    @contextmanager
    def prepared(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(replaced(self.inference.step, "runs_compiled", False))
            stack.enter_context(self.inference.task.rehearsing())
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield
        if self.inference.release_parameters:
            self.inference.release_parameters()

    def __call__(
        self, part: MicroBatch, step: int, number: int, *contexts: AbstractContextManager[Any]
    ) -> tuple[StepCall, Any]:
        """The call, and what it gave. That is None on a pipeline's earlier stages."""
        self.seed(step, number)
        with ExitStack() as stack:
            for context in (torch.no_grad(), *contexts):
                stack.enter_context(context)
            if self.lead_in:
                self.lead_in(part)
            return self.run(part, self.inference.step.phase)

    def run(self, part: MicroBatch, phase: str | None) -> tuple[StepCall, Any]:
        """A bare pass. None stands for all phases."""
        part, task, step = copy_of(part), self.inference.task, self.inference.step
        call = StepCall(part, part.size if task.combines else count_of(task, part))
        is_compared = phase == step.phase and self.compares_norms
        with self.norms.rehearsing(part.size, is_compared), replaced(step, "phase", phase):
            return call, self.inference.forward(call)

    @contextmanager
    def on_own_samples(self) -> Iterator[None]:
        """Where each rank has other samples, and so may call other layers."""
        roll_call = self.inference.roll_call
        with (
            replaced(self, "compares_norms", False),
            roll_call.during("rehearsal") if roll_call else nullcontext(),
            self.precision.autocast(),
        ):
            yield


# The running statistics of norms, when the ranks each take some of a step's micro-batches.


class RunningStatistics:
    """Makes them those of one rank that takes the micro-batches in order.

    Each micro-batch starts from the step's statistics. An update is affine, so what the
    micro-batches changed, and how often each called the layer, is enough to chain them afterwards.
    """

    def __init__(self, model: nn.Module, world: World, in_order: bool = True) -> None:
        """Without `in_order`, it gives InstanceNorm alone the statistics of the whole batch."""
        self._world, self._in_order = world, in_order
        self._norms: list[Any] = [
            module
            for module in model.modules()
            if isinstance(module, _NormBase)
            and (in_order or not isinstance(module, _BatchNorm))
            and module.running_mean is not None
            and module.running_mean.numel()  # It may be another stage's.
        ]
        sizes = torch.tensor([2 * norm.num_features for norm in self._norms], dtype=torch.int64)
        self._layer_of = torch.arange(len(sizes)).repeat_interleave(sizes).to(world.device)

    def __bool__(self) -> bool:
        return bool(self._norms)

    def _note_call(self, place: int, norm: Any, _inputs: Any) -> None:
        self._uncounted_calls[place] += norm.training and bool(norm.momentum)

    def _read(self) -> tuple[Tensor, Tensor]:
        return torch.cat(self._statistics), torch.stack(self._counters)

    @torch.no_grad()
    def _write(self, statistics: Tensor, counters: Tensor) -> None:
        pieces = statistics.split([len(tensor) for tensor in self._statistics])
        torch._foreach_copy_(self._statistics, pieces)
        torch._foreach_copy_(self._counters, counters.unbind())

    def begin_step(self) -> None:
        # Through `data`, since a pipeline's earlier micro-batches still have them in their graphs.
        pairs = [(norm.running_mean, norm.running_var) for norm in self._norms]
        self._statistics = [tensor.data for pair in pairs for tensor in pair]
        self._counters = [norm.num_batches_tracked.data for norm in self._norms]
        self._start = self._read()
        self._changes: dict[int, Tensor] = {}

    @contextmanager
    def micro_batch(self, number: int) -> Iterator[None]:
        self._uncounted_calls = [0] * len(self._norms)
        with ExitStack() as hooks:
            for place, norm in enumerate(self._norms):
                if not isinstance(norm, _BatchNorm):  # InstanceNorm leaves its counter at zero.
                    hook = partial(self._note_call, place)
                    hooks.enter_context(norm.register_forward_pre_hook(hook))
            yield
        (statistics, counters), (first, counted) = self._read(), self._start
        exact = torch.promote_types(first.dtype, torch.float32)
        calls = counters - counted
        if any(self._uncounted_calls):
            calls += _uploaded(self._uncounted_calls, calls)
        self._changes[number] = torch.cat([statistics.to(exact) - first, calls.to(exact)])
        self._write(first, counted)

    def end_step(self, sizes: list[int]) -> None:
        """`sizes` are those of the whole batch's micro-batches."""
        count = len(sizes)
        (first, counted), ranks = self._start, self._world.mesh.data
        exact = torch.promote_types(first.dtype, torch.float32)
        nothing = first.new_zeros(len(first) + len(counted), dtype=exact)
        numbers = range(self._world.mesh.data_rank, -(-count // ranks) * ranks, ranks)
        changes = torch.stack([self._changes.get(number, nothing) for number in numbers])
        if ranks > 1:
            by_rank = [torch.empty_like(changes) for _ in range(ranks)]
            dist.all_gather(by_rank, changes, self._world.data_group)
            changes = torch.stack(by_rank, 1).flatten(0, 1)
        changes, calls = changes[:count].split([len(first), len(counted)], 1)
        if not self._in_order:  # They are means over the samples.
            shares = _uploaded([size / sum(sizes) for size in sizes], nothing)
            self._write(first + (shares[:, None] * changes).sum(0), counted)
            return
        momenta = [-1.0 if norm.momentum is None else norm.momentum for norm in self._norms]
        momentum, before = _uploaded(momenta, nothing), counted.to(exact)
        # Without a momentum, the statistics are the mean over all calls so far.
        is_mean, after = momentum < 0, before + calls.sum(0)
        kept = torch.where(is_mean, 1.0, (1 - momentum) ** calls)[:, self._layer_of]
        weights = torch.where(is_mean, (before + calls) / after.clamp(min=1), 1.0)
        total = torch.zeros_like(changes[0])
        for factor, change in zip(kept, changes * weights[:, self._layer_of], strict=True):
            total = total * factor + change
        is_counted = _uploaded([isinstance(norm, _BatchNorm) for norm in self._norms], counted)
        self._write(first + total, counted + calls.sum(0).long() * is_counted)


def _uploaded(values: list[Any], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


_SAMPLED_VALUES = 256


class ForwardState:
    """Every method is collective."""

    example: MicroBatch
    """A few samples, from the latest check."""

    def __init__(self, rehearsal: Rehearsal, cut: Cut, settings: Settings) -> None:
        self.rehearsal, self.cut, self.world = rehearsal, cut, rehearsal.inference.world
        step, trainer, ranks = rehearsal.inference.step, settings.trainer, self.world.mesh.data
        self.holders: dict[str, Any] = {}
        self._scripted = [
            (f"{name}.{key}", tensor)
            for name, module in step.model.named_modules()
            if isinstance(module, torch.jit.ScriptModule)
            for key, tensor in (
                *module.named_parameters("", False),
                *module.named_buffers("", False),
            )
        ]
        """TorchScript's modules are no holders, so all their tensors count as parameters."""
        self._is_approximate, self._is_bitwise = trainer.approximate, trainer.bitwise
        self._isolates = not cut.micro_batch_size_is_set or (
            trainer.bitwise and trainer.approximate
        )
        self.runs_in_order = ranks == 1 and not self._isolates
        self.is_replicated = ranks == self.world.size and not traits_of(settings).shards_weights
        self._statistics = self._in_order = RunningStatistics(step.with_task(), self.world)
        self._averaged = RunningStatistics(step.with_task(), self.world, in_order=False)
        self._changing: set[str] = set()
        """The holders and parameters that a forward pass has been seen to change."""
        self.has_changes = False
        """Whether there are such on any rank."""
        self.find_holders()
        self._starts: list[Snapshot] = []
        self._chains = False
        self._mismatches: dict[str, Tensor] = {}
        self._compared = True
        self._first_samples = self._frozen_samples()

    def find_holders(self) -> None:
        """Again before passes that must leave no trace, since the steps may have made new ones."""
        step = self.rehearsal.inference.step
        of_model, self._tasks_own = Holders(step.model), Holders(step.task.user_object, "task")
        self.holders |= of_model | self._tasks_own
        self.opaque = of_model.opaque + self._tasks_own.opaque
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

    def snapshot(self) -> Snapshot:
        """Of everything, which is too slow for each step."""
        parameters = dict(smallest(self._parameters())) | dict(self._volatile_parameters)
        return Snapshot(self.holders, parameters.items(), self._scopes)

    @contextmanager
    def trying(self) -> Iterator[Snapshot]:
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

    def completing(self, snapshot: Snapshot) -> AbstractContextManager[None]:
        """Meanwhile, a parameter that was too large for the snapshot joins it if it is changed."""
        rest = [named for named in self._parameters() if named[0] not in snapshot.parameters]
        return before_writes(rest, snapshot.keep)

    def note_changing(self, names: set[str]) -> None:
        if names - self._changing:
            self._changing |= names
            self._select_volatile()

    def _volatile_snapshot(self) -> Snapshot:
        return Snapshot(self._volatile, self._volatile_parameters)

    def note_changes(self, before: Snapshot, after: Snapshot) -> bool:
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
        if ranks > 1 and (count < ranks or self._is_approximate):
            self._take_first_ranks()  # Some have had only fillers, or have gone their own way.

    def start_from_here(self, batch: Batch) -> None:
        """The present state is the one before the batch's micro-batches."""
        count, ranks = self.cut.micro_batches_in(batch), self.world.mesh.data
        if self._chains:
            self._statistics.begin_step()
        self._starts, self._ends = [], list[Snapshot]()
        if self._isolates and len(batch.parts) > 1 and (self._volatile or self.has_changes):
            self._starts = [self._volatile_snapshot()] * count
        elif self.has_changes and not (self._isolates or self._is_approximate) and ranks > 1:
            self._foresee(batch.step, count)

    @property
    def surrounds_micro_batches(self) -> bool:
        """Whether this step's forward passes must each run within `micro_batch`."""
        return self._chains or bool(self._starts) or self._is_bitwise

    def _foresee(self, step: int, count: int) -> None:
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
        with ExitStack() as stack:
            if self._chains:
                stack.enter_context(self._statistics.micro_batch(number))
            yield
        if kept:
            kept.restore()
        elif self._starts and is_real and not self._ends:
            self._ends = [self._volatile_snapshot()] * len(self._starts)
        elif self._starts and is_real and not self._is_approximate:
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
        before = Snapshot(holders, self._volatile_parameters)

        @contextmanager
        def keeping() -> Iterator[None]:
            start = Snapshot(holders)
            yield
            end = Snapshot(holders)
            lasting.update((k, end.values[k]) for k in start.differences(end) if k in end.values)

        yield keeping
        before.restore()
        for (name, key), kept in lasting.items():
            setattr(holders[name], key, kept.restore())

    def _note_mismatches(self, expected: Snapshot) -> None:
        """On the device, which nothing here waits for."""
        for (name, key), kept in expected.values.items():
            holder = self.holders[name]
            if is_stored_buffer(holder, key) and is_dense(kept.content):
                has_parted, label = differs(holder._buffers[key], kept.content), f"{name}.{key}"
                self._mismatches[label] = has_parted | self._mismatches.get(label, False)

    def _take_first_ranks(self) -> None:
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
        for names in filter(None, world.gather([] if self._is_approximate else parted)):
            raise self.refusal(names[0])

    def _parted_between_ranks(self) -> list[str]:
        """Those that differ only by rounding, as on a GPU, get data rank 0's values."""
        tensors = {
            f"{name}.{key}": buffer
            for name, holder in self.holders.items()
            for key, buffer in getattr(holder, "_buffers", {}).items()
            if is_stored_buffer(holder, key)
        } | dict(self._parameters())
        tensors = {name: tensor for name, tensor in tensors.items() if is_dense(tensor)}
        sums = [checksum(tensor).to(self.world.device) for tensor in tensors.values()]
        sums = torch.stack(sums).tolist() if sums else []
        own = {n: (t.shape, total) for (n, t), total in zip(tensors.items(), sums, strict=True)}
        mesh = self.world.mesh
        everyone = self.world.gather(own)[self.world.rank % (mesh.tensor * mesh.pipeline) :]
        first, *others = everyone[:: mesh.tensor * mesh.pipeline]
        names = sorted({n for other in others for n, _ in first.items() ^ other.items()})
        resized = [n for n in names if len({of.get(n, [None])[0] for of in [first, *others]}) > 1]
        names = [name for name in names if name not in resized]
        ours = [tensors[name].detach().clone() for name in names]
        broadcast_all([tensors[name].data for name in names], self.world.data_group)
        # Only a callback can have parted a norm's statistics, as it may where it samples on rank 0.
        norms = {name for name, holder in self.holders.items() if isinstance(holder, _NormBase)}
        ours = [
            tensors[n] if n.rpartition(".")[0] in norms else was
            for n, was in zip(names, ours, strict=True)
        ]
        return resized + [n for n, was in zip(names, ours, strict=True) if differs(was, tensors[n])]

    def _frozen_in_task(self) -> dict[str, Tensor]:
        named = _parameters_of(self._tasks_own)
        return {name: own for name, own in named if is_dense(own) and not own.requires_grad}

    def _frozen_samples(self) -> dict[str, Tensor]:
        """Enough to tell a teacher that moves from one that need not be copied."""
        frozen = self._frozen_in_task().items()
        return {name: own.detach().flatten()[:_SAMPLED_VALUES].clone() for name, own in frozen}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Held-out samples change neither the task nor the model's stored buffers."""
        self.compare_copies()
        self._tasks_own = Holders(self.rehearsal.inference.task.user_object, "task")
        frozen, samples = self._frozen_in_task(), self._frozen_samples()
        moving = [n for n, own in samples.items() if differs(self._first_samples.get(n), own, True)]
        kept = dict(smallest(frozen.items())) | {name: frozen[name] for name in moving}
        task = Snapshot(self._tasks_own, kept.items())
        buffers = [
            (holder, key, buffer, buffer.clone())
            for name, holder in self._volatile.items()
            for key, buffer in getattr(holder, "_buffers", {}).items()
            if name not in self._tasks_own and is_stored_buffer(holder, key) and is_dense(buffer)
        ]
        yield
        task.restore()
        for holder, key, buffer, values in buffers:
            # One that has grown is a cache, whose size its module has noted.
            if getattr(holder._buffers[key], "shape", None) == values.shape == buffer.shape:
                holder._buffers[key] = buffer
                if differs(buffer, values, is_exact=True):
                    buffer.data.copy_(values)


def _parameters_of(holders: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, holder in holders.items():
        own = holder._parameters if isinstance(holder, nn.Module) else {}
        yield from ((f"{name}.{key}", p) for key, p in own.items() if p is not None)


def _holds_state(holder: Any) -> bool:
    """Norms are left out, since their statistics have a policy of their own."""
    if not isinstance(holder, nn.Module) or isinstance(holder, _NormBase):
        return False
    return has_extra_state(holder) or any(is_stored_buffer(holder, key) for key in holder._buffers)
