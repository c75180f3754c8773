"""The same bits on any number of ranks.

Each micro-batch yields its gradients as one vector, and these are added in the order of the
micro-batches. Each rank adds up one slice, so memory grows with neither those nor the ranks.
"""

import torch
import torch.distributed as dist
from torch import nn

from ...data.batch import Batch
from ..tasks.task import Sums
from .base import Engine
from .inputs import EngineInputs


class BitwiseEngine(Engine):
    def _wrap(self, inputs: EngineInputs) -> None:
        self.loss_factor = 1
        self._sums = {own: _OrderedSum(own.parameters, self.mesh.data) for own in self.updates}

    def _accumulate(self, batch: Batch) -> list[Sums]:
        loss, gradient = self._loss_of(batch), self._sums[self.update]
        self.precision.scaled(gradient.vector.new_zeros(()))  # Sets the scaler up on an idle rank.
        gradient.begin()
        for part in batch.parts:
            gradient.vector.zero_()
            if not part.span.is_filler:
                with self.forward_state.micro_batch(part):
                    loss.backward(part)
            gradient.add()
        gradient.end()
        return loss.sums


class _OrderedSum:
    def __init__(self, parameters: list[nn.Parameter], ranks: int) -> None:
        sizes, self._ranks = [parameter.numel() for parameter in parameters], ranks
        slice_size = -(-sum(sizes) // ranks)
        self.vector = parameters[0].new_zeros(slice_size * ranks)
        """The parameters' gradients are views of it."""
        self._total = self.vector.new_zeros(slice_size)
        self._received = torch.empty_like(self.vector) if ranks > 1 else self.vector
        pieces = self.vector[: sum(sizes)].split(sizes)
        self._views = [(p, own.view(p.shape)) for p, own in zip(parameters, pieces, strict=True)]

    def begin(self) -> None:
        self._total.zero_()
        for parameter, view in self._views:
            parameter.grad = view

    def add(self) -> None:
        """Micro-batches are dealt out in turn, so within a round rank order is their order."""
        if self._ranks > 1:
            dist.all_to_all_single(self._received, self.vector)
        for piece in self._received.chunk(self._ranks):
            self._total.add_(piece)

    def end(self) -> None:
        if self._ranks > 1:
            dist.all_gather(list(self.vector.chunk(self._ranks)), self._total)
        else:
            self.vector.copy_(self._total)
