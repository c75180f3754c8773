"""Ranking the groups, and saying what the ranking rests on."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

from ..config.identity import is_within
from ..runs.metrics import MetricKey
from ..runs.pinning import differences
from .groups import Group, averaged_keys, differing_inputs, group_runs, split_by
from .runs import FINISHED, PRUNED
from .summary import RunSummary, as_cost

_SEE_DIFF = "`anyrank diff` shows how two runs differ."


class Comparison:
    """All that the terminal table, the page and the spreadsheet show."""

    def __init__(self, runs: list[RunSummary], at: str = "last", over: Sequence[str] = ()) -> None:
        readable = [run for run in runs if run.settings]
        self.over = averaged_keys(readable, over)
        self.groups, self.keys = group_runs(readable, self.over)
        self.unfinished = [run for run in runs if run.status != FINISHED]
        self._finished = [run for group in self.groups for run in group.finished]
        counts = Counter(run.status for run in runs).most_common()
        statuses = ", ".join(f"{n:,} {status}" for status, n in counts)
        self.headline = f"{_count(runs, 'run')} in {_count(self.groups, 'group')}: {statuses}"

        # A NaN is still shown, so it counts as a metric that is there.
        names = {name for run in self._finished for name in run.metrics}
        self.metrics = sorted(name for name in names if not MetricKey.parse(name).is_count)
        self.ranked_on: str | None = None
        self.basis = (
            "Nothing is ranked: no finished run has a validation or test metric to rank on."
        )
        self.cautions = list(self._cautions_on_means(at))
        if goals := Counter(run.goal for run in self._finished if run.goal):
            self._rank(goals)
            self.cautions[:0] = self._cautions_on_ranks(goals)
        else:
            self.groups.sort(key=_place_if_pruned)

    def _rank(self, goals: Counter[tuple[str, str]]) -> None:
        """Puts the best group first, and the metric that decides."""
        # Validation wins even where few runs have it: it is the only fair ground for a choice.
        name, mode = max(goals, key=lambda goal: (f"val/{goal[0]}" in self.metrics, goals[goal]))
        val, test = f"val/{name}", f"test/{name}"
        self.ranked_on = metric = val if val in self.metrics else test

        def cost(group: Group, metric: str) -> float:
            score = group.scores.get(metric)
            return as_cost(score.mean, mode) if score and math.isfinite(score.mean) else math.inf

        def place(name: str) -> tuple[bool, ...]:
            key = MetricKey.parse(name)
            return name != metric, name != test, key.is_ema, key.split != "val"

        # Ties on validation are not broken by the test metric, which would select on it.
        ranked = [group for group in self.groups if cost(group, metric) < math.inf]
        ranked.sort(key=lambda group: cost(group, metric))
        for rank, group in enumerate(ranked, 1):
            group.rank = rank
        rest = [group for group in self.groups if not group.rank]
        rest.sort(
            key=lambda group: (cost(group, test), not group.finished, _place_if_pruned(group))
        )
        self.groups = ranked + rest
        self.metrics.sort(key=place)
        self.basis = (
            f"Ranked on {metric}, {'higher' if mode == 'max' else 'lower'} is better. "
            "Mean ± sample deviation over n finished runs."
        )
        if any(run.best_step is not None for run in self._finished):
            self.basis += " Each run is scored at its best validation step."
        if self.over:
            self.basis += f" The means are over seeds and {', '.join(self.over)}."

    def _cautions_on_ranks(self, goals: Counter[tuple[str, str]]) -> Iterator[str]:
        if str(self.ranked_on).startswith("test/"):
            yield (
                "There is only a test metric, so the best row's score is optimistic. "
                "Set data.val_fraction to rank on validation."
            )
        if len(goals) > 1:
            listed = ", ".join(f"{name} ({mode})" for name, mode in goals)
            yield f"The runs optimize different things: {listed}."
        if unranked := [group for group in self.groups if group.finished and not group.rank]:
            yield f"Not ranked, for lack of a finite {self.ranked_on}: {_count(unranked, 'group')}."
        ranked = [run for group in self.groups if group.rank for run in group.finished]
        if _use_different_data(ranked):
            yield "The ranked groups use different data, so their scores may not compare."
        if any(group.mixed_code for group in self.groups):
            return  # That has a caution of its own.
        versions = [runs[0] for runs in split_by(lambda run: repr(run.inputs.code), ranked)]
        for a, b in combinations(versions, 2):
            if differences(a.inputs, b.inputs).code:
                yield (
                    f"The code changed between {a.name} and {b.name}, so the ranking may reflect "
                    f"that. {_SEE_DIFF}"
                )
                return

    def _cautions_on_means(self, at: str) -> Iterator[str]:
        if mixed := [group.mixed_code for group in self.groups if group.mixed_code]:
            yield (
                f"Runs of different code are averaged in {_count(mixed, 'group')}, such as "
                f"{' and '.join(run.name for run in mixed[0])}. {_SEE_DIFF}"
            )
        if at == "best" and (last := [run for run in self._finished if run.best_step is None]):
            yield (
                f"Scored at the last step, for lack of a validation score: {_count(last, 'run')}. "
                "Choosing a step by the test set would be optimistic. Set data.val_fraction."
            )
        scored = [group for group in self.groups if group.finished]
        folds = {frozenset(repr(run.fold) for run in group.finished) for group in scored}
        if len(folds) > 1:
            advice = f" If one of {', '.join(self.keys)} follows from it, add that with --over."
            yield (
                f"The groups cover different values of {self.over[0]}, so their means may not "
                f"compare.{advice if self.keys and max(map(len, folds)) == 1 else ''}"
            )
        if any(group.repeated_seeds for group in self.groups):
            yield (
                "A group holds the same seed twice. Each finished run counts in n, "
                "so the deviation may be too small."
            )


def _place_if_pruned(group: Group) -> tuple[int, float]:
    """Those that came furthest go first, each rung's in the order of their scores there."""
    if not (pruned := [run for run in group.runs if run.status == PRUNED]):
        return 0, 0
    return -max(run.step for run in pruned), sum(run.cost_at_rung for run in pruned) / len(pruned)


def _use_different_data(runs: list[RunSummary]) -> bool:
    """By their sources, or by what the same keys for the data and the model have given them."""

    def data_keys(run: RunSummary) -> frozenset[tuple[str, str | None]]:
        items = {**run.settings, **run.fold}.items()
        return frozenset(item for item in items if is_within(item[0], "data", "model"))

    sources = {
        tuple(map(run.settings.get, ("data.name", "data.root", "data.path"))) for run in runs
    }
    pairs = ((alike[0], run) for alike in split_by(data_keys, runs) for run in alike)
    return len(sources) > 1 or any("data" in differing_inputs(*pair) for pair in pairs)


def _count(items: Sequence[object], noun: str) -> str:
    return f"{len(items):,} {noun}{'s' * (len(items) != 1)}"
