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
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...data.batch import Batch, MicroBatch
from ...data.batch_feed import Feed
from ...general_util import UserError, suggestion
from ...general_util.distributed.world import World
from ...general_util.errors import raise_if_out_of_memory
from ...general_util.tensors import cpu_copy, map_tensors, moved_to, tensors_in
from ..config import Settings
from ..config.checks import NAME_A_METRIC
from ..engines.base import Engine
from ..engines.losses import join_rows
from ..runs import MetricKey, Progress
from ..runs.metrics import held_out_key, mode_of
from ..tasks.metrics import MAX_SCORES, BuiltInMetrics, balances_classes
from ..tasks.output_task import OutputTask, target_tensor
from ..tasks.task import Scores, Sums, count_of, exact_sum, means_of, read_scores

Observer = Callable[[str, Scores], None]
_HOLD_OUT = "Hold a validation split out, as with data.val_fraction=0.1"


def totals_of(world: World, groups: list[list[Sums]]) -> list[dict[str, float]]:
    """Collective. Each group's sums over all ranks, added exactly. It waits for the device."""
    local = [[(name, float(sums[name])) for sums in group for name in sums] for group in groups]
    totals = []
    for of_ranks in zip(*world.gather(local), strict=True):
        terms = defaultdict(list)
        for name, number in itertools.chain(*of_ranks):
            terms[name].append(number)
        totals.append({name: exact_sum(numbers) for name, numbers in terms.items()})
    return totals


class SplitMetrics:
    """The `metrics.NAME` of a run, such as torchmetrics' F1 or AUROC, over a whole split.

    Rank 0 updates each metric with all ranks' inputs in order, as one process would. That holds
    for any metric, whatever its state and however it would merge that across ranks.
    """

    def __init__(self, metrics: dict[str, Any], world: World) -> None:
        self._metrics, self._device = metrics, world.device
        self.directions = {n: getattr(m, "higher_is_better", None) for n, m in metrics.items()}
        modules = [m.to(world.device) for m in metrics.values() if isinstance(m, nn.Module)]
        for module in nn.ModuleList(modules).modules():
            if hasattr(module, "distributed_available_fn"):
                module.distributed_available_fn = lambda: False  # type: ignore[assignment]

    def reset(self) -> None:
        for metric in self._metrics.values():
            metric.reset()

    def update(self, inputs: Any) -> None:
        if inputs is None and self._metrics:
            raise UserError(
                f"metrics.{next(iter(self._metrics))} gets nothing from the task.\n"
                'Return "metric_inputs" from it, such as (predictions, targets).'
            )
        has_tensors = type(inputs) is tuple and inputs and isinstance(inputs[0], Tensor)
        if has_tensors and not any(map(Tensor.numel, tensors_in(inputs))):
            return  # Every position is padding.
        for metric in self._metrics.values():
            inputs = moved_to(self._device, inputs)
            if isinstance(inputs, Mapping):
                metric.update(**inputs)
            else:
                metric.update(*_as_taken_by(metric, inputs))

    def compute(self) -> dict[str, float]:
        named = (_named_numbers(name, metric.compute()) for name, metric in self._metrics.items())
        return {key: value for part in named for key, value in part.items()}


def _as_taken_by(metric: Any, inputs: Any) -> Sequence[Any]:
    """Of two classes' probabilities, torchmetrics' binary metrics take that of class 1."""
    if not isinstance(inputs, tuple | list):
        return [inputs]
    are_tensors = len(inputs) == 2 and all(isinstance(value, Tensor) for value in inputs)
    if are_tensors and inputs[0].shape == (*inputs[1].shape, 2) and isinstance(metric, nn.Module):
        kinds = {kind for module in metric.modules() for kind in type(module).__mro__}
        if any(re.search(r"'torchmetrics\..*\.Binary", repr(kind)) for kind in kinds):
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
        plan, sums = self.feed.plan, list[Sums]()
        self.metrics.reset()
        self.built_in.reset()
        with closing(self.feed.batches(0, plan.steps_per_epoch)) as batches:
            for batch in batches:
                if should_stop():
                    return None
                scores, size = self._score(engine, batch)
                scores = scores if engine.reports else None
                if self.metrics.directions or self.built_in.names:
                    self._update_metrics(scores, engine.world)
                if scores:
                    sums.append({**scores.sums, "count": size})
                if scores and observe:
                    observe(self.name, scores)
        (totals,) = totals_of(engine.world, [sums])
        values = engine.world.from_rank_0(partial(self._values, means_of(engine.task, totals)))
        return values | {"count": int(totals["count"])}

    def _update_metrics(self, scores: Scores | None, world: World) -> None:
        """Collective: a rank without samples of its own passes None."""
        local = scores and (scores.metric_inputs, scores.compared)
        of_ranks = [local] * world.size if world.rank == 0 else []
        if world.size > 1:
            dist.gather_object(map_tensors(cpu_copy, local), of_ranks or None, 0, world.control)
        for inputs, compared in filter(None, of_ranks):
            self.metrics.update(inputs)
            self.built_in.update(compared or inputs)

    def _values(self, means: dict[str, float]) -> dict[str, float]:
        """The task's and the user's take the place of a built-in one of their name."""
        users = self.metrics.compute()
        for name, value in self.built_in.compute().items():
            if math.isnan(value) and users.get(name) == 0:  # As torchmetrics has it.
                del users[name]
            elif not math.isnan(value) and name not in self.metrics.directions:
                means.setdefault(name, value)
        return means | users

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
        needing = {
            "trainer.patience": settings.trainer.patience,
            "trainer.final_weights=best": settings.trainer.final_weights == "best",
            "scheduler=plateau": settings.scheduler.name == "plateau",
        }
        for key in () if asked or self._choosers else filter(needing.get, needing):
            if settings.phases and splits:
                raise UserError(f"{key} needs a metric to go by.\n{NAME_A_METRIC}")
            raise UserError(
                f"{key} needs a val split to go by, and this run has none.\n{_HOLD_OUT}, or let a "
                "test set choose with optimized_metric=test/loss."
            )
        if logged_names and not directions:
            names, versions = [*logged_names, *built_in], {False, bool(settings.trainer.ema)}
            self._require([held_out_key(*k) for k in itertools.product(splits, names, versions)])
        if asked:  # Better refused now than after the first epoch.
            self.mode_for(asked)

    def _require(self, known: Collection[str]) -> None:
        if (asked := self._settings.optimized_metric) and asked not in known:
            advice = suggestion(asked, known)
            raise UnknownMetric(f"optimized_metric={asked} is not evaluated in this run.\n{advice}")

    def mode_for(self, metric: str) -> str:
        if self._settings.optimized_mode != "auto":
            return self._settings.optimized_mode
        name = MetricKey.parse(metric).name_without_ema
        if "/".join(metric.split("/")[:2]) in self._splits:  # One of several sets.
            name = name.partition("/")[2]
        # A metric with a value for each class logs them as NAME_0, NAME_1 and so on.
        is_higher = self._directions.get(name, self._directions.get(re.sub(r"_\d+$", "", name)))
        if mode := {True: "max", False: "min", None: mode_of(name)}[is_higher]:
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
        self.metric = asked or next((name for name in usual if name in metrics), None)
        if self.metric:
            self.mode = self.mode_for(self.metric)
        elif self._choosers or (metrics and all(MetricKey.parse(key).is_count for key in metrics)):
            raise UnknownMetric("the evaluation counted nothing.\nCheck the held-out labels.")

    def goal(self) -> dict[str, str]:
        """What `judge` goes by, for a checkpoint to keep beside its best value."""
        return {"optimized_metric": str(self.metric), "optimized_mode": str(self.mode)}

    def _is_built_in(self, metric: str) -> bool:
        split = metric.rpartition("/")[0]
        return split in self._splits and MetricKey.parse(metric).last_name in self._built_in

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
