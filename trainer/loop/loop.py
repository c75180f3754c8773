"""When to step, record, evaluate, save and stop."""

import math
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from ...data.batch import Batch
from ...general_util.distributed.world import World
from ..runs.stopping import Reason, StopRequests
from .callbacks import Hooks
from .evaluation import UnknownMetric
from .metrics_log import MetricsLog
from .parts import TrainingParts
from .saving import Checkpoints

_INTERVAL_S = 0.25
_MAX_STRIDE = 200


class Consensus:
    """Makes all ranks stop, or save by the clock, at the same step.

    Quick steps share one vote, so that it costs them nothing. Rank 0 sets the stride.
    """

    def __init__(
        self, world: World, stops: StopRequests, is_overdue: Callable[[], bool], seconds_left: float
    ) -> None:
        """`seconds_left` are those of trainer.max_minutes, by the clock of rank 0."""
        self.reason, self.save_is_overdue, self.time_is_up = Reason.NONE, False, False
        self._world, self._stops, self._is_overdue = world, stops, is_overdue
        self._stride = self._countdown = 1
        self._voted_at = time.monotonic()
        self._deadline = self._voted_at + seconds_left if world.rank == 0 else math.inf

    def after_step(self) -> None:
        self.save_is_overdue = False
        self._countdown -= 1
        if self._countdown == 0:
            now = time.monotonic()
            step_s = max((now - self._voted_at) / self._stride, 1e-6)
            stride = max(min(int(_INTERVAL_S / step_s), 2 * self._stride, _MAX_STRIDE), 1)
            overdue, self._stride = self._vote(self._is_overdue(), stride * (self._world.rank == 0))
            self.save_is_overdue, self._countdown, self._voted_at = bool(overdue), self._stride, now

    def should_stop(self) -> bool:
        """Vote now."""
        self._vote()
        return bool(self.reason)

    def _vote(self, *others: int) -> list[int]:
        """On stopping, and on `others`, of which it returns the highest of any rank."""
        ballot = [self._stops.poll(), time.monotonic() >= self._deadline, *others]
        if self._world.size > 1:
            dist.all_reduce(votes := torch.tensor(ballot), dist.ReduceOp.MAX, self._world.control)
            ballot = votes.tolist()
        self.reason, self.time_is_up = Reason(ballot[0]), bool(ballot[1])
        return ballot[2:]


def run_loop(
    parts: TrainingParts,
    batches: Iterator[Batch],
    metrics_log: MetricsLog,
    checkpoints: Checkpoints,
    consensus: Consensus,
    hooks: Hooks,
) -> bool:
    """Train from the parts' progress on. Ends with a checkpoint; True if the run is finished."""
    engine, progress, length = parts.engine, parts.progress, parts.length

    def evaluate() -> bool:
        """False if the run was told to stop first."""
        if (metrics := parts.evaluator.run(consensus.should_stop)) is None:
            return False
        try:
            metrics_log.evaluated(metrics)
        except UnknownMetric:
            checkpoints.save()  # The run can go on from here with the right name.
            raise
        hooks.call("after_evaluation", metrics)
        return True

    consensus.should_stop()
    while not consensus.reason:
        # Evaluation comes first: a run that was stopped during one repeats it on resuming.
        if length.owes_evaluation(progress) and evaluate() and not length.is_over(progress):
            checkpoints.after_evaluation()
        if consensus.reason or length.is_over(progress) or (consensus.time_is_up and progress.step):
            break
        if consensus.save_is_overdue or checkpoints.is_due():
            checkpoints.save()

        batch = next(batches)
        lr_scale = parts.schedule(batch.step)
        sums = engine.train_step(batch, lr_scale)
        metrics_log.trained(batch, sums, engine.base_rate * lr_scale)
        hooks.call("after_step")
        consensus.after_step()
    checkpoints.save()
    if not consensus.reason and not length.is_over(progress):
        # The clock chose this step. Its evaluation follows the last checkpoint, so that a run
        # which goes on from there knows nothing of it: not its best, its patience or its callbacks.
        progress.out_of_time = progress.evaluated_step == progress.step or evaluate()
    return not consensus.reason
