"""Which rows of a training set are held out as val: a fraction of them, or one of several folds.

The choice is the same for every seed, so that the runs of a sweep are judged on the same samples.
"""

import heapq
from typing import NamedTuple

import numpy as np

from ..general_util.errors import UserError
from ..general_util.seeding import Stream, derive, permutation

_FEWEST_VAL_ROWS = 10


class Fold(NamedTuple):
    number: int
    """From 0."""
    of: int


class Copies(NamedTuple):
    """Each has an entry for each row."""

    keys: np.ndarray
    """Copies of a row have the same one."""
    is_trained: np.ndarray
    """Whether the starting weights were trained on it."""
    was_val: np.ndarray
    """Whether their run held it out."""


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


def held_out_rows(
    count: int, cut: float | Fold, groups: np.ndarray | None = None, copies: Copies | None = None
) -> np.ndarray:
    """For each of `count` rows, whether it is val. No group of `groups` lies on both sides.

    As far as there are rows enough, the same holds for copies, and val has no row that the
    starting weights were trained on.
    """
    group_of_row, sizes = _grouped(count, groups)
    order = _shuffled(len(sizes))
    wanted = 0 if isinstance(cut, Fold) else max(round(count * cut), 1)
    is_unseen, was_val = np.ones(len(sizes), bool), np.zeros(len(sizes), bool)
    if copies:
        joined = _joined_by_copies(group_of_row, copies.keys)
        joined_sizes = np.bincount(joined, minlength=len(sizes))
        if len(sizes) > np.count_nonzero(joined_sizes) >= (cut.of if isinstance(cut, Fold) else 2):
            # Each keeps its first row's place in the order, so a few copies change val little.
            groups, group_of_row, sizes = joined, joined, joined_sizes
            order = order[sizes[order] > 0]
            order = order[np.argsort(sizes[order] > wanted, kind="stable")]  # It would swamp val.
        is_unseen[group_of_row[copies.is_trained]] = False
        was_val[group_of_row[copies.was_val]] = True
    if isinstance(cut, Fold):
        is_val = assign_folds(count, cut.of, groups) == cut.number
        return unseen if (unseen := is_val & is_unseen[group_of_row]).any() else is_val
    candidates = order
    if not is_unseen.all():
        # Val keeps the earlier run's rows, and takes only its fraction of the new ones.
        kept, new = (order[(is_unseen & part)[order]] for part in (was_val, ~was_val))
        available = int(sizes[kept].sum()) + round(int(sizes[new].sum()) * cut)
        # With too few, the ordinary cut is made, and then refused as an overlap.
        if available >= min(wanted / 2, _FEWEST_VAL_ROWS):
            candidates, wanted = np.concatenate([kept, new]), min(wanted, available)
    taken = int(np.searchsorted(np.cumsum(sizes[candidates]), wanted)) + 1
    if groups is not None:  # The last one may be large, and need not go too.
        taken = max(min(taken, len(order) - 1), 1)
    if min(taken, len(candidates)) >= len(order):
        what = "samples" if groups is None else "groups"
        raise UserError(
            f"data.val_fraction={cut} leaves none of the {len(order)} {what} to train on."
        )
    is_val = np.zeros(len(sizes), bool)
    is_val[candidates[:taken]] = True
    return is_val[group_of_row]


def _joined_by_copies(group_of_row: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """For each row, the lowest of the groups that copies link with its own."""
    by_key = np.argsort(copies)
    is_linked = copies[by_key[1:]] == copies[by_key[:-1]]
    links = group_of_row[np.stack([by_key[1:], by_key[:-1]])[:, is_linked]]
    lowest = np.arange(group_of_row.max() + 1)
    while ((ends := lowest[links])[0] != ends[1]).any():
        np.minimum.at(lowest, ends.max(0), ends.min(0))
        while (lowest[lowest] != lowest).any():
            lowest = lowest[lowest]
    return lowest[group_of_row]


def _shuffled(count: int) -> np.ndarray:
    return permutation(derive(0, Stream.SPLIT), count)


def _grouped(count: int, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group, and each group's size."""
    if groups is None:
        return np.arange(count), np.ones(count, np.int64)
    return np.unique(groups, return_inverse=True, return_counts=True)[1:]
