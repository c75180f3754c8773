"""Keeping ZeRO's collectives in one order on all ranks, whichever layers each rank calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..gradient_use import shared_under_checkpointing
from ..roll_call import RollCall


class GradientOrder:
    """Stage 2 reduces gradients as they arrive. This makes them arrive from the last one down."""

    def __init__(self, zero: Any, names: dict[Tensor, str], waits_for_all: bool) -> None:
        """`waits_for_all` is for a backward pass that has blocking collectives of its own."""
        groups = {p: number for number, group in enumerate(zero.bit16_groups) for p in group}
        self._order = [(p, groups[p]) for p in reversed(names) if p in groups]
        self._places = {parameter: place for place, (parameter, _) in enumerate(self._order)}
        self._names, self._waits_for_all = names, waits_for_all
        self._next = 0
        self._process: Callable[[Tensor, int], None] = zero.process_gradients
        self._epilogue = zero.overlapping_partition_gradients_reduce_epilogue
        zero.process_gradients = self._arrived
        zero.overlapping_partition_gradients_reduce_epilogue = self._finish

    def _arrived(self, parameter: Tensor, _group: int) -> None:
        if self._places[parameter] < self._next:
            raise shared_under_checkpointing(self._names[parameter])
        while not self._waits_for_all and self._next < len(self._order):
            if self._order[self._next][0].grad is None:
                return
            self._release()

    def _release(self) -> None:
        self._next += 1
        self._process(*self._order[self._next - 1])

    def _finish(self) -> None:
        for parameter, _ in self._order[self._next :]:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            self._release()
        self._next = 0
        self._epilogue()


def announce_layers(zero: Any, model: nn.Module, names: dict[Tensor, str], roll: RollCall) -> None:
    """Stage 3 gathers in each layer's call, and reduces each gradient as it arrives."""
    layers = {module: name for name, module in model.named_modules() if name}
    coordinator = zero.parameter_offload.get_param_coordinator()
    prologue, reduce = coordinator.trace_prologue, zero.reduce_ready_partitions_and_remove_grads

    def before_gathering(module: nn.Module) -> None:
        roll.announce(layers.get(module, "the model"))
        prologue(module)

    def before_reducing(parameter: Tensor) -> None:
        roll.announce(f"for the gradient of {names[parameter]}")
        reduce(parameter)

    coordinator.trace_prologue = before_gathering
    zero.reduce_ready_partitions_and_remove_grads = before_reducing
