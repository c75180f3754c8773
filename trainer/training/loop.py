"""When to step, record, evaluate, save and stop."""

from collections.abc import Iterator

from ...data.batch import Batch
from ..attempts.progress import Length
from ..engines import Engine
from ..optim.schedules import Schedule
from .consensus import Consensus
from .evaluation import Evaluator
from .hooks import Hooks
from .metrics_log import MetricsLog
from .saving import Checkpoints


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
