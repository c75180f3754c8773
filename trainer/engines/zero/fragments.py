"""Stepping the optimizer on each parameter's own piece of ZeRO's flat partitions.

On a flat partition, an optimizer could neither leave out a parameter that got no gradient, nor
count the steps of each.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...optim.groups import start_late_momentum


class Fragment(NamedTuple):
    """The part of one parameter that this rank updates."""

    values: nn.Parameter
    """A view of the partition."""
    in_partition: int
    in_parameter: int

    def of(self, whole: Tensor) -> Tensor:
        return whole.flatten().narrow(0, self.in_parameter, len(self.values))


class ZeroOptimizer(torch.optim.Optimizer):
    """What DeepSpeed gets. It replaces this one's parameters by its partitions, from stage 1 on."""

    def __init__(self, inner: torch.optim.Optimizer) -> None:
        groups = [{"params": list(g["params"]), "lr": g["lr"]} for g in inner.param_groups]
        super().__init__(groups, {})
        self.inner, self.unused = inner, set[Tensor]()
        self.fragments: dict[Tensor, Fragment] = {}
        self._by_partition: dict[Tensor, list[Tensor]] = {}
        self._is_split = False
        self._group_of = {p: group for group in inner.param_groups for p in group["params"]}

    def split(self, zero: Any, stage: int, data_rank: int) -> None:
        """Hand the inner optimizer the fragments in place of the parameters."""
        self._is_split = True
        for partition, parameters in _partitions(zero, stage):
            offset = 0
            for parameter in parameters:
                if stage == 3:  # An equal slice of each, padded at the end.
                    size = parameter.partition_numel()
                    places = offset, min(size * data_rank, parameter.ds_numel)
                    offset, size = offset + size, min(size, parameter.ds_numel - places[1])
                elif mapping := parameter._hp_mapping:
                    places = mapping.hp_fragment_address.start, mapping.lp_fragment_address.start
                    size = mapping.hp_fragment_address.numel
                else:
                    size = 0
                if size:
                    values = nn.Parameter(partition.detach().narrow(0, places[0], size))
                    self.fragments[parameter] = Fragment(values, *places)
                    self._by_partition.setdefault(partition, []).append(parameter)
        for group in self.inner.param_groups:
            for parameter in group["params"]:
                self._split_state(parameter)
            held = [self.fragments[p].values for p in group["params"] if p in self.fragments]
            group["params"][:] = held

    def _split_state(self, parameter: Any) -> None:
        """Adagrad, for one, makes its state in its constructor."""
        state, fragment = self.inner.state.pop(parameter, {}), self.fragments.get(parameter)
        shape = getattr(parameter, "ds_shape", parameter.shape)
        for key, value in state.items() if fragment else ():
            if fragment and key != "step" and getattr(value, "shape", None) == shape:
                value = fragment.of(value).to(fragment.values.device, copy=True)
            self.inner.state[self.fragments[parameter].values][key] = value

    def step(self, closure: Any = None) -> Any:
        if not self._is_split:
            for parameter in self.unused:
                parameter.grad = None
            start_late_momentum(self.inner, len(self._group_of))
            return self.inner.step()
        # DeepSpeed offers one partition at a time.
        for partition in (p for group in self.param_groups for p in group["params"]):
            if partition.grad is not None and partition in self._by_partition:
                self._step_on(partition, partition.grad)
        return None

    def _step_on(self, partition: Tensor, gradient: Tensor) -> None:
        parameters = self._by_partition[partition]
        used = [self.fragments[p] for p in parameters if p not in self.unused]
        for values, start, _ in used:
            values.grad = gradient.narrow(0, start, len(values))
        # Only that group, since some optimizers count their steps in each.
        groups, self.inner.param_groups = self.inner.param_groups, [self._group_of[parameters[0]]]
        start_late_momentum(self.inner, len(self.fragments))
        self.inner.step()
        self.inner.param_groups = groups
        for fragment in used:
            fragment.values.grad = None


def _partitions(zero: Any, stage: int) -> list[tuple[Tensor, list[Any]]]:
    if stage == 3:
        return list(zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True))
    return list(zip(zero.single_partition_of_fp32_groups, zero.bit16_groups, strict=True))
