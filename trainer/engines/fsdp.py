"""FSDP2: each rank holds a slice of every parameter, gradient and optimizer state."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.overrides import TorchFunctionMode

from ...general_util.errors import UserError
from ...general_util.tensors import map_tensors
from .base import Engine, EngineInputs
from .model.modules import has_parameters, layers_of
from .state import EngineState


class _FsdpState(EngineState):
    def _whole(self, parameter: Tensor, local: Tensor) -> Tensor:
        return local.detach().full_tensor() if isinstance(local, DTensor) else local  # type: ignore[attr-defined]

    def _shard(self, parameter: Tensor, whole: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor) or whole.shape != parameter.shape:
            return whole.to(self.world.device, copy=True)
        place = (parameter.device_mesh, parameter.placements)
        return distribute_tensor(whole, *place, src_data_rank=None).clone()


class FsdpEngine(Engine):
    _state_class = _FsdpState

    def _place(self, inputs: EngineInputs) -> None:
        self._split_and_recompute(inputs)
        mesh = init_device_mesh(self.device.type, (self.world.size,))
        for name, parameter in self.model.named_parameters():
            if parameter.dim() == 0:
                raise UserError(f"FSDP cannot shard the scalar {name}.\nGive it the shape [1].")
        units = _self_contained_layers(self.model, inputs.example)
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        for unit in [*units, self.model]:
            fully_shard(unit, mesh=mesh)
        self.inference.release_parameters = cast(FSDPModule, self.model).reshard


def _self_contained_layers(model: nn.Module, example: Any) -> list[nn.Module]:
    """A layer is gathered only while it runs, so one whose weights others use stays at the root."""
    layers = list(dict.fromkeys(filter(has_parameters, layers_of(model))))
    running: list[nn.Module] = [model]
    users: dict[int, set[nn.Module]] = {id(parameter): set() for parameter in model.parameters()}

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            map_tensors(
                lambda tensor: users.get(id(tensor), set()).add(running[-1]), [args, kwargs]
            )
            return func(*args, **(kwargs or {}))

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as stack, torch.no_grad(), Watch():
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda m, _: running.append(m)))
            stack.enter_context(layer.register_forward_hook(leave))
        model.eval()(example)
    model.train()
    for layer in layers:
        for parameter in layer.parameters():
            users[id(parameter)].add(layer)
    return [layer for layer in layers if all(users[id(p)] == {layer} for p in layer.parameters())]
