"""When to step, record, evaluate, save and stop."""

from collections.abc import Callable, Iterator

from ..data.feed import Batch, Feed
from .checkpointing import Checkpoints
from .consensus import Consensus
from .engines import Engine
from .evaluation import evaluate
from .progress import Length
from .records import Records
from .schedules import Schedule


def run_loop(
    engine: Engine,
    batches: Iterator[Batch],
    held_out: dict[str, Feed],
    schedule: Schedule,
    length: Length,
    records: Records,
    checkpoints: Checkpoints,
    consensus: Consensus,
    after_step: Callable[[], None],
) -> bool:
    """Train from `records.progress` on. Ends with a checkpoint; True if the run is finished."""
    progress = records.progress
    consensus.should_stop()
    while not consensus.reason:
        # Evaluation comes first, since a run that was stopped during one owes it on resuming.
        if length.evaluates_after(progress.step) and progress.evaluated_step != progress.step:
            metrics = evaluate(engine, held_out, consensus.should_stop)
            if metrics is None:
                break
            records.evaluated(metrics)
            if not length.is_over(progress.step, progress.stale_evaluations):
                checkpoints.after_evaluation(progress)
        if length.is_over(progress.step, progress.stale_evaluations):
            break
        if consensus.save_is_overdue or checkpoints.is_due_at(progress.step):
            checkpoints.save(progress)

        batch = next(batches)
        lr_scale = schedule(batch.step)
        sums = engine.train_step(batch, lr_scale)
        records.trained(batch, sums, engine.base_rate * lr_scale)
        after_step()
        consensus.after_step()
    checkpoints.save(progress)
    return not consensus.reason
