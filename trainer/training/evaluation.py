"""Evaluation, split over the ranks, with each sample counted once."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from ...data.batch import MicroBatch
from ...data.feed import Feed
from ..engines import Engine
from ..tasks.supervised import per_sample, summed
from .tally import Tally


def evaluate(
    engine: Engine,
    feeds: dict[str, Feed],
    should_stop: Callable[[], bool] = lambda: False,
    observe: Callable[[str, Any, MicroBatch], None] | None = None,
) -> dict[str, float] | None:
    """The mean of each of the task's values on each split, or None if stopped on the way."""
    metrics: dict[str, float] = {}
    with engine.inference.evaluating():
        for split, feed in feeds.items():
            tally, count = Tally(engine.world), 0
            with closing(feed.batches(0, feed.plan.steps_per_epoch)) as batches:
                for batch in batches:
                    if should_stop():
                        return None
                    for part in batch.parts:
                        engine.seed(0, part)  # Some models draw at random in evaluation too.
                        outputs = engine.inference(part)
                        if engine.reports and not part.span.is_filler:
                            tally.add(0, summed(per_sample(engine.task, outputs, part)))
                            count += part.size
                            if observe:
                                observe(split, outputs, part)
            count = sum(engine.world.gather(count))
            metrics |= {f"{split}/{k}": total / count for k, total in tally.collect()[0].items()}
            metrics[f"{split}/count"] = count
    return metrics
