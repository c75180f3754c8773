"""Adding up sums over ranks, exactly, and without waiting for the device in each step."""

import math
from collections import defaultdict

import torch

from ...general_util.distributed.world import World
from ..tasks.supervised import Sums


class Tally:
    def __init__(self, world: World) -> None:
        self._world = world
        self._waiting: list[tuple[int, Sums]] = []

    def add(self, label: int, sums: Sums) -> None:
        self._waiting.append((label, sums))

    def collect(self) -> dict[int, dict[str, float]]:
        """Each label's totals over all ranks. fsum's result does not depend on who held what."""
        columns: dict[str, tuple[list[int], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
        for label, sums in self._waiting:
            for name, value in sums.items():
                columns[name][0].append(label)
                columns[name][1].append(value)
        self._waiting.clear()
        own = {n: (labels, torch.stack(values).tolist()) for n, (labels, values) in columns.items()}
        terms: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for of_rank in self._world.gather(own):
            for name, (labels, numbers) in of_rank.items():
                for label, number in zip(labels, numbers, strict=True):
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
