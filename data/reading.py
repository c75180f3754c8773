"""Reading a micro-batch from a user's Dataset, with each sample's draws decided by its index."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from ..general_util.errors import UserError
from ..general_util.seeding import GlobalGenerator, derive, seed_everything
from ..general_util.tensors import in_single_precision, map_tensors
from .batch import is_pair

_CPU = torch.device("cpu")
_WATCH_KEY = 0x5EED


@dataclass
class KeyedReader(torch.utils.data.Dataset):
    """Seeds the global generators before each sample, so that no worker's history shows in it.

    That takes longer than reading a row of a table. A lazy reader therefore only watches a
    generator until something draws from it, and then reads that micro-batch again, seeded.
    """

    dataset: Any
    transform: Callable[[Any], Any] | None
    collate: Callable[[list[Any]], Any] | None
    keeps_float64: bool
    is_lazy: bool

    def __post_init__(self) -> None:
        self._first_draws: dict[GlobalGenerator, Any] = {}
        for generator in GlobalGenerator if self.is_lazy else ():
            generator.seed(_WATCH_KEY)
            self._first_draws[generator] = generator.draw()

    def __getitem__(self, request: tuple[list[int], int]) -> Any:
        indices, key = request
        try:
            samples = self._read_watching(indices, key)
            if self.collate is None:
                return self._stack(samples)
            seed_everything(derive(key, indices[0], len(indices)), _CPU)
            return self.collate(samples)
        except UserError as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.

    def _read_watching(self, indices: list[int], key: int) -> Any:
        while True:
            watched = self._first_draws
            for generator in watched:
                generator.seed(_WATCH_KEY)
            samples = self._read(indices, key, [g for g in GlobalGenerator if g not in watched])
            self._first_draws = {g: first for g, first in watched.items() if g.draw() == first}
            if len(self._first_draws) == len(watched):
                return samples

    def _read(self, indices: list[int], key: int, seeded: list[GlobalGenerator]) -> Any:
        dataset = self.dataset
        if not seeded:
            if read_many := getattr(dataset, "__getitems__", None):
                samples = read_many(list(indices))
            else:
                samples = [dataset[index] for index in indices]
            return list(map(self._transformed, samples)) if self.transform else samples
        samples = []
        for index in indices:
            own_key = derive(key, index)
            for generator in seeded:
                generator.seed(own_key)
            samples.append(self._transformed(dataset[index]))
        return samples

    def _transformed(self, sample: Any) -> Any:
        if self.transform is None:
            return sample
        if is_pair(sample):
            return self.transform(sample[0]), sample[1]
        return self.transform(sample)

    def _stack(self, samples: list[Any]) -> Any:
        try:
            batch = default_collate(samples)
        except (TypeError, RuntimeError) as error:
            raise UserError(
                f"cannot stack the samples of {type(self.dataset).__name__} into a batch: {error}\n"
                "Return tensors, arrays or numbers of one shape, such as through ToTensor, or "
                "name a function that pads them in data.collate._target_."
            ) from error
        # NumPy arrays and Python's floats arrive as float64, which few models take.
        batch = batch if self.keeps_float64 else map_tensors(in_single_precision, batch)
        return tuple(batch) if type(batch) is list else batch
