"""Running a model's constructor without keeping its large weights.

The meta device would skip the constructor's random draws, and so change its buffers, its other
attributes and all that is drawn later. Here it runs on the CPU as ever, but each large parameter's
memory is given back once the constructor turns to another. If it reads one later, this fails.
"""

import gc
import mmap
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ...general_util.tensors import tensors_in

_MIN_VALUES = 2**16
_OVERWRITING = ("uniform_", "normal_", "fill_", "zero_", "copy_")
_EXPORTING = ("numpy", "tolist", "__array__", "__dlpack__", "__reduce_ex__")
_blanks = weakref.WeakValueDictionary[int, mmap.mmap]()
"""By address. Pages that were never written, or were given back, read as zeros and cost nothing."""


class NeedsWeights(Exception):
    """The message says why."""


def is_large(tensor: Any) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_cpu and tensor.numel() >= _MIN_VALUES and tensor.is_contiguous()


def is_blank(tensor: Tensor) -> bool:
    return _address(tensor) in _blanks


def _address(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


def _blank(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    pages = mmap.mmap(-1, shape.numel() * dtype.itemsize, mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(pages, dtype=dtype).view(shape)
    _blanks[_address(tensor)] = pages
    return tensor


def build_hollow(build: Callable[[], nn.Module]) -> nn.Module:
    """What `build` gives, but for the large parameters, which are blank."""
    forgetting = _Forgetting()
    adopting = register_module_parameter_registration_hook(forgetting.adopt)
    with adopting, forgetting, _WatchingExports(forgetting):
        model = build()
    if forgetting.was_read:  # The constructor has caught the error.
        forgetting.refuse()
    for parameter in filter(is_large, model.parameters()):
        parameter.data = _blank(parameter.shape, parameter.dtype)
    if any(pages() is not None for pages in forgetting.made):
        gc.collect()
    if any(pages() is not None for pages in forgetting.made):
        raise NeedsWeights("it keeps a view or a copy of a weight outside its parameters")
    return model


class _Forgetting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[weakref.ref[mmap.mmap]] = []
        self.was_read, self._thread = False, threading.get_ident()
        self._intact: set[int] = set()

    def adopt(self, _module: nn.Module, _name: str, parameter: Tensor) -> None:
        is_watched = threading.get_ident() == self._thread
        if is_watched and is_large(parameter) and not is_blank(parameter):
            parameter.data = self._new(parameter.shape, parameter.dtype).copy_(parameter.detach())

    def _new(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        blank = _blank(shape, dtype)
        self.made.append(weakref.ref(_blanks[_address(blank)]))
        self._intact.discard(_address(blank))
        return blank

    def is_forgotten(self, tensor: Tensor) -> bool:
        return is_blank(tensor) and _address(tensor) not in self._intact

    def refuse(self) -> None:
        self.was_read = True
        raise NeedsWeights("its constructor reads weights that it made earlier")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        used = [tensor for tensor in tensors_in([args, kwargs]) if is_blank(tensor)]
        if not used or func.is_view or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        first = args[0]
        if name in ("clone", "_to_copy") and is_large(first) and self.is_forgotten(first):
            copy = func(*args, **kwargs)  # As deepcopy and `to` make. It is as unknown.
            return self._new(copy.shape, copy.dtype) if is_large(copy) else self.refuse()
        # An operation in place leaves an unknown weight unknown, and tells nothing about it.
        read = tensors_in([args[1:] if name.endswith("_") else args, kwargs])
        if any(map(self.is_forgotten, read)):
            self.refuse()
        addresses = set(map(_address, used))
        self._give_back(self._intact - addresses)
        result = func(*args, **kwargs)
        overwrites = name in _OVERWRITING and is_blank(first) and first.is_contiguous()
        if overwrites and first.nbytes == first.untyped_storage().nbytes():
            self._intact.add(_address(first))
        self._give_back(addresses - self._intact)
        return result

    def _give_back(self, addresses: set[int]) -> None:
        self._intact -= addresses
        for address in addresses:
            if (pages := _blanks.get(address)) is not None:
                pages.madvise(mmap.MADV_DONTNEED)


class _WatchingExports(TorchFunctionMode):
    """These read a tensor's memory without any operator."""

    def __init__(self, forgetting: _Forgetting) -> None:
        super().__init__()
        self._forgetting = forgetting

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _EXPORTING and is_blank(args[0]):
            self._forgetting.refuse()
        return func(*args, **(kwargs or {}))
