"""Noticing what a model or a callback does that its engine would silently get wrong."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...general_util import UserError
from ...general_util.tensors import is_dense
from .inputs import EngineInputs
from .modules import has_sparse_gradients
from .state_tree import tensors_inside

_DATA: Any = Tensor.data
# What a placeholder answers as its parameter would.
_PLACEHOLDER_FACTS = (
    *("device", "dtype", "grad", "is_", "requires_grad", "register_", "__hash__"),
    *("new", "type_as"),
)


class Watching(TorchFunctionMode):
    """Shows `notice` each function of torch's that is about to be called, with its arguments."""

    def __init__(self, notice: Callable[[Any, list[Any]], object]) -> None:
        super().__init__()
        self._notice = notice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._notice(func, [*args, *(kwargs or {}).values()])
        return func(*args, **(kwargs or {}))


class WatchingWrites(TorchFunctionMode):
    """Shows `notice` each parameter that is about to be changed, also through `data` or a view."""

    def __init__(self, notice: Callable[[Tensor], object]) -> None:
        super().__init__()
        self._notice, self._aliases = notice, WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = next(iter([*args, *kwargs.values()]), None)
        is_in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
        # Module.to assigns each parameter to itself.
        is_assigned = name == "__setitem__" or (func == _DATA.__set__ and args[1] is not first)
        written = (
            first if is_in_place or is_assigned or kwargs.get("inplace") else kwargs.get("out")
        )
        is_renormed = name in ("embedding", "embedding_bag") and kwargs.get("max_norm")
        for tensor in tensors_inside(args[1] if is_renormed else written):
            if (parameter := self._parameter_behind(tensor)) is not None:
                self._notice(parameter)
        result = func(*args, **kwargs)
        if name == "detach" or func == _DATA.__get__:
            self._aliases[result] = self._parameter_behind(first)
        return result

    def _parameter_behind(self, tensor: Any) -> Tensor | None:
        base = tensor if isinstance(tensor, nn.Parameter) or tensor._base is None else tensor._base
        return base if isinstance(base, nn.Parameter) else self._aliases.get(base)


def refusing_writes(model: nn.Module, message: str) -> WatchingWrites:
    """For sharded weights, of which code sees only a copy. The message has {} for the name."""

    def refuse(written: Tensor) -> None:
        for name, parameter in () if _engine_is_calling() else model.named_parameters():
            if parameter is written:
                raise UserError(message.format(name))

    return WatchingWrites(refuse)


def refusing_placeholders(model: nn.Module) -> Watching:
    """Outside its layer's call, ZeRO 3 leaves a parameter empty, and its norm would be zero."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}

    def check(func: Any, operands: Any) -> None:
        used = func.__self__ if func.__name__ in ("__get__", "__set__") else func
        tensors: Any = (
            () if used.__name__.startswith(_PLACEHOLDER_FACTS) else tensors_inside(operands)
        )
        for operand in tensors:
            name = names.get(id(operand))
            if name and not _engine_is_calling() and operand.numel() != operand.ds_numel:
                raise UserError(
                    f"your code uses the parameter {name}, of which ZeRO 3 has only a part here.\n"
                    "Use engine.zero_stage=2 or engine=fsdp. Or read run.weights() in a callback, "
                    "and set optimizer.weight_decay in place of an L2 penalty."
                )

    return Watching(check)


def _engine_is_calling() -> bool:
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    caller = next(name for name in modules if not name.startswith(("torch.", __name__)))
    return caller.startswith(("deepspeed.", "anyrank."))


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_dense(tensor) else 0


def check_model_fits(model: nn.Module, inputs: EngineInputs) -> None:
    engine, is_shared = inputs.settings.engine_name, inputs.world.mesh.data > 1
    if engine == "data_parallel" and not inputs.task.scores_outputs:
        raise UserError(
            "engine=data_parallel needs a task of (outputs, targets).\nUse engine=ddp instead."
        )
    is_bitwise, shards_weights = inputs.settings.trainer.bitwise, inputs.traits.shards_weights
    on_gloo = not is_shared or torch.distributed.get_backend() == "gloo"
    if has_sparse_gradients(*model.modules()) and (engine != "ddp" or is_bitwise or not on_gloo):
        where = "trainer.bitwise" if is_bitwise else f"engine={engine}"
        raise UserError(
            f"{where}{'' if on_gloo else ' on NCCL'} does not take sparse gradients.\n"
            "Build the model with sparse=False."
        )
    types = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if engine == "deepspeed" and torch.float64 in types:
        raise UserError("engine=deepspeed does not train in float64.\nUse engine=ddp or fsdp.")
    if is_bitwise and len(types) > 1:
        raise UserError("trainer.bitwise needs all trained parameters in one type.\nConvert them.")
    for name, module in model.named_modules() if is_shared or shards_weights else ():
        if getattr(module, "max_norm", None) is not None:
            raise UserError(
                f"{name} has max_norm, so its forward pass changes the rows that a rank looks up, "
                "and only on that rank.\nTrain on one rank with engine=ddp, or leave max_norm out."
            )
