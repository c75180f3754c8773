"""An engine's weights and optimizer state, as whole tensors by plain parameter name."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...general_util.distributed.world import World
from .model import tensor_parallel
from .precision import Precision

Entry = tuple[str, Any]
"""A key of docs/formats.md, and a whole tensor or a JSON value."""


class EngineState:
    """Every method is collective. Engines that shard in their own way have a subclass."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, precision: Precision, world: World
    ) -> None:
        self.model, self.optimizer, self.precision, self.world = model, optimizer, precision, world
        self.parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}

    def export_weights(self) -> Iterator[Entry]:
        """Whole on rank 0, one tensor at a time. Every rank must run through it."""
        for name, value in self.model.state_dict(keep_vars=True).items():
            is_parameter = isinstance(value, nn.Parameter)
            yield f"model/{name}", self._whole(value, value) if is_parameter else value

    def export_optimizer(self) -> Iterator[Entry]:
        for name, parameter in self.parameters.items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                alike = isinstance(value, Tensor) and value.shape == parameter.shape
                yield f"optimizer/{name}/{key}", self._whole(parameter, value) if alike else value
        yield from self._export_shared_state()

    def _export_shared_state(self) -> Iterator[Entry]:
        # Some optimizers keep counters and estimates beside their settings.
        if not type(self.optimizer).__module__.startswith("torch.optim"):
            for index, group in enumerate(self.optimizer.param_groups):
                for key, value in group.items():
                    if key != "lr" and isinstance(value, bool | int | float):
                        yield f"group/{index}/{key}", value
        if loss_scale := self.precision.export_loss_scale():
            yield "loss_scale", loss_scale

    def import_optimizer(self, entries: Iterable[Entry]) -> None:
        for key, value in entries:
            kind, _, rest = key.partition("/")
            owner, _, field = rest.rpartition("/")
            if kind == "optimizer" and owner in self.parameters:
                self._import_state(self.parameters[owner], field, value)
            elif kind == "group":
                self.optimizer.param_groups[int(owner)][field] = value
            elif kind == "loss_scale":
                self.precision.import_loss_scale(**value)

    def _import_state(self, parameter: Tensor, key: str, value: Any) -> None:
        if isinstance(value, Tensor) and key == "step":
            value = self._placed_step(value, self.world.device)
        elif isinstance(value, Tensor):
            value = self._shard(parameter, value)
        self.optimizer.state[parameter][key] = value

    def _placed_step(self, step: Tensor, device: torch.device) -> Tensor:
        on_device = any(self.optimizer.defaults.get(key) for key in ("fused", "capturable"))
        return step.to(device if on_device else "cpu", copy=True)

    def _whole(self, parameter: Tensor, local: Tensor) -> Tensor:
        return tensor_parallel.gather(parameter, local)

    def _shard(self, parameter: Tensor, whole: Tensor) -> Tensor:
        local = tensor_parallel.take_shard(parameter, whole)
        if local.shape != parameter.shape:
            return local.to(self.world.device, copy=True)
        # Fused optimizers need state laid out as its parameter is.
        return torch.empty_like(parameter, dtype=local.dtype).copy_(local)
