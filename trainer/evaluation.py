"""Evaluation, split over the ranks, with each sample counted once."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch

from ..data.feed import Feed, MicroBatch
from .engines import Engine
from .tally import Tally
from .tasks import per_sample, summed


def evaluate(
    engine: Engine,
    feeds: dict[str, Feed],
    should_stop: Callable[[], bool] = lambda: False,
    observe: Callable[[str, Any, MicroBatch], None] | None = None,
) -> dict[str, float] | None:
    """The mean of each of the task's values on each split, or None if stopped on the way."""
    metrics: dict[str, float] = {}
    engine.set_training(False)
    for split, feed in feeds.items():
        tally, count = Tally(engine.world), 0
        with torch.no_grad(), closing(feed.batches(0, feed.plan.steps_per_epoch)) as batches:
            for batch in batches:
                if should_stop():
                    engine.set_training(True)
                    return None
                for part in batch.parts:
                    engine.seed(0, part)  # Some models draw at random in evaluation too.
                    outputs = engine.infer(part)
                    if engine.reports and not part.span.is_filler:
                        tally.add(0, summed(per_sample(engine.task, outputs, part)))
                        count += part.size
                        if observe:
                            observe(split, outputs, part)
        count = sum(engine.world.gather(count))
        metrics |= {f"{split}/{name}": total / count for name, total in tally.collect()[0].items()}
        metrics[f"{split}/count"] = count
    engine.set_training(True)
    return metrics
