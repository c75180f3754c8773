"""The metric by which a run's evaluations are compared."""

import itertools
import math
import re
from collections.abc import Collection, Mapping

from ...general_util.errors import UserError, suggestion
from ..config.phases import NAME_A_METRIC
from ..config.schema import Settings
from ..runs.metrics import MetricKey, held_out_key, mode_of
from ..runs.progress import Progress

_HOLD_OUT = "Hold a validation split out, as with data.val_fraction=0.1"


class UnknownMetric(UserError):
    pass


class Objective:
    """A task's values are known only once it has run, so the first evaluation settles this."""

    def __init__(
        self,
        settings: Settings,
        splits: list[str],
        directions: Mapping[str, bool | None],
        logged_names: Collection[str] = (),
    ) -> None:
        """`splits` are the held-out ones, val first. `directions` say for each of the config's
        metrics if higher is better. `logged_names` are the task's, if they are known already."""
        self._settings, self._directions, self._splits = settings, directions, splits
        validation = [name for name in splits if MetricKey.parse(name).split == "val"]
        # The mean of opposed losses, as a GAN's, says nothing of a model.
        self._choosers = [] if settings.phases else validation
        self.metric: str | None = None
        """It stays None where nothing may choose. No evaluation is the best then."""
        self.mode: str | None = None
        asked = settings.optimized_metric or ""
        if asked and (not splits or (MetricKey.parse(asked).split == "val" and not validation)):
            raise UserError(f"optimized_metric={asked} is not evaluated in this run.\n{_HOLD_OUT}.")
        for key, is_used in (
            ("trainer.patience", settings.trainer.patience),
            ("trainer.final_weights=best", settings.trainer.final_weights == "best"),
            ("scheduler=plateau", settings.scheduler.name == "plateau"),
        ):
            if is_used and not asked and settings.phases and splits:
                raise UserError(f"{key} needs a metric to go by.\n{NAME_A_METRIC}")
            if is_used and not (asked or self._choosers):
                named = ", or let the test set choose with optimized_metric=test/loss"
                raise UserError(
                    f"{key} needs a val split to go by, and this run has none.\n"
                    f"{_HOLD_OUT}{named if splits else ''}."
                )
        if logged_names and not directions:
            keys = itertools.product(splits, logged_names, {False, bool(settings.trainer.ema)})
            self._require([held_out_key(*key) for key in keys])
        if asked:  # Better refused now than after the first epoch.
            self.mode_for(asked)

    def _require(self, known: Collection[str]) -> None:
        if (asked := self._settings.optimized_metric) and asked not in known:
            advice = suggestion(asked, known)
            raise UnknownMetric(f"optimized_metric={asked} is not evaluated in this run.\n{advice}")

    def mode_for(self, metric: str) -> str:
        if self._settings.optimized_mode != "auto":
            return self._settings.optimized_mode
        key = MetricKey.parse(metric)
        name, (set_name, _, rest) = key.name_without_ema, key.name_without_ema.partition("/")
        if f"{key.split}/{set_name}" in self._splits:
            name = rest
        # A metric with a value for each class logs them as NAME_0, NAME_1 and so on.
        is_higher = self._directions.get(name, self._directions.get(re.sub(r"_\d+$", "", name)))
        if is_higher is not None:
            return "max" if is_higher else "min"
        if mode := mode_of(name):
            return mode
        raise UserError(
            f"the name of optimized_metric={metric} does not say whether more of it is better.\n"
            "Add optimized_mode=min or optimized_mode=max."
        )

    def settle(self, metrics: Collection[str]) -> None:
        self._require(metrics)
        usual = [held_out_key(split, name) for split in self._choosers for name in ("acc", "loss")]
        first = next((name for name in usual if name in metrics), None)
        self.metric = self._settings.optimized_metric or first
        if self.metric:
            self.mode = self.mode_for(self.metric)
        elif self._choosers or (metrics and all(MetricKey.parse(key).is_count for key in metrics)):
            raise UnknownMetric("the evaluation counted nothing.\nCheck the held-out labels.")

    def judge(self, progress: Progress) -> None:
        """Note in `progress` whether its evaluation is the best so far."""
        if self.metric is None:
            return
        value, best = progress.metrics.get(str(self.metric), math.nan), progress.best_value
        # Any value beats an earlier NaN, since no comparison with that holds.
        is_no_better = best is not None and (value >= best if self.mode == "min" else value <= best)
        if not (math.isnan(value) or is_no_better):
            progress.best_step, progress.best_value = progress.step, value
            progress.stale_evaluations = 0
        else:
            progress.stale_evaluations += 1
