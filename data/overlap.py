"""Finding the copies of samples by their hashes, and whether chance explains them."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from .survey import MAX_COMPARED_ROWS, Keys, Survey, fixed_places

LARGE_SHARE = 0.1
_FEWEST_MATCHES, _DEVIATIONS = 3, 4
_FEWEST_SHOWN, _MOST_SHOWN, _BACKGROUND, _MOST_FEATURES = 20, 128, 1024, 256
# Copies of a sample that chance would give. Keeping copies together costs little, so it needs
# less certainty than a refusal.
_UNLIKELY, _IMPLAUSIBLE = 0.05, 1e-4


class Hashes(NamedTuple):
    """Of one set of samples, such as a source of a mixture."""

    kind: str
    """As in `Survey.keys`."""
    keys: np.ndarray
    """Sorted, with repeats."""
    size: int
    """Of the set. Beyond the budgets, `keys` are those of a random part."""


class Overlap(NamedTuple):
    is_leak: bool
    share: float
    """Of the held-out samples. It is an estimate where only a part was compared."""
    compared: int
    training_compared: int


def hashes_of(survey: Survey) -> list[Hashes]:
    # The arrays are needed only to see behind an augmentation, and may not be the inputs.
    kinds = [kind for kind in survey.keys if kind != "arrays" or survey.is_augmented]
    found = {kind: survey.keys[kind].keys for kind in kinds}
    for kind, keys in found.items():
        if len(keys) > MAX_COMPARED_ROWS:
            found[kind] = keys[fixed_places(len(keys), MAX_COMPARED_ROWS)]
    return [Hashes(kind, np.sort(keys), survey.size) for kind, keys in found.items()]


def merged(old: Sequence[Hashes], new: Sequence[Hashes]) -> list[Hashes]:
    """Without the old sets that a new one contains, which would pass for repeats."""

    def is_contained(part: Hashes) -> bool:
        alike = (later.keys for later in new if later.kind == part.kind)
        return any(_count_in(keys, part.keys).all() for keys in alike)

    return [*(part for part in old if not is_contained(part)), *new]


def overlap_of(held_out: Survey, trained: Sequence[Hashes]) -> Overlap | None:
    """The worst that any kind of key shows. None if the samples cannot be compared."""
    found = [
        _compare(keys, parts)
        for kind, keys in held_out.keys.items()
        if (parts := [part for part in trained if part.kind == kind])
    ]
    return max(found, key=attrgetter("is_leak", "training_compared", "share"), default=None)


def _compare(held_out: Keys, parts: list[Hashes]) -> Overlap:
    distinct, counts = np.unique(held_out.keys, return_counts=True)
    size, weights, matching = len(held_out.keys), np.zeros(len(distinct)), []
    for part in parts:
        copies = _count_in(part.keys, distinct)
        # A single copy among the training samples that were hashed stands for more among the rest.
        weights = np.maximum(weights, np.where(copies == 1, part.size / len(part.keys), copies > 0))
        if copies.any():
            matching.append((part, counts[copies > 0].sum()))
    shares = counts * weights / size
    matches, is_leak = int(counts[weights > 0].sum()), False
    if shares.sum() > LARGE_SHARE and matches >= _FEWEST_MATCHES:
        trained = np.sort(np.concatenate([part.keys for part, _ in matching]))
        repeated, seen = _repeated(trained), len(trained)
        # Honest samples have a copy in a source as often as that source's own samples do.
        rates = [_count_in(repeated, part.keys).mean() for part, _ in matching]
        rate, usual = matches / size, np.average(rates, weights=[count for _, count in matching])
        pooled = (matches + usual * seen) / (size + seen)
        deviation = math.sqrt(pooled * (1 - pooled) * (1 / size + 2 / seen))
        is_leak = rate - usual > max(_DEVIATIONS * deviation, LARGE_SHARE * rate / shares.sum())
        is_leak |= len(distinct) > 1 and np.array_equal(np.sort(held_out.keys), trained)
        # That also holds where rows were repeated before the split. One may be a blank, though.
        if not is_leak and held_out.numbers and shares.sum() - shares.max() > LARGE_SHARE:
            shared, total = distinct[weights > 0], sum(part.size for part, _ in matching)
            are_many = len(np.union1d(shared, repeated[:_FEWEST_SHOWN])) >= _FEWEST_SHOWN
            is_leak = are_many and _copies_by_chance(held_out, shared, total) < _IMPLAUSIBLE
    compared = sum(len(part.keys) for part in parts)
    return Overlap(bool(is_leak), round(min(float(shares.sum()), 1), 4), size, compared)


def find_copies(
    survey: Survey, earlier: Sequence[Hashes]
) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    """Each sample's key, and whether `earlier` has it. None if chance explains all repeats."""
    for kind in ("arrays", "files", "samples") if survey.is_augmented else ("rows", "samples"):
        if not (found := survey.keys.get(kind)):
            continue
        # Avoiding only the hashed part of a larger set would hide its rest from `overlap_of`.
        whole = [part.keys for part in earlier if part.kind == kind and len(part.keys) == part.size]
        trained = np.sort(np.concatenate([found.keys[:0], *whole]))
        distinct, counts = np.unique(found.keys, return_counts=True)
        is_trained = _count_in(trained, distinct) > 0
        if not len(recurring := distinct[is_trained | (counts > 1)]):
            continue
        if found.read_all:  # That takes an epoch's reading, so only for many copies.
            scale = np.where(counts == 2, survey.size / len(found.keys), counts > 1)
            shares = counts * np.maximum(scale, is_trained) / len(found.keys)
            if len(recurring) < _FEWEST_MATCHES or shares.sum() - shares.max() < LARGE_SHARE / 2:
                continue
        if _copies_by_chance(found, recurring, survey.size) < _UNLIKELY:
            keys = found.read_all() if found.read_all else found.keys
            return keys, _count_in(trained, keys) > 0
    return None, None


def _copies_by_chance(found: Keys, recurring: np.ndarray, size: int) -> float:
    """How many of `size` samples would equal a typical one of these, with independent features."""
    if found.numbers is None:
        return 0
    at_hand = found.keys[: found.readable]
    places = np.flatnonzero(_count_in(recurring[:_MOST_SHOWN], at_hand))
    places = places if len(places) else np.arange(len(at_hand))
    places = places[np.unique(at_hand[places], return_index=True)[1]]
    vectors = found.numbers(np.concatenate([places, fixed_places(len(at_hand), _BACKGROUND)]))
    width = int(np.median([len(vector) for vector in vectors[: len(places)]]))
    table = np.zeros((len(vectors), width))
    for row, vector in zip(table, vectors, strict=True):
        row[: len(vector)] = vector[:width]
    # Equal features, such as tokens and their labels, count once.
    features = np.unique(np.nan_to_num(table.T[:: width // _MOST_FEATURES + 1]), axis=0)
    shown, background = features[:, : len(places)], features[:, len(places) :]
    # Two measurements that each tell the samples apart have more values than the background shows.
    telling = sum(len(np.unique(feature)) >= 0.95 * len(places) for feature in shown)
    if telling >= 2 and len(places) >= _FEWEST_SHOWN:
        return 0
    alike = (shown[:, :, None] == background[:, None, :]).sum(2).clip(1)
    return float(np.median(size * np.prod(alike / background.shape[1], 0)))


def _count_in(ordered: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return np.searchsorted(ordered, keys, "right") - np.searchsorted(ordered, keys)


def _repeated(ordered: np.ndarray) -> np.ndarray:
    return np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
