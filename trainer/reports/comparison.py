"""Grouping the runs that repeat one experiment, ranking the groups, and cautioning the reader."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from ...general_util import UserError, printable, suggestion
from ...general_util.logger import MISSING
from ..config import Node, is_within
from ..config.data_sources import PATH_KEYS, SOURCES
from ..config.schema import Role, key_info
from ..runs import MetricKey, Record
from ..runs.metrics import BUILT_IN_METRICS
from ..runs.pinning import config_key, differences, some_of
from .runs import EXTENDED, RunSummary, as_cost, code_labels, count_by_status, counted

Runs = list[RunSummary]
_SEE_DIFF = "`anyrank diff` shows how two runs differ."
FORKED_FROM, CONTENTS = "forked from", "contents"
_MAX_METRICS = 4
# The checksums of the data that do not depend on where it is cut.
_OF_ALL_FOLDS = ("all: uncut", "train: source", "train: tokens", "val: source", "test: rows")
_CUT_NAMES = ("train_size", "val_fraction", "folds", "group", "time", "stratify")
_DATA_PATHS = [f"data.{name}" for name in ("root", *PATH_KEYS)]
_DATA_CHOSEN_BY_PATH = [name for name, source in SOURCES.items() if source.is_users]
# The keys of a section are set by its own option, and by the options of these others.
_ALSO_SET_BY = {
    "optimizer": ["model"],
    "scheduler": ["model"],
    "task": ["data"],
    "optimized_metric": ["data", "task"],
    "optimized_mode": ["data", "task"],
}


def measure_of(settings: Node, metric: str, record: Record | None = None) -> Node:
    """What a score is a measure of, by a flat config. Scores compare only where this is equal.

    Reports, a sweep's best run, halving and searches all go by it.
    """
    keys, name = ["data.name", "data.target"], metric.rpartition("/")[2].removeprefix("ema_")
    if name == "loss":  # Class weights, label smoothing and the like change its scale.
        of_task = (key for key in sorted(settings) if is_within(key, "task"))
        keys += [key for key in of_task if not is_within(key, "task.name", "task.generate")]
    measure = {key: settings[key] for key in keys if settings.get(key) not in (None, "null")}
    is_per_token = record and any(key.endswith("/perplexity") for key in record.metrics)
    if record and is_per_token and name in ("loss", "perplexity"):
        measure["tokenizer"] = ((record.data or {}).get("text") or {}).get("tokenizer")
    return measure


def _unlike(runs: Runs, metric: str) -> list[str]:
    """The keys that keep their scores from comparing."""
    measures = [measure_of(run.settings, metric, run.record) for run in runs]
    keys = sorted({key for measure in measures for key in measure})
    return [key for key in keys if len({measure.get(key) for measure in measures}) > 1]


class Score:
    """A metric over a group's finished runs. `statistics` would raise on one that has diverged."""

    def __init__(self, values: list[float]) -> None:
        self.n, self.mean = len(values), sum(values) / len(values)
        spread = math.hypot(*(value - self.mean for value in values))
        self.deviation = spread / math.sqrt(self.n - 1) if self.n > 1 else None


class Group:
    """Runs of one experiment, and a row of the report."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self.finished = [run for run in runs if run.status == "finished"]
        self.rank: int | None = None  # It stays None without a finite score.
        self.scores = {
            name: Score([run.metrics[name] for run in self.finished if name in run.metrics])
            for name in {name for run in self.finished for name in run.metrics}
        }
        # A launch key or a variant lists every value that the runs had.
        settings = [run.settings | run.variants for run in runs]
        self.settings = {
            key: " / ".join(sorted({each[key] for each in settings if key in each}))
            for key in {key for each in settings for key in each}
        }
        if parents := [run.record.parent for run in runs if run.record.parent]:
            names = " / ".join(sorted({Path(parent["path"]).name for parent in parents}))
            self.settings[FORKED_FROM] = f"{names} at step {parents[0]['step']}"
        self.mixed_code = _of_different_code(self.finished)

    @property
    def remarks(self) -> str:
        """What n leaves out, counts twice, or should not mix."""
        others = Counter(
            f"pruned at step {run.step}" if run.status == "pruned" else run.status
            for run in self.runs
            if run.status != "finished"
        )
        others += Counter("out of time" for run in self.finished if run.record.out_of_time)
        remarks = [f"{n} {status}" for status, n in sorted(others.items())]
        repeats = Counter(tuple(run.fold.values()) for run in self.runs)
        seeds = {run.seed for run in self.runs if repeats[*run.fold.values()] > 1}
        remarks += [f"seed {seed} repeated" for seed in sorted(seeds)]
        remarks += [
            f"{name} over {score.n} of {len(self.finished)}"
            for name, score in sorted(self.scores.items())
            if score.n < len(self.finished) and name.endswith(BUILT_IN_METRICS)
        ]
        flags = {
            "different code": self.mixed_code,
            EXTENDED: EXTENDED in self.settings,
            "approximate": self.settings.get("trainer.approximate") == "true",
        }
        return ", ".join([*remarks, *filter(flags.get, flags)])

    def score_text(self, metric: str) -> str:
        if (score := self.scores.get(metric)) is None:
            return MISSING
        style = number_style(score.mean)
        text = format(score.mean, style)
        if score.deviation is not None and math.isfinite(score.mean):
            text += f" ± {score.deviation:{style}}"
        return text if score.n == len(self.finished) else f"{text} (n={score.n})"


def _of_different_code(runs: Runs) -> str:
    """The names of two that different code has trained, or nothing."""
    labels = code_labels([(run.path, run.record) for run in runs])
    names = {label: run.name for label, run in zip(labels, runs, strict=True) if label}
    return " and ".join([*names.values()][:2]) if len(names) > 1 else ""


def number_style(value: float) -> str:
    return ".4f" if value == 0 or 1e-3 <= abs(value) < 1e5 else ".2e"


class Comparison:
    """All that the terminal table, the page and the spreadsheet show."""

    def __init__(self, runs: Runs, at: str = "last", over: Sequence[str] = ()) -> None:
        readable = [run for run in runs if run.settings]
        self.over = _averaged_keys(readable, over)
        self.groups, self.keys = _group_runs(readable, self.over)
        self.groups.sort(key=_place_if_pruned)
        self.unfinished = [run for run in runs if run.status != "finished"]
        self._finished = [run for group in self.groups for run in group.finished]
        self.headline = (
            f"{counted(runs, 'run')} in {counted(self.groups, 'group')}: {count_by_status(runs)}"
        )
        # A NaN is still shown, so it counts as a metric that is there.
        names = {name for run in self._finished for name in run.metrics}
        self.metrics = sorted(name for name in names if not MetricKey.parse(name).is_count)
        self.ranked_on: str | None = None
        self._mode, self._obstacles = "max", list[str]()
        self.basis = "Nothing is ranked: no finished run has a validation or test metric."
        self.cautions = list(self._cautions_on_means(at))
        goals = Counter(run.goal for run in self._finished if run.goal)
        if goal := goals and self._common_goal(goals):
            self._rank(*goal)
            self._obstacles = list(self._obstacles_to_ranking(goals))
            self.cautions[:0] = [*self._obstacles, *self._cautions_on_ranks()]

    @classmethod
    def of_sweep(cls, runs: Runs, swept: Sequence[str] = ()) -> "Comparison":
        """Folds are averaged. A key that is not `swept` is shown only if it tells rows apart."""
        has_folds = any("data.fold" in run.settings for run in runs)
        comparison = cls(runs, over=["data.fold"] if has_folds else [])
        rows = _distinct(comparison.groups, keys := comparison.keys)
        for key in reversed([key for key in keys if swept and not is_within(key, *swept)]):
            if _distinct(comparison.groups, [other for other in keys if other != key]) == rows:
                keys.remove(key)
        return comparison

    @property
    def main_metrics(self) -> list[str]:
        """For a table: the first few, on val and test, and all that `anyrank evaluate` added."""
        names = {MetricKey.parse(metric).name for metric in self.metrics[:_MAX_METRICS]}
        added = {metric for run in self._finished for metric in run.added}
        return [m for m in self.metrics if MetricKey.parse(m).name in names or m in added]

    def label(self, group: Group) -> str:
        return ", ".join(f"{key}={group.settings.get(key, 'null')}" for key in self.keys)

    def baseline(self, text: str) -> Group:
        """The group whose label has the text. `small` means small rather than smaller."""
        labels = {group: self.label(group) for group in self.groups}
        whole = re.compile(rf"(^|, |=|[a-z]\.){re.escape(text)}(, |$)")
        found = [group for group in labels if whole.search(labels[group])]
        found = found or [group for group in labels if text in labels[group]]
        if len(found) != 1:
            listed = some_of([f"'{printable(labels[group])}'" for group in found or labels])
            raise UserError(
                f"--baseline {printable(text)} matches {counted(found, 'row')}.\n"
                f"Give a text that is in only one of {listed}."
            )
        if not found[0].finished:
            raise UserError(f"--baseline {printable(text)} has no finished run.\nName another row.")
        return found[0]

    def best_run(self, folder: Path) -> RunSummary:
        """Of the group with the best mean, the run that scored best."""
        metric, first = str(self.ranked_on), self.groups[0] if self.groups else None
        if self._obstacles or not (first and first.rank):
            reason = " ".join(self._obstacles or [self.basis, *self.cautions])
            raise UserError(f"no run in {folder} is the best. {reason}\nName one run's folder.")
        scored = [run for run in first.finished if metric in run.metrics]
        return min(scored, key=lambda run: as_cost(run.metrics[metric], self._mode))

    def _common_goal(self, goals: Counter[tuple[str, str]]) -> tuple[str, str] | None:
        """The metric, without its split, and the direction by which the groups can be ranked."""
        # Validation wins even where few runs have it: it is the only fair ground for a choice.
        name, mode = max(goals, key=lambda goal: (f"val/{goal[0]}" in self.metrics, goals[goal]))
        if not (unlike := [key for key in _unlike(self._finished, name) if is_within(key, "task")]):
            return name, mode
        reason = f"losses under different values of {unlike[0]} do not compare"
        split = "val" if f"val/{name}" in self.metrics else "test"
        name = f"{name.removesuffix('loss')}balanced_acc"
        if all(f"{split}/{name}" in group.scores for group in self.groups if group.finished):
            self.cautions.append(f"The ranking is not by the runs' own metric, since {reason}.")
            return name, "max"
        self.basis = f"Nothing is ranked, since {reason}. Set optimized_metric to another metric."
        return None

    def _rank(self, name: str, mode: str) -> None:
        """Puts the best group first, and the metric that decides."""
        val, test = f"val/{name}", f"test/{name}"
        metric = val if val in self.metrics else test
        self.ranked_on, self._mode = metric, mode

        def cost(group: Group, metric: str) -> float:
            score = group.scores.get(metric)
            return as_cost(score.mean, mode) if score and math.isfinite(score.mean) else math.inf

        def place(name: str) -> tuple[object, ...]:
            key = MetricKey.parse(name)
            extra = [key.last_name == built_in for built_in in reversed(BUILT_IN_METRICS)]
            return name not in (val, test), key.is_ema, *extra, key.name, key.split != "val"

        # Ties on validation are not broken by the test metric, which would select on it.
        folds = {g: self._folds_of(g) for g in self.groups if cost(g, metric) < math.inf}
        covered = set(folds.values())
        # A group that lacks a hard fold would otherwise win on the easy ones.
        ranked = sorted(folds, key=lambda g: (any(folds[g] < f for f in covered), cost(g, metric)))
        others = [group for group in self.groups if group not in folds]
        self.groups = ranked + sorted(others, key=lambda g: (cost(g, test), not g.finished))
        for rank, group in enumerate(ranked, 1):
            group.rank = rank
        self.metrics.sort(key=place)
        self.basis = (
            f"Ranked on {metric}, {'higher' if mode == 'max' else 'lower'} is better. "
            "Mean ± sample deviation over n finished runs."
        )
        if any(run.best_step is not None for run in self._finished):
            self.basis += " Each run is scored at its best validation step."
        if self.over:
            self.basis += f" The means are over seeds and {', '.join(self.over)}."

    def _obstacles_to_ranking(self, goals: Counter[tuple[str, str]]) -> Iterator[str]:
        """A table is still shown, but no run is taken for the best."""
        if len(goals) > 1:
            listed = ", ".join(f"{name} ({mode})" for name, mode in goals)
            yield f"The runs optimize different things: {listed}. Give them one optimized_metric."
        ranked = [run for group in self.groups if group.rank for run in group.finished]
        if unlike := _unlike(ranked, str(self.ranked_on)):
            yield f"The ranked groups use different data ({unlike[0]}), so no score compares."
        elif use_different_data(ranked):
            yield "The ranked groups use different data, so their scores may not compare."

    def _cautions_on_ranks(self) -> Iterator[str]:
        if _differ_in_val(self._finished):
            yield (
                "The groups have different val samples, so their val scores do not compare. "
                "Go by a test set, or give them one val set, as with data.val_path."
            )
        if str(self.ranked_on).startswith("test/"):
            yield (
                "There is only a test metric, so the best row's score is optimistic. "
                "Set data.val_fraction to rank on validation."
            )
        elif any(run.record.final_step not in (None, run.record.step) for run in self._finished):
            yield (
                "The final weights are each run's best on val, so the val scores are optimistic. "
                "For an unbiased figure, quote a test set's, or set trainer.final_weights=last."
            )
        if unranked := [group for group in self.groups if group.finished and not group.rank]:
            yield f"Not ranked, without a finite {self.ranked_on}: {counted(unranked, 'group')}."

    def _cautions_on_means(self, at: str) -> Iterator[str]:
        if mixed := next((group.mixed_code for group in self.groups if group.mixed_code), None):
            yield f"Runs of different code are averaged, such as {mixed}. {_SEE_DIFF}"
        elif pair := _of_different_code(self._finished):
            yield f"The code changed between {pair}, so the ranking may reflect that. {_SEE_DIFF}"
        if at == "best" and (last := [run for run in self._finished if run.best_step is None]):
            yield (
                f"Scored at the last step, for lack of a validation score: {counted(last, 'run')}. "
                "Choosing a step by the test set would be optimistic. Set data.val_fraction."
            )
        if len({self._folds_of(group) for group in self.groups if group.finished}) > 1:
            yield (
                f"The groups cover different values of {self.over[0]}, so those that lack one rank "
                "last. Finish their runs. If another key follows from it, add that with --over."
            )

    def _folds_of(self, group: Group) -> frozenset[Hashable]:
        return frozenset(tuple(map(run.fold.get, self.over)) for run in group.finished)


def _place_if_pruned(group: Group) -> tuple[int, float]:
    """Those that came furthest go first, each rung's in the order of their scores there."""
    pruned = [run for run in group.runs if run.status == "pruned"]
    costs = [
        as_cost(score, rung["mode"])
        for run in pruned
        if (rung := run.record.rung_at(run.step))
        if (score := rung.get("forecast", rung["metrics"]).get(rung["metric"])) is not None
    ]
    return -max((run.step for run in pruned), default=0), fmean(costs or [math.inf])


def use_different_data(runs: Runs) -> bool:
    """By their files, their cut of val, or what equal keys of data and model have given them."""
    cuts = {_values((f"data.{name}" for name in _CUT_NAMES), run) for run in runs}
    if len(set(map(_scored_on, runs))) > 1 or (len(cuts) > 1 and _differ_in_val(runs)):
        return True
    keys = {k for run in runs for k in run.settings | run.fold if is_within(k, "data", "model")}
    parts = _split_by(lambda run: tuple(map((run.settings | run.fold).get, keys)), runs)
    return any("data" in _differing_inputs(alike[0], run) for alike in parts for run in alike)


def _differ_in_val(runs: Runs) -> bool:
    """Whether runs of one fold have held out other samples, or another number of them."""
    found: dict[Hashable, set[object]] = defaultdict(set)
    for run in runs:
        fold = run.settings.get("data.fold"), *(run.fold | {"seed": None}).values()
        found[fold, "places"].add(run.inputs.data.get("val: places"))
        found[fold, "count"].add(run.metrics.get("val/count"))
    return any(len(values - {None}) > 1 for values in found.values())


def _scored_on(run: RunSummary) -> Hashable:
    """Training files may differ if val has its own."""
    has_val_file = run.settings.get("data.val_path", "null") != "null"
    files = ["data.val_path"] if has_val_file else ["data.root", "data.path", "data.labels"]
    return tuple(run.settings.get(key, "null") for key in files)


def _averaged_keys(runs: Runs, wanted: Sequence[str]) -> list[str]:
    """The keys at or below those of --over, and their copies, which interpolation leaves."""
    known = dict.fromkeys(key for run in runs for key in run.settings)
    for name in wanted:
        if runs and not any(is_within(key, name) for key in known):
            raise UserError(f"--over {name}: no run has that key.\n{suggestion(name, known)}")
    columns = {key: tuple(run.settings.get(key) for run in runs) for key in known}
    varying = [key for key in known if is_within(key, *wanted) and len(set(columns[key])) > 1]
    originals = {columns[key] for key in varying}
    copies = [key for key in known if key not in varying and columns[key] in originals]
    return [key for key in (*varying, *copies) if key != "seed"]


def _group_runs(runs: Runs, over: Sequence[str]) -> tuple[list[Group], list[str]]:
    """The groups, and the keys that a table needs to tell them apart.

    Sets each run's `fold`, and leaves it only the settings that can alter results.
    """
    for run in runs:
        run.fold = {key: run.settings.get(key) for key in ("seed", *over)}
        run.settings = _effective(run.settings, over)
    groups: list[Group] = []
    splitting: set[str] = set()
    for same_config in _split_by(partial(_identity, over), runs):
        for same_inputs in _split_by_inputs(same_config):
            splitting.update(keys := _splitting_keys(same_inputs))
            groups += map(Group, _split_by(partial(_values, keys), same_inputs))
    differing = [
        key
        for key in {key for group in groups for key in group.settings}
        if (key in splitting or not _is_launch(key)) and _distinct(groups, [key]) > 1
    ]
    variants = sorted({key for run in runs for key in run.variants}.intersection(differing))
    columns = [key for key in differing if not _follows(key, differing, variants, groups)]
    return groups, sorted(columns, key=lambda k: (k not in variants, not k.endswith(".name"), k))


def _split_by(key: Callable[[RunSummary], Hashable], runs: Runs) -> list[Runs]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())


def _effective(settings: dict[str, str], over: Sequence[str]) -> dict[str, str]:
    """The settings that can alter a run's results, apart from those that are averaged over."""
    paths = _DATA_PATHS if settings.get("data.name") in _DATA_CHOSEN_BY_PATH else []
    keys = (key for key in settings if key in paths or key_info(key).role is not Role.INCIDENTAL)
    return {key: settings[key] for key in keys if key not in ("seed", *over)}


def _identity(over: Sequence[str], run: RunSummary) -> Hashable:
    """A fork's first steps followed its parent's config, so that is part of its experiment."""
    # A key that a later release added is null, or missing, in runs that do not use it.
    return frozenset(
        (generation, step, key, value)
        for generation, (step, settings) in enumerate([(0, run.settings), *run.ancestors])
        for key, value in _effective(settings, over).items()
        if value != "null" and not _is_launch(key)
    )


def _differing_inputs(a: RunSummary, b: RunSummary) -> list[str]:
    """In which contents two runs differ, beyond what their folds account for."""
    found = differences(a.inputs, b.inputs)
    varied = [key for key in a.fold if a.fold[key] != b.fold[key]]
    files = [key for key in map(config_key, found.files) if not is_within(key, "engine", *varied)]
    # Other folds are cut from the same data. Any other key of the data or the model may change it.
    changes_data = any(is_within(key, "data", "model") for key in varied if key != "data.fold")
    data = [n for n in found.data if "data.fold" not in varied or n.startswith(_OF_ALL_FOLDS)]
    return ["data", *files] if data and not changes_data else files


def _split_by_inputs(runs: Runs) -> list[Runs]:
    """Runs of one config are averaged only if its data and its files were the same."""
    parts: list[Runs] = []
    differing: set[str] = set()
    # Most seeds are alike, and need no comparing.
    for alike in _split_by(lambda run: repr((run.inputs, run.fold | {"seed": None})), runs):
        found = [{n for run in part for n in _differing_inputs(alike[0], run)} for part in parts]
        differing.update(*found)
        if all(found):
            parts.append(alike)
        else:
            parts[found.index(set())] += alike
    for number, part in enumerate(parts if differing else (), 1):
        for run in part:
            run.settings[CONTENTS] = f"{', '.join(sorted(differing))}: version {number}"
    return parts


def _splitting_keys(runs: Runs) -> list[str]:
    """The launch keys that tell apart runs of one seed.

    No more are taken than that needs: in a sweep over engines, a run that was resumed on other
    ranks differs from its twin in dist.nproc too, and must still stay with its engine.
    """

    def runs_told_apart(keys: set[str]) -> int:
        return len({(*run.fold.values(), _values(keys, run)) for run in runs})

    launch = {key for run in runs for key in run.settings if _is_launch(key)}
    for key in sorted(launch, key=lambda key: (key.endswith(".name"), key)):
        if runs_told_apart(launch - {key}) == runs_told_apart(launch):
            launch.remove(key)
    return sorted(launch)


def _follows(key: str, differing: list[str], variants: list[str], groups: list[Group]) -> bool:
    """Whether the choice of an option, which has a column itself, settles this key's value."""
    section = key.partition(".")[0]
    leaders = {f"{name}.name" for name in (section, *_ALSO_SET_BY.get(section, ()))}
    return key not in (*variants, FORKED_FROM, CONTENTS) and any(
        _distinct(groups, [leader, key]) == _distinct(groups, [leader])
        for leader in leaders.union(variants).intersection(differing) - {key}
    )


def _is_launch(key: str) -> bool:
    return key_info(key).role is Role.LAUNCH


def _values(keys: Iterable[str], run: RunSummary) -> tuple[str | None, ...]:
    return tuple(map(run.settings.get, keys))


def _distinct(groups: list[Group], keys: Sequence[str]) -> int:
    return len({tuple(group.settings.get(key, "null") for key in keys) for group in groups})
