"""Making a search go the way that its runs' optimized metric improves."""

import math
import random

from omegaconf import DictConfig, OmegaConf, read_write

from ...general_util.errors import UserError
from ..config.phases import NAME_A_METRIC
from ..config.schema import Settings
from ..runs.metrics import MetricKey, mode_of
from ..runs.record import Record
from .halving import may_have_validation

_DIRECTIONS = {"min": "minimize", "max": "maximize"}
_NO_VALIDATION = (
    "this search has no val split, and would choose by the test set or by nothing.\n"
    "Hold one out, as with data.val_fraction=0.1, or name a metric in optimized_metric."
)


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
