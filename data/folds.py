"""Which rows of a training set are held out as val: a fraction of them, or one of several folds.

The choice is the same for every seed, so that the runs of a sweep are judged on the same samples.
"""

import heapq
from typing import NamedTuple

import numpy as np

from ..general_util.errors import UserError
from ..general_util.seeding import Stream, derive, permutation


class Fold(NamedTuple):
    number: int
    """From 0."""
    of: int


def assign_folds(count: int, folds: int, groups: np.ndarray | None = None) -> np.ndarray:
    """The fold of each of `count` rows. Rows with equal values in `groups` share theirs."""
    group_of_row, sizes = _grouped(count, groups)
    if folds > len(sizes):
        what = "samples" if groups is None else "groups"
        raise UserError(f"data.folds={folds} exceeds the {len(sizes):,} {what}.\nUse fewer folds.")
    order, assigned = _shuffled(len(sizes)), np.empty(len(sizes), np.int64)
    if groups is None:
        assigned[order] = np.arange(count) % folds
        return assigned
    # The largest groups first, each into the fold that has the fewest rows so far.
    order = order[np.argsort(-sizes[order], kind="stable")]
    filled = [(0, fold) for fold in range(folds)]
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        rows, assigned[group] = filled[0]
        heapq.heapreplace(filled, (rows + size, filled[0][1]))
    return assigned[group_of_row]


def held_out_rows(count: int, cut: float | Fold, groups: np.ndarray | None = None) -> np.ndarray:
    """For each of `count` rows, whether it is val. No group of `groups` lies on both sides."""
    if isinstance(cut, Fold):
        return assign_folds(count, cut.of, groups) == cut.number
    group_of_row, sizes = _grouped(count, groups)
    order = _shuffled(len(sizes))
    taken = int(np.searchsorted(np.cumsum(sizes[order]), max(round(count * cut), 1))) + 1
    if groups is not None:  # The last one may be large, and need not go too.
        taken = max(min(taken, len(sizes) - 1), 1)
    if taken >= len(sizes):
        what = "samples" if groups is None else "groups"
        raise UserError(
            f"data.val_fraction={cut} leaves none of the {len(sizes)} {what} to train on."
        )
    is_val = np.zeros(len(sizes), bool)
    is_val[order[:taken]] = True
    return is_val[group_of_row]


def _shuffled(count: int) -> np.ndarray:
    return permutation(derive(0, Stream.SPLIT), count)


def _grouped(count: int, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group, and each group's size."""
    if groups is None:
        return np.arange(count), np.ones(count, np.int64)
    return np.unique(groups, return_inverse=True, return_counts=True)[1:]
