"""Randomness as a function of a key, so that no generator state is ever stored.

The mixing function is SplitMix64's. Being plain integer arithmetic, it gives the same sample order
under every version of torch and NumPy.
"""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, IntEnum
from typing import Any

import numpy as np
import torch

_MASK = 2**64 - 1
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MAX_SORTED, _FEISTEL_ROUNDS = 2**16, 8


class Stream(IntEnum):
    """Independent uses of one seed. Stored runs depend on these numbers."""

    ORDER = 1
    AUGMENTATION = 2
    MODEL = 3
    SPLIT = 4
    SYNTHETIC = 5
    ALTERNATION = 6
    MIXTURE = 7


def _mix(value: Any) -> Any:
    value = ((value ^ (value >> 30)) * _FIRST) & _MASK
    value = ((value ^ (value >> 27)) * _SECOND) & _MASK
    return value ^ (value >> 31)


def derive(key: int, *parts: int) -> int:
    """A 64-bit key that depends on `key` and on each part, in order."""
    for part in parts:
        key = _mix((key * _GAMMA + part + _GAMMA) & _MASK)
    return key


def derive_each(key: int, indices: np.ndarray) -> np.ndarray:
    """`derive(key, index)` for each index, as uint64."""
    return _mix(indices.astype(np.uint64) + np.uint64((key * _GAMMA + _GAMMA) & _MASK))


def permutation(key: int, size: int, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Positions `start` to `stop` of a shuffle of range(size), without making all of a large one.

    Up to 65,536 indices are sorted by their derived keys, which never tie. More go through a
    Feistel network, which would not mix a few indices evenly.
    """
    if size <= _MAX_SORTED:
        return np.argsort(derive_each(key, np.arange(size)))[start:stop]
    side = math.isqrt(size - 1) + 1
    shifts = [
        (derive_each(derive(key, number), np.arange(side)) % np.uint64(side)).astype(np.int64)
        for number in range(_FEISTEL_ROUNDS)
    ]

    def shuffled_in_square(values: np.ndarray) -> np.ndarray:
        row, column = np.divmod(values, side)
        for shift in shifts:
            row += shift[column]
            row, column = column, row - side * (row >= side)
        return row * side + column

    order = shuffled_in_square(np.arange(*slice(start, stop).indices(size)))
    # The square has a few places too many. Going on from one of those stays one-to-one.
    while (outside := np.flatnonzero(order >= size)).size:
        order[outside] = shuffled_in_square(order[outside])
    return order


class GlobalGenerator(Enum):
    """The generators on the CPU that users' code may draw from."""

    TORCH, NUMPY, PYTHON = range(3)

    def seed(self, key: int) -> None:
        if self is GlobalGenerator.TORCH:
            torch.default_generator.manual_seed(key)
        elif self is GlobalGenerator.NUMPY:
            np.random.seed(key % 2**32)
        else:
            random.seed(key)

    def draw(self) -> float:
        if self is GlobalGenerator.TORCH:
            return torch.rand((), dtype=torch.float64, device="cpu").item()
        return np.random.random() if self is GlobalGenerator.NUMPY else random.random()


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Leave the caller's random streams where they were."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
