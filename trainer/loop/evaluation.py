"""Evaluation, split over the ranks, with each sample counted once."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...data.batch import Batch, MicroBatch
from ...data.feed import Feed
from ...general_util.distributed.world import World
from ...general_util.errors import raise_if_out_of_memory
from ..engines.base import Engine
from ..engines.losses import join_rows
from ..runs.metrics import MetricKey, held_out_key
from ..tasks.task import Scores, Sums, means_of
from .split_metrics import SplitMetrics

# Adding up sums over ranks, exactly, and without waiting for the device in each step.


class Tally:
    def __init__(self, world: World) -> None:
        self._world = world
        self._waiting: list[tuple[int, Sums]] = []

    def add(self, label: int, sums: Sums) -> None:
        self._waiting.append((label, sums))

    def collect(self) -> dict[int, dict[str, float]]:
        """Each label's totals over all ranks. fsum's result does not depend on who held what."""
        own: list[tuple[int, str, float]] = []
        # One transfer from the device for each name and type, rather than one for each value.
        columns: dict[Any, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
        for label, sums in self._waiting:
            for name, value in sums.items():
                if not isinstance(value, (int, float)):
                    labels, values = columns[name, value.dtype, value.device]
                    labels.append(label)
                    values.append(value)
                else:
                    own.append((label, name, value))
        self._waiting.clear()
        for (name, *_), (labels, values) in columns.items():
            own += zip(labels, itertools.repeat(name), torch.stack(values).tolist())
        terms: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for of_rank in self._world.gather(own):
            for label, name, number in of_rank:
                terms[label][name].append(number)
        return {
            label: {name: _total(numbers) for name, numbers in named.items()}
            for label, named in terms.items()
        }


def _total(numbers: list[float]) -> float:
    try:
        return math.fsum(numbers)
    except ValueError:  # Infinities of both signs.
        return math.nan


Observer = Callable[[str, Scores], None]


@dataclass(frozen=True)
class HeldOutSet:
    name: str
    """What its keys begin with: val or test, or val/NAME for one of several."""
    feed: Feed
    metrics: SplitMetrics

    def evaluate(
        self, engine: Engine, should_stop: Callable[[], bool], observe: Observer | None
    ) -> dict[str, float] | None:
        """Each of the task's values and each metric, or None if stopped first."""
        plan, tally = self.feed.plan, Tally(engine.world)
        self.metrics.reset()
        with closing(self.feed.batches(0, plan.steps_per_epoch)) as batches:
            for batch in batches:
                if should_stop():
                    return None
                scores, size = self._score(engine, batch)
                scores = scores if engine.reports else None
                self.metrics.update(scores)
                if scores:
                    tally.add(0, {**scores.sums, "count": size})
                    if observe:
                        observe(self.name, scores)
        totals = tally.collect()[0]
        means = means_of(engine.task, totals)
        return means | self.metrics.compute() | {"count": int(totals["count"])}

    def _score(self, engine: Engine, batch: Batch) -> tuple[Scores | None, int]:
        """What this rank counts of the batch, and for how many samples."""

        def seeded(part: MicroBatch) -> MicroBatch:  # Some models draw in evaluation too.
            engine.seed(0, part.span.start // self.feed.plan.micro_batch_size)
            return part

        try:
            if not engine.task.combines:
                (part,) = batch.parts
                return engine.inference(seeded(part)), part.size
            rows = [engine.inference.rows(seeded(part)) for part in batch.parts]
        except RuntimeError as error:
            raise_if_out_of_memory(error, "evaluation", self.feed.plan.micro_batch_size)
            raise
        joined, _ = join_rows(rows, batch.parts, engine.world)
        engine.seed(0, batch.step)
        scores = engine.task.combined(joined, batch.size)
        return scores if engine.mesh.data_rank == 0 else None, batch.size


@dataclass
class Evaluator:
    engine: Engine
    sets: list[HeldOutSet]

    def run(
        self, should_stop: Callable[[], bool] = lambda: False, observe: Observer | None = None
    ) -> dict[str, float] | None:
        """The values of all sets, with the EMA's too, or None if stopped first."""
        with self.engine.state.optimizer_in_eval_mode():
            results = self._all_sets(should_stop, observe, is_ema=False)
        if results is None or self.engine.average is None:
            return results
        with self.engine.average.swapped_in():
            averaged = self._all_sets(should_stop, None, is_ema=True)
        if averaged is None:
            return None
        return results | {k: v for k, v in averaged.items() if not MetricKey.parse(k).is_count}

    def _all_sets(
        self, should_stop: Callable[[], bool], observe: Observer | None, is_ema: bool
    ) -> dict[str, float] | None:
        results: dict[str, float] = {}
        with self.engine.evaluating():
            for held_out in self.sets:
                if (values := held_out.evaluate(self.engine, should_stop, observe)) is None:
                    return None
                for name, value in values.items():
                    results[held_out_key(held_out.name, name, is_ema)] = value
        return results
