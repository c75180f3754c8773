"""Running an engine's model for evaluation, in fp32, as the saved weights would run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...data.batch import MicroBatch
from ...general_util.distributed.world import World
from .collectives import broadcast_all


@dataclass
class Inference:
    model: nn.Module
    world: World
    forward: Callable[[MicroBatch], Any]
    release_parameters: Callable[[], None] | None = None
    """For sharded parameters, which stay gathered when no backward pass follows."""

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Every rank uses data rank 0's BatchNorm statistics, since those are the ones saved."""
        self._switch_mode(training=False)
        if self.world.mesh.data > 1:
            broadcast_all(self.model.buffers(), self.world.data_group)
        with torch.no_grad():
            yield
        self._switch_mode(training=True)

    def _switch_mode(self, training: bool) -> None:
        if self.release_parameters:
            self.release_parameters()
        self.model.train(training)

    def __call__(self, part: MicroBatch) -> Any:
        # Where parameters are sharded, the other ranks need this one's even for a filler.
        return None if part.span.is_filler and not self.release_parameters else self.forward(part)
