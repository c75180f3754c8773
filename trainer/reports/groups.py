"""Deciding which runs repeat one experiment, and which keys tell the experiments apart."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...general_util.errors import UserError, suggestion
from ..config.data_sources import PATH_KEYS, SOURCES
from ..config.identity import is_within
from ..config.schema import Role, key_info
from ..runs.pinning import config_key, differences
from .runs import FINISHED, Parent, RunSummary, differing_pair

FORKED_FROM, CONTENTS = "forked from", "contents"
Member = tuple[RunSummary, dict[str, str]]
"""A run, and those of its settings that can alter results."""
_OF_ALL_FOLDS = ("train: source", "train: tokens")
_DATA_CHOSEN_BY_ROOT = [name for name, source in SOURCES.items() if source.is_users]
# Choosing an option sets the keys of its own section, and these others.
_ALSO_SETS = {
    "model": ("optimizer", "scheduler"),
    "data": ("task", "optimized_metric", "optimized_mode"),
    "task": ("optimized_metric", "optimized_mode"),
}


@dataclass(frozen=True)
class Score:
    """A metric over the finished runs of a group."""

    mean: float
    deviation: float | None
    n: int


@dataclass(frozen=True)
class Group:
    """Runs of one experiment."""

    settings: dict[str, str]
    """The keys that can alter results. A launch key lists every value that the runs had."""
    runs: list[RunSummary]
    over: Sequence[str] = ()
    """The keys that are averaged over, besides the seed."""

    @cached_property
    def finished(self) -> list[RunSummary]:
        return [run for run in self.runs if run.status == FINISHED]

    @cached_property
    def scores(self) -> dict[str, Score]:
        values = defaultdict(list)
        for run in self.finished:
            for metric, value in run.metrics.items():
                values[metric].append(value)
        return {metric: _score(numbers) for metric, numbers in values.items()}

    @property
    def repeated_seeds(self) -> list[str]:
        counts = Counter((run.seed, fold_of(run, self.over)) for run in self.runs)
        return list(dict.fromkeys(seed for (seed, _), n in counts.items() if n > 1))

    @cached_property
    def mixed_code(self) -> tuple[RunSummary, RunSummary] | None:
        """Two runs that are averaged although different code trained them."""
        pair = differing_pair([run.code for run in self.finished])
        return (self.finished[pair[0]], self.finished[pair[1]]) if pair else None


def fold_of(run: RunSummary, over: Sequence[str]) -> tuple[str | None, ...]:
    """The run's values of the keys that are averaged over."""
    return _values(run.settings or {}, over)


def averaged_keys(entries: Sequence[RunSummary], wanted: Sequence[str]) -> list[str]:
    """The keys at or below those of --over, and their copies, which interpolation leaves."""
    configs = [entry.settings for entry in entries if entry.settings is not None]
    if not wanted or not configs:
        return []
    known = dict.fromkeys(key for config in configs for key in config)
    for name in wanted:
        if not any(is_within(key, name) for key in known):
            raise UserError(f"--over {name}: no run has that key.\n{suggestion(name, known)}")
    columns = {key: tuple(config.get(key) for config in configs) for key in known}
    named = [key for key in known if is_within(key, *wanted)]
    varying = [key for key in named if len(set(columns[key])) > 1]
    originals = {columns[key] for key in varying}
    copies = [key for key in known if key not in named and columns[key] in originals]
    return [key for key in (*varying, *copies) if key != "seed"]


def group_runs(
    entries: Sequence[RunSummary], over: Sequence[str] = ()
) -> tuple[list[Group], list[str]]:
    """The groups of the readable runs, and the keys that a table needs to tell them apart."""
    experiments = defaultdict(list)
    for entry in entries:
        if entry.settings is not None:
            settings = _effective(entry.settings, over)
            experiments[_identity(settings, entry.parent, over)].append((entry, settings))

    groups, splitting = [], set()
    for members in (part for same in experiments.values() for part in _by_inputs(same, over)):
        keys = _splitting_keys(members, over)
        splitting.update(keys)
        parts = defaultdict(list)
        for entry, settings in members:
            parts[_values(settings, keys)].append((entry, settings))
        groups += [_merge(part, over) for part in parts.values()]

    differing = [
        key
        for key in dict.fromkeys(key for group in groups for key in group.settings)
        if (key in splitting or not _is_launch(key)) and _count(groups, [key]) > 1
    ]
    columns = [key for key in differing if not _follows(key, differing, groups)]
    return groups, sorted(columns, key=lambda key: (not key.endswith(".name"), key))


def other_inputs(a: RunSummary, b: RunSummary, over: Sequence[str]) -> list[str]:
    """In which contents two runs differ, beyond what the keys of `over` account for."""
    found = differences(a.inputs, b.inputs)
    varied = [key for key in over if fold_of(a, [key]) != fold_of(b, [key])]
    files = [key for key in map(config_key, found.files) if not is_within(key, "engine", *varied)]
    data = found.data
    if varied == ["data.fold"]:
        data = [name for name in data if name.startswith(_OF_ALL_FOLDS)]
    elif any(is_within(key, "data", "model") for key in varied):
        data = []
    return [*(["data"] if data else []), *files]


def _by_inputs(members: list[Member], over: Sequence[str]) -> list[list[Member]]:
    """Runs of one config are averaged only if its data and its files were the same."""
    alike: dict[str, list[Member]] = defaultdict(list)  # Most seeds need no comparing.
    for run, settings in members:
        alike[repr((run.inputs, fold_of(run, over)))].append((run, settings))
    parts: list[list[Member]] = []
    differing: set[str] = set()
    for same in alike.values():
        for part in parts:
            found = {name for other, _ in part for name in other_inputs(same[0][0], other, over)}
            differing |= found
            if not found:
                part += same
                break
        else:
            parts.append(same)
    for number, part in enumerate(parts if differing else (), 1):
        for _, settings in part:
            settings[CONTENTS] = f"{', '.join(sorted(differing))}: version {number}"
    return parts


def _score(values: list[float]) -> Score:
    # Not `statistics`, which raises on the NaN and infinity of a run that diverged.
    n = len(values)
    mean = sum(values) / n
    spread = math.hypot(*(value - mean for value in values))
    return Score(mean, spread / math.sqrt(n - 1) if n > 1 else None, n)


def _identity(settings: dict[str, str], parent: Parent | None, over: Sequence[str]) -> Hashable:
    """A fork's first steps followed its parent's config, so that is part of its experiment."""
    # A key that a later release added is null, or missing, in runs that do not use it.
    own = frozenset(
        (key, value) for key, value in settings.items() if value != "null" and not _is_launch(key)
    )
    if parent is None:
        return own
    if parent.settings is None:
        return own, parent.step, parent.path
    return own, parent.step, _identity(_effective(parent.settings, over), parent.parent, over)


def _effective(settings: dict[str, str], over: Sequence[str]) -> dict[str, str]:
    def matters(key: str) -> bool:
        if key in over:
            return False
        if key in ("data.root", *(f"data.{name}" for name in PATH_KEYS)):
            return settings.get("data.name") in _DATA_CHOSEN_BY_ROOT
        return key != "seed" and key_info(key).role is not Role.INCIDENTAL

    return {key: value for key, value in settings.items() if matters(key)}


def _is_launch(key: str) -> bool:
    return key_info(key).role is Role.LAUNCH


def _values(settings: dict[str, str], keys: Sequence[str]) -> tuple[str | None, ...]:
    return tuple(settings.get(key) for key in keys)


def _count(groups: list[Group], keys: Sequence[str]) -> int:
    return len({tuple(group.settings.get(key, "null") for key in keys) for group in groups})


def _splitting_keys(members: list[Member], over: Sequence[str]) -> list[str]:
    """The launch keys that tell apart runs of one seed.

    No more are taken than that needs: in a sweep over engines, a run that was resumed on other
    ranks differs from its twin in dist.nproc too, and must still stay with its engine.
    """

    def runs_told_apart(keys: list[str]) -> int:
        return len({(run.seed, fold_of(run, over), _values(own, keys)) for run, own in members})

    def cost(keys: list[str]) -> tuple[int, int, bool]:
        parts = len({_values(settings, keys) for _, settings in members})
        return -runs_told_apart(keys), parts, not keys[-1].endswith(".name")

    launch = sorted({key for _, settings in members for key in settings if _is_launch(key)})
    chosen: list[str] = []
    while runs_told_apart(chosen) < runs_told_apart(launch):
        chosen = min(([*chosen, key] for key in launch), key=cost)
    return chosen


def _merge(members: list[Member], over: Sequence[str]) -> Group:
    values = defaultdict(set)
    for _, settings in members:
        for key, value in settings.items():
            values[key].add(value)
    merged = {key: " / ".join(sorted(texts)) for key, texts in values.items()}
    runs = [entry for entry, _ in members]
    if parents := [run.parent for run in runs if run.parent]:
        names = " / ".join(sorted({parent.path.name for parent in parents}))
        merged[FORKED_FROM] = f"{names} at step {parents[0].step}"
    return Group(merged, runs, over)


def _follows(key: str, differing: list[str], groups: list[Group]) -> bool:
    """Whether the choice of an option, which has a column itself, settles this key's value."""
    section = key.partition(".")[0]
    leaders = [f"{other}.name" for other, sections in _ALSO_SETS.items() if section in sections]
    if key != f"{section}.name":
        leaders.append(f"{section}.name")
    return any(
        leader in differing and _count(groups, [leader, key]) == _count(groups, [leader])
        for leader in leaders
    )
