"""An exponential moving average of the weights, as torch.optim.swa_utils keeps one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .state import EngineState


class WeightAverage:
    """Each rank averages the slices that it holds: no buffers, and none of a task's parameters."""

    def __init__(
        self, state: EngineState, decay: float, release: Callable[[], None] | None
    ) -> None:
        self._state, self._decay, self._release = state, decay, release or (lambda: None)
        self._parameters = {n: p for n, p in state.parameters.items() if n not in state.of_task}

    def _pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        state, own = self._state, self._parameters
        for name in own.keys() - state.averages.keys():  # A fork has unfrozen it.
            state.averages[name] = state.held(own[name]).clone()
        averages = [state.local(state.averages[name]) for name in own]
        return averages, [state.local(state.held(p)) for p in own.values()]

    @torch.no_grad()
    def update(self) -> None:
        state = self._state
        if state.averages:
            torch._foreach_lerp_(*self._pairs(), 1 - self._decay)
        else:
            state.averages = {name: state.held(p).clone() for name, p in self._parameters.items()}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        yield
        self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        self._release()
        if self._state.averages:
            for average, weight in zip(*self._pairs(), strict=True):
                kept = weight.clone()
                weight.copy_(average)
                average.copy_(kept)
