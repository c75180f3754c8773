"""Several datasets as one training set, in which each has its share of every stretch of samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from ..general_util.seeding import Stream, derive
from .order import InTurn, Order, Shuffled
from .samples import AllIndices, DatasetSamples, Samples

# Positions within a window, times such a numerator, stay below 2**63.
_MAX_DENOMINATOR, _WINDOW = 2**42, 2**20


class Mixture(ConcatDataset[Any]):
    datasets: list[Any]

    def __init__(self, sources: Mapping[str, Any]) -> None:
        super().__init__(sources.values())
        self.names = list(sources)

    @property
    def classes(self) -> Any:
        return next((d.classes for d in self.datasets if hasattr(d, "classes")), None)

    @property
    def lengths(self) -> np.ndarray | None:
        listed: list[Any] = [getattr(dataset, "lengths", None) for dataset in self.datasets]
        return None if any(lengths is None for lengths in listed) else np.concatenate(listed)


def sources_of(samples: Samples) -> dict[str, DatasetSamples]:
    """The samples that each source has in this split, which is empty unless it is a mixture."""
    if not isinstance(samples, DatasetSamples) or not isinstance(samples.dataset, Mixture):
        return {}
    mixture, sources = samples.dataset, {}
    for name, dataset, end in zip(
        mixture.names, mixture.datasets, mixture.cumulative_sizes, strict=True
    ):
        start, indices = end - len(dataset), samples.indices
        if isinstance(indices, AllIndices):
            indices = AllIndices(len(dataset))
        else:
            indices = indices[(indices >= start) & (indices < end)] - start
        sources[name] = replace(samples, dataset=dataset, indices=indices)
    return sources


def with_sources_apart(splits: Mapping[str, Samples]) -> dict[str, Samples]:
    """With train/NAME for each source of a mixture, so that a look at it misses no small one."""
    apart: dict[str, Any] = {}
    for split, samples in splits.items():
        sources = sources_of(samples) if split == "train" else {}
        named = {f"train/{name}": source for name, source in sources.items() if len(source)}
        apart.update(named if sources else {split: samples})
    return apart


class Mixed:
    """The first source takes its share of the positions, evenly spaced, the second of the rest, …

    Whole numbers alone decide that, so the counts up to any position are known at once.
    """

    def __init__(
        self, sizes: Mapping[str, int], weights: Sequence[float], seed: int | None
    ) -> None:
        """Without a `seed`, each source is read in its own order."""
        self._names, self._firsts = list(sizes), np.cumsum([0, *sizes.values()])
        shares = [Fraction(str(weight)) for weight in weights]
        self._shares_of_rest = [
            (share and share / sum(shares[number:])).limit_denominator(_MAX_DENOMINATOR)
            for number, share in enumerate(shares)
        ]
        self._orders: list[Order] = [
            InTurn(size) if seed is None else Shuffled(size, derive(seed, Stream.MIXTURE, number))
            for number, size in enumerate(sizes.values())
        ]

    def counts(self, position: int) -> dict[str, int]:
        """How many samples each source has given before this position."""
        taken = (int(rest * share) for rest, share in self._rests(position))
        return dict(zip(self._names, taken, strict=True))

    def _rests(self, position: int) -> Iterator[tuple[int, Fraction]]:
        for share in self._shares_of_rest:
            yield position, share
            position -= int(position * share)

    def at(self, start: int, stop: int) -> np.ndarray:
        if stop - start > _WINDOW:
            return np.concatenate([self.at(start, start + _WINDOW), self.at(start + _WINDOW, stop)])
        indices, left = np.empty(stop - start, np.int64), np.arange(stop - start)
        for number, (rest, share) in enumerate(self._rests(start)):
            before, remainder = divmod(rest * share.numerator, share.denominator)
            given = (remainder + np.arange(len(left) + 1) * share.numerator) // share.denominator
            is_taken = np.diff(given) > 0
            if count := int(given[-1]):
                places = self._orders[number].at(before, before + count)
                indices[left[is_taken]] = self._firsts[number] + places
            left = left[~is_taken]
        return indices
