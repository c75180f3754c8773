"""Successive halving: all configs train up to a rung, and only the best go on to the next."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from omegaconf import DictConfig

from ...general_util import UserError, json_sha256, log, write_json
from ...general_util.distributed.failure import FAILED, MISTAKE
from ..config import Job, Node, Settings, flatten
from ..config.identity import differences
from ..reports.comparison import measure_of, use_different_data
from ..reports.runs import as_cost, read_runs
from ..runs import MetricKey, Record, RecordWriter, checkpoint, find_run, progress, read_record
from ..runs.pinning import some_of
from ..runs.resuming import planned_steps
from ..runs.run_folder import claim, read_mapping

DECISIONS = "halving.json"
REPEATS = ("seed", "data.fold")
"""Jobs whose overrides differ only in these keys are runs of one config."""
Config = list[Job]
"""The runs of one config."""
_PAST = -math.inf
"""The cost of a run that has gone past a rung without a score there. It goes on unranked."""


def may_have_validation(settings: Settings) -> bool:
    """As far as the config says. `data.val` is one dataset's node, or has a node for each name."""
    data, val = settings.data, settings.data.val or {}
    is_given = any(isinstance(node, dict) and node.get("_target_") for node in (val, *val.values()))
    return bool(is_given or data.val_fraction or data.folds or data.source.default_val_fraction)


def check_halving(settings: Settings, sweeper: DictConfig) -> None:
    if not (factor := settings.sweep.halving):
        if settings.sweep.finalists:
            raise UserError("sweep.finalists has no effect without halving.\nAdd sweep.halving=3.")
        return
    if settings.trainer.max_minutes:
        raise UserError(
            "trainer.max_minutes would let the clock decide which configs survive sweep.halving.\n"
            "Leave one out. trainer.max_steps also bounds a job."
        )
    metric = settings.optimized_metric or "val/"
    if MetricKey.parse(metric).split != "val" or not may_have_validation(settings):
        raise UserError(
            "sweep.halving ranks on validation data, so it needs a val split to go by.\nHold one "
            "out, as with data.val_fraction=0.1, and let optimized_metric begin with val/."
        )
    if sweeper.get("max_batch_size") or sweeper.get("n_jobs", factor) < factor:
        raise UserError(
            f"sweep.halving={factor} ranks all configs together that the sweeper starts together.\n"
            f"Leave hydra.sweeper.max_batch_size out, and give a search n_jobs={factor} or more."
        )


class SameGoal:
    """Refuses scores that do not compare with the first that it was shown."""

    _first: Node | None = None

    def check(self, config: Node, metric: str, mode: str = "", run: Record | None = None) -> None:
        measure = measure_of(flatten(config), metric, run)
        goal = {"optimized_metric": metric, "optimized_mode": mode} | measure
        self._first = self._first or goal
        if changes := differences(self._first, goal):
            raise UserError(
                f"these jobs cannot be ranked, since their {metric} does not measure the same "
                f"thing ({changes[0]}).\nName one optimized_metric that does, such as "
                "val/balanced_acc or val/rmse, or run a sweep for each value."
            )


def rungs_of(configs: int, factor: int, finalists: int | None = None) -> list[tuple[int, int]]:
    """The rule. For each rung, the N of the 1/N of a run before it, and how many configs go on.

    It was chosen with `benchmarks.halving_rule`. Before a ninth of a run, the best config was often
    among the worst. A small sweep saves little by judging early, and so begins later.
    """
    finalists = finalists or configs.bit_length() - 1
    divisors = [divisor for divisor in (9, 6, 4, 3, 2) if divisor <= max(configs / 2, 3)]
    counts = [configs // factor**number for number in range(1, len(divisors))]
    places = [*(count for count in counts if count > finalists), finalists]
    return list(zip(divisors, places, strict=False)) if 0 < finalists < configs else []


def _rungs_before_forecasts(configs: int, factor: int) -> list[tuple[int, int]]:
    """The rule of the sweeps whose stored decisions went by the plain evaluations."""
    powers = [factor**n for n in range(1, configs.bit_length()) if factor**n <= configs]
    return list(zip(reversed(powers), (configs // power for power in powers), strict=True))


@dataclass
class Halving:
    root: Path
    run_jobs: Callable[[list[Job]], None]
    """It enters their `statuses`."""
    statuses: dict[Path, int]
    pending: set[Path]
    """The folders of the jobs that have work left."""

    def run(self, configs: list[Config], factor: int, finalists: int | None) -> None:
        for job in chain(*configs):
            _check_metric_is_kept(job)
        self._decisions = {}
        with suppress(UserError):  # Else the stored scores decide again.
            self._decisions = read_mapping(self.root / DECISIONS)
        # A sweep goes on under the rule of its first decision.
        rungs, self._by = _rungs_before_forecasts(len(configs), factor), "metrics"
        if finalists or not rungs or self._key(configs, *rungs[0]) not in self._decisions:
            rungs, self._by = rungs_of(len(configs), factor, finalists), "forecast"
        if not rungs:
            log.warning(f"sweep.halving prunes nothing: all {len(configs)} configs are finalists.")
        for number, (divisor, places) in enumerate(rungs, 1):
            log.info(
                f"\nRung {number} of {len(rungs)}, after 1/{divisor} of the run: "
                f"the best {places} of {len(configs)} configs will go on."
            )
            # A stored decision stands, whatever a retry would show.
            stored = self._decisions.get(self._key(configs, divisor, places))
            chosen = stored or self._choose(configs, divisor, places)
            for job in (job for c in configs if _name(c) not in chosen for job in c):
                self._prune(job)
            configs = [config for config in configs if _name(config) in chosen]
            log.info(f"Going on after rung {number}: {some_of(chosen)}")
        self._advance(list(chain(*configs)), None)

    def _key(self, configs: list[Config], divisor: int, places: int) -> str:
        entrants = sorted((j.folder.name, progress.asked_by(j.settings)) for j in chain(*configs))
        key = json_sha256([divisor, places, entrants, sorted(map(_name, configs))])
        return key if self._by == "metrics" else f"{self._by}-{key}"

    def _choose(self, configs: list[Config], divisor: int, places: int) -> list[str]:
        """The names of those that go on."""
        jobs, goal = list(chain(*configs)), SameGoal()
        self._advance([job for job in jobs if self._cost(job, divisor, goal) is None], divisor)
        sound = [job for job in jobs if not self.statuses[job.folder]]
        costs = {job.folder: self._cost(job, divisor, goal) for job in sound}
        if use_different_data(read_runs([job.folder for job in sound], "last")):
            raise UserError(
                "these jobs cannot be ranked: their data or val sets differ or have changed.\n"
                "Give each dataset a sweep and a run_dir of its own, or leave sweep.halving out."
            )

        def standing(config: Config) -> tuple[float, float]:
            found = [costs.get(job.folder) for job in config]
            finite = [cost for cost in found if cost is not None and math.isfinite(cost)]
            return 1 - len(finite) / len(config), math.fsum(finite) / max(len(finite), 1)

        ahead = [_name(c) for c in configs if any(costs.get(job.folder) == _PAST for job in c)]
        # The sort is stable, so of equal configs the first in the command goes on.
        best = sorted((c for c in configs if _name(c) not in ahead), key=standing)[:places]
        chosen = [*map(_name, best), *ahead]
        # Where failures have left too few to choose from, the next command may do better.
        if not any(standing(config)[0] for config in best):
            self._decisions[self._key(configs, divisor, places)] = chosen
            write_json(self.root / DECISIONS, self._decisions)
        return chosen

    def _cost(self, job: Job, divisor: int, goal: SameGoal) -> float | None:
        """Least for the best, NaN for a run that has diverged, and None without a score.

        A run that patience or a callback has ended before the rung keeps its last score.
        """
        if not (run := find_run(job.folder)) or not run.stored.total_steps:
            return None
        record, total = run.stored, planned_steps(run, job)
        step = progress.step_of_rung(total, divisor)
        rung, has_ended = record.rung_at(step) or {}, run.status == "finished"
        ended_before = has_ended and record.step <= step and record.total_steps == total
        if self._by in rung:
            metrics, metric, mode = rung[self._by], rung["metric"], rung["mode"]
        elif ended_before and str(record.optimized_metric).startswith("val/"):
            metrics, metric, mode = record.metrics, record.optimized_metric, record.optimized_mode
        else:
            reached = [record.step if has_ended else 0, *checkpoint.saved_steps(run.path)]
            return _PAST if max(reached) > step else None
        goal.check(job.config, metric, mode, replace(record, metrics=metrics))
        losses = [value for key, value in metrics.items() if key.endswith("/loss")]
        is_sound = None not in (metrics.get(metric), *losses)
        return as_cost(metrics[metric], mode) if is_sound else math.nan

    def _advance(self, jobs: list[Job], rung: int | None) -> None:
        """Run the jobs up to a rung, or to their end.

        A failure may come from outside, as a kill for lack of memory does. So the failed jobs are
        tried again, for as long as that mends any. Those that are left then are out for good.
        """
        jobs = [replace(job, rung=rung) for job in jobs if job.folder in self.pending]
        self.run_jobs(jobs)
        count = math.inf
        while 0 < len(failed := list(filter(self._has_failed, jobs))) < count:
            log.info(f"\nTrying again what has failed: {some_of([j.folder.name for j in failed])}")
            self.run_jobs(failed)
            count = len(failed)
        for job in jobs:
            state, status = _record_of(job).status, self.statuses[job.folder]
            if status or state == "finished":
                self.pending.discard(job.folder)
            if rung and status == MISTAKE and state not in ("not started", "failed"):
                raise UserError(
                    f"{job.folder.name} was refused, for the reason above, so the configs cannot "
                    "be ranked.\nRemove the cause, and run the same command again."
                )

    def _has_failed(self, job: Job) -> bool:
        return self.statuses[job.folder] not in (0, MISTAKE)

    def _prune(self, job: Job) -> None:
        if (state := _record_of(job).status) == "failed":
            self.statuses[job.folder] = FAILED
        elif state not in ("not started", "finished", "pruned") and not self.statuses[job.folder]:
            with suppress(UserError), claim(job.folder):  # Someone may have resumed it by hand.
                if (record := read_record(job.folder)).status != "finished":
                    RecordWriter(job.folder, record).update(status="pruned")


def _record_of(job: Job) -> Record:
    """Without reading the config, since all cores wait meanwhile."""
    with suppress(UserError):
        return read_record(job.folder)
    return Record(status="not started")


def _check_metric_is_kept(job: Job) -> None:
    """A run that is past a rung cannot be judged there anew. Naming the default changes nothing."""
    metric, mode = progress.asked_by(job.settings)
    for rung in _record_of(job).rungs:
        asked = rung["asked"]
        if metric not in (rung["metric"], asked[0]) or mode not in (rung["mode"], asked[1]):
            raise UserError(
                f"this sweep was halved by another metric.\nKeep optimized_metric={rung['metric']} "
                f"optimized_mode={rung['mode']}, or choose another run_dir."
            )


def _name(config: Config) -> str:
    return min(job.folder.name for job in config)
