"""The same bits on any number of ranks.

Each micro-batch starts from the step's buffers, and yields one vector: its gradients, then its
change to BatchNorm's statistics. These are added in the order of the micro-batches. Each rank
adds up one slice, so memory grows with neither the micro-batches nor the ranks.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from ...data.batch import Batch
from ..tasks.task import Sums
from .base import Engine, EngineInputs
from .collectives import broadcast_all
from .model.modules import running_statistics


class BitwiseEngine(Engine):
    isolates_micro_batches = True

    def __init__(self, inputs: EngineInputs) -> None:
        super().__init__(inputs)
        self.loss_factor = 1
        self._statistics = running_statistics(self.model)
        tensors = [*self._trained, *self._statistics]
        sizes, ranks = [tensor.numel() for tensor in tensors], self.mesh.data
        slice_size = -(-sum(sizes) // ranks)
        self._vector = self._trained[0].new_zeros(slice_size * ranks)
        self._total = self._vector.new_zeros(slice_size)
        self._received = torch.empty_like(self._vector) if ranks > 1 else self._vector
        pieces = self._vector[: sum(sizes)].split(sizes)
        views = [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
        self._changes = views[len(self._trained) :]
        self._views = views
        self._clear_gradients()

    def _accumulate(self, batch: Batch) -> list[Sums]:
        start = [buffer.clone() for buffer in self.model.buffers()]
        start_statistics = [tensor.clone() for tensor in self._statistics]
        after_first, loss = start, self._loss_of(batch)
        self._total.zero_()
        self.precision.scaled(self._total.new_zeros(()))  # Sets the scaler up on an idle rank too.
        for part in batch.parts:
            self._vector.zero_()
            if not part.span.is_filler:
                loss.backward(part)
                if self._statistics:
                    _assign(self._changes, self._statistics)
                    torch._foreach_sub_(self._changes, start_statistics)
                    torch._foreach_mul_(self._changes, part.size / batch.size)
                if part.span.number == 0:
                    after_first = [buffer.clone() for buffer in self.model.buffers()]
                _assign(list(self.model.buffers()), start)
            self._add_in_order()
        if self.mesh.data > 1:
            dist.all_gather(list(self._vector.chunk(self.mesh.data)), self._total)
            broadcast_all(after_first, None)
        else:
            self._vector.copy_(self._total)
        # Counters and other buffers follow the first micro-batch; statistics follow them all.
        _assign(list(self.model.buffers()), after_first)
        if self._statistics:
            _assign(self._statistics, start_statistics)
            torch._foreach_add_(self._statistics, self._changes)
        return loss.sums

    def _add_in_order(self) -> None:
        """Micro-batches are dealt out in turn, so within a round rank order is their order."""
        if self.mesh.data > 1:
            dist.all_to_all_single(self._received, self._vector)
        for piece in self._received.chunk(self.mesh.data):
            self._total.add_(piece)

    def _clear_gradients(self) -> None:
        """They are views of the vector, which each micro-batch clears. A callback may drop them."""
        for parameter, view in zip(self._trained, self._views, strict=False):
            if parameter.grad is not view:
                parameter.grad = view


@torch.no_grad()
def _assign(targets: list[Tensor], values: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, values)
