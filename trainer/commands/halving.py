"""Successive halving: all configs train up to a rung, and only the best go on to the next."""

import json
import math
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import DictConfig, OmegaConf, read_write

from ...general_util.distributed.failure import FAILED, MISTAKE
from ...general_util.errors import UserError
from ...general_util.files import json_sha256, write_json
from ...general_util.logger import get_child_logger
from ..config.job import Job
from ..config.phases import NAME_A_METRIC
from ..config.schema import Settings
from ..runs import progress
from ..runs.checkpoint import saved_steps
from ..runs.metrics import MetricKey, mode_of
from ..runs.pinning import some_of
from ..runs.record import Record
from ..runs.record_writer import RecordWriter
from ..runs.resuming import planned_steps
from ..runs.run_folder import claim, remove_queued
from ..runs.stored_run import StoredRun, open_run

# Making a search go the way that its runs' optimized metric improves.


_DIRECTIONS = {"min": "minimize", "max": "maximize"}
_NO_VALIDATION = (
    "this search has no val split, and would choose by the test set or by nothing.\n"
    "Hold one out, as with data.val_fraction=0.1, or name a metric in optimized_metric."
)


def may_have_validation(settings: Settings) -> bool:
    """As far as the config says. `data.val` is one dataset's node, or has a node for each name."""
    data, val = settings.data, settings.data.val or {}
    is_given = any(isinstance(node, dict) and node.get("_target_") for node in (val, *val.values()))
    return bool(is_given or data.val_fraction or data.folds or data.source.default_val_fraction)


class OtherDirection(BaseException):
    """The search has to start again. A sweeper would take an exception for one failed trial."""


class SearchDirection:
    """Sets Optuna's direction, which is `minimize` whatever the metric unless someone says so.

    Only a run can tell whether its task has an accuracy, and which way a torchmetrics class points.
    So the search starts on what the config says, and its first result may turn it round.
    """

    def __init__(self, cfg: DictConfig) -> None:
        self._sweeper = cfg.hydra.sweeper
        self._is_search = not self._sweeper._target_.endswith(".BasicSweeper")
        self.is_optuna = "optuna" in self._sweeper._target_
        self._is_given, self._has_result = False, False
        if not self.is_optuna:
            return
        given = self._sweeper.direction
        if OmegaConf.is_list(given) and len(given) != 1:
            raise UserError("a run gives a search one value.\nSet one hydra.sweeper.direction.")
        given = given[0] if OmegaConf.is_list(given) else given
        self._is_given = isinstance(given, str)  # The plugin's default is an Enum.
        self._direction = given if self._is_given else given.name
        # So that a search which starts again repeats its first trials, and finds them finished.
        if self._sweeper.sampler.get("seed", 0) is None:
            with read_write(self._sweeper):
                self._sweeper.sampler.seed = random.SystemRandom().randrange(2**32)

    def check_settings(self, settings: Settings) -> None:
        """Before a job starts."""
        metric = settings.optimized_metric
        if self._is_search and not metric and settings.phases:
            raise UserError(f"a search needs a metric to go by.\n{NAME_A_METRIC}")
        if self._is_search and not (metric or may_have_validation(settings)):
            raise UserError(_NO_VALIDATION)
        mode = None if settings.optimized_mode == "auto" else settings.optimized_mode
        if metric and not settings.metrics:
            split, name = MetricKey.parse(metric)[:2]
            set_name, _, rest = name.partition("/")  # A set may be called "errors".
            sets = {"val": settings.data.val, "test": settings.data.test}.get(split) or {}
            mode = mode or mode_of(rest if rest and set_name in sets else name)
        if mode:
            self._follow(metric or "the metric", mode)

    def check_result(self, settings: Settings, record: Record) -> None:
        metric = settings.optimized_metric or record.optimized_metric or ""
        if self._is_search and not (
            settings.optimized_metric or MetricKey.parse(metric).split == "val"
        ):
            raise UserError(_NO_VALIDATION)
        if record.optimized_mode and metric == record.optimized_metric:
            self._follow(metric, record.optimized_mode)
        self._has_result = True

    def value_without_result(self, is_pruned: bool) -> float | str:
        """Optuna's sweeper passes over a trial that gives no number, but breaks off at NaN."""
        if not self.is_optuna:
            return math.nan
        if is_pruned:
            return math.inf if self._direction == "minimize" else -math.inf
        return "a job without a result"

    def _follow(self, metric: str, mode: str) -> None:
        if not self.is_optuna or self._direction == (wanted := _DIRECTIONS[mode]):
            return
        if self._is_given or self._has_result or self._sweeper.storage:
            raise UserError(
                f"the search's direction is {self._direction}, and {metric} has optimized_mode="
                f"{mode}.\nSet hydra.sweeper.direction={wanted}, or another optimized_metric or "
                "optimized_mode."
            )
        with read_write(self._sweeper):
            self._sweeper.direction = self._direction = wanted
        self._is_given = True
        raise OtherDirection(f"The search is set up anew, to {wanted} {metric}.")


log = get_child_logger("sweep")
DECISIONS = "halving.json"
REPEATS = ("seed", "data.fold")
"""Jobs whose overrides differ only in these keys are runs of one config."""
Config = list[Job]


@dataclass(frozen=True)
class _Score:
    metric: str
    mode: str
    value: float
    """NaN for a run that has diverged."""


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


def divisors_of(configs: int, factor: int) -> list[int]:
    """Each rung lies after 1/divisor of a run."""
    powers = (factor**exponent for exponent in range(configs.bit_length(), 0, -1))
    return [power for power in powers if power <= configs]


class Halving:
    def __init__(
        self,
        root: Path,
        factor: int,
        run: Callable[[list[Job]], None],
        statuses: dict[Path, int],
        pending: set[Path],
    ) -> None:
        """`run` runs jobs and enters their `statuses`. The `pending` ones have work left."""
        self._path, self._factor = root / DECISIONS, factor
        self._run, self._statuses, self._pending = run, statuses, set(pending)

    def run(self, configs: list[Config]) -> None:
        divisors, places = divisors_of(len(configs), self._factor), len(configs)
        if not divisors:
            log.warning(
                f"sweep.halving={self._factor} needs {self._factor} configs to prune any, and this "
                f"sweep has {len(configs)}. Seeds and folds of one config count once."
            )
        for number, divisor in enumerate(divisors, 1):
            places //= self._factor
            log.info(
                f"\nRung {number} of {len(divisors)}, after 1/{divisor} of the run: "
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
        if isinstance(stored := self._decisions().get(key), list):
            return stored
        due = [job for job in jobs if not _score_of(job, divisor) and not _is_past(job, divisor)]
        self._advance(due, divisor)
        scores = {
            job.folder: None if self._statuses[job.folder] else _score_of(job, divisor)
            for job in jobs
        }
        sign = _sign_of([score for score in scores.values() if score])

        def standing(config: Config) -> tuple[float, float]:
            values = [score.value for job in config if (score := scores[job.folder])]
            sound = [sign * value for value in values if math.isfinite(value)]
            return 1 - len(sound) / len(config), math.fsum(sound) / max(len(sound), 1)

        def is_ahead(job: Job) -> bool:
            is_unscored = not scores[job.folder] and not self._statuses[job.folder]
            return is_unscored and _is_past(job, divisor)

        ahead = [_name(config) for config in configs if any(map(is_ahead, config))]
        if ahead:
            log.info(f"Past this rung already, and so not ranked at it: {some_of(ahead)}")
        # The sort is stable, so of equal configs the first in the command goes on.
        best = sorted((c for c in configs if _name(c) not in ahead), key=standing)[:places]
        chosen = [*map(_name, best), *ahead]
        # Where failures have left too few to choose from, the next command may do better.
        if not any(standing(config)[0] for config in best):
            write_json(self._path, self._decisions() | {key: chosen})
        return chosen

    def _decisions(self) -> dict[str, object]:
        with suppress(OSError, ValueError):  # Without them, the stored scores decide again.
            if isinstance(content := json.loads(self._path.read_bytes()), dict):
                return content
        return {}

    def _advance(self, jobs: list[Job], rung: int | None) -> None:
        jobs = [job for job in jobs if job.folder in self._pending]
        self._run([replace(job, rung=rung) for job in jobs])
        for job in jobs:
            run, status = _run_of(job), self._statuses[job.folder]
            if status or (run and run.status == "finished"):
                self._pending.discard(job.folder)
            if rung and status == MISTAKE and run and run.status != "failed":
                raise UserError(
                    f"{job.folder.name} was refused, for the reason above, so the configs cannot "
                    "be ranked.\nRemove the cause, and run the same command again."
                )

    def _prune(self, job: Job) -> None:
        if not (run := _run_of(job)):  # Its folder was deleted since the decision.
            remove_queued(job.folder)
        elif run.status == "failed":
            self._statuses[job.folder] = FAILED
        elif run.status not in ("finished", "pruned") and not self._statuses[job.folder]:
            with suppress(UserError), claim(job.folder):  # Someone may have resumed it by hand.
                if (run := open_run(job.folder)).status != "finished":
                    RecordWriter(job.folder, run.stored).update(status="pruned")


def _name(config: Config) -> str:
    return min(job.folder.name for job in config)


def _run_of(job: Job) -> StoredRun | None:
    with suppress(UserError):
        return open_run(job.folder)
    return None


def _is_past(job: Job, divisor: int) -> bool:
    if not (run := _run_of(job)) or not run.stored.total_steps:
        return False
    reached = run.stored.step if run.status == "finished" else 0
    step = progress.step_of_rung(planned_steps(run, job), divisor)
    return max([reached, *saved_steps(job.folder)]) > step


def _score_of(job: Job, divisor: int) -> _Score | None:
    """A run that patience or a callback has ended before the rung keeps its last score."""
    if not (run := _run_of(job)) or not run.stored.total_steps:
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
    return _Score(metric, mode, metrics[metric] if is_sound else math.nan)


def _sign_of(scores: list[_Score]) -> int:
    """Times a score, it is least for the best."""
    goals = sorted({f"{score.metric} ({score.mode})" for score in scores})
    if len(goals) > 1:
        raise UserError(
            f"sweep.halving cannot rank runs that optimize different things: {', '.join(goals)}.\n"
            "Give all jobs one optimized_metric and optimized_mode."
        )
    return -1 if scores and scores[0].mode == "max" else 1
