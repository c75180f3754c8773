"""An engine's weights and optimizer state, as whole tensors by plain parameter name."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...general_util.distributed.world import World
from ...general_util.tensors import cpu_copy
from ..optim.groups import GROUP_KEY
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
        self.averages: dict[str, Tensor] = {}
        """trainer.ema's average of each trained parameter's held part, from the first step on."""
        self._writers: dict[Tensor, int] = {}
        """During `export_share`, the one rank that needs each parameter whole."""

    def export_share(self, writers: Sequence[int]) -> Iterator[Entry]:
        """Copies of the entries that this rank writes, when these ranks write a checkpoint.

        A parameter and its state go to one of them, and everything else to rank 0.
        """
        mesh, own = self.world.mesh, self.model.state_dict(keep_vars=True)
        loads = dict.fromkeys(writers if mesh.data == self.world.size else [0], 0)
        named = {name: value for name, value in own.items() if isinstance(value, nn.Parameter)}
        for parameter in dict.fromkeys(named.values()):
            self._writers[parameter] = rank = min(loads, key=loads.__getitem__)
            loads[rank] += getattr(parameter, "ds_numel", parameter.numel())
        try:
            for key, value in itertools.chain(self.export_weights(), self.export_optimizer()):
                kind, _, name = key.partition("/")
                name = name.rpartition("/")[0] if kind == "optimizer" else name
                owner = (named if kind == "model" else self.parameters).get(name)
                is_dense = isinstance(value, Tensor) and not value.is_sparse
                writer = self._writers.get(owner, 0) if owner is not None and is_dense else 0
                if writer == self.world.rank:
                    yield key, self._copy(value)
        finally:
            self._writers = {}

    def _copy(self, value: Any) -> Any:
        return cpu_copy(value)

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
        for name, average in self.averages.items():
            yield f"ema/{name}", self._whole_average(self.parameters[name], average)
        # Some optimizers keep counters and estimates beside their settings.
        for number, group in self._numbered_groups().items():
            owner = getattr(group.get(GROUP_KEY), "optimizer", None) or self.optimizer
            if not type(owner).__module__.startswith("torch.optim"):
                for key, value in group.items():
                    if key != "lr" and isinstance(value, bool | int | float):
                        yield f"group/{number}/{key}", value
        if loss_scale := self.precision.export_loss_scale():
            yield "loss_scale", loss_scale

    def _numbered_groups(self) -> dict[int, dict[str, Any]]:
        groups = enumerate(self.optimizer.param_groups)
        return {g[GROUP_KEY].number if GROUP_KEY in g else place: g for place, g in groups}

    def held(self, parameter: Tensor) -> Tensor:
        """The part of a parameter that this rank keeps between steps."""
        return parameter.detach()

    def local(self, held: Tensor) -> Tensor:
        return held

    def _whole_average(self, parameter: Tensor, average: Tensor) -> Tensor:
        return self._whole(parameter, average)

    def _shard_average(self, parameter: Tensor, whole: Tensor) -> Tensor:
        return self._shard(parameter, whole)

    def whole_weights(self) -> dict[str, Any]:
        """A copy of the plain model's state dict, on the CPU of every rank."""
        return {key.removeprefix("model/"): cpu_copy(value) for key, value in self.export_weights()}

    def import_optimizer(self, entries: Iterable[Entry]) -> dict[str, Any]:
        """Returns the entries that are not the engine's."""
        others = {}
        for key, value in entries:
            kind, _, rest = key.partition("/")
            owner, _, field = rest.rpartition("/")
            if kind == "optimizer" and owner in self.parameters:
                self._import_state(self.parameters[owner], field, value)
            elif kind == "ema" and rest in self.parameters:
                self.averages[rest] = self._shard_average(self.parameters[rest], value)
            elif kind == "group" and (group := self._numbered_groups().get(int(owner))):
                group[field] = value
            elif kind == "loss_scale":
                self.precision.import_loss_scale(**value)
            elif kind not in ("optimizer", "ema", "group"):
                others[key] = value
        return others

    def _import_state(self, parameter: Tensor, key: str, value: Any) -> None:
        if isinstance(value, Tensor) and key == "step":
            value = self._placed_step(value, parameter)
        elif isinstance(value, Tensor):
            value = self._shard(parameter, value)
        self.optimizer.state[parameter][key] = value

    def _placed_step(self, step: Tensor, parameter: Tensor) -> Tensor:
        """Fused kernels count steps on the device, and all others on the CPU."""
        is_fused = parameter in self._fused_parameters
        return step.to(parameter.device if is_fused else "cpu", copy=True)

    @cached_property
    def _fused_parameters(self) -> set[Tensor]:
        groups = [g for g in self.optimizer.param_groups if g.get("fused") or g.get("capturable")]
        return {parameter for group in groups for parameter in group["params"]}

    def _whole(self, parameter: Tensor, local: Tensor) -> Tensor:
        return tensor_parallel.gather(parameter, local)

    def _shard(self, parameter: Tensor, whole: Tensor) -> Tensor:
        local = tensor_parallel.take_shard(parameter, whole)
        if local.shape != parameter.shape or local.is_sparse:
            return local.to(self.world.device, copy=True)
        # Fused optimizers need state laid out as its parameter is.
        return torch.empty_like(parameter, dtype=local.dtype).copy_(local)
