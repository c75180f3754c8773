"""The gradient of a whole batch's loss, from one micro-batch at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...data.batch import Batch, MicroBatch
from ...general_util import UserError
from ...general_util.distributed.world import World
from ..tasks.task import Scores, Sums, copy_of, count_of
from .batch_norm import unpooled_batch_norm
from .collectives import gathered
from .task_step import StepCall

Engine = Any  # That of base.py, which imports this module.
_COMBINE = 2**62  # Takes a micro-batch's number in the seed, and is no micro-batch's.


def loss_of(engine: Engine, batch: Batch) -> "CountedLoss | CombinedLoss":
    return (CombinedLoss if engine.task.combines else CountedLoss)(engine, batch)


class CountedLoss:
    """A mean over samples or over the task's counted units, wherever in the batch those lie."""

    def __init__(self, engine: Engine, batch: Batch) -> None:
        self._engine, self._batch = engine, batch
        self.sums: list[Sums] = []
        self.counts = {
            part.span.number: 0 if part.span.is_filler else count_of(engine.task, part)
            for part in batch.parts
        }
        self._total = batch.size if engine.task.counts_samples else self._global_count(engine.world)

    def _global_count(self, world: World) -> float:
        if world.mesh.data == 1:
            return math.fsum(self.counts.values())
        # A slot for each micro-batch keeps the sum's rounding the same on any number of ranks.
        slots = torch.zeros(len(self.counts) * world.mesh.data, dtype=torch.float64)
        if self._engine.reports:
            slots[list(self.counts)] = torch.tensor(list(self.counts.values()), dtype=torch.float64)
        dist.all_reduce(slots, group=world.control)
        return math.fsum(slots.tolist())

    def weight_of(self, part: MicroBatch, scores: Scores) -> float:
        """What to multiply the micro-batch's loss by. This also notes its sums."""
        if not part.span.is_filler:
            self.sums.append(scores.sums)
        if not self.counts[part.span.number]:
            return 0.0
        if scores.units is None:
            return self._engine.loss_factor / self._batch.size
        return self._engine.loss_factor * scores.units / self._total

    def backward(self, part: MicroBatch) -> None:
        call = StepCall(part, self.counts[part.span.number])
        loss = self._engine.forward(self._batch.step, call)
        self._engine.backward(loss, self.weight_of(part, call.scores), part)


class CombinedLoss:
    """A loss of all samples' outputs together, by the method of GradCache.

    All micro-batches run without a graph, and the loss is differentiated with respect to their
    outputs. Each then runs again under the same seed, and takes its slice of that gradient.
    """

    def __init__(self, engine: Engine, batch: Batch) -> None:
        self._engine, self._batch = engine, batch
        self._kept: dict[str, Tensor] | None = None
        if len(batch.parts) == 1 and not engine.forward_state.surrounds_micro_batches:
            self._kept = self._forward(batch.parts[0])
            self._combine([{name: value.detach() for name, value in self._kept.items()}])
            return
        rows = []
        with engine.forward_state.leaving_no_trace() as keeping_changes:
            for part in batch.parts:
                engine.forward_state.begin(part)
                with torch.no_grad():
                    rows.append(self._forward(copy_of(part)))
            with keeping_changes():
                self._combine(rows)
        engine.forward_state.start_from_here(batch)

    def _combine(self, rows: list[dict[str, Tensor]]) -> None:
        engine, batch = self._engine, self._batch
        joined, self._places = join_rows(rows, batch.parts, engine.world)
        leaves = {k: v.requires_grad_() for k, v in joined.items() if v.is_floating_point()}
        if batch.sorted_places is not None:  # The task may pair samples by their places.
            places = torch.from_numpy(batch.sorted_places).to(engine.device, non_blocking=True)
            joined = {name: value[places] for name, value in joined.items()}
        engine.seed(batch.step, _COMBINE)
        with unpooled_batch_norm():  # Every rank has all the rows.
            scores = engine.task.combined(dict(joined), batch.size, engine.update.plan.phase)
        loss = scores.loss.mean()
        if leaves_of(loss) - set(leaves.values()):
            raise UserError(
                "the task's combine uses a parameter, which would get no gradient.\nReturn it from "
                "step with a row for each sample, as in model.scale.expand(len(inputs))."
            )
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        self._gradients = dict(zip(leaves, gradients, strict=True))
        self.sums = [scores.sums] if engine.world.mesh.data_rank == 0 else []

    def _forward(self, part: MicroBatch) -> dict[str, Tensor]:
        return self._engine.forward(self._batch.step, StepCall(part, part.size))

    def backward(self, part: MicroBatch) -> None:
        rows, self._kept = self._kept or self._forward(part), None
        outputs = {name: value for name, value in rows.items() if value.requires_grad}
        if not outputs:
            raise UserError("nothing that the task's step returns depends on the model's weights.")
        if part.span.is_filler:
            self._engine.backward(torch.stack([value.sum() for value in outputs.values()]), 0, part)
            return
        place = self._places[part.span.number]
        products = [(value * self._gradients[name][place]).sum() for name, value in outputs.items()]
        self._engine.backward(torch.stack(products), self._engine.loss_factor, part)


def join_rows(
    rows: list[dict[str, Tensor]], parts: list[MicroBatch], world: World
) -> tuple[dict[str, Tensor], dict[int, slice]]:
    """All ranks' rows in batch order, and where each micro-batch's lie among them."""
    local = [(0 if part.span.is_filler else part.size) for part in parts]
    shapes = [{name: (v.shape[1:], v.dtype) for name, v in of_part.items()} for of_part in rows]
    everyone: list[Any] = [(local, shapes)] * world.mesh.data
    if world.mesh.data > 1:
        everyone = world.gather((local, shapes))[:: world.mesh.tensor]
    if any(other != shapes[0] for _, of_rank in everyone for other in of_rank):
        raise UserError(
            "the task's step gives rows of different shapes in different micro-batches, so combine "
            "cannot get them joined.\nPool or pad them to one shape."
        )
    # The ranks take micro-batches in turn, so batch order is by round and then by rank.
    sizes = [of_rank[turn] for turn in range(len(parts)) for of_rank, _ in everyone]
    edges = [0, *itertools.accumulate(sizes)]
    joined = {}
    for name in shapes[0]:
        pieces = [of_part[name] for of_part in rows]
        if world.mesh.data > 1:
            padded = pieces[0].new_zeros(len(pieces), max(sizes), *pieces[0].shape[1:])
            for slot, piece in zip(padded, pieces, strict=True):
                slot[: len(piece)] = piece[: len(slot)]
            pieces = list(torch.stack(gathered(padded, world.data_group), 1).flatten(0, 1))
        joined[name] = torch.cat([piece[:size] for piece, size in zip(pieces, sizes, strict=True)])
    return joined, dict(enumerate(itertools.starmap(slice, itertools.pairwise(edges))))


def nodes_of(*losses: Tensor) -> set[Any]:
    seen, pending = set(), list[Any](loss.grad_fn for loss in losses)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen


def leaves_of(*losses: Tensor) -> set[Tensor]:
    """The tensors that a backward pass from these would give gradients to."""
    return {node.variable for node in nodes_of(*losses) if hasattr(node, "variable")}


def drop_nans_in_backward(loss: Tensor) -> None:
    """For a loss of weight zero whose samples still reach the other ranks' through BatchNorm."""

    def cleaned(gradients: Any, _arriving: Any) -> Any:
        return tuple(g if g is None or g.is_sparse else g.nan_to_num(0, 0, 0) for g in gradients)

    for node in nodes_of(loss):
        if not hasattr(node, "variable"):
            node.register_hook(cleaned)


@contextmanager
def zeroed_gradients(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Backward passes add zeros to these tensors' gradients, even where they compute NaN."""
    with ExitStack() as stack:
        for tensor in tensors:
            stack.enter_context(tensor.register_hook(torch.zeros_like))
        yield
