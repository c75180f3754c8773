"""When to step, record, evaluate, save and stop."""

import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from ...data.batch import Batch
from ...general_util.distributed.world import World
from ..engines.base import Engine
from ..runs.progress import Length
from ..runs.stopping import Reason, StopRequests
from .callbacks import Hooks
from .evaluation import Evaluator
from .metrics_log import MetricsLog
from .optimization import Schedule
from .saving import Checkpoints

_INTERVAL_S = 0.25
_MAX_STRIDE = 200


class Consensus:
    """Makes all ranks stop, or save by the clock, at the same step.

    Quick steps share one vote, so that it costs them nothing. Rank 0 sets the stride.
    """

    def __init__(
        self, world: World, requests: StopRequests, is_overdue: Callable[[], bool]
    ) -> None:
        self.reason, self.save_is_overdue = Reason.NONE, False
        self._world, self._requests, self._is_overdue = world, requests, is_overdue
        self._stride = self._countdown = 1
        self._voted_at = time.monotonic()

    def after_step(self) -> None:
        self.save_is_overdue = False
        self._countdown -= 1
        if self._countdown == 0:
            now = time.monotonic()
            step_s = max((now - self._voted_at) / self._stride, 1e-6)
            stride = max(min(int(_INTERVAL_S / step_s), 2 * self._stride, _MAX_STRIDE), 1)
            ballot = [self._requests.poll(), self._is_overdue(), stride * (self._world.rank == 0)]
            reason, overdue, self._stride = self._highest(ballot)
            self.reason, self.save_is_overdue = Reason(reason), bool(overdue)
            self._countdown, self._voted_at = self._stride, now

    def should_stop(self) -> bool:
        """Vote now."""
        self.reason = Reason(self._highest([self._requests.poll()])[0])
        return bool(self.reason)

    def _highest(self, ballot: list[int]) -> list[int]:
        if self._world.size == 1:
            return ballot
        dist.all_reduce(votes := torch.tensor(ballot), dist.ReduceOp.MAX, self._world.control)
        return votes.tolist()


def run_loop(
    engine: Engine,
    batches: Iterator[Batch],
    evaluator: Evaluator,
    schedule: Schedule,
    length: Length,
    metrics_log: MetricsLog,
    checkpoints: Checkpoints,
    consensus: Consensus,
    hooks: Hooks,
) -> bool:
    """Train from the log's progress on. Ends with a checkpoint; True if the run is finished."""
    progress = metrics_log.progress
    consensus.should_stop()
    while not consensus.reason:
        # Evaluation comes first: a run that was stopped during one repeats it on resuming.
        if length.owes_evaluation(progress):
            metrics = evaluator.run(consensus.should_stop)
            if metrics is None:
                break
            metrics_log.evaluated(metrics)
            hooks.call("after_evaluation", metrics)
            if not length.is_over(progress):
                checkpoints.after_evaluation(progress)
        if length.is_over(progress):
            break
        if consensus.save_is_overdue or checkpoints.is_due_at(progress.step):
            checkpoints.save(progress)

        batch = next(batches)
        lr_scale = schedule(batch.step)
        sums = engine.train_step(batch, lr_scale)
        metrics_log.trained(batch, sums, engine.base_rate * lr_scale)
        hooks.call("after_step")
        consensus.after_step()
    checkpoints.save(progress)
    return not consensus.reason
