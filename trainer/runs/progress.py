"""Where a run stands. With the weights and the optimizer's state, it is all that resuming needs."""

import bisect
import math
from dataclasses import dataclass, field

from ..config import Settings, TrainerSettings

_STEPS_WITHOUT_EPOCHS = 100


@dataclass
class Progress:
    step: int = 0
    """Optimizer steps done. The epoch and the place in it follow from this."""
    unlogged: dict[str, float] = field(default_factory=dict)
    """Training sums since the last line of metrics.jsonl, each with its NAME/count."""
    tokens: int = 0
    """Those that a language task has counted."""
    metrics_bytes: int = 0
    """The length of metrics.jsonl."""
    evaluated_step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """The last evaluation."""
    best_step: int | None = None
    best_value: float | None = None
    stale_evaluations: int = 0
    stop_requested: bool = False
    """Whether a callback has ended the run."""
    out_of_time: bool = False
    """Whether trainer.max_minutes has. It is set only after the last checkpoint."""

    @property
    def is_best(self) -> bool:
        return self.best_step == self.step


@dataclass(frozen=True)
class Length:
    steps_per_epoch: int
    total_steps: int
    patience: int | None
    eval_every: int | None = None
    pause_at: int | None = None
    epoch_ends: tuple[int, ...] = ()
    """A sampler's epochs, which may differ in length. `steps_per_epoch` is then their mean."""

    @classmethod
    def of(
        cls, trainer: TrainerSettings, steps_per_epoch: int | None, ends: tuple[int, ...] = ()
    ) -> "Length":
        """Where the order has no epochs, the whole run counts as one."""
        if ends:
            steps_per_epoch, by_epochs = math.ceil(ends[-1] / len(ends)), ends[-1]
        elif steps_per_epoch is None:
            steps_per_epoch = by_epochs = trainer.max_steps or _STEPS_WITHOUT_EPOCHS
        else:
            by_epochs = (trainer.max_epochs or 0) * steps_per_epoch
        total = min(limit for limit in (trainer.max_steps, by_epochs) if limit)
        return cls(steps_per_epoch, total, trainer.patience, trainer.eval_every, epoch_ends=ends)

    def epoch_of(self, step: int) -> int:
        """Counting from 1."""
        return self.epochs_done(step - 1) + 1 if step else 0

    def epochs_done(self, steps: int) -> int:
        if self.epoch_ends:
            return bisect.bisect_right(self.epoch_ends, steps)
        return steps // self.steps_per_epoch

    def evaluates_after(self, step: int) -> bool:
        if step >= self.total_steps:
            return True
        if self.eval_every or not self.epoch_ends:
            return step % (self.eval_every or self.steps_per_epoch) == 0
        return self.epochs_done(step) == self.epoch_of(step)

    def owes_evaluation(self, progress: Progress) -> bool:
        is_due = self.evaluates_after(progress.step) or progress.stop_requested
        return is_due and progress.evaluated_step != progress.step

    def is_over(self, progress: Progress) -> bool:
        has_lost_patience = progress.stale_evaluations >= (self.patience or math.inf)
        is_at_end = progress.step >= (self.total_steps if self.pause_at is None else self.pause_at)
        return is_at_end or has_lost_patience or progress.stop_requested


def step_of_rung(total_steps: int, divisor: int) -> int:
    return max(total_steps // divisor, 1)


def asked_by(settings: Settings) -> list[str | None]:
    """An evaluation that was judged under other values of these says nothing for this job."""
    return [settings.optimized_metric, settings.optimized_mode]
