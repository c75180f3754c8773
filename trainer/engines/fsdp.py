"""FSDP2: each rank holds a slice of every parameter, gradient and optimizer state."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import TorchFunctionMode

from ...general_util import compat
from ...general_util.errors import UserError
from ...general_util.tensors import map_tensors, tensors_in
from ...general_util.trial import TrialFailed, try_on_copy
from .base import Engine
from .fsdp_penalties import InnerGradients
from .fsdp_types import GatheredTypes
from .gradient_use import GradientUse, shared_under_checkpointing
from .guards import check_weights_are_only_read
from .inputs import EngineInputs
from .model.modules import has_parameters, layers_of
from .state import EngineState

# Of a GPU's memory. Gradients that fit there are reduced once in a step, not in each micro-batch.
_SHARE_FOR_WHOLE_GRADIENTS = 1 / 32


class _FsdpState(EngineState):
    _received: Tensor | None = None

    def local(self, held: Tensor) -> Tensor:
        return held.to_local() if isinstance(held, DTensor) else held

    def _whole(self, parameter: Tensor, local: Tensor) -> Tensor:
        if not isinstance(local, DTensor):
            return local
        if parameter in self._writers and local.is_cpu and local.placements == (Shard(0),):
            return self._sent_to(self._writers[parameter], local)
        return local.detach().full_tensor()  # type: ignore[attr-defined]

    def _sent_to(self, writer: int, sharded: DTensor) -> Tensor:
        """Whole on that rank alone. On gloo, that is several times quicker than an all-gather."""
        own, world = sharded.to_local().detach().flatten(), self.world
        whole = self._received = own.new_empty(sharded.shape if world.rank == writer else 0)
        arriving = [part.numel() for part in whole.chunk(world.size)]
        arriving += [0] * (world.size - len(arriving))
        leaving = [own.numel() * (rank == writer) for rank in range(world.size)]
        # dist.gather would need equal slices, and a second copy of them.
        dist.all_to_all_single(whole.view(-1), own, arriving, leaving, world.control)
        return whole

    def _copy(self, value: Any) -> Any:
        received, self._received = self._received, None
        return value if value is received else super()._copy(value)

    def _shard(self, parameter: Tensor, whole: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor) or whole.shape != parameter.shape:
            return whole.to(self.world.device, copy=True)
        # Only this rank's rows are read from the mapped file, and only they go to its GPU.
        sharded = torch.empty_like(parameter, dtype=whole.dtype, requires_grad=False)
        for rows in whole.chunk(self.world.size)[self.world.rank :][:1]:
            self.local(sharded).copy_(rows)
        return sharded


class FsdpEngine(Engine):
    _state_class = _FsdpState

    def _place(self, inputs: EngineInputs) -> None:
        self._split_and_recompute(inputs)
        compat.fix_gloo_averages()
        mesh = init_device_mesh(self.device.type, (self.world.size,))
        for name, parameter in self._step.with_task().named_parameters():
            if parameter.dim() == 0:
                raise UserError(f"FSDP cannot shard the scalar {name}.\nGive it the shape [1].")
        run = inputs.trial()
        check_weights_are_only_read(self.model, run, self.world)
        try:
            trial = partial(_self_contained_layers, run)
            names = try_on_copy(self.model, trial, exact=False) if self.world.rank == 0 else []
        except TrialFailed:
            names = _listed_blocks(self.model)
        self._units = {name: self.model.get_submodule(name) for name in self.world.broadcast(names)}
        self._units["the model"] = self._step
        self._types = GatheredTypes(self._step, inputs, self.device)
        for unit in self._units.values():
            unit.register_forward_hook(_without_views)
            fully_shard(unit, mesh=mesh)
            self.world.barrier()  # Weights that a node shares are freed once all ranks let go.
        self._forward = self._step
        self._defers_reduction = self._can_hold_whole_gradients()

    def _wrap(self, inputs: EngineInputs) -> None:
        inner = InnerGradients(self._step, self._units, self._roll_call)
        self.inference.release_parameters = inner.release_parameters

    def _can_hold_whole_gradients(self) -> bool:
        """Micro-batches that anyrank has chosen are for lack of memory, so they get none of it."""
        nbytes = sum(p.numel() * p.itemsize for p in self._step.parameters() if p.requires_grad)
        memory = min(self.world.gather(self.world.accelerator.total_memory() or 0))
        return self._cut.is_users and nbytes <= memory * _SHARE_FOR_WHOLE_GRADIENTS

    def _reducing(self, is_last: bool) -> AbstractContextManager[Any]:
        if self._defers_reduction:
            cast(FSDPModule, self._step).set_requires_gradient_sync(is_last)
        return nullcontext()

    def lending(self, in_eval_mode: bool) -> AbstractContextManager[None]:  # type: ignore[override]
        self._types.of_pass = None
        return super().lending(in_eval_mode)

    def _watch_gradients(self, named: dict[str, Any]) -> GradientUse:
        """FSDP reduces the gradients that a rank happens to have, so each must have them all."""
        use, names = GradientUse(named, self.world, watches=False), {p: n for n, p in named.items()}
        self._sharded: list[tuple[str, Any]] = []
        for name, unit in self._units.items():
            if group := cast(Any, unit)._get_fsdp_state()._fsdp_param_group:
                group.pre_forward = partial(self._types.before_forward, group, group.pre_forward)
                held = group.fsdp_params
                own = [(names[p.sharded_param], p) for p in held if p.sharded_param in names]
                self._sharded += own
                group.post_backward = partial(self._reduce, name, group, group.post_backward, own)
                for method in ("pre_forward", "pre_backward"):
                    setattr(group, method, partial(self._gather, name, getattr(group, method)))
        return use

    def _gather(self, unit: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._roll_call:
            self._roll_call.announce(unit)
        return method(*args, **kwargs)

    def _reduce(self, unit: str, group: Any, method: Callable[[], None], own: Any, *_: Any) -> None:
        for name, held in own:
            if name not in self.update.named and hasattr(held, "_unsharded_param"):
                held.unsharded_param.grad = None  # The task may have set its flag.
        own = [(name, held) for name, held in own if name in self.update.named]
        gathered = [(name, p.unsharded_param) for name, p in own if hasattr(p, "_unsharded_param")]
        used = [name for name, parameter in gathered if parameter.grad is not None]
        if used or group._training_state.name == "PRE_BACKWARD":
            for name in used:
                cast(GradientUse, self.gradient_use).note(name)
            for _, held in own:
                _set_gradient_aside(held)
            if self._roll_call:
                self._roll_call.announce(f"for the gradients of {unit}")
        method()

    def _backward(self, losses: Tensor, weight: float) -> None:
        super()._backward(losses, weight)
        for name, held in self._sharded:
            if hasattr(held, "_unsharded_param") and held.unsharded_param.grad is not None:
                raise shared_under_checkpointing(name)


def _set_gradient_aside(held: Any) -> None:
    """Where FSDP takes it from, in the master's type: zeros for a parameter that was not used."""
    if not hasattr(held, "_unsharded_param"):
        return
    parameter, dtype = held.unsharded_param, held.sharded_param.dtype
    gradient, parameter.grad = parameter.grad, None
    if gradient is None and held.unsharded_accumulated_grad is None:
        held.unsharded_accumulated_grad = torch.zeros_like(parameter, dtype=dtype)
    elif held.unsharded_accumulated_grad is None:
        held.unsharded_accumulated_grad = gradient.to(dtype)
    elif gradient is not None:
        held.unsharded_accumulated_grad += gradient


def _without_views(_module: nn.Module, _inputs: Any, outputs: Any) -> Any:
    """Changing a view in place drops the hook by which FSDP gathers the weights for backward."""
    if any(t.requires_grad and t._is_view() for t in tensors_in(outputs)):
        return map_tensors(lambda t: t.clone() if t.requires_grad and t._is_view() else t, outputs)
    return outputs


def _self_contained_layers(run: Callable[[nn.Module], object], model: nn.Module) -> list[str]:
    """A layer is gathered only while it runs, so one whose weights others use stays at the root."""
    layers = list(dict.fromkeys(filter(has_parameters, layers_of(model))))
    running: list[nn.Module] = [model]
    users: dict[int, set[nn.Module]] = {id(parameter): set() for parameter in model.parameters()}

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if getattr(func, "__name__", "") != "__get__":  # Asking for a dtype needs no weights.
                for tensor in tensors_in([args, kwargs]):
                    users.get(id(tensor), set()).add(running[-1])
            return func(*args, **(kwargs or {}))

    def leave(*_: Any) -> None:
        running.pop()

    for layer in layers:
        layer.register_forward_pre_hook(lambda module, _: running.append(module))
        layer.register_forward_hook(leave)
    with Watch():
        run(model)
    for layer in layers:
        for parameter in layer.parameters():
            users[id(parameter)].add(layer)
    own = {layer for layer in layers if all(users[id(p)] == {layer} for p in layer.parameters())}
    return [name for name, module in model.named_modules() if module in own]


def _listed_blocks(model: nn.Module) -> list[str]:
    """Without a trial, only the entries of a ModuleList can be trusted to keep to themselves."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    blocks = {block for listed in lists for block in listed} & set(layers_of(model))
    return [name for name, m in model.named_modules() if m in blocks and has_parameters(m)]
