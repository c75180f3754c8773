"""The `metrics.NAME` of a run, such as torchmetrics' F1 or AUROC, over a whole split."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.tensors import map_tensors, moved_to, tensors_in
from ..tasks.task import Scores


class SplitMetrics:
    """Rank 0 updates each metric with all ranks' inputs in order, as one process would.

    That holds for any metric, whatever its state and however it would merge that across ranks.
    """

    def __init__(self, metrics: dict[str, Any], world: World) -> None:
        self._metrics, self._world = metrics, world
        for metric in metrics.values():
            for module in (
                metric.to(world.device).modules() if isinstance(metric, nn.Module) else ()
            ):
                if hasattr(module, "distributed_available_fn"):
                    module.distributed_available_fn = lambda: False  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return bool(self._metrics)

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
        world, own = self._world, scores.metric_inputs if scores else None
        by_rank: list[Any] = [own] * world.size
        if world.size > 1:
            sent = map_tensors(lambda tensor: tensor.to("cpu", copy=True), own)
            dist.gather_object(sent, by_rank if world.rank == 0 else None, 0, world.control)
        for inputs in by_rank if world.rank == 0 else ():
            tensors = tensors_in(inputs)
            # Where every position is padding, there is nothing to update with.
            is_empty = tensors and not any(tensor.numel() for tensor in tensors)
            if inputs is None or (
                is_empty and type(inputs) is tuple and isinstance(inputs[0], Tensor)
            ):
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
