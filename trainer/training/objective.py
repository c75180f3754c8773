"""The metric by which a run's evaluations are compared."""

import math
import re
from collections.abc import Collection, Mapping

from ...general_util.errors import UserError, suggestion
from ..config.schema import Settings
from .progress import Progress


class UnknownMetric(UserError):
    pass


class Objective:
    """A task's values are known only once it has run, so the first evaluation settles this."""

    def __init__(
        self, settings: Settings, splits: list[str], directions: Mapping[str, bool | None]
    ) -> None:
        """`splits` are the held-out ones, val first. `directions` say if higher is better."""
        self._settings, self._splits, self._directions = settings, splits, directions
        self.metric: str | None = None
        self.mode: str | None = None
        asked = settings.optimized_metric or ""
        if asked.startswith("val/") and "val" not in splits:
            raise UserError(
                f"optimized_metric={asked} is not evaluated in this run.\n"
                "Hold a validation split out, as with data.val_fraction=0.1."
            )

    def require(self, known: Collection[str]) -> None:
        if (asked := self._settings.optimized_metric) and asked not in known:
            advice = suggestion(asked, known)
            raise UnknownMetric(f"optimized_metric={asked} is not evaluated in this run.\n{advice}")

    def settle(self, metrics: Collection[str]) -> None:
        self.require(metrics)
        usual = [f"{split}/{name}" for split in self._splits for name in ("acc", "loss")]
        self.metric = self._settings.optimized_metric or next(
            (n for n in usual if n in metrics), None
        )
        if self.metric is None:
            raise UnknownMetric("the evaluation counted nothing.\nCheck the held-out labels.")
        name = self.metric.partition("/")[2].removeprefix("ema_")
        is_higher = self._directions.get(name)
        if is_higher is None:
            is_higher = not re.search("loss|err|mse|mae|perplexity", name.lower())
        asked = self._settings.optimized_mode
        self.mode = asked if asked != "auto" else "max" if is_higher else "min"

    def judge(self, progress: Progress) -> None:
        """Note in `progress` whether its evaluation is the best so far."""
        value, best = progress.metrics.get(str(self.metric), math.nan), progress.best_value
        is_first = best is None or math.isnan(best)
        is_better = best is not None and (value < best if self.mode == "min" else value > best)
        if not math.isnan(value) and (is_first or is_better):
            progress.best_step, progress.best_value = progress.step, value
            progress.stale_evaluations = 0
        else:
            progress.stale_evaluations += 1
