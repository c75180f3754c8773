"""Ranking the groups, and saying what the ranking rests on."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ...general_util.terminal import MISSING
from ..config.identity import is_within
from ..runs.metrics import MetricKey
from .groups import Group, averaged_keys, fold_of, group_runs, other_inputs
from .runs import EXTENDED, FINISHED, PRUNED, RunSummary, edited_between


@dataclass(frozen=True)
class Row:
    group: Group
    rank: int | None
    """None if the group lacks a finite value of the ranking metric."""

    @property
    def remarks(self) -> str:
        """What n leaves out, counts twice, or should not mix."""
        others = Counter(
            f"pruned at step {run.step}" if run.status == PRUNED else run.status
            for run in self.group.runs
            if run.status != FINISHED
        )
        remarks = [f"{n} {status}" for status, n in sorted(others.items())]
        remarks += [f"seed {seed} repeated" for seed in self.group.repeated_seeds]
        if self.group.mixed_code:
            remarks.append("different code")
        if EXTENDED in self.group.settings:
            remarks.append(EXTENDED)
        if self.group.settings.get("trainer.approximate") == "true":
            remarks.append("approximate")
        return ", ".join(remarks)

    def score_text(self, metric: str) -> str:
        score = self.group.scores.get(metric)
        if score is None:
            return MISSING
        style = number_style(score.mean)
        text = format(score.mean, style)
        if score.deviation is not None and math.isfinite(score.mean):
            text += f" ± {score.deviation:{style}}"
        return text if score.n == len(self.group.finished) else f"{text} (n={score.n})"


@dataclass(frozen=True)
class Comparison:
    """All that the terminal table, the page and the spreadsheet show."""

    entries: list[RunSummary]
    rows: list[Row]
    """Best first."""
    keys: list[str]
    metrics: list[str]
    """The ranking metric first."""
    ranked_on: str | None
    basis: str
    """A sentence on how the rows are ranked."""
    cautions: list[str]
    over: Sequence[str] = ()
    """The keys that are averaged over, besides the seed."""

    @property
    def headline(self) -> str:
        counts = Counter(entry.status for entry in self.entries)
        statuses = ", ".join(f"{n:,} {status}" for status, n in counts.most_common())
        return (
            f"{_counted(len(self.entries), 'run')} in {_counted(len(self.rows), 'group')}: "
            f"{statuses}"
        )

    @property
    def unfinished(self) -> list[RunSummary]:
        return [entry for entry in self.entries if entry.status != FINISHED]


def number_style(value: float) -> str:
    return ".4f" if value == 0 or 1e-3 <= abs(value) < 1e5 else ".2e"


def compare(entries: list[RunSummary], at: str = "last", over: Sequence[str] = ()) -> Comparison:
    over = averaged_keys(entries, over)
    groups, keys = group_runs(entries, over)
    # A NaN is still shown, so it counts as a metric that is there.
    parsed = {name: MetricKey.parse(name) for group in groups for name in group.scores}
    available = {name for name, key in parsed.items() if not key.is_count}
    goals = Counter(run.goal for group in groups for run in group.finished if run.goal)
    if not goals:
        basis = "Nothing is ranked: no finished run has a validation or test metric to rank on."
        rows = [Row(group, None) for group in sorted(groups, key=_place_if_pruned)]
        cautions = _cautions_on_means(groups, keys, at, over)
        return Comparison(entries, rows, keys, sorted(available), None, basis, cautions, over)

    # Validation wins even where few runs have it: it is the only fair ground for a choice.
    name, mode = max(goals, key=lambda goal: (f"val/{goal[0]}" in available, goals[goal]))
    val, test = f"val/{name}", f"test/{name}"
    metric = val if val in available else test

    def badness(group: Group, metric: str) -> float:
        score = group.scores.get(metric)
        if score is None or not math.isfinite(score.mean):
            return math.inf
        return -score.mean if mode == "max" else score.mean

    # Ties on validation are not broken by the test metric, which would select on it.
    ranked = [group for group in groups if badness(group, metric) < math.inf]
    ranked.sort(key=lambda group: badness(group, metric))
    rest = [group for group in groups if badness(group, metric) == math.inf]
    rest.sort(key=lambda group: (badness(group, test), not group.finished, _place_if_pruned(group)))
    rows = [Row(group, rank) for rank, group in enumerate(ranked, 1)]
    rows += [Row(group, None) for group in rest]

    metrics = sorted(
        available,
        key=lambda m: (m != metric, m != test, parsed[m].is_ema, parsed[m].split != "val", m),
    )
    basis = (
        f"Ranked on {metric}, {'higher' if mode == 'max' else 'lower'} is better. "
        "Mean ± sample deviation over n finished runs."
    )
    if any(entry.best_step is not None for entry in entries):
        basis += " Each run is scored at its best validation step."
    if over:
        basis += f" The means are over seeds and {', '.join(over)}."
    cautions = _cautions_on_ranks(rows, metric, goals) + _cautions_on_means(groups, keys, at, over)
    return Comparison(entries, rows, keys, metrics, metric, basis, cautions, over)


def _place_if_pruned(group: Group) -> tuple[int, float]:
    """Those that came furthest go first, each rung's in the order of their scores there."""
    pruned = [run for run in group.runs if run.status == PRUNED]
    if not pruned:
        return 0, 0
    return -max(run.step for run in pruned), sum(r.badness_at_rung for r in pruned) / len(pruned)


def _cautions_on_ranks(rows: list[Row], metric: str, goals: Counter[tuple[str, str]]) -> list[str]:
    cautions = []
    if MetricKey.parse(metric).split == "test":
        cautions.append(
            "There is only a test metric, so the best row's score is optimistic. "
            "Set data.val_fraction to rank on validation."
        )
    if len(goals) > 1:
        listed = ", ".join(f"{name} ({mode})" for name, mode in goals)
        cautions.append(f"The runs optimize different things: {listed}.")
    if unranked := sum(row.rank is None and bool(row.group.finished) for row in rows):
        cautions.append(
            f"Not ranked, for lack of a finite {metric}: {_counted(unranked, 'group')}."
        )
    data = {
        tuple(row.group.settings.get(f"data.{key}") for key in ("name", "root", "path"))
        for row in rows
        if row.rank
    }
    ranked = [run for row in rows if row.rank for run in row.group.finished]
    if len(data) > 1 or _have_other_contents(ranked):
        cautions.append("The ranked groups use different data, so their scores may not compare.")
    is_said = any(row.group.mixed_code for row in rows)
    if not is_said and (pair := edited_between([run.code for run in ranked])):
        cautions.append(
            f"The code changed between {ranked[pair[0]].name} and {ranked[pair[1]].name}, so the "
            "ranking may reflect that. `anyrank diff` shows how two runs differ."
        )
    return cautions


def _have_other_contents(runs: list[RunSummary]) -> bool:
    """Whether the same keys for the data and the model have given two runs different data."""
    first: dict[str, RunSummary] = {}
    for run in runs:
        settings = sorted((run.settings or {}).items())
        keys = [(key, value) for key, value in settings if is_within(key, "data", "model")]
        if "data" in other_inputs(first.setdefault(str(keys), run), run, ()):
            return True
    return False


def _cautions_on_means(
    groups: list[Group], keys: list[str], at: str, over: Sequence[str]
) -> list[str]:
    cautions = []
    if mixed := [group.mixed_code for group in groups if group.mixed_code]:
        a, b = mixed[0]
        cautions.append(
            f"Runs of different code are averaged in {_counted(len(mixed), 'group')}, such as "
            f"{a.name} and {b.name}. `anyrank diff` shows how two runs differ."
        )
    at_last = sum(run.best_step is None for group in groups for run in group.finished)
    if at == "best" and at_last:
        cautions.append(
            f"Scored at the last step, for lack of a validation score: {_counted(at_last, 'run')}. "
            "Choosing a step by the test set would be optimistic. Set data.val_fraction."
        )
    folds = {frozenset(fold_of(run, over) for run in g.finished) for g in groups if g.finished}
    if len(folds) > 1:
        advice = f" If one of {', '.join(keys)} follows from it, add that with --over."
        cautions.append(
            f"The groups cover different values of {over[0]}, so their means may not compare."
            + (advice if keys and all(len(values) == 1 for values in folds) else "")
        )
    if any(group.repeated_seeds for group in groups):
        cautions.append(
            "A group holds the same seed twice. Each finished run counts in n, "
            "so the deviation may be too small."
        )
    return cautions


def _counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"
