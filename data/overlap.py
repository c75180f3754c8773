"""How much of a held-out split is in the training set too, and whether chance explains that."""

import math
from typing import NamedTuple

import numpy as np

from .survey import Keys, Survey

LARGE_SHARE = 0.1
_FEWEST_MATCHES, _DEVIATIONS = 3, 4
_FEWEST_SHOWN, _MOST_SHOWN, _MOST_NUMBERS = 20, 128, 1024


class Overlap(NamedTuple):
    is_leak: bool
    share: float
    """Of the held-out samples. It is an estimate where only a part was compared."""
    compared: int
    training_compared: int


def overlap_of(held_out: Survey, *trained: Survey) -> Overlap | None:
    """With the training set, or with that source of a mixture which shares the most."""
    found = filter(None, (_worst_of_kinds(held_out, train) for train in trained))
    return max(found, default=None)


def _worst_of_kinds(held_out: Survey, train: Survey) -> Overlap | None:
    """The worst that any kind of key shows. None if the samples cannot be compared."""
    kinds = [kind for kind in train.keys if kind in held_out.keys]
    if not (train.is_augmented or (train.rows_are_samples and held_out.rows_are_samples)):
        # The arrays are needed only to see behind an augmentation, and may not be the inputs.
        kinds = [kind for kind in kinds if kind != "rows"]
    found = [_compare(held_out.keys[kind], train.keys[kind], train.size) for kind in kinds]
    return max(found, key=lambda own: (own.is_leak, own.training_compared, own.share), default=None)


def _compare(held_out: Keys, train: Keys, train_size: int) -> Overlap:
    distinct, counts = np.unique(train.keys, return_counts=True)
    own, own_counts = np.unique(held_out.keys, return_counts=True)
    places = np.searchsorted(distinct, own).clip(max=len(distinct) - 1)
    copies = np.where(distinct[places] == own, counts[places], 0)
    size, seen = len(held_out.keys), len(train.keys)
    # A single copy among the training samples that were seen stands for more among the others.
    shares = own_counts * np.where(copies == 1, train_size / seen, copies > 0) / size
    matches, is_leak = int(own_counts[copies > 0].sum()), False
    if shares.sum() > LARGE_SHARE and matches >= _FEWEST_MATCHES:
        # Honest samples have a copy in the training set as often as its own samples do.
        rate, usual = matches / size, counts[counts > 1].sum() / seen
        pooled = (matches + usual * seen) / (size + seen)
        deviation = math.sqrt(pooled * (1 - pooled) * (1 / size + 2 / seen))
        is_leak = rate - usual > max(_DEVIATIONS * deviation, LARGE_SHARE * rate / shares.sum())
        # That also holds where rows were repeated before the split. One may be a blank, though.
        if not is_leak and shares.sum() - shares.max() > LARGE_SHARE:
            is_leak = _are_copies(train, np.union1d(own[copies > 0], distinct[counts > 1]))
        is_leak = is_leak or (len(distinct) > 1 and np.array_equal(held_out.keys, train.keys))
    return Overlap(bool(is_leak), round(min(float(shares.sum()), 1), 4), size, seen)


def _are_copies(train: Keys, repeated: np.ndarray) -> bool:
    """Whether these samples are too detailed to recur by chance, as discrete features do."""
    if train.numbers is None or len(repeated) < _FEWEST_SHOWN:
        return False
    places = np.array([np.argmax(train.keys == key) for key in repeated[:_MOST_SHOWN]])
    vectors = train.numbers(places)
    table = np.zeros((len(vectors), int(np.median([len(vector) for vector in vectors]))))
    for row, vector in zip(table, vectors, strict=True):
        row[: len(vector)] = vector[: len(row)]
    features = table.T[:: table.shape[1] // _MOST_NUMBERS + 1]
    values = np.array([len(np.unique(feature)) for feature in features])
    # Two measurements that each tell the samples apart, or many that vary, as pixels and words do.
    is_continuous = (values >= 0.95 * len(table)).sum() >= 2
    return bool(is_continuous or (values >= min(len(table) * 0.6, 32)).sum() >= 8)
