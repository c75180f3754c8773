"""Randomness as a function of a key, so that no generator state is ever stored.

The mixing function is SplitMix64's. Being plain integer arithmetic, it gives the same sample order
under every version of torch and NumPy.
"""

import functools
import inspect
import math
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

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


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Leave the caller's random streams where they were."""
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        yield


GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GLOBAL = (np.random.mtrand._rand, random._inst, torch.default_generator)
_DATA = (str, bytes, int, float, torch.Tensor, np.ndarray, np.generic, type(None))
# Generators lie near the top of a dataset or a transform. Beyond this, it is all samples.
_MAX_DEPTH, _MAX_VISITED, _MAX_ITEMS = 8, 20_000, 2_000


@dataclass(frozen=True, eq=False)
class HeldGenerator:
    """A random generator of any kind that a user's object holds, so that it is seeded and saved."""

    generator: Any
    salt: int = 0
    """Keeps its draws apart from those of other generators under the same key. -1 adds nothing."""

    def seed(self, key: int) -> None:
        generator, key = self.generator, (key + (self.salt + 1) * _GAMMA) % 2**64
        if isinstance(generator, torch.Generator):
            generator.manual_seed(key)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(key).state
        else:
            generator.seed(key if isinstance(generator, random.Random) else key % 2**32)

    def draw(self) -> float:
        if isinstance(generator := self.generator, torch.Generator):
            return torch.randint(2**62, (), generator=generator, device=generator.device).item()
        return generator.random()

    def state(self) -> Any:
        """As plain numbers."""
        if isinstance(generator := self.generator, torch.Generator):
            return generator.get_state().tolist()
        if isinstance(generator, random.Random):
            return generator.getstate()
        is_new = isinstance(generator, np.random.Generator)
        state = generator.bit_generator.state if is_new else generator.get_state(legacy=False)
        return tree_map_only(np.ndarray, np.ndarray.tolist, state)

    def set_state(self, state: Any) -> None:
        if isinstance(generator := self.generator, torch.Generator):
            generator.set_state(torch.tensor(state, dtype=torch.uint8))
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


GLOBAL_GENERATORS = [
    HeldGenerator(shared, salt=-1) for shared in (torch.default_generator, np.random, random._inst)
]
"""The generators on the CPU that users' code may draw from without making one."""


def is_private_generator(value: Any) -> bool:
    kind = type(value)  # isinstance would ask the value, and some of torch's then warn.
    is_generator = issubclass(kind, GENERATOR_TYPES) and kind is not random.SystemRandom
    return is_generator and not any(value is shared for shared in _GLOBAL)


def generators_in(*roots: Any, salt: int = 0) -> list[HeldGenerator]:
    """Those in the roots' attributes, items and closures, and at the top of their modules."""
    found, level = list[HeldGenerator](), list(roots)
    seen, modules = set[int](), set(sys.stdlib_module_names)
    for _ in range(_MAX_DEPTH):
        deeper: list[Any] = []
        for value in level:
            is_leaf = isinstance(value, _DATA) or (isinstance(value, dict | set) and not value)
            if is_leaf or id(value) in seen or len(seen) > _MAX_VISITED:
                continue
            seen.add(id(value))
            if is_private_generator(value):
                found.append(HeldGenerator(value, salt * _MAX_VISITED + len(found)))
                continue
            deeper += _inside(value)
            name = getattr(value if inspect.isroutine(value) else type(value), "__module__", "")
            if name not in modules and name in sys.modules:
                modules.add(name)
                deeper += filter(is_private_generator, list(vars(sys.modules[name]).values()))
        level = deeper
    return found


def _inside(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MAX_ITEMS else ()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        with suppress(ValueError):  # A variable of the closure is not set yet.
            return [*(cell.cell_contents for cell in value.__closure__ or ()), value.__defaults__]
    if inspect.isclass(value) or inspect.ismodule(value):
        return ()
    attributes = getattr(value, "__dict__", {}).values()
    return [*attributes, *filter(is_private_generator, vars(type(value)).values())]
