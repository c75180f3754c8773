"""Evaluation, split over the ranks, with each sample counted once."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from ...data.feed import Feed
from ..engines.base import Engine
from ..tasks.task import Scores, means_of
from .split_metrics import SplitMetrics
from .tally import Tally

Observer = Callable[[str, Scores], None]


@dataclass
class Evaluator:
    engine: Engine
    feeds: dict[str, Feed]
    metrics: SplitMetrics

    def run(
        self, should_stop: Callable[[], bool] = lambda: False, observe: Observer | None = None
    ) -> dict[str, float] | None:
        """Each of the task's values and each metric on each split, or None if stopped first."""
        with self.engine.state.optimizer_in_eval_mode():
            results = self._all_splits(should_stop, observe)
        if results is None or self.engine.average is None:
            return results
        with self.engine.average.swapped_in():
            averaged = self._all_splits(should_stop, None)
        if averaged is None:
            return None
        kept = {key: value for key, value in averaged.items() if not key.endswith("/count")}
        return results | {key.replace("/", "/ema_", 1): value for key, value in kept.items()}

    def _all_splits(
        self, should_stop: Callable[[], bool], observe: Observer | None
    ) -> dict[str, float] | None:
        results: dict[str, float] = {}
        with self.engine.evaluating():
            for split in self.feeds:
                if (values := self._one_split(split, should_stop, observe)) is None:
                    return None
                results |= {f"{split}/{name}": value for name, value in values.items()}
        return results

    def _one_split(
        self, split: str, should_stop: Callable[[], bool], observe: Observer | None
    ) -> dict[str, float] | None:
        engine, feed, tally = self.engine, self.feeds[split], Tally(self.engine.world)
        self.metrics.reset()
        with closing(feed.batches(0, feed.plan.steps_per_epoch)) as batches:
            for batch in batches:
                if should_stop():
                    return None
                (part,) = batch.parts
                # Some models draw at random in evaluation too.
                engine.seed(0, part.span.start // feed.plan.micro_batch_size)
                scores = engine.inference(part)
                scores = scores if engine.reports else None
                self.metrics.update(scores)
                if scores:
                    tally.add(0, {**scores.sums, "count": part.size})
                    if observe:
                        observe(split, scores)
        totals = tally.collect()[0]
        means = means_of(engine.task, totals)
        return means | self.metrics.compute() | {"count": int(totals["count"])}
