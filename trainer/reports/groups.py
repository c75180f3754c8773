"""Deciding which runs repeat one experiment, and which keys tell the experiments apart."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..config.identity import role_of
from ..config.schema import Role
from .runs import FINISHED, RunSummary

_DATA_CHOSEN_BY_ROOT = ("image_folder", "custom")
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
        return [seed for seed, n in Counter(run.seed for run in self.runs).items() if n > 1]


def group_runs(entries: Iterable[RunSummary]) -> tuple[list[Group], list[str]]:
    """The groups of the readable runs, and the keys that a table needs to tell them apart."""
    experiments = defaultdict(list)
    for entry in entries:
        if entry.settings is not None:
            settings = _effective(entry.settings)
            identity = frozenset(item for item in settings.items() if not _is_launch(item[0]))
            experiments[identity].append((entry, settings))

    groups, splitting = [], set()
    for members in experiments.values():
        keys = _splitting_keys(members)
        splitting.update(keys)
        parts = defaultdict(list)
        for entry, settings in members:
            parts[_values(settings, keys)].append((entry, settings))
        groups += [_merge(part) for part in parts.values()]

    differing = [
        key
        for key in dict.fromkeys(key for group in groups for key in group.settings)
        if (key in splitting or not _is_launch(key)) and _count(groups, [key]) > 1
    ]
    columns = [key for key in differing if not _follows(key, differing, groups)]
    return groups, sorted(columns, key=lambda key: (not key.endswith(".name"), key))


def _score(values: list[float]) -> Score:
    # Not `statistics`, which raises on the NaN and infinity of a run that diverged.
    n = len(values)
    mean = sum(values) / n
    spread = math.hypot(*(value - mean for value in values))
    return Score(mean, spread / math.sqrt(n - 1) if n > 1 else None, n)


def _effective(settings: dict[str, str]) -> dict[str, str]:
    def matters(key: str) -> bool:
        if key == "data.root":
            return settings.get("data.name") in _DATA_CHOSEN_BY_ROOT
        return key != "seed" and role_of(key) is not Role.INCIDENTAL

    return {key: value for key, value in settings.items() if matters(key)}


def _is_launch(key: str) -> bool:
    return role_of(key) is Role.LAUNCH


def _values(settings: dict[str, str], keys: Sequence[str]) -> tuple[str | None, ...]:
    return tuple(settings.get(key) for key in keys)


def _count(groups: list[Group], keys: Sequence[str]) -> int:
    return len({_values(group.settings, keys) for group in groups})


def _splitting_keys(members: list[tuple[RunSummary, dict[str, str]]]) -> list[str]:
    """The launch keys that tell apart runs of one seed.

    No more are taken than that needs: in a sweep over engines, a run that was resumed on other
    ranks differs from its twin in dist.nproc too, and must still stay with its engine.
    """

    def runs_told_apart(keys: list[str]) -> int:
        return len({(entry.seed, _values(settings, keys)) for entry, settings in members})

    def cost(keys: list[str]) -> tuple[int, int, bool]:
        parts = len({_values(settings, keys) for _, settings in members})
        return -runs_told_apart(keys), parts, not keys[-1].endswith(".name")

    launch = sorted({key for _, settings in members for key in settings if _is_launch(key)})
    chosen: list[str] = []
    while runs_told_apart(chosen) < runs_told_apart(launch):
        chosen = min(([*chosen, key] for key in launch), key=cost)
    return chosen


def _merge(members: list[tuple[RunSummary, dict[str, str]]]) -> Group:
    values = defaultdict(set)
    for _, settings in members:
        for key, value in settings.items():
            values[key].add(value)
    merged = {key: " / ".join(sorted(texts)) for key, texts in values.items()}
    return Group(merged, [entry for entry, _ in members])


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
