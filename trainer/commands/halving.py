"""Successive halving: all configs train up to a rung, and only the best go on to the next."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import DictConfig

from ...general_util.distributed.failure import FAILED, MISTAKE
from ...general_util.errors import UserError
from ...general_util.files import json_sha256, write_json
from ...general_util.logger import get_child_logger
from ..config.job import Job
from ..config.schema import Settings
from ..reports.runs import as_cost
from ..runs import progress
from ..runs.checkpoint import saved_steps
from ..runs.metrics import MetricKey
from ..runs.pinning import some_of
from ..runs.resuming import planned_steps
from ..runs.run_folder import RecordWriter, claim, remove_queued
from ..runs.stored_run import find_run, open_run

log = get_child_logger("sweep")
DECISIONS = "halving.json"
REPEATS = ("seed", "data.fold")
"""Jobs whose overrides differ only in these keys are runs of one config."""
Config = list[Job]
"""The runs of one config."""


def may_have_validation(settings: Settings) -> bool:
    """As far as the config says. `data.val` is one dataset's node, or has a node for each name."""
    data, val = settings.data, settings.data.val or {}
    is_given = any(isinstance(node, dict) and node.get("_target_") for node in (val, *val.values()))
    return bool(is_given or data.val_fraction or data.folds or data.source.default_val_fraction)


def check_halving(settings: Settings, sweeper: DictConfig) -> None:
    if not (factor := settings.sweep.halving):
        return
    if (metric := settings.optimized_metric) and MetricKey.parse(metric).split != "val":
        raise UserError(
            f"sweep.halving ranks on validation data, and optimized_metric is {metric}.\n"
            "Name a metric that begins with val/."
        )
    if not may_have_validation(settings):
        raise UserError(
            "sweep.halving needs a val split to go by, and this sweep has none.\n"
            "Hold one out, as with data.val_fraction=0.1."
        )
    if not settings.dist.wait:
        raise UserError(
            "sweep.halving ranks the jobs at each rung, so it has to wait for them.\n"
            "Leave dist.wait=false out. If the command is ended, running it again goes on."
        )
    if sweeper.get("max_batch_size"):
        raise UserError(
            "sweep.halving ranks all configs together.\nLeave hydra.sweeper.max_batch_size out."
        )
    if (trials := sweeper.get("n_jobs", factor)) < factor:
        raise UserError(
            f"sweep.halving={factor} ranks the trials that a search starts together, which are "
            f"{trials}.\nSet hydra.sweeper.n_jobs to {factor} or more."
        )


def rungs_of(configs: int, factor: int) -> list[tuple[int, int]]:
    """The rule. For each rung, the N of the 1/N of a run before it, and how many configs go on."""
    count = sum(factor**exponent <= configs for exponent in range(1, configs.bit_length()))
    return [(factor ** (count - n), configs // factor ** (n + 1)) for n in range(count)]


@dataclass
class Halving:
    root: Path
    factor: int
    run_jobs: Callable[[list[Job]], None]
    """It enters their `statuses`."""
    statuses: dict[Path, int]
    pending: set[Path]
    """The folders of the jobs that have work left."""

    def run(self, configs: list[Config]) -> None:
        if not (rungs := rungs_of(len(configs), self.factor)):
            log.warning(
                f"sweep.halving={self.factor} needs {self.factor} configs to prune any, and this "
                f"sweep has {len(configs)}. Seeds and folds of one config count once."
            )
        for number, (divisor, places) in enumerate(rungs, 1):
            log.info(
                f"\nRung {number} of {len(rungs)}, after 1/{divisor} of the run: "
                f"the best {places} of {len(configs)} configs will go on."
            )
            chosen = self._choose(configs, divisor, places)
            for job in (job for c in configs if _name(c) not in chosen for job in c):
                self._prune(job)
            configs = [config for config in configs if _name(config) in chosen]
            log.info(f"Going on after rung {number}: {some_of(chosen)}")
        self._advance([job for config in configs for job in config], None)

    def _choose(self, configs: list[Config], divisor: int, places: int) -> list[str]:
        """The names of those that go on. A stored decision stands, whatever a retry would show."""
        jobs = [job for config in configs for job in config]
        entrants = sorted((job.folder.name, progress.asked_by(job.settings)) for job in jobs)
        key = json_sha256([divisor, places, entrants, sorted(map(_name, configs))])
        decisions = {}
        with suppress(OSError, ValueError, TypeError):  # Else the stored scores decide again.
            decisions = dict(json.loads((self.root / DECISIONS).read_bytes()))
        if isinstance(decisions.get(key), list):
            return decisions[key]
        due = [job for job in jobs if not _score_of(job, divisor) and not _is_past(job, divisor)]
        self._advance(due, divisor)
        sound = [job for job in jobs if not self.statuses[job.folder]]
        scores = {job.folder: score for job in sound if (score := _score_of(job, divisor))}
        if len(goals := sorted({goal for goal, _ in scores.values()})) > 1:
            raise UserError(
                "sweep.halving cannot rank runs that optimize different things: "
                f"{', '.join(goals)}.\nGive all jobs one optimized_metric and optimized_mode."
            )

        def standing(config: Config) -> tuple[float, float]:
            costs = [scores[job.folder][1] for job in config if job.folder in scores]
            finite = list(filter(math.isfinite, costs))
            return 1 - len(finite) / len(config), math.fsum(finite) / max(len(finite), 1)

        past = {job.folder for job in sound if job.folder not in scores and _is_past(job, divisor)}
        if ahead := [_name(config) for config in configs if any(j.folder in past for j in config)]:
            log.info(f"Past this rung already, and so not ranked at it: {some_of(ahead)}")
        # The sort is stable, so of equal configs the first in the command goes on.
        best = sorted((c for c in configs if _name(c) not in ahead), key=standing)[:places]
        chosen = [*map(_name, best), *ahead]
        # Where failures have left too few to choose from, the next command may do better.
        if not any(standing(config)[0] for config in best):
            write_json(self.root / DECISIONS, decisions | {key: chosen})
        return chosen

    def _advance(self, jobs: list[Job], rung: int | None) -> None:
        """Run the jobs up to a rung, or to their end. One that fails is not run again."""
        jobs = [job for job in jobs if job.folder in self.pending]
        self.run_jobs([replace(job, rung=rung) for job in jobs])
        for job in jobs:
            run, status = find_run(job.folder), self.statuses[job.folder]
            if status or (run and run.status == "finished"):
                self.pending.discard(job.folder)
            if rung and status == MISTAKE and run and run.status != "failed":
                raise UserError(
                    f"{job.folder.name} was refused, for the reason above, so the configs cannot "
                    "be ranked.\nRemove the cause, and run the same command again."
                )

    def _prune(self, job: Job) -> None:
        if not (run := find_run(job.folder)):  # Its folder was deleted since the decision.
            remove_queued(job.folder)
        elif run.status == "failed":
            self.statuses[job.folder] = FAILED
        elif run.status not in ("finished", "pruned") and not self.statuses[job.folder]:
            with suppress(UserError), claim(job.folder):  # Someone may have resumed it by hand.
                if (run := open_run(job.folder)).status != "finished":
                    RecordWriter(job.folder, run.stored).update(status="pruned")


def _name(config: Config) -> str:
    return min(job.folder.name for job in config)


def _is_past(job: Job, divisor: int) -> bool:
    if not (run := find_run(job.folder)) or not run.stored.total_steps:
        return False
    reached = run.stored.step if run.status == "finished" else 0
    step = progress.step_of_rung(planned_steps(run, job), divisor)
    return max([reached, *saved_steps(job.folder)]) > step


def _score_of(job: Job, divisor: int) -> tuple[str, float] | None:
    """What the run optimizes, and its cost: least for the best, and NaN if it has diverged.

    A run that patience or a callback has ended before the rung keeps its last score.
    """
    if not (run := find_run(job.folder)) or not run.stored.total_steps:
        return None
    record, total = run.stored, planned_steps(run, job)
    step = progress.step_of_rung(total, divisor)
    has_ended = run.status == "finished" and record.total_steps == total
    if (rung := record.rung_at(step)) and rung["asked"] == progress.asked_by(job.settings):
        metrics, metric, mode = rung["metrics"], rung["metric"], rung["mode"]
    elif has_ended and record.step <= step:
        metrics, metric, mode = record.metrics, record.optimized_metric, record.optimized_mode
    else:
        return None
    if not metric or MetricKey.parse(metric).split != "val":
        return None
    losses = [value for key, value in metrics.items() if key.endswith("/loss")]
    is_sound = None not in (metrics.get(metric), *losses)
    return f"{metric} ({mode})", as_cost(metrics[metric], mode) if is_sound else math.nan
