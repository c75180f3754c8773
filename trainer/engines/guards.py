"""Noticing what a model does that its engine would silently get wrong."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.tensors import checksum, is_dense, tensors_in
from ...general_util.trial import TrialFailed, try_on_copy
from .inputs import EngineInputs
from .modules import has_sparse_gradients

# What a placeholder answers as its parameter would.
_PLACEHOLDER_FACTS = ("device", "dtype", "grad", "is_", "requires_grad", "register_", "__hash__")


@contextmanager
def before_writes(
    tensors: Iterable[tuple[str, Tensor]], notice: Callable[[str, Tensor], object]
) -> Iterator[None]:
    """Calls `notice` once for each that is changed, while it still has its former values."""
    watched = [(name, t, t.data) for name, t in tensors if is_dense(t) and t.numel()]
    if not watched:
        yield
        return
    unwritten: dict[int, list[tuple[str, Tensor]]] = {}
    for name, tensor, _ in watched:
        unwritten.setdefault(address_of(tensor), []).append((name, tensor))

    class Watch(TorchDispatchMode):
        supports_higher_order_operators = True  # Such as flex_attention. They have no schema.

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            arguments = func._schema.arguments if isinstance(func, OpOverload) else ()
            for place, argument in enumerate(arguments):
                if argument.alias_info and argument.alias_info.is_write:
                    value = args[place] if place < len(args) else kwargs.get(argument.name)
                    for written in tensors_in(value):
                        for named in unwritten.pop(address_of(written), ()):
                            notice(*named)
            return func(*args, **kwargs)

    try:
        with Watch():
            yield
    finally:
        for name, tensor, former in watched:  # Assigning to `data` is no operation.
            if address_of(former) in unwritten and address_of(tensor) != address_of(former):
                assigned, tensor.data = tensor.data, former
                notice(name, tensor)
                tensor.data = assigned


class Watching(TorchFunctionMode):
    """Shows `notice` each function of torch's that is about to be called, with its arguments."""

    def __init__(self, notice: Callable[[Any, list[Any]], object]) -> None:
        super().__init__()
        self._notice = notice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._notice(func, [*args, *(kwargs or {}).values()])
        return func(*args, **(kwargs or {}))


@contextmanager
def checking_callbacks_under_zero_3(model: nn.Module) -> Iterator[None]:
    """Between steps a parameter is an empty placeholder, or a copy that will be gathered anew."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    copies: dict[str, tuple[Tensor, int, Tensor]] = {}

    def check(func: Any, operands: list[Any]) -> None:
        operands += [item for value in operands if type(value) in (list, tuple) for item in value]
        used = func.__self__ if func.__name__ in ("__get__", "__set__") else func
        for operand in operands:
            name = names.get(id(operand))
            if not name or used.__name__.startswith(_PLACEHOLDER_FACTS) or _engine_is_calling():
                continue
            if operand.numel() != operand.ds_numel:
                raise _refusal(f"uses the parameter {name}, of which ZeRO 3 has only a part here")
            if name not in copies:
                copies[name] = operand, operand._version, checksum(operand)

    with Watching(check):
        yield
    for name, (parameter, version, before) in copies.items():
        if parameter._version != version or (parameter.numel() and checksum(parameter) != before):
            raise _refusal(f"changed the parameter {name}, which ZeRO 3 would lose")


def _engine_is_calling() -> bool:
    frame = inspect.currentframe()
    while frame and (
        (module := frame.f_globals.get("__name__", "")).startswith("torch.") or module == __name__
    ):
        frame = frame.f_back
    return module.startswith(("deepspeed.", "anyrank."))


def _refusal(problem: str) -> UserError:
    return UserError(
        f"a callback {problem}.\nRead the weights from run.weights(). To change them, use "
        "engine.zero_stage=2 or engine=fsdp."
    )


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_dense(tensor) else 0


def check_model_fits(model: nn.Module, inputs: EngineInputs) -> None:
    engine, is_shared = inputs.settings.engine_name, inputs.world.mesh.data > 1
    if engine == "data_parallel" and not inputs.task.scores_outputs:
        raise UserError(
            "engine=data_parallel needs a task of (outputs, targets).\nUse engine=ddp instead."
        )
    is_bitwise, shards_weights = inputs.settings.trainer.bitwise, inputs.traits.shards_weights
    on_gloo = not is_shared or dist.get_backend() == "gloo"
    if has_sparse_gradients(*model.modules()) and (engine != "ddp" or is_bitwise or not on_gloo):
        backend = "" if on_gloo else " on NCCL"
        where = "trainer.bitwise" if is_bitwise else f"engine={engine}{backend}"
        raise UserError(
            f"{where} does not take sparse gradients.\nBuild the model with sparse=False."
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


def try_for_writes(inputs: EngineInputs) -> bool:
    """Refuse a model that changes its weights, since a sharded layer runs on a copy of them.

    Returns whether the trial ran. It cannot where the model needs a GPU.
    """
    run, world = inputs.trial, inputs.world

    def changed(copy: nn.Module) -> list[str]:
        written: list[str] = []
        with before_writes(copy.named_parameters(), lambda name, _: written.append(name)):
            run(copy, training=True)
        return written

    try:
        names = try_on_copy(inputs.model, changed, exact=False) if world.rank == 0 else []
    except TrialFailed:
        names = None
    if names := world.broadcast(names):
        raise _lost_write(names[0])
    return names is not None


@contextmanager
def refusing_writes(model: nn.Module, world: World) -> Iterator[None]:
    """The same for a pass of the live model, whose layers must leave what they have gathered."""
    written: list[str] = []
    at_start: list[dict[str, Tensor]] = []

    def gathered(prefix: str, module: nn.Module) -> dict[str, Tensor]:
        named = module.named_parameters(prefix)
        # Of a copy, since FSDP cannot free memory that NumPy has seen.
        return {name: checksum(p.detach().clone()) for name, p in named if _is_gathered(p)}

    def before(prefix: str, module: nn.Module, *_: Any) -> None:
        at_start.append(gathered(prefix, module))

    def after(prefix: str, module: nn.Module, *_: Any) -> None:
        then, now = at_start.pop(), gathered(prefix, module)
        written.extend(name for name in then if name in now and then[name] != now[name])

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                # Inside the engine's hooks, which gather and free the weights.
                hooks.push(module.register_forward_pre_hook(partial(before, name)))
                hooks.push(module.register_forward_hook(partial(after, name), prepend=True))
        yield
    for name, *_ in filter(None, world.gather(written)):
        raise _lost_write(name.removeprefix("model."))


def _is_gathered(parameter: Any) -> bool:
    status = getattr(parameter, "ds_status", None)
    return is_dense(parameter) if status is None else status.name == "AVAILABLE"


def _lost_write(name: str) -> UserError:
    return UserError(
        f"the forward pass changes the parameter {name}, which ZeRO 3 and FSDP would lose.\n"
        "Use engine=ddp, or start from initialised weights with init_from."
    )
