"""Noticing that code writes into tensors, without a copy of each to compare it with."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from ....general_util.tensors import tensors_in
from .snapshot import is_dense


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


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
