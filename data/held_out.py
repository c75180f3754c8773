"""Held-out data: which rows become val, and finding held-out samples among the trained ones.

Val is the same for every seed, so that the runs of a sweep are judged on the same samples.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from ..general_util import UserError, replacing
from ..general_util.distributed.world import World
from ..general_util.seeding import Stream, derive, permutation
from ..trainer.config import Job
from ..trainer.runs.pinning import init_from_path
from ..trainer.runs.run_folder import TRAINED_SAMPLES, holds_run
from .hash_samples import CUT_BITS, MAX_COMPARED_ROWS, Keys, Survey, fixed_places
from .splits import names_of

LARGE_SHARE = 0.1
_FEWEST_MATCHES, _DEVIATIONS, _FEWEST_VAL_ROWS = 3, 4, 10
_FEWEST_SHOWN, _MOST_SHOWN, _BACKGROUND, _MOST_FEATURES = 20, 128, 1024, 256
# Copies of a sample that chance would give. Keeping copies together costs little, so it needs
# less certainty than a refusal.
_UNLIKELY, _IMPLAUSIBLE = 0.05, 1e-4
_VAL = "val "
_CUT_KEY = derive(0, Stream.SPLIT)
# What held-out samples may overlap, each with its fix.
_LEAKS = (
    (
        "the training set",
        "Hold out samples that the run has not trained on. Split data before repeating its "
        "samples, and give random_split a generator with a fixed seed.",
    ),
    (
        "what the weights of init_from were trained on",
        "Hold out new samples, or with data.val_fraction=0 cut none from the old.",
    ),
    (
        "val, which chooses the best step and config",
        "Give each its own samples, or leave one of them out.",
    ),
)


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


class Labels(NamedTuple):
    """What a source knows of its training samples without reading them. Each may be None."""

    targets: Any = None
    """The classes' numbers, or floats with a column for each target."""
    groups: Any = None
    """Samples with the same value stay on one side of a cut."""
    times: Any = None
    group_keys: Any = None
    """Unlike `groups`, these are the same in every file. A sample without a group has 0."""

    def at(self, places: Any) -> "Labels":
        return Labels(*(None if part is None else part[np.asarray(places)] for part in self))

    def strata(self) -> np.ndarray | None:
        """The classes whose shares a cut can keep. Of several labels, a row's rarest counts."""
        if self.targets is None or self.targets.dtype.kind == "i":
            return self.targets
        if self.targets.ndim == 1 or not np.isin(self.targets, (0, 1)).all():
            return None
        shares = self.targets.mean(0)
        rarity = np.where(self.targets == (shares < 0.5), np.abs(shares - 0.5), -1)
        return np.where(rarity.max(1) < 0, -1, rarity.argmax(1))


def assign_folds(
    count: int, folds: int, groups: np.ndarray | None = None, classes: np.ndarray | None = None
) -> np.ndarray:
    """The fold of each of `count` rows. Rows with equal values in `groups` share theirs."""
    group_of_row, sizes = _grouped(count, groups)
    if folds > len(sizes):
        what = "samples" if groups is None else "groups"
        raise UserError(f"data.folds={folds} exceeds the {len(sizes):,} {what}.\nUse fewer folds.")
    classes, rarest, weights = _by_rarity(classes, group_of_row, len(sizes))
    order, assigned = permutation(_CUT_KEY, len(sizes)), np.full(len(sizes), -1)
    order = order[np.lexsort((-sizes[order], -weights[order], rarest[order]))]
    # Class by class, the largest groups first, each into the fold with the fewest of that class.
    by_class = np.split(group_of_row[np.argsort(classes)], np.cumsum(np.bincount(classes)))
    queue = zip(*(part.tolist() for part in (order, weights[order], sizes[order])), strict=True)
    filled = [(0, 0, fold) for fold in range(folds)]
    for number, length in zip(*np.unique(rarest, return_counts=True), strict=True):
        placed = np.bincount(assigned[by_class[number]] + 1, minlength=folds + 1)[1:].tolist()
        filled = sorted((placed[fold], rows, fold) for _, rows, fold in filled)
        for group, weight, size in itertools.islice(queue, length):
            alike, rows, assigned[group] = filled[0]
            heapq.heapreplace(filled, (alike + weight, rows + size, filled[0][2]))
    return assigned[group_of_row]


def held_out_rows(
    count: int,
    cut: float | Fold,
    groups: np.ndarray | None = None,
    copies: Copies | None = None,
    classes: np.ndarray | None = None,
) -> np.ndarray:
    """For each of `count` rows, whether it is val. No group of `groups` lies on both sides.

    As far as there are rows enough, the same holds for copies, val has no row that the starting
    weights were trained on, and it has the shares of `classes`.
    """
    group_of_row, sizes = _grouped(count, groups)
    order, is_joined = permutation(_CUT_KEY, len(sizes)), False
    is_unseen, was_val = np.ones(len(sizes), bool), np.zeros(len(sizes), bool)
    if copies:
        joined = _joined_by_copies(group_of_row, copies.keys)
        fewest = cut.of if isinstance(cut, Fold) else 2
        joined_sizes = np.bincount(joined, minlength=len(sizes))
        if is_joined := len(sizes) > int(np.count_nonzero(joined_sizes)) >= fewest:
            # Each keeps its first row's place in the order, so a few copies change val little.
            groups, group_of_row, sizes = joined, joined, joined_sizes
            order = order[sizes[order] > 0]
        is_unseen[group_of_row[copies.is_trained]] = False
        was_val[group_of_row[copies.was_val]] = True
    if isinstance(cut, Fold):
        is_val = assign_folds(count, cut.of, groups, classes) == cut.number
        return unseen if (unseen := is_val & is_unseen[group_of_row]).any() else is_val
    wanted = max(round(count * cut), 1)
    if classes is not None:
        order = _interleaved(order, *_by_rarity(classes, group_of_row, len(sizes))[1:])
    if is_joined:
        order = order[np.argsort(sizes[order] > wanted, kind="stable")]  # It would swamp val.
    # Val keeps the earlier run's rows, and takes only its fraction of the new ones.
    kept, new = (order[(is_unseen & part)[order]] for part in (was_val, ~was_val))
    candidates, available = order, int(sizes[kept].sum()) + round(int(sizes[new].sum()) * cut)
    # With too few, the ordinary cut is made, and then refused as an overlap.
    if not is_unseen.all() and available >= min(wanted / 2, _FEWEST_VAL_ROWS):
        candidates, wanted = np.concatenate([kept, new]), min(wanted, available)
    taken = int(np.searchsorted(np.cumsum(sizes[candidates]), wanted)) + 1
    if groups is not None:  # The last one may be large, and need not go too.
        taken = max(min(taken, len(order) - 1), 1)
    if min(taken, len(candidates)) >= len(order):
        what = "samples" if groups is None else "groups"
        raise UserError(
            f"data.val_fraction={cut} leaves none of the {len(order)} {what} to train on."
        )
    return np.isin(group_of_row, candidates[:taken], kind="table")


def _by_rarity(classes: Any, group_of_row: np.ndarray, groups: int) -> tuple[np.ndarray, ...]:
    """The classes numbered from the rarest, each group's rarest, and its rows of that class."""
    numbers, rarest = np.zeros_like(group_of_row), np.full(groups, len(group_of_row))
    if classes is not None:
        _, firsts, numbers, counts = np.unique(classes, True, True, True)
        numbers = np.lexsort((firsts, counts)).argsort()[numbers]
    np.minimum.at(rarest, group_of_row, numbers)
    weights = np.bincount(group_of_row[numbers == rarest[group_of_row]], minlength=groups)
    return numbers, rarest, weights


def _interleaved(order: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """With each class spread evenly along the order, so that any start of it has their shares."""
    by_class, shares = order[np.argsort(classes[order], kind="stable")], np.zeros(len(weights))
    totals, of_group = np.bincount(classes[order], weights[order]), classes[by_class]
    middles = np.cumsum(weights[by_class]) - weights[by_class] / 2
    shares[by_class] = (middles - (np.cumsum(totals) - totals)[of_group]) / totals[of_group]
    return order[np.argsort(shares[order], kind="stable")]


def rows_by_time(cut: float | Fold, labels: Labels, copies: Copies | None) -> list[np.ndarray]:
    """For each row, whether it is trained on, and whether it is val. Some may be neither.

    Folds are scikit-learn's TimeSeriesSplit, with each border moved to where the time changes.
    """
    times, count = labels.times, len(labels.times)
    number, folds = cut if isinstance(cut, Fold) else (0, 1)
    size = count // (folds + 1) if isinstance(cut, Fold) else max(round(count * cut), 1)
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) <= folds:
        raise UserError(
            f"data.time has {len(distinct):,} different values, and this split needs {folds + 1:,}."
            "\nName a finer column, or use fewer folds."
        )
    steps = np.arange(folds)
    nearest = np.searchsorted(np.cumsum(counts) - counts / 2, count - size * (folds - steps))
    # Each part gets at least one of the times.
    borders = np.maximum.accumulate((nearest - steps).clip(1, len(distinct) - folds)) + steps
    start, end = np.append(distinct[borders], np.inf)[number : number + 2]
    is_train, is_val = times < start, (start <= times) & (times < end)
    if labels.groups is not None:
        is_val &= ~np.isin(labels.groups, labels.groups[is_train])
    if not is_val.any():
        raise UserError(
            "every group among the latest rows has earlier rows too, so none is left for val.\n"
            "To predict the future of the same groups, leave data.group out."
        )
    if copies:
        is_new = is_val & ~copies.is_trained & ~np.isin(copies.keys, copies.keys[is_train])
        is_val = is_new if is_new.any() else is_val
    return [is_train, is_val]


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


def _grouped(count: int, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group, and each group's size."""
    values = np.arange(count) if groups is None else groups
    return np.unique(values, return_inverse=True, return_counts=True)[1:]


class Hashes(NamedTuple):
    """Of one set of samples, such as a source of a mixture."""

    kind: str
    """As in `Survey.keys`. After "val ", the set was cut out as val, and not trained on."""
    keys: np.ndarray
    """Sorted, with repeats."""
    size: int
    """Of the set. Beyond the budgets, `keys` are those of a random part."""


def hashes_of(survey: Survey) -> Iterator[Hashes]:
    # The arrays are needed only to see behind an augmentation, and may not be the inputs.
    for kind in (kind for kind in survey.keys if kind != "arrays" or survey.is_augmented):
        if len(keys := survey.keys[kind].keys) > MAX_COMPARED_ROWS:
            keys = keys[fixed_places(len(keys), MAX_COMPARED_ROWS)]
        yield Hashes(kind, np.sort(keys), survey.size)


def merged(old: Sequence[Hashes], new: Sequence[Hashes]) -> list[Hashes]:
    """Without the old sets that a new one contains, which would pass for repeats."""
    kept = [
        part
        for part in old
        if not any(n.kind == part.kind and _count_in(n.keys, part.keys).all() for n in new)
    ]
    return [*kept, *new]


def overlap_of(held_out: Survey, trained: Sequence[Hashes]) -> tuple[bool, float]:
    """Whether it is a leak, and the held-out samples' share: the worst that any kind of key shows.

    The share is an estimate where only a part was compared.
    """
    found = [(False, 0.0)]
    for kind, keys in held_out.keys.items():
        compare = {"cuts": _compare_cuts, "groups": _compare_groups}.get(kind, _compare)
        found.append(compare(keys, [part for part in trained if part.kind == kind]))
    return max(found)


def _compare_groups(held_out: Keys, parts: list[Hashes]) -> tuple[bool, float]:
    is_seen = np.isin(held_out.keys, _sorted_keys(parts)) & (held_out.keys != 0)
    return bool(is_seen.any()), round(float(is_seen.mean()), 4)


def _compare_cuts(held_out: Keys, parts: list[Hashes]) -> tuple[bool, float]:
    """Of a row or a file that was trained on in other pieces, no piece counts as unseen."""
    trained, keys = _sorted_keys(parts), held_out.keys
    is_seen = _count_in(trained >> CUT_BITS, keys >> CUT_BITS) > _count_in(trained, keys)
    return bool(is_seen.mean() > LARGE_SHARE), round(float(is_seen.mean()), 4)


def _compare(held_out: Keys, parts: list[Hashes]) -> tuple[bool, float]:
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
        trained = _sorted_keys([part for part, _ in matching])
        repeated, seen = np.unique(trained[1:][trained[1:] == trained[:-1]]), len(trained)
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
    return bool(is_leak), round(min(float(shares.sum()), 1), 4)


def find_copies(survey: Survey, earlier: Sequence[Hashes]) -> Copies | None:
    """A sample also counts as trained, or as val, if `earlier` has its group there."""
    copies, groups = _equal_samples(survey, earlier), survey.keys.get("groups")
    if not groups:
        return copies
    is_trained, was_val = (
        np.isin(groups.keys, _keys_of_whole_sets(earlier, kind)) & (groups.keys != 0)
        for kind in ("groups", _VAL + "groups")
    )
    if not copies:
        return Copies(np.arange(survey.size), is_trained, was_val)
    return Copies(copies.keys, copies.is_trained | is_trained, copies.was_val | was_val)


def refuse_known_future(
    survey: Survey, earlier: Sequence[Hashes], times: np.ndarray, train: Any, val: Any
) -> None:
    """Weights that were trained on what follows val do not have to forecast it."""
    if not (earlier and (copies := _equal_samples(survey, earlier))):
        return
    # A copy of an early row may well be what they were trained on.
    is_known = copies.is_trained & ~np.isin(copies.keys, copies.keys[train])
    if (later := np.count_nonzero(times[is_known] > times[val].min())) > LARGE_SHARE * len(val):
        raise UserError(
            f"the weights of init_from were trained on {later:,} samples that by data.time follow "
            "the start of val, so its scores would be too good.\nStart from a run that was split "
            "by time too, add later rows, or score them regardless with data.allow_overlap=true."
        )


def _equal_samples(survey: Survey, earlier: Sequence[Hashes]) -> Copies | None:
    """The copies within the surveyed set and in `earlier`. None if chance explains them all."""
    kinds = ("arrays", "files", "samples") if survey.is_augmented else ("rows", "samples")
    for kind in filter(survey.keys.get, kinds):
        found, trained = survey.keys[kind], _keys_of_whole_sets(earlier, kind)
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
            was_val = np.isin(keys, _keys_of_whole_sets(earlier, _VAL + kind))
            return Copies(keys, _count_in(trained, keys) > 0, was_val)
    return None


def _keys_of_whole_sets(parts: Sequence[Hashes], kind: str) -> np.ndarray:
    """Avoiding only the hashed part of a larger set would hide its rest from `overlap_of`."""
    return _sorted_keys([p for p in parts if p.kind == kind and len(p.keys) == p.size])


def _sorted_keys(parts: Sequence[Hashes]) -> np.ndarray:
    return np.sort(np.concatenate([np.empty(0, np.uint64), *(part.keys for part in parts)]))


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


@dataclass
class TrainedSamples:
    """`load_data` adds the training set and the held-out splits, and streams add what they give."""

    inherited: list[Hashes] = field(default_factory=list)
    """Of the run that `init_from` names, and of those before it."""
    trained: list[Hashes] = field(default_factory=list)
    held_out: dict[str, Survey] = field(default_factory=dict)
    refuses: bool = False
    """False where nothing is scored, or the user allows an overlap."""
    val_chooses: bool = True
    """False where a stored run is only scored, so that val may well be the test set."""
    _folder: Path | None = None
    _streamed: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @classmethod
    def of_run(cls, folder: Path) -> "TrainedSamples":
        """Empty if the run has kept none."""
        found, path = cls(), folder / TRAINED_SAMPLES
        try:
            arrays = load(path.read_bytes()) if path.exists() else {}
            for name in sorted(arrays):
                origin, _, kind, size = name.split("/")
                parts = found.inherited if origin == "inherited" else found.trained
                parts.append(Hashes(kind, arrays[name], int(size)))
        except (OSError, SafetensorError, ValueError) as error:
            raise UserError(
                f"cannot read {path}: {error}\nRestore it. If you delete it, held-out data is no "
                "longer tested against what that run has trained on."
            ) from error
        return found

    @classmethod
    def before(cls, job: Job, world: World, has_trained: bool) -> "TrainedSamples":
        """Collective. What the job's weights know when it starts."""
        found = cls()
        if world.rank == 0 and has_trained:
            found = cls.of_run(job.folder)
        elif world.rank == 0 and job.config.get("init_from"):
            path = init_from_path(job).resolve()
            # A checkpoint's files lie three deep.
            if folder := next(filter(holds_run, (path, *path.parents[:3])), None):
                earlier = cls.of_run(folder)
                found = cls(merged(earlier.inherited, earlier.trained))
        return replace(
            world.broadcast(found),
            refuses=not job.settings.data.allow_overlap,
            val_chooses=job.kind != "evaluate",
        )

    def keep_in(self, folder: Path) -> None:
        """Writes them now, and whenever a stream adds to them."""
        self._folder = folder
        arrays = {
            f"{origin}/{number}/{part.kind}/{part.size}": part.keys
            for origin, parts in (("inherited", self.inherited), ("trained", self.trained))
            for number, part in enumerate(parts)
        }
        with replacing(folder / TRAINED_SAMPLES) as scratch:
            scratch.write_bytes(save(arrays))

    def add(self, sources: list[Survey], val: Survey | None) -> None:
        """A `val` that was cut out is noted, so that a run from these weights can keep it."""
        parts = [part for source in sources for part in hashes_of(source)]
        parts += [part._replace(kind=_VAL + part.kind) for part in hashes_of(val)] if val else []
        self.trained = merged(self.trained, parts)

    def add_streamed(self, split: str, keys: np.ndarray) -> None:
        """The training stream's latest samples, or all of a held-out one. Refuses a leak."""
        if split == "train":
            if sum(len(part.keys) for part in self.trained) >= MAX_COMPARED_ROWS:
                # From here on, only the held-out samples are looked for.
                hashed = [survey.keys.get("samples") for survey in self.held_out.values()]
                sought = np.concatenate([keys[:0], *(found.keys for found in hashed if found)])
                keys = np.intersect1d(keys, sought)
            if not len(keys):
                return
            self._streamed = np.sort(np.concatenate([self._streamed, keys]))
            part = Hashes("samples", self._streamed, len(self._streamed))
            self.trained = merged(self.trained, [part])
        elif first := self.held_out[split].keys.get("samples"):
            whole = replace(first, keys=keys[:MAX_COMPARED_ROWS], readable=len(first.keys))
            self.held_out[split] = Survey(len(keys), keys={"samples": whole})
        self.refuse_leaks()
        if split == "train" and self._folder:
            self.keep_in(self._folder)

    def overlaps(self) -> dict[str, Any]:
        """By held-out split, the larger of its overlaps with this run's and the earlier runs'."""
        worst = {
            name: max(overlap_of(survey, self.trained), overlap_of(survey, self.inherited))
            for name, survey in self.held_out.items()
            if survey.keys
        }
        return {name: {"is_leak": leak, "share": share} for name, (leak, share) in worst.items()}

    def refuse_leaks(self) -> None:
        val = names_of("val", self.held_out) if self.val_chooses else []
        choosing = [part for name in val for part in hashes_of(self.held_out[name])]
        for name, survey in self.held_out.items() if self.refuses else ():
            others = self.trained, self.inherited, choosing if name.startswith("test") else []
            for parts, (other, fix) in zip(others, _LEAKS, strict=True):
                is_leak, share = overlap_of(survey, parts)
                if is_leak:
                    what = "or their values of data.group " if "groups" in survey.keys else ""
                    raise UserError(
                        f"the {name} split overlaps {other}: about {max(share, 0.01):.0%} of its "
                        f"samples {what}are in both, so its scores would be too good.\n{fix} To "
                        "score them regardless, set data.allow_overlap=true."
                    )
