"""The same bits on any number of ranks.

Each micro-batch yields its gradients as one vector, and these are added in the order of the
micro-batches. Each rank adds up one slice, so memory grows with neither those nor the ranks.
"""

import torch
import torch.distributed as dist

from ...data.batch import Batch
from ..tasks.task import Sums
from .base import Engine
from .inputs import EngineInputs


class BitwiseEngine(Engine):
    def _wrap(self, inputs: EngineInputs) -> None:
        self.loss_factor = 1
        sizes, ranks = [parameter.numel() for parameter in self._trained], self.mesh.data
        slice_size = -(-sum(sizes) // ranks)
        self._vector = self._trained[0].new_zeros(slice_size * ranks)
        self._total = self._vector.new_zeros(slice_size)
        self._received = torch.empty_like(self._vector) if ranks > 1 else self._vector
        pieces = self._vector[: sum(sizes)].split(sizes)
        self._views = [own.view(p.shape) for own, p in zip(pieces, self._trained, strict=True)]

    def _accumulate(self, batch: Batch) -> list[Sums]:
        loss = self._loss_of(batch)
        self._total.zero_()
        self.precision.scaled(self._total.new_zeros(()))  # Sets the scaler up on an idle rank too.
        for parameter, view in zip(self._trained, self._views, strict=True):
            parameter.grad = view
        for part in batch.parts:
            self._vector.zero_()
            if not part.span.is_filler:
                with self.forward_state.micro_batch(part):
                    loss.backward(part)
            self._add_in_order()
        if self.mesh.data > 1:
            dist.all_gather(list(self._vector.chunk(self.mesh.data)), self._total)
        else:
            self._vector.copy_(self._total)
        return loss.sums

    def _add_in_order(self) -> None:
        """Micro-batches are dealt out in turn, so within a round rank order is their order."""
        if self.mesh.data > 1:
            dist.all_to_all_single(self._received, self._vector)
        for piece in self._received.chunk(self.mesh.data):
            self._total.add_(piece)
