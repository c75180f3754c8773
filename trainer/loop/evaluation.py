"""Evaluation, split over the ranks, with each sample counted once, and which one is the best."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...data.batch import Batch, MicroBatch
from ...data.feed import Feed
from ...general_util.distributed.world import World
from ...general_util.errors import UserError, raise_if_out_of_memory
from ...general_util.tensors import map_tensors, moved_to, tensors_in
from ..engines.base import Engine
from ..engines.losses import join_rows
from ..runs.metrics import held_out_key
from ..tasks.task import Scores, Sums, means_of

Observer = Callable[[str, Scores], None]


class Tally:
    """Adds up sums over ranks, exactly, and without waiting for the device in each step."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._waiting: list[tuple[int, Sums]] = []

    def add(self, label: int, sums: Sums) -> None:
        self._waiting.append((label, sums))

    def collect(self) -> dict[int, dict[str, float]]:
        """Each label's totals over all ranks. fsum's result does not depend on who held what."""
        # One transfer from the device for each name and type, rather than one for each value.
        columns: dict[Any, list[tuple[int, Any]]] = defaultdict(list)
        for label, sums in self._waiting:
            for name, value in sums.items():
                kind = (value.dtype, value.device) if isinstance(value, Tensor) else None
                columns[name, kind].append((label, value))
        self._waiting.clear()
        local = []
        for (name, kind), column in columns.items():
            labels, values = zip(*column, strict=True)
            local.append((name, labels, torch.stack(values).tolist() if kind else values))
        terms: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for name, labels, numbers in itertools.chain(*self._world.gather(local)):
            for label, number in zip(labels, numbers, strict=True):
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


class SplitMetrics:
    """The `metrics.NAME` of a run, such as torchmetrics' F1 or AUROC, over a whole split.

    Rank 0 updates each metric with all ranks' inputs in order, as one process would. That holds
    for any metric, whatever its state and however it would merge that across ranks.
    """

    def __init__(self, metrics: dict[str, Any], world: World) -> None:
        self._metrics, self._world = metrics, world
        modules = [m.to(world.device) for m in metrics.values() if isinstance(m, nn.Module)]
        for module in nn.ModuleList(modules).modules():
            if hasattr(module, "distributed_available_fn"):
                module.distributed_available_fn = lambda: False  # type: ignore[assignment]

    @property
    def directions(self) -> dict[str, bool | None]:
        return {name: getattr(m, "higher_is_better", None) for name, m in self._metrics.items()}

    def reset(self) -> None:
        for metric in self._metrics.values():
            metric.reset()

    def update(self, scores: Scores | None) -> None:
        """Collective: a rank without samples of its own passes None."""
        if not self._metrics:
            return
        if scores and scores.metric_inputs is None:
            raise UserError(
                f"metrics.{next(iter(self._metrics))} gets nothing from the task.\n"
                'Return "metric_inputs" from it, such as (predictions, targets).'
            )
        world, local = self._world, scores.metric_inputs if scores else None
        by_rank: list[Any] = [local] * world.size
        if world.size > 1:
            sent = map_tensors(lambda tensor: tensor.to("cpu", copy=True), local)
            dist.gather_object(sent, by_rank if world.rank == 0 else None, 0, world.control)
        for inputs in by_rank if world.rank == 0 else ():
            has_tensors = type(inputs) is tuple and inputs and isinstance(inputs[0], Tensor)
            # Where every position is padding, there is nothing to update with.
            if inputs is None or (has_tensors and not any(map(Tensor.numel, tensors_in(inputs)))):
                continue
            inputs = moved_to(world.device, inputs)
            for metric in self._metrics.values():
                if isinstance(inputs, Mapping):
                    metric.update(**inputs)
                elif isinstance(inputs, tuple | list):
                    metric.update(*_as_taken_by(metric, inputs))
                else:
                    metric.update(inputs)

    def compute(self) -> dict[str, float]:
        if not self._metrics:
            return {}
        values: dict[str, float] = {}
        for name, metric in self._metrics.items() if self._world.rank == 0 else ():
            values |= _named_numbers(name, metric.compute())
        return self._world.broadcast(values)


def _as_taken_by(metric: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """Of two classes' probabilities, torchmetrics' binary metrics take that of class 1."""
    are_tensors = len(inputs) == 2 and all(isinstance(value, Tensor) for value in inputs)
    if are_tensors and inputs[0].shape == (*inputs[1].shape, 2) and isinstance(metric, nn.Module):
        kinds = {kind for module in metric.modules() for kind in type(module).__mro__}
        names = [kind.__name__ for kind in kinds if kind.__module__.startswith("torchmetrics.")]
        if any(name.startswith("Binary") for name in names):
            return inputs[0][..., 1], inputs[1]
    return inputs


def _named_numbers(name: str, result: Any) -> dict[str, float]:
    """A dict gives NAME_KEY, and a value per class gives NAME_0, NAME_1 and so on."""
    if isinstance(result, Mapping):
        named = [_named_numbers(f"{name}_{key}", value) for key, value in result.items()]
        return {key: value for part in named for key, value in part.items()}
    if isinstance(result, tuple | list):
        return _named_numbers(name, dict(enumerate(result)))
    numbers = torch.as_tensor(result).flatten().tolist()
    if len(numbers) == 1:
        return {name: float(numbers[0])}
    return {f"{name}_{index}": float(number) for index, number in enumerate(numbers)}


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
    check: Callable[[], None] | None = None
    """Refuses a model whose scores would mean nothing."""

    def run(
        self, should_stop: Callable[[], bool] = lambda: False, observe: Observer | None = None
    ) -> dict[str, float] | None:
        """The values of all sets, with the EMA's too, or None if stopped first."""
        if self.check:
            self.check()
        engine, results = self.engine, dict[str, float]()
        versions: list[tuple[Any, bool]] = [(engine.state.optimizer_in_eval_mode, False)]
        versions += [(engine.average.swapped_in, True)] if engine.average else []
        for using_weights, is_ema in versions:
            with using_weights(), engine.evaluating():
                for held_out in self.sets:
                    values = held_out.evaluate(engine, should_stop, None if is_ema else observe)
                    if values is None:
                        return None
                    results |= {
                        held_out_key(held_out.name, name, is_ema): value
                        for name, value in values.items()
                        if not (is_ema and name == "count")
                    }
        return results
