"""Adding up sums over ranks, exactly, and without waiting for the device in each step."""

import itertools
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...general_util.distributed.world import World
from ..tasks.task import Sums


class Tally:
    def __init__(self, world: World) -> None:
        self._world = world
        self._waiting: list[tuple[int, Sums]] = []

    def add(self, label: int, sums: Sums) -> None:
        self._waiting.append((label, sums))

    def collect(self) -> dict[int, dict[str, float]]:
        """Each label's totals over all ranks. fsum's result does not depend on who held what."""
        own: list[tuple[int, str, float]] = []
        # One transfer from the device for each name and type, rather than one for each value.
        columns: dict[Any, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
        for label, sums in self._waiting:
            for name, value in sums.items():
                if not isinstance(value, (int, float)):
                    labels, values = columns[name, value.dtype, value.device]
                    labels.append(label)
                    values.append(value)
                else:
                    own.append((label, name, value))
        self._waiting.clear()
        for (name, *_), (labels, values) in columns.items():
            own += zip(labels, itertools.repeat(name), torch.stack(values).tolist())
        terms: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for of_rank in self._world.gather(own):
            for label, name, number in of_rank:
                terms[label][name].append(number)
        return {
            label: {name: _total(numbers) for name, numbers in named.items()}
            for label, named in terms.items()
        }


def _total(numbers: list[float]) -> float:
    try:
        return math.fsum(numbers)
    except ValueError:  # Infinities of both signs.
        return math.nan
