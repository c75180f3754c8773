"""Where a run stands. With the weights and the optimizer's state, it is all that resuming needs."""

import math
import re
from dataclasses import dataclass, field

from ...general_util.errors import UserError, suggestion
from ..config.schema import Settings, TrainerSettings


@dataclass
class Progress:
    step: int = 0
    """Optimizer steps done. The epoch and the place in it follow from this."""
    unlogged: dict[str, float] = field(default_factory=dict)
    """Training sums since the last line of metrics.jsonl, with their "count"."""
    metrics_bytes: int = 0
    """The length of metrics.jsonl."""
    evaluated_step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """The last evaluation."""
    best_step: int | None = None
    best_value: float | None = None
    stale_evaluations: int = 0

    @property
    def is_best(self) -> bool:
        return self.best_step == self.step


@dataclass(frozen=True)
class Length:
    steps_per_epoch: int
    total_steps: int
    patience: int | None

    @classmethod
    def of(cls, trainer: TrainerSettings, steps_per_epoch: int) -> "Length":
        limits = (trainer.max_steps, (trainer.max_epochs or 0) * steps_per_epoch)
        return cls(steps_per_epoch, min(limit for limit in limits if limit), trainer.patience)

    def epoch_of(self, step: int) -> int:
        """Counting from 1."""
        return -(-step // self.steps_per_epoch)

    def evaluates_after(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0 or step >= self.total_steps

    def has_lost_patience(self, stale_evaluations: int) -> bool:
        return self.patience is not None and stale_evaluations >= self.patience

    def is_over(self, step: int, stale_evaluations: int) -> bool:
        return step >= self.total_steps or self.has_lost_patience(stale_evaluations)


@dataclass(frozen=True)
class Objective:
    metric: str
    mode: str

    @classmethod
    def of(cls, settings: Settings, splits: list[str], names: list[str]) -> "Objective":
        """`splits` are the held-out ones, validation first; `names` are the task's values."""
        metric = settings.optimized_metric or f"{splits[0]}/{'acc' if 'acc' in names else 'loss'}"
        known = [f"{split}/{name}" for split in splits for name in names]
        if metric not in known:
            advice = suggestion(metric, known)
            if metric.startswith("val/") and "val" not in splits:
                advice = "Hold a validation split out, as with data.val_fraction=0.1."
            raise UserError(f"optimized_metric={metric} is not evaluated in this run.\n{advice}")
        mode = settings.optimized_mode
        if mode == "auto":
            mode = "min" if re.search("loss|err|mse|mae|perplexity", metric.lower()) else "max"
        return cls(metric, mode)

    def judge(self, progress: Progress) -> None:
        """Note in `progress` whether its evaluation is the best so far."""
        value, best = progress.metrics[self.metric], progress.best_value
        is_first = best is None or math.isnan(best)
        is_better = best is not None and (value < best if self.mode == "min" else value > best)
        if not math.isnan(value) and (is_first or is_better):
            progress.best_step, progress.best_value = progress.step, value
            progress.stale_evaluations = 0
        else:
            progress.stale_evaluations += 1
