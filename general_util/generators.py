"""The random generators that users' objects hold, so that they can be keyed and saved."""

import functools
import inspect
import random
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GLOBAL = (np.random.mtrand._rand, random._inst, torch.default_generator)
_DATA = (str, bytes, int, float, torch.Tensor, np.ndarray, np.generic, type(None))
# Generators lie near the top of a dataset or a transform. Beyond this, it is all samples.
_MAX_DEPTH, _MAX_VISITED, _MAX_ITEMS = 8, 20_000, 2_000


@dataclass(frozen=True, eq=False)
class HeldGenerator:
    generator: Any
    salt: int = 0
    """Keeps its draws apart from those of other generators under the same key."""

    def seed(self, key: int) -> None:
        generator, key = self.generator, (key + (self.salt + 1) * 0x9E3779B97F4A7C15) % 2**64
        if isinstance(generator, torch.Generator):
            generator.manual_seed(key)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(key).state
        else:
            generator.seed(key if isinstance(generator, random.Random) else key % 2**32)

    def draw(self) -> float:
        if isinstance(generator := self.generator, torch.Generator):
            return torch.rand((), generator=generator, device=generator.device).item()
        return generator.random()

    def state(self) -> Any:
        """As plain numbers."""
        if isinstance(generator := self.generator, torch.Generator):
            return generator.get_state().tolist()
        if isinstance(generator, random.Random):
            return generator.getstate()
        is_new = isinstance(generator, np.random.Generator)
        return _as_lists(generator.bit_generator.state if is_new else generator.get_state(False))

    def set_state(self, state: Any) -> None:
        if isinstance(generator := self.generator, torch.Generator):
            generator.set_state(torch.tensor(state, dtype=torch.uint8))
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _as_lists(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def is_own_generator(value: Any) -> bool:
    kind = type(value)  # isinstance would ask the value, and some of torch's then warn.
    is_generator = issubclass(kind, GENERATOR_TYPES) and kind is not random.SystemRandom
    return is_generator and not any(value is shared for shared in _GLOBAL)


def generators_in(*roots: Any, salt: int = 0) -> list[HeldGenerator]:
    """Those in the roots' attributes, items and closures, and at the top of their modules."""
    found, seen, level = [], set[int](), list(roots)
    modules = set[str]()
    for _ in range(_MAX_DEPTH):
        deeper: list[Any] = []
        for value in level:
            is_empty = isinstance(value, dict | set) and not value
            if (
                is_empty
                or isinstance(value, _DATA)
                or id(value) in seen
                or len(seen) > _MAX_VISITED
            ):
                continue
            seen.add(id(value))
            if is_own_generator(value):
                found.append(value)
                continue
            deeper += _inside(value)
            name = getattr(value if inspect.isroutine(value) else type(value), "__module__", "")
            if name not in modules and name in sys.modules and name not in sys.stdlib_module_names:
                modules.add(name)
                deeper += filter(is_own_generator, list(vars(sys.modules[name]).values()))
        level = deeper
    return [HeldGenerator(own, salt * _MAX_VISITED + place) for place, own in enumerate(found)]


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
    own = list(getattr(value, "__dict__", {}).values())
    return [*own, *filter(is_own_generator, vars(type(value)).values())]
