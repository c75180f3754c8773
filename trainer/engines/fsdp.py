"""FSDP2: each rank holds a slice of every parameter, gradient and optimizer state."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from ...general_util import UserError, compat
from ...general_util.tensors import map_tensors, tensors_in
from ...general_util.trial import TrialFailed, try_on_copy
from .base import Engine, call_first
from .collectives import GradientUse, shared_under_checkpointing
from .guards import Watching
from .inputs import EngineInputs
from .modules import has_parameters, layers_of, weights_for_half
from .state import EngineState
from .task_step import AUTOCAST_TYPES, TaskStep

# This file uses FSDP's internals, whose changes could go unnoticed and give wrong gradients.
_FIRST_UNTESTED_TORCH = "2.15"


class InnerGradients:
    """Lets a task differentiate within its step, as a gradient penalty does.

    FSDP would take that for the backward pass, and free weights that the second derivative needs.
    Here a layer that it passes through stays gathered, and is reduced after the real backward pass.
    """

    def __init__(self, root: Any, units: dict[str, Any], announce: Callable[[str], None]) -> None:
        """After the groups' other methods have been wrapped. `units` may hold the root."""
        self._root, self._announce, self._is_in_forward = root, announce, False
        self._gathered: list[Any] = []
        for name, unit in units.items():
            state = unit._get_fsdp_state()
            if unit is not root and (group := state._fsdp_param_group):
                state._pre_backward = partial(self._before, name, group, state._pre_backward)
                group.post_backward = partial(self._after, group, group.post_backward)
                group.reshard = partial(self._reshard, group, group.reshard)
        state = root._get_fsdp_state()
        call_first(self._gathered.clear, state, "_root_post_backward_final_callback")
        root.register_forward_pre_hook(self._begin_forward)
        root.register_forward_hook(self._end_forward, always_call=True)

    def _begin_forward(self, _root: nn.Module, _inputs: Any) -> None:
        self._free()
        self._is_in_forward = True

    def _end_forward(self, *_: Any) -> None:
        self._is_in_forward = False

    def _before(self, name: str, group: Any, method: Callable[..., Any], gradient: Tensor) -> Any:
        if not self._is_in_forward:
            return method(gradient)
        if group not in self._gathered:
            self._announce(f"for a derivative of {name}")
            self._gathered.append(group)
            group.unshard()
            group.wait_for_unshard()
        return gradient

    def _after(self, group: Any, method: Callable[[], None], *_: Any) -> None:
        if not self._is_in_forward and group not in self._gathered:
            method()

    def _reshard(self, group: Any, method: Callable[[], None]) -> None:
        if group not in self._gathered:
            method()

    def _free(self) -> None:
        while self._gathered:
            self._gathered.pop().reshard()

    def release_parameters(self) -> None:
        """After passes that no backward pass has followed."""
        self._free()
        self._root.reshard()


class GatheredTypes:
    """Chooses the types that FSDP gathers weights in. Gradients are always reduced in fp32.

    torch's MixedPrecisionPolicy fixes one type for all parameters and passes. Here evaluation,
    checks and callbacks get the fp32 masters, and so do norms.
    """

    def __init__(self, step: TaskStep, inputs: EngineInputs, device: torch.device) -> None:
        """Before the model is sharded."""
        self.of_pass: torch.dtype | None = None
        """Autocast's type in the present pass through the task, or None."""
        self._device, with_task = device.type, step.with_task()
        self._stored: dict[tuple[nn.Module, str], torch.dtype] = {}
        for name, dtype in inputs.stored_types.items():
            path, _, key = name.rpartition(".")
            self._stored[with_task.get_submodule(path) if path else step.model, key] = dtype
        is_needed = {inputs.precision, inputs.settings.trainer.eval_precision} & {*AUTOCAST_TYPES}
        self._halved = set(weights_for_half(step) if is_needed else ()) - self._stored.keys()
        self._set_aside: dict[tuple[Any, torch.dtype | None], tuple[list[Tensor], Tensor]] = {}
        step.register_forward_pre_hook(self._begin_pass)
        for module in {module for module, _ in self._halved}:
            self._keep_layers_types(module)

    def _begin_pass(self, *_: Any) -> None:
        is_on = torch.is_autocast_enabled(self._device)
        self.of_pass = torch.get_autocast_dtype(self._device) if is_on else None

    def choose(self, group: Any, unit: nn.Module, *_: Any) -> None:
        """Before one of FSDP's groups of parameters is gathered for its unit's forward pass."""
        if isinstance(unit, TaskStep):  # FSDP's hook comes first, if the root has parameters.
            self._begin_pass()
        places = [(p._module_info.module, p._module_info.param_name) for p in group.fsdp_params]
        types = [self._stored.get(p, self.of_pass if p in self._halved else None) for p in places]
        # FSDP converts all of a group's parameters to one type, and a stored type comes first.
        only = next((self._stored[p] for p in places if p in self._stored), self.of_pass)
        wanted = [dtype if dtype == only else None for dtype in types]
        if wanted != [held.param_dtype for held in group.fsdp_params]:
            group.reshard()
            for held, dtype in zip(group.fsdp_params, wanted, strict=True):
                self._change_type(held, dtype)

    def _change_type(self, held: Any, dtype: torch.dtype | None) -> None:
        """FSDP reuses the tensors that it gathers into, so each type keeps its own."""
        if _was_gathered(held):
            self._set_aside[held, held.param_dtype] = held.all_gather_outputs, held._unsharded_param
            held.all_gather_outputs = []
            del held._unsharded_param
        held.param_dtype = dtype
        if (held, dtype) in self._set_aside:
            held.all_gather_outputs, held._unsharded_param = self._set_aside[held, dtype]

    def _keep_layers_types(self, module: nn.Module) -> None:
        """The layer takes and gives the types that it would with fp32 weights."""
        names = [name for name in module._parameters if (module, name) in self._halved]

        def widen_weights(*_: Any) -> None:
            if self.of_pass and not torch.is_autocast_enabled(self._device):
                for name in names:
                    vars(module)[name] = getattr(module, name).float()

        def restore_weights(*_: Any) -> None:
            for name in names:
                vars(module).pop(name, None)

        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _inputs, rows: rows.float())
        else:
            module.register_forward_pre_hook(widen_weights)
            module.register_forward_hook(restore_weights, always_call=True)


class _FsdpState(EngineState):
    def _whole(self, parameter: Tensor, local: Any) -> Tensor:
        return local.detach().full_tensor() if hasattr(local, "full_tensor") else local

    def _shard(self, parameter: Tensor, whole: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor) or whole.shape != parameter.shape:
            return whole.to(self.world.device, copy=True)
        # Only this rank's rows are read from the mapped file, and only they go to its GPU.
        sharded: Any = torch.empty_like(parameter, dtype=whole.dtype, requires_grad=False)
        for rows in whole.chunk(self.world.size)[self.world.rank :][:1]:
            sharded.to_local().copy_(rows)
        return sharded


class FsdpEngine(Engine):
    def _place(self, inputs: EngineInputs) -> None:
        if torch.__version__ >= f"{_FIRST_UNTESTED_TORCH}.dev0":
            raise UserError(
                f"engine=fsdp relies on FSDP's internals, and has not been tested with those of "
                f"torch {torch.__version__}.\nInstall 'torch<{_FIRST_UNTESTED_TORCH}' or a newer "
                "anyrank, or use engine=deepspeed engine.zero_stage=3."
            )
        self._split_and_recompute(inputs)
        compat.fix_gloo_averages()
        mesh = init_device_mesh(self.device.type, (self.world.size,))
        self._hooks: dict[str, Any] = {}
        """Those on each parameter's gradient, which FSDP drops when it replaces the parameter."""
        for name, parameter in self._step.with_task().named_parameters():
            if parameter.dim() == 0:
                raise UserError(f"FSDP cannot shard the scalar {name}.\nGive it the shape [1].")
            if parameter._post_accumulate_grad_hooks:
                raise UserError(
                    f"{name} has a hook on its accumulated gradient, of which FSDP leaves a rank "
                    "only a part.\nUse register_hook in its place, or engine=ddp."
                )
            self._hooks[name] = parameter._backward_hooks or {}
        trial = partial(_self_contained_layers, inputs.trial)
        try:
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

    def running_callbacks(self, in_eval_mode: bool) -> AbstractContextManager[None]:  # type: ignore[override]
        self._types.of_pass = None
        return super().running_callbacks(in_eval_mode)

    def _wrap(self, trained: dict[str, nn.Parameter]) -> EngineState:
        # FSDP reduces the gradients that a rank happens to have, so each must have them all.
        self.gradient_use, names = GradientUse({}, self.world), {p: n for n, p in trained.items()}
        self._sharded: dict[str, Any] = {}
        for name, unit in self._units.items():
            if group := cast(Any, unit)._get_fsdp_state()._fsdp_param_group:
                call_first(partial(self._types.choose, group), group, "pre_forward")
                for method in ("pre_forward", "pre_backward"):
                    call_first(partial(self._announce, name), group, method)
                held = {n: p for p in group.fsdp_params if (n := names.get(p.sharded_param))}
                self._sharded |= held
                call_first(
                    partial(self._before_reducing, name, group, held), group, "post_backward"
                )
        inner = InnerGradients(self._step, self._units, self._announce)
        self.inference.release_parameters = inner.release_parameters
        self.inference.masters = self._masters
        return _FsdpState(self._step, self.updates, self.world)

    def _masters(self) -> dict[Tensor, Tensor]:
        gathered = filter(_was_gathered, self._sharded.values())
        return {held._unsharded_param: held.sharded_param for held in gathered}

    def _before_reducing(self, unit: str, group: Any, trained: dict[str, Any], *_: Any) -> None:
        gathered = {name: held for name, held in trained.items() if _was_gathered(held)}
        for name in gathered.keys() - self.update.named.keys():
            gathered.pop(name).unsharded_param.grad = None  # The task may have set its flag.
        is_used = any(held.unsharded_param.grad is not None for held in gathered.values())
        if is_used or group._training_state.name == "PRE_BACKWARD":
            for name, held in gathered.items():
                parameter, master = held.unsharded_param, held.sharded_param
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradient = gradient.to(master.dtype)
                if parameter.grad is not None:
                    cast(GradientUse, self.gradient_use).note(name)
                    # A callback's hooks are on the master, which autograd never reaches.
                    for hook in (self._hooks[name] | (master._backward_hooks or {})).values():
                        changed = hook(gradient)
                        gradient = gradient if changed is None else changed
                # Where FSDP takes it from.
                held.unsharded_accumulated_grad, parameter.grad = gradient, None
            self._announce(f"for the gradients of {unit}")

    def _announce(self, name: str, *_: Any) -> None:
        if self._order_check:
            self._order_check.announce(name)

    def _backward(self, terms: Tensor, weight: float) -> None:
        super()._backward(terms, weight)
        for name, held in self._sharded.items():
            if _was_gathered(held) and held.unsharded_param.grad is not None:
                raise shared_under_checkpointing(name)


def _was_gathered(held: Any) -> bool:
    return hasattr(held, "_unsharded_param")


def _without_views(_module: nn.Module, _inputs: Any, outputs: Any) -> Any:
    """Changing a view in place drops the hook by which FSDP gathers the weights for backward."""
    if any(t.requires_grad and t._is_view() for t in tensors_in(outputs)):
        return map_tensors(lambda t: t.clone() if t.requires_grad and t._is_view() else t, outputs)
    return outputs


class _ZeroDerivatives(TorchFunctionMode):
    """For a trial of a step that differentiates, since autograd may not run in a forked process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            return tuple(map(torch.zeros_like, tensors_in(args[1])))
        return func(*args, **(kwargs or {}))


def _self_contained_layers(run: Callable[..., object], model: nn.Module) -> list[str]:
    """A layer is gathered only while it runs, so one whose weights others use stays at the root."""
    layers = list(dict.fromkeys(filter(has_parameters, layers_of(model))))
    running, uses = [model], set[tuple[int, nn.Module]]()

    def note_uses(func: Any, operands: Any) -> None:
        if getattr(func, "__name__", "") != "__get__":  # Asking for a dtype needs no weights.
            uses.update((id(tensor), running[-1]) for tensor in tensors_in(operands))

    def leave(*_: Any) -> None:
        running.pop()

    for layer in layers:
        layer.register_forward_pre_hook(lambda module, _: running.append(module))
        layer.register_forward_hook(leave)
        uses.update((id(parameter), layer) for parameter in layer.parameters())
    with Watching(note_uses), _ZeroDerivatives():
        run(model)
        run(model, training=True)
    users = Counter(tensor for tensor, _ in uses)
    alone = {layer for layer in layers if all(users[id(p)] == 1 for p in layer.parameters())}
    return [name for name, module in model.named_modules() if module in alone]


def _listed_blocks(model: nn.Module) -> list[str]:
    """Without a trial, only the entries of a ModuleList can be trusted to keep to themselves."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    blocks = {block for listed in lists for block in listed} & set(layers_of(model))
    return [name for name, m in model.named_modules() if m in blocks and has_parameters(m)]
