"""The base class of tasks, anyrank's view of one, and the reading of what a step returns."""

import json
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...data.batch import MicroBatch, is_pair
from ...data.splits import DataInfo
from ...general_util import UserError
from ...general_util.tensors import in_full_precision, map_tensors, tensors_in

Row = dict[str, Any]
DescribeOutputs = Callable[[Any, int], list[Row]]
"""From a model's outputs and their number of samples, to a row of `anyrank predict` for each."""
Sums = dict[str, Tensor | float]
"""Each value's total under its name, and what to divide it by under NAME/count."""
COMPARED = "compared/"
"""A built-in task's key for `Scores.compared`. No logged value has such a name."""
BALANCING_LOSS = "balancing_loss"
"""The part of the loss that balances a router. It depends on the micro-batch by nature."""


@dataclass(slots=True)
class Position:
    """The updates so far, and the epoch, counting from 1."""

    step: int = 0
    epoch: int = 0


class Task:
    """What a model learns. Subclass it, and define `step`; see docs/reference/tasks.md.

    Its attributes that change are saved with the run. Define `state_dict` and `load_state_dict`
    for state that is not made of numbers, text and tensors.
    """

    trained: Sequence[str] = ()
    """The attributes, modules or parameters, that are trained with the model."""
    frozen: Sequence[str] = ("teacher", "reference")
    """The attributes whose modules get no gradients, and stay in eval mode."""

    @cached_property
    def run(self) -> Position:
        """Where the run stands."""
        return self._position

    @cached_property
    def _position(self) -> Position:
        """Apart from `run`, which a subclass may use for something else."""
        return Position()

    def step(self, model: Any, batch: Any) -> Any:
        """The loss of one micro-batch, or a dict that holds "loss" and other values to log.

        A vector has a value for each sample. A scalar is a mean over `count(batch)` units. An entry
        "metric_inputs" goes to each metric's `update`. With `phases`, it takes the phase's name as
        a third argument, and so does `combine` as its second.
        """
        raise UserError(f"the task {type(self).__name__} has no step(model, batch).\nDefine it.")

    def count(self, batch: Any) -> Any:
        """The number of units, such as tokens, that the scalars of `step` are means over."""
        tensors = tensors_in(batch)
        return len(tensors[0] if tensors else batch)

    def combine(self, outputs: dict[str, Tensor]) -> Any:
        """Define this for a loss over the whole batch. `step` then gives a row per sample."""
        raise NotImplementedError


class TaskSetup(NamedTuple):
    """What a built-in task may look at, to settle what its config leaves open."""

    model: nn.Module
    info: DataInfo
    has_built_in_data: bool
    pack: bool | None
    """Whether to take the padding out of micro-batches. None leaves that to the task."""
    single_samples: Callable[[], list[Any]]
    """Reads a few batches of one sample each."""
    small_batch: Callable[[], Any]
    tokenizer: Callable[[], Any]


class Ratio(NamedTuple):
    """Terms to add up, and their count. A built-in task's way to give a value its own divisor."""

    terms: Tensor
    count: Tensor | float | None = None  # type: ignore[assignment]
    """None stands for the task's count of the micro-batch."""


class Scores(NamedTuple):
    loss: Tensor
    units: float | None
    """How many counted units each term of the loss stands for, or None if each is one sample's."""
    sums: Sums
    metric_inputs: Any
    compared: Any = None
    """The (outputs, targets) for the built-in metrics, where they differ from `metric_inputs`."""


class TaskRunner(Task):
    """A task as the rest of anyrank sees it.

    The built-in tasks inherit from this. A user's task is wrapped in a `UserTask`, so that its
    attributes may have any name.
    """

    logged_names: tuple[str, ...] = ()
    """All values that it may log, where those are known beforehand."""
    phases: tuple[str, ...] = ()
    combines = False
    """Whether the loss comes from `combine`."""
    counts_samples = False
    """If so, the global count is the batch size, and the ranks need not exchange theirs."""
    counts_tokens = False
    predicts_next_tokens = False
    """If so, the model must not see later tokens."""
    packs = False
    """Whether it takes the padding out of its micro-batches."""
    compares_logits = False
    """Whether its loss is known to take logits, which half precision does no harm to."""
    scores_outputs = False
    """Whether it is an OutputTask."""
    predicts_from_outputs = False
    """If not, its values are means, which describe a sample only in a batch of one."""
    feeds_metrics = False
    """A built-in task makes "metric_inputs" only then and in evaluation, as they can be costly."""
    baseline_outputs: Tensor | None = None
    """For an OutputTask: one sample's outputs from a model that knows only the training targets."""
    advice_on_cuts = (
        "If it adds its samples up, return their mean. For a mean over tokens or pixels, write an "
        "anyrank.Task with count, and where samples see each other, one with combine."
    )

    @cached_property
    def position(self) -> Position:
        return self._position

    @cached_property
    def user_object(self) -> Any:
        """What holds the user's modules and state. None for a built-in task."""
        return None if type(self).__module__.startswith("anyrank.") else self

    def adapt(self, setup: TaskSetup) -> None:
        """Settle what the config left open, and refuse a model that would be trained wrongly."""

    def evaluating(self) -> AbstractContextManager[None]:
        """Around the passes over held-out samples. A trial may run in eval mode too."""
        return nullcontext()

    def scores(self, model: Any, part: MicroBatch, count: float, phase: str | None) -> Scores:
        """The loss and the sums of a micro-batch, in one phase or else in all."""
        return read_scores(self.step(model, part.data), part.size, count)

    def rows(self, model: Any, part: MicroBatch, phase: str | None) -> dict[str, Tensor]:
        """What `combine` gets of a micro-batch."""
        return _read_rows(self.step(model, part.data), part.size)

    def combined(self, rows: dict[str, Tensor], size: int, phase: str | None = None) -> Scores:
        return read_scores(self.combine(rows), size, size)

    def derived_values(self, means: dict[str, float]) -> dict[str, float]:
        """Further values to log, which are functions of the means."""
        if not self.counts_tokens or "loss" not in means:
            return {}
        entropy = means["loss"] - means.get(BALANCING_LOSS, 0)
        return {"perplexity": math.exp(entropy) if entropy < 700 else math.inf}

    def units_in_sample(self, sample: Any) -> float:
        """What the sum of one sample's terms of the loss is divided by."""
        return 1

    def next_token_logits(self, model: Any, batch: Any) -> Tensor | None:
        """With `predicts_next_tokens`. None where the loss turns out to have another aim."""
        raise NotImplementedError

    def predicted_rows(self, model: Any, part: MicroBatch, describe: DescribeOutputs) -> list[Row]:
        """A row of `anyrank predict` for each sample."""
        if self.combines:
            return numbered_columns(self.rows(model, part, None))
        scores = self.scores(model, part, count_of(self, part), None)
        means = means_of(self, {name: float(value) for name, value in scores.sums.items()})
        texts = {name: f"{value:.9g}" for name, value in means.items()}
        row: Row = dict.fromkeys(("loss", *self.logged_names)) | texts
        if is_pair(scores.metric_inputs):
            row["prediction"] = _as_json(*scores.metric_inputs)
        return [row]


class UserTask(TaskRunner):
    """Runs a user's subclass of `Task`."""

    def __init__(self, task: Task, phases: Sequence[str] = ()) -> None:
        self.user_object, self.position, self.phases = task, task._position, tuple(phases)
        self.combines = type(task).combine is not Task.combine
        self.counts_samples = type(task).count is Task.count
        vars(self).update(step=task.step, count=task.count, combine=task.combine)


class PhasedTask(UserTask):
    """Runs one that takes the name of a phase. Outside training, a pass goes through all phases.

    Its rows for `combine` are named PHASE/NAME.
    """

    def scores(self, model: Any, part: MicroBatch, count: float, phase: str | None) -> Scores:
        results = self._steps(model, part, phase)
        return _joined({name: read_scores(r, part.size, count) for name, r in results}, phase)

    def rows(self, model: Any, part: MicroBatch, phase: str | None) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value
            for name, result in self._steps(model, part, phase)
            for key, value in _read_rows(result, part.size).items()
        }

    def combined(self, rows: dict[str, Tensor], size: int, phase: str | None = None) -> Scores:
        each = {}
        for name in [phase] if phase else self.phases:
            taken = {key.partition("/")[2]: rows[key] for key in rows if key.startswith(f"{name}/")}
            each[name] = read_scores(self.user_object.combine(taken, name), size, size)
        return _joined(each, phase)

    def _steps(self, model: Any, part: MicroBatch, phase: str | None) -> Iterator[tuple[str, Any]]:
        for name in [phase] if phase else self.phases:
            with torch.enable_grad():  # A gradient penalty needs a graph in evaluation too.
                result = self.user_object.step(model, (part if phase else copy_of(part)).data, name)
            yield name, result if torch.is_grad_enabled() else map_tensors(Tensor.detach, result)


def _joined(each: dict[str, Scores], phase: str | None) -> Scores:
    """The scores of one phase, or else of all."""
    if phase:
        return each[phase]
    sums: Sums = {}
    for name, scores in each.items():
        for key, value in in_phase(name, scores.sums).items():
            sums[key] = sums.get(key, 0) + value
    loss = torch.stack([scores.loss.mean() for scores in each.values()]).mean()
    inputs = (scores.metric_inputs for scores in each.values() if scores.metric_inputs is not None)
    return Scores(loss, None, sums, next(inputs, None))


def copy_of(part: MicroBatch) -> MicroBatch:
    """For a pass that others follow: a step may change its batch in place, or pop from it."""
    return part._replace(data=map_tensors(Tensor.clone, part.data))


def in_phase(phase: str, sums: Sums) -> Sums:
    """Named PHASE/NAME. The loss also counts towards the mean of all phases' losses."""
    shared = {name: sums[name] for name in ("loss", "loss/count") if name in sums}
    return shared | {f"{phase}/{name}": value for name, value in sums.items()}


def count_of(task: TaskRunner, part: MicroBatch) -> float:
    if task.counts_samples:
        return part.size
    try:
        count = float(task.count(part.data if part.on_host is None else part.on_host))
    except RuntimeError:  # It may need tensors of the task's, which are on the device.
        count = float(task.count(part.data))
    if not 0 <= count < math.inf:
        raise UserError(f"the task's count gave {count}.\nReturn one number, 0 or more.")
    return count


def read_scores(result: Any, size: int, count: float) -> Scores:
    """Check what a task returned for `size` samples, and turn its values into sums."""
    values = result if isinstance(result, (dict, Mapping)) else {"loss": result}
    loss = values.get("loss")
    if not isinstance(loss, (Ratio, Tensor)) or "count" in values:
        raise UserError(
            'the task must return the loss as a tensor, or a dict that holds "loss" and no "count".'
        )
    sums: Sums = {}
    for name, value in values.items():
        if isinstance(value, Ratio):
            total = value.terms.detach().sum()
            divisor = count if value.count is None else value.count
        elif name in ("metric_inputs", COMPARED):
            continue
        elif getattr(value, "shape", None) == (size,):
            total = in_full_precision(torch.as_tensor(value).detach()).sum()
            total, divisor = total if count or name != "loss" else torch.zeros_like(total), size
        elif isinstance(value, numbers.Real | Tensor) and not getattr(value, "ndim", 0):
            total, divisor = in_full_precision(torch.as_tensor(value).detach()) * count, count
        else:
            raise UserError(
                f"the task's {name!r} is {getattr(value, 'shape', type(value))}, for a micro-batch "
                f"of {size} samples.\nReturn a scalar, or a vector with one value for each sample."
            )
        if count or isinstance(divisor, Tensor) or divisor:  # A mean of nothing is left out.
            sums[name], sums[f"{name}/count"] = total, divisor
    if isinstance(loss, Ratio):
        return Scores(loss.terms, 1.0, sums, values.get("metric_inputs"), values.get(COMPARED))
    # The weight that multiplies it takes its type, and must not be rounded.
    loss = in_full_precision(loss)
    return Scores(loss, None if loss.dim() else count, sums, values.get("metric_inputs"))


def _read_rows(result: Any, size: int) -> dict[str, Tensor]:
    """Check what the `step` of a task with `combine` returned."""
    values = result.values() if isinstance(result, Mapping) else ()
    if not values or not all(isinstance(v, Tensor) and v.shape[:1] == (size,) for v in values):
        raise UserError(
            f"a task with combine must return a dict of tensors from step, with a row for each of "
            f"the {size} samples.\nRepeat a single value with .expand(len(batch))."
        )
    return {name: in_full_precision(value) for name, value in result.items()}


def exact_sum(terms: Sequence[float]) -> float:
    """A sum that is the same in any order. fsum raises on infinities of both signs."""
    return math.fsum(terms) if all(map(math.isfinite, terms)) else sum(terms)


def means_of(task: TaskRunner, totals: Mapping[str, float]) -> dict[str, float]:
    """A value of which nothing was counted is left out."""
    names = [name for name in totals if totals.get(f"{name}/count")]
    means = {name: totals[name] / totals[f"{name}/count"] for name in names}
    return means | task.derived_values(means)


def numbered_columns(tensors: dict[str, Tensor]) -> list[Row]:
    """A row for each sample, with its values as NAME_0, NAME_1 and so on."""
    rows: list[Row] = [{} for _ in next(iter(tensors.values()))]
    for name, tensor in tensors.items():
        for row, values in zip(rows, tensor.reshape(len(rows), -1).tolist(), strict=True):
            row |= {f"{name}_{index}": f"{number:.9g}" for index, number in enumerate(values)}
    return rows


def _as_json(predictions: Any, targets: Any) -> str:
    """Scores with an axis of classes become the classes that win."""
    are_tensors = isinstance(predictions, Tensor) and isinstance(targets, Tensor)
    if are_tensors and not targets.is_floating_point() and predictions.dim() == targets.dim() + 1:
        predictions = predictions.argmax(-1 if predictions.shape[:-1] == targets.shape else 1)
    return json.dumps(map_tensors(Tensor.tolist, predictions), default=str)
