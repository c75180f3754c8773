"""Deciding which runs repeat one experiment, and which keys tell the experiments apart."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from ...general_util.errors import UserError, suggestion
from ...general_util.terminal import MISSING
from ..config.data_sources import PATH_KEYS, SOURCES
from ..config.identity import is_within
from ..config.schema import Role, key_info
from ..runs.pinning import config_key, differences
from .runs import FINISHED, PRUNED
from .summary import EXTENDED, Parent, RunSummary, code_labels

FORKED_FROM, CONTENTS = "forked from", "contents"
# The checksums of the data that do not depend on where it is cut.
_OF_ALL_FOLDS = ("all: uncut", "train: source", "train: tokens", "val: source", "test: rows")
_DATA_PATHS = [f"data.{name}" for name in ("root", *PATH_KEYS)]
_DATA_CHOSEN_BY_PATH = [name for name, source in SOURCES.items() if source.is_users]
# Choosing an option sets the keys of its own section, and these others.
_ALSO_SETS = {
    "model": ("optimizer", "scheduler"),
    "data": ("task", "optimized_metric", "optimized_mode"),
    "task": ("optimized_metric", "optimized_mode"),
}


class Score(NamedTuple):
    """A metric over the finished runs of a group."""

    mean: float
    deviation: float | None
    n: int

    @classmethod
    def of(cls, values: list[float]) -> "Score":
        # Not `statistics`, which raises on the NaN and infinity of a run that diverged.
        n, mean = len(values), sum(values) / len(values)
        spread = math.hypot(*(value - mean for value in values))
        return cls(mean, spread / math.sqrt(n - 1) if n > 1 else None, n)


class Group:
    """Runs of one experiment, and a row of the report."""

    def __init__(self, runs: list[RunSummary]) -> None:
        self.runs = runs
        self.finished = [run for run in runs if run.status == FINISHED]
        self.rank: int | None = None  # It stays None without a finite score.
        self.scores = {
            name: Score.of([run.metrics[name] for run in self.finished if name in run.metrics])
            for name in {name for run in self.finished for name in run.metrics}
        }
        # A launch key lists every value that the runs had.
        self.settings = {
            key: " / ".join(sorted({run.settings[key] for run in runs if key in run.settings}))
            for key in {key for run in runs for key in run.settings}
        }
        if parents := [run.parent for run in runs if run.parent]:
            names = " / ".join(sorted({parent.path.name for parent in parents}))
            self.settings[FORKED_FROM] = f"{names} at step {parents[0].step}"
        counts = Counter((run.seed, *run.fold.values()) for run in runs)
        self.repeated_seeds = list(dict.fromkeys(key[0] for key, n in counts.items() if n > 1))

    @cached_property
    def mixed_code(self) -> list[RunSummary]:
        """Two runs that are averaged although different code trained them, as far as is known."""
        exact = [run for run in self.finished if all(a.get("code_sha256") for a in run.attempts)]
        for runs in (exact, self.finished):
            examples = dict(zip(code_labels(runs), runs, strict=True))
            if len(known := [run for label, run in examples.items() if label]) > 1:
                return known[:2]
        return []

    @property
    def remarks(self) -> str:
        """What n leaves out, counts twice, or should not mix."""
        others = Counter(
            f"pruned at step {run.step}" if run.status == PRUNED else run.status
            for run in self.runs
            if run.status != FINISHED
        )
        remarks = [f"{n} {status}" for status, n in sorted(others.items())]
        remarks += [f"seed {seed} repeated" for seed in self.repeated_seeds]
        if self.mixed_code:
            remarks.append("different code")
        if EXTENDED in self.settings:
            remarks.append(EXTENDED)
        if self.settings.get("trainer.approximate") == "true":
            remarks.append("approximate")
        return ", ".join(remarks)

    def score_text(self, metric: str) -> str:
        if (score := self.scores.get(metric)) is None:
            return MISSING
        style = number_style(score.mean)
        text = format(score.mean, style)
        if score.deviation is not None and math.isfinite(score.mean):
            text += f" ± {score.deviation:{style}}"
        return text if score.n == len(self.finished) else f"{text} (n={score.n})"


def number_style(value: float) -> str:
    return ".4f" if value == 0 or 1e-3 <= abs(value) < 1e5 else ".2e"


def averaged_keys(runs: Sequence[RunSummary], wanted: Sequence[str]) -> list[str]:
    """The keys at or below those of --over, and their copies, which interpolation leaves."""
    if not wanted or not runs:
        return []
    known = dict.fromkeys(key for run in runs for key in run.settings)
    for name in wanted:
        if not any(is_within(key, name) for key in known):
            raise UserError(f"--over {name}: no run has that key.\n{suggestion(name, known)}")
    columns = {key: tuple(run.settings.get(key) for run in runs) for key in known}
    varying = [key for key in known if is_within(key, *wanted) and len(set(columns[key])) > 1]
    originals = {columns[key] for key in varying}
    copies = [key for key in known if key not in varying and columns[key] in originals]
    return [key for key in (*varying, *copies) if key != "seed"]


def group_runs(runs: Sequence[RunSummary], over: Sequence[str]) -> tuple[list[Group], list[str]]:
    """The groups, and the keys that a table needs to tell them apart.

    A group's runs have their `fold` set, and keep only the settings that can alter results.
    """
    folds = ({key: run.settings.get(key) for key in over} for run in runs)
    runs = [
        replace(run, fold=fold, settings=_effective(run.settings, over))
        for run, fold in zip(runs, folds, strict=True)
    ]
    groups: list[Group] = []
    splitting: set[str] = set()
    for same_config in split_by(lambda run: _identity(run.settings, run.parent, over), runs):
        for same_inputs in _split_by_inputs(same_config):
            splitting.update(keys := _splitting_keys(same_inputs))
            groups += map(Group, split_by(partial(_values, keys), same_inputs))
    differing = [
        key
        for key in {key for group in groups for key in group.settings}
        if (key in splitting or not _is_launch(key)) and _count(groups, [key]) > 1
    ]
    columns = [key for key in differing if not _follows(key, differing, groups)]
    return groups, sorted(columns, key=lambda key: (not key.endswith(".name"), key))


def split_by(
    key: Callable[[RunSummary], Hashable], runs: Iterable[RunSummary]
) -> list[list[RunSummary]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())


def _effective(settings: dict[str, str], over: Sequence[str]) -> dict[str, str]:
    def matters(key: str) -> bool:
        if key in _DATA_PATHS:
            return settings.get("data.name") in _DATA_CHOSEN_BY_PATH
        return key != "seed" and key_info(key).role is not Role.INCIDENTAL

    return {key: value for key, value in settings.items() if key not in over and matters(key)}


def _identity(settings: dict[str, str], parent: Parent | None, over: Sequence[str]) -> Hashable:
    """A fork's first steps followed its parent's config, so that is part of its experiment."""
    # A key that a later release added is null, or missing, in runs that do not use it.
    items = frozenset(
        (key, value) for key, value in settings.items() if value != "null" and not _is_launch(key)
    )
    if parent is None:
        return items
    if parent.settings is None:
        return items, parent.step, parent.path
    return items, parent.step, _identity(_effective(parent.settings, over), parent.parent, over)


def differing_inputs(a: RunSummary, b: RunSummary) -> list[str]:
    """In which contents two runs differ, beyond what their folds account for."""
    found = differences(a.inputs, b.inputs)
    varied = [key for key in a.fold if a.fold[key] != b.fold[key]]
    files = [key for key in map(config_key, found.files) if not is_within(key, "engine", *varied)]
    data = found.data
    if varied == ["data.fold"]:
        data = [name for name in data if name.startswith(_OF_ALL_FOLDS)]
    elif any(is_within(key, "data", "model") for key in varied):
        data = []
    return [*(["data"] if data else []), *files]


def _split_by_inputs(runs: list[RunSummary]) -> list[list[RunSummary]]:
    """Runs of one config are averaged only if its data and its files were the same."""
    parts: list[list[RunSummary]] = []
    differing: set[str] = set()
    # Most seeds are alike, and need no comparing.
    for alike in split_by(lambda run: repr((run.inputs.files, run.inputs.data, run.fold)), runs):
        for part in parts:
            found = {name for other in part for name in differing_inputs(alike[0], other)}
            differing |= found
            if not found:
                part += alike
                break
        else:
            parts.append(alike)
    for number, part in enumerate(parts if differing else (), 1):
        for run in part:
            run.settings[CONTENTS] = f"{', '.join(sorted(differing))}: version {number}"
    return parts


def _splitting_keys(runs: list[RunSummary]) -> list[str]:
    """The launch keys that tell apart runs of one seed.

    No more are taken than that needs: in a sweep over engines, a run that was resumed on other
    ranks differs from its twin in dist.nproc too, and must still stay with its engine.
    """

    def runs_told_apart(keys: list[str]) -> int:
        return len({(run.seed, *run.fold.values(), _values(keys, run)) for run in runs})

    def cost(keys: list[str]) -> tuple[int, int, bool]:
        parts = len({_values(keys, run) for run in runs})
        return -runs_told_apart(keys), parts, not keys[-1].endswith(".name")

    launch = sorted({key for run in runs for key in run.settings if _is_launch(key)})
    chosen: list[str] = []
    while runs_told_apart(chosen) < runs_told_apart(launch):
        chosen = min(([*chosen, key] for key in launch), key=cost)
    return chosen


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


def _is_launch(key: str) -> bool:
    return key_info(key).role is Role.LAUNCH


def _values(keys: Sequence[str], run: RunSummary) -> tuple[str | None, ...]:
    return tuple(map(run.settings.get, keys))


def _count(groups: list[Group], keys: Sequence[str]) -> int:
    return len({tuple(group.settings.get(key, "null") for key in keys) for group in groups})
