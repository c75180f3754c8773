"""Noticing that code writes into tensors, without a copy of each to compare it with."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ....general_util.errors import UserError
from ....general_util.tensors import checksum, is_dense, tensors_in

# What a placeholder answers as its parameter would.
_SAME_FOR_PLACEHOLDERS = (
    "device",
    "dtype",
    "grad",
    "is_",
    "requires_grad",
    "register_",
    "__hash__",
)


@contextmanager
def before_writes(
    tensors: Iterable[tuple[str, Tensor]], notice: Callable[[str, Tensor], None]
) -> Iterator[None]:
    """Calls `notice` once for each that is changed, while it still has its former values."""
    watched = [(name, own, own.data) for name, own in tensors if is_dense(own) and own.numel()]
    if not watched:
        yield
        return
    unwritten: dict[int, list[tuple[str, Tensor]]] = {}
    for name, tensor, _ in watched:
        unwritten.setdefault(_address(tensor), []).append((name, tensor))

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
                    for written in filter(is_dense, tensors_in(value)):
                        for named in unwritten.pop(_address(written), ()):
                            notice(*named)
            return func(*args, **kwargs)

    try:
        with Watch():
            yield
    finally:
        for name, tensor, former in watched:  # Assigning to `data` is no operation.
            if _address(former) in unwritten and _address(tensor) != _address(former):
                assigned, tensor.data = tensor.data, former
                notice(name, tensor)
                tensor.data = assigned


class CallbacksUnderZero3(TorchFunctionMode):
    """Between steps a parameter is an empty placeholder, or a copy that will be gathered anew."""

    def __init__(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in parameters}
        self._copies: dict[str, tuple[Tensor, int, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [*args, *(kwargs or {}).values()]
        operands += [item for value in operands if type(value) in (list, tuple) for item in value]
        is_property = func.__name__ in ("__get__", "__set__")
        for operand in operands:
            name, used = self._names.get(id(operand)), func.__self__ if is_property else func
            if not name or used.__name__.startswith(_SAME_FOR_PLACEHOLDERS) or _engine_is_calling():
                continue
            if operand.numel() != operand.ds_numel:
                raise _refusal(f"uses the parameter {name}, of which ZeRO 3 has only a part here")
            if name not in self._copies:
                self._copies[name] = operand, operand._version, checksum(operand)
        return func(*args, **(kwargs or {}))

    def refuse_changes(self) -> None:
        for name, (parameter, version, before) in self._copies.items():
            if parameter._version != version or (
                parameter.numel() and checksum(parameter) != before
            ):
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


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
