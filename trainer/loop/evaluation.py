"""Scoring the held-out sets, split over the ranks, with each sample counted once.

The `Evaluator` gives an evaluation's values, and the `Objective` says which evaluation is the best.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...data.batch import Batch, MicroBatch
from ...data.batch_feed import Feed
from ...general_util.distributed.world import World
from ...general_util.errors import UserError, raise_if_out_of_memory, suggestion
from ...general_util.tensors import map_tensors, moved_to, tensors_in
from ..config.checks import NAME_A_METRIC
from ..config.schema import Settings
from ..engines.base import Engine
from ..engines.losses import join_rows
from ..runs.metrics import MetricKey, held_out_key, mode_of
from ..runs.progress import Progress
from ..tasks.metrics import MAX_SCORES, BuiltInMetrics, balances_classes, gather_on_rank_0
from ..tasks.output_task import OutputTask, target_tensor
from ..tasks.task import Scores, Sums, count_of, exact_sum, means_of, read_scores

Observer = Callable[[str, Scores], None]
_HOLD_OUT = "Hold a validation split out, as with data.val_fraction=0.1"


class Tally:
    """Adds up sums over ranks, exactly, and without waiting for the device in each step."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._waiting: list[tuple[int, Sums]] = []

    def add(self, label: int, sums: Sums) -> None:
        self._waiting.append((label, sums))

    def collect(self) -> dict[int, dict[str, float]]:
        """Each label's totals over all ranks."""
        # One transfer from the device for each name and type, rather than one for each value.
        columns: dict[Any, list[tuple[int, Any]]] = defaultdict(list)
        for label, sums in self._waiting:
            for name, value in sums.items():
                kind = (value.dtype, value.device) if isinstance(value, Tensor) else None
                columns[name, kind].append((label, value))
        self._waiting.clear()
        local: list[tuple[int, str, float]] = []
        for (name, kind), column in columns.items():
            labels, values = zip(*column, strict=True)
            local += zip(
                labels, itertools.repeat(name), torch.stack(values).tolist() if kind else values
            )
        terms: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for label, name, number in itertools.chain(*self._world.gather(local)):
            terms[label][name].append(number)
        return {
            label: {name: exact_sum(numbers) for name, numbers in named.items()}
            for label, named in terms.items()
        }


class SplitMetrics:
    """The `metrics.NAME` of a run, such as torchmetrics' F1 or AUROC, over a whole split.

    Rank 0 updates each metric with all ranks' inputs in order, as one process would. That holds
    for any metric, whatever its state and however it would merge that across ranks.
    """

    def __init__(self, metrics: dict[str, Any], world: World) -> None:
        self._metrics, self._world = metrics, world
        self.directions = {n: getattr(m, "higher_is_better", None) for n, m in metrics.items()}
        modules = [m.to(world.device) for m in metrics.values() if isinstance(m, nn.Module)]
        for module in nn.ModuleList(modules).modules():
            if hasattr(module, "distributed_available_fn"):
                module.distributed_available_fn = lambda: False  # type: ignore[assignment]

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
        if world.size > 1:
            local = map_tensors(lambda tensor: tensor.to("cpu", copy=True), local)
        for inputs in gather_on_rank_0(world, local):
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
    if isinstance(result, Mapping | tuple | list):
        parts = result.items() if isinstance(result, Mapping) else enumerate(result)
        named = (_named_numbers(f"{name}_{key}", value) for key, value in parts)
        return {key: value for part in named for key, value in part.items()}
    numbers = torch.as_tensor(result).flatten().tolist()
    return {name if len(numbers) == 1 else f"{name}_{n}": float(v) for n, v in enumerate(numbers)}


@dataclass(frozen=True)
class HeldOutSet:
    name: str
    """What its keys begin with: val or test, or val/NAME for one of several."""
    feed: Feed
    metrics: SplitMetrics
    built_in: BuiltInMetrics
    outputs: Tensor | None = None
    """For the baseline: every sample's, in place of the model's."""

    def evaluate(
        self, engine: Engine, should_stop: Callable[[], bool], observe: Observer | None
    ) -> dict[str, float] | None:
        """Each of the task's values and each metric, or None if stopped first."""
        plan, tally = self.feed.plan, Tally(engine.world)
        self.metrics.reset()
        self.built_in.reset()
        with closing(self.feed.batches(0, plan.steps_per_epoch)) as batches:
            for batch in batches:
                if should_stop():
                    return None
                scores, size = self._score(engine, batch)
                scores = scores if engine.reports else None
                self.metrics.update(scores)
                if scores:
                    tally.add(0, {**scores.sums, "count": size})
                    self.built_in.update(scores.compared or scores.metric_inputs)
                    if observe:
                        observe(self.name, scores)
        totals = tally.collect()[0]
        means, users = means_of(engine.task, totals), self.metrics.compute()
        for name, value in self.built_in.compute().items():
            if math.isnan(value) and users.get(name) == 0:  # As torchmetrics has it.
                del users[name]
            elif not math.isnan(value) and name not in self.metrics.directions:
                means.setdefault(name, value)
        return means | users | {"count": int(totals["count"])}

    def _score(self, engine: Engine, batch: Batch) -> tuple[Scores | None, int]:
        """What this rank counts of the batch, and for how many samples."""

        def seeded(part: MicroBatch) -> MicroBatch:  # Some models draw in evaluation too.
            engine.seed(0, part.span.start // self.feed.plan.micro_batch_size)
            return part

        if self.outputs is not None:
            (part,), task = batch.parts, cast(OutputTask, engine.task)
            values = task.score(self.outputs.expand(len(target_tensor(part.data)), -1), part.data)
            scores = read_scores(values, part.size, count_of(task, part))
            return None if part.span.is_filler else scores, part.size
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

    def baseline(self) -> dict[str, float]:
        """The values of always answering the training set's commonest class, or its mean."""
        engine, results = self.engine, dict[str, float]()
        outputs = None if engine.task.user_object else engine.task.baseline_outputs
        for held_out in self.sets if all(engine.world.gather(outputs is not None)) else ():
            constant = replace(held_out, metrics=SplitMetrics({}, engine.world), outputs=outputs)
            with torch.no_grad():
                values = constant.evaluate(engine, lambda: False, None) or {}
            results |= {
                held_out_key(held_out.name, name): value
                for name, value in values.items()
                if name not in ("count", *held_out.metrics.directions)
            }
        return results


class UnknownMetric(UserError):
    pass


class Objective:
    """A task's values are known only once it has run, so the first evaluation settles this."""

    def __init__(
        self,
        settings: Settings,
        splits: list[str],
        directions: Mapping[str, bool | None],
        logged_names: Collection[str] = (),
        built_in: Collection[str] = (),
    ) -> None:
        """`splits` are the held-out ones, val first. `directions` say for each of the config's
        metrics if higher is better. `logged_names` are the task's, if they are known already."""
        self._settings, self._directions, self._splits = settings, directions, splits
        self._built_in = [name for name in built_in if name not in directions]
        # Weights trade accuracy for the rare classes, so it would pick the wrong checkpoint.
        self._accuracy = "balanced_acc" if balances_classes(settings) else "acc"
        validation = [name for name in splits if MetricKey.parse(name).split == "val"]
        # The mean of opposed losses, as a GAN's, says nothing of a model.
        self._choosers = [] if settings.phases else validation
        self.metric: str | None = None
        """It stays None where nothing may choose. No evaluation is the best then."""
        self.mode: str | None = None
        asked = settings.optimized_metric or ""
        if asked and (not splits or (MetricKey.parse(asked).split == "val" and not validation)):
            raise UserError(f"optimized_metric={asked} is not evaluated in this run.\n{_HOLD_OUT}.")
        for key, is_used in (
            ("trainer.patience", settings.trainer.patience),
            ("trainer.final_weights=best", settings.trainer.final_weights == "best"),
            ("scheduler=plateau", settings.scheduler.name == "plateau"),
        ):
            if is_used and not asked and settings.phases and splits:
                raise UserError(f"{key} needs a metric to go by.\n{NAME_A_METRIC}")
            if is_used and not (asked or self._choosers):
                named = ", or let the test set choose with optimized_metric=test/loss"
                raise UserError(
                    f"{key} needs a val split to go by, and this run has none.\n"
                    f"{_HOLD_OUT}{named if splits else ''}."
                )
        if logged_names and not directions:
            keys = itertools.product(
                splits, [*logged_names, *built_in], {False, bool(settings.trainer.ema)}
            )
            self._require([held_out_key(*key) for key in keys])
        if asked:  # Better refused now than after the first epoch.
            self.mode_for(asked)

    def _require(self, known: Collection[str]) -> None:
        if (asked := self._settings.optimized_metric) and asked not in known:
            advice = suggestion(asked, known)
            raise UnknownMetric(f"optimized_metric={asked} is not evaluated in this run.\n{advice}")

    def mode_for(self, metric: str) -> str:
        if self._settings.optimized_mode != "auto":
            return self._settings.optimized_mode
        key = MetricKey.parse(metric)
        name, (set_name, _, rest) = key.name_without_ema, key.name_without_ema.partition("/")
        if f"{key.split}/{set_name}" in self._splits:
            name = rest
        # A metric with a value for each class logs them as NAME_0, NAME_1 and so on.
        is_higher = self._directions.get(name, self._directions.get(re.sub(r"_\d+$", "", name)))
        if is_higher is not None:
            return "max" if is_higher else "min"
        if mode := mode_of(name):
            return mode
        raise UserError(
            f"the name of optimized_metric={metric} does not say whether more of it is better.\n"
            "Add optimized_mode=min or optimized_mode=max."
        )

    def settle(self, metrics: Collection[str]) -> None:
        asked = self._settings.optimized_metric or ""
        if metrics and asked not in metrics and self._is_built_in(asked):
            raise UnknownMetric(
                f"optimized_metric={asked} is undefined on the held-out samples: they lack a "
                f"class, have one amount only, or have over {MAX_SCORES:,} scores.\nHold other "
                "samples out, or choose another optimized_metric. A task of your own must return "
                '"metric_inputs" as (outputs, targets).'
            )
        self._require(metrics)
        usual = [held_out_key(s, name) for s in self._choosers for name in (self._accuracy, "loss")]
        first = next((name for name in usual if name in metrics), None)
        self.metric = asked or first
        if self.metric:
            self.mode = self.mode_for(self.metric)
        elif self._choosers or (metrics and all(MetricKey.parse(key).is_count for key in metrics)):
            raise UnknownMetric("the evaluation counted nothing.\nCheck the held-out labels.")

    def _is_built_in(self, metric: str) -> bool:
        return (
            metric.rpartition("/")[0] in self._splits
            and MetricKey.parse(metric).last_name in self._built_in
        )

    def brief(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """For a line of progress, which has no room for the built-in metrics."""
        return {k: v for k, v in metrics.items() if k == self.metric or not self._is_built_in(k)}

    def not_better(self, metrics: Mapping[str, float], baseline: Mapping[str, float]) -> list[str]:
        """The main values in which the model does not beat the baseline."""
        signs = {k: 1 for k in baseline if MetricKey.parse(k).last_name in (self._accuracy, "r2")}
        signs |= {k: -1 if self.mode == "min" else 1 for k in baseline if k == self.metric}
        return [k for k in signs if k in metrics and not signs[k] * (metrics[k] - baseline[k]) > 0]

    def judge(self, progress: Progress) -> None:
        """Note in `progress` whether its evaluation is the best so far."""
        if self.metric is None:
            return
        value, best = progress.metrics.get(self.metric, math.nan), progress.best_value
        # Any value beats an earlier NaN, since no comparison with that holds.
        is_no_better = best is not None and (value >= best if self.mode == "min" else value <= best)
        if not (math.isnan(value) or is_no_better):
            progress.best_step, progress.best_value = progress.step, value
            progress.stale_evaluations = 0
        else:
            progress.stale_evaluations += 1
