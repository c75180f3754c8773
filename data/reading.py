"""Reading a micro-batch from a user's Dataset, with each sample's draws decided by its index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from ..general_util.accelerator import CPU
from ..general_util.errors import UserError
from ..general_util.seeding import GlobalGenerator, HeldGenerator, Stream, derive, generators_in
from ..general_util.tensors import in_single_precision, map_tensors
from .batch import SampleList, is_pair

# Telling a user's dataset which epoch it is, as a plain loop does with `set_epoch`.


_TOLD, _FURTHEST = "_anyrank_epoch", "_anyrank_furthest_epoch"


def tell_epoch(dataset: Any, epoch: int, seed: Callable[[int], None]) -> bool:
    """Returns whether that was news. `seed` makes every process draw alike within `set_epoch`."""
    if not callable(getattr(dataset, "set_epoch", None)):
        # As in torch's Subset and ConcatDataset.
        attributes = getattr(dataset, "__dict__", {})
        listed = attributes.get("datasets")
        inside = listed if isinstance(listed, list | tuple) else [attributes.get("dataset")]
        inside = [own for own in inside if own is not None and own is not dataset]
        return sum(tell_epoch(own, epoch, seed) for own in inside) > 0
    # Noted on the dataset itself, since training and evaluation may read the same one in turn.
    notes = getattr(dataset, "__dict__", {_FURTHEST: epoch})
    if notes.get(_TOLD) == epoch:
        return False
    size, furthest = len(dataset), notes.get(_FURTHEST, -1)
    # The earlier ones too, after resuming: a shuffle in place builds on the one before.
    for number in range(min(furthest + 1, epoch), epoch + 1):
        seed(number)
        dataset.set_epoch(number)
    notes[_TOLD], notes[_FURTHEST] = epoch, max(epoch, furthest)
    if len(dataset) != size:
        raise UserError(
            f"set_epoch changed the length of {type(dataset).__name__} from {size:,} to "
            f"{len(dataset):,}, and all epochs have the same steps.\nKeep its length."
        )
    return True


Generator = GlobalGenerator | HeldGenerator
_WATCH_KEY = 0x5EED
_SAMPLES_FOR_STRUCTURE = 16


class Request(NamedTuple):
    """What a micro-batch is read by."""

    places: Any
    key: int
    """Of the samples' random draws."""
    epoch: int | None = None
    """For the dataset's `set_epoch`. None leaves it as it is."""
    variant: int = 0
    """Another number gives the collate function other draws."""
    positions: Sequence[int] | None = None
    """What decides each sample's draws, if its index does not."""


@dataclass
class KeyedReader(torch.utils.data.Dataset):
    """Seeds all generators before each sample, so that no worker's history shows in it.

    That takes longer than reading a row of a table. A lazy reader therefore only watches a
    generator until something draws from it, and then reads that micro-batch again, seeded.
    """

    dataset: Any
    transform: Callable[[Any], Any] | None
    collate: Callable[[list[Any]], Any] | None
    keeps_float64: bool
    is_lazy: bool
    salt: int = 0
    seed: int = 0

    # These are found in the process that reads, which may have got the dataset as a pickle.

    @cached_property
    def _held(self) -> list[HeldGenerator]:
        return generators_in(self.dataset, self.transform, self.collate, salt=self.salt)

    @cached_property
    def _first_draws(self) -> dict[Generator, float]:
        watched: list[Generator] = [*GlobalGenerator, *self._held] if self.is_lazy else []
        for generator in watched:
            generator.seed(_WATCH_KEY)
        return {generator: generator.draw() for generator in watched}

    @cached_property
    def _has_pairs(self) -> bool:
        """Decided once, since among lists of tokens there may be one of two."""
        places = np.linspace(0, len(self.dataset) - 1, _SAMPLES_FOR_STRUCTURE).astype(np.int64)
        self._seed(_WATCH_KEY)
        first = self.dataset[0]
        if not is_pair(first) or type(first[0]) is not type(first[1]):
            return is_pair(first)
        return all(is_pair(self.dataset[index]) for index in np.unique(places).tolist())

    @cached_property
    def _collates_pairs(self) -> bool:
        """Asked of a single sample, since a list of two samples looks like a pair."""
        self._seed(_WATCH_KEY)
        return is_pair(self.collate and self.collate([self._transformed(self.dataset[0])]))

    def __getitem__(self, request: Request) -> Any:
        indices, key, epoch, variant, positions = request
        numbers = positions or indices
        try:
            if epoch is not None and tell_epoch(self.dataset, epoch, self._seed_epoch):
                for name in ("_held", "_first_draws"):  # It may have made new generators.
                    vars(self).pop(name, None)
            if self.transform:
                _ = self._has_pairs  # It reads samples, so it must not come between seed and draw.
            samples = self._read_watching(indices, numbers, key)
            variants = [variant] if variant else []
            return self.collated(samples, derive(key, numbers[0], len(indices), *variants))
        except UserError as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.

    def collated(self, samples: list[Any], key: int) -> Any:
        if self.collate is None:
            return self._stack(samples)
        self._seed(key)
        count, batch = len(samples), self.collate(samples)
        may_list_samples = count == 2 and type(batch) is list and is_pair(batch)
        return SampleList(batch) if may_list_samples and not self._collates_pairs else batch

    def transformed(self, samples: list[Any], key: int) -> list[Any]:
        """For those of a stream, which are like the dataset's."""
        _ = self._has_pairs
        self._seed(key)
        return list(map(self._transformed, samples))

    def _seed_epoch(self, epoch: int) -> None:
        self._seed(derive(self.seed, Stream.AUGMENTATION, epoch, len(self.dataset)))

    def _seed(self, key: int) -> None:
        CPU.seed_everything(key)
        for generator in self._held:
            generator.seed(key)

    def _read_watching(self, indices: list[int], numbers: Sequence[int], key: int) -> Any:
        while True:
            watched = self._first_draws
            for generator in watched:
                generator.seed(_WATCH_KEY)
            everyone: list[Generator] = [*GlobalGenerator, *self._held]
            samples = self._read(indices, numbers, key, [g for g in everyone if g not in watched])
            self._first_draws = {g: first for g, first in watched.items() if g.draw() == first}
            if len(self._first_draws) == len(watched):
                return samples

    def _read(
        self, indices: list[int], numbers: Sequence[int], key: int, seeded: Sequence[Generator]
    ) -> Any:
        dataset = self.dataset
        if not seeded:
            if read_many := getattr(dataset, "__getitems__", None):
                samples = read_many(list(indices))
            else:
                samples = [dataset[index] for index in indices]
            return list(map(self._transformed, samples)) if self.transform else samples
        samples = []
        for index, number in zip(indices, numbers, strict=True):
            own_key = derive(key, number)
            for generator in seeded:
                generator.seed(own_key)
            samples.append(self._transformed(dataset[index]))
        return samples

    def _transformed(self, sample: Any) -> Any:
        if self.transform is None:
            return sample
        if self._has_pairs and is_pair(sample):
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
