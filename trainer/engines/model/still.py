"""Running a model so that only its samples decide the result, to compare two ways of running it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_UNIFORM = (torch.rand, torch.rand_like, torch.randn, torch.randn_like)
_PRODUCTS = (F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.matmul, Tensor.matmul)
_MAX_HELD_DRAWS = 10_000  # A loop that draws until it likes the value has to end.
_TORCHS_BATCH_NORM = F.batch_norm


class HeldStill(TorchFunctionMode):
    """Dropout passes everything, and torch's other draws give one value for all elements.

    Draws that order or choose among the `size` samples are left alone.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self._draws = size, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is F.scaled_dot_product_attention:
            is_causal = args[5] if len(args) > 5 else kwargs.get("is_causal", False)
            return func(*args[:4], **kwargs | {"dropout_p": 0.0, "is_causal": is_causal})
        result = func(*args, **kwargs)
        if self._draws < _MAX_HELD_DRAWS and (value := self._held(func, args, kwargs)) is not None:
            self._draws += 1
            result.data[...] = value
        return result

    def _held(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        def argument(place: int, name: str, default: Any = None) -> Any:
            return args[place] if len(args) > place else kwargs.get(name, default)

        if func in _UNIFORM:
            return 0.5
        if func is Tensor.normal_:
            return argument(1, "mean", 0.0) + argument(2, "std", 1.0) / 2
        if func is Tensor.uniform_:
            return (argument(1, "from", 0.0) + argument(2, "to", 1.0)) / 2
        if func is Tensor.bernoulli_:
            return argument(1, "p", 0.5) >= 0.5
        if func is torch.bernoulli and len(args) == 1 and "p" not in kwargs:
            return args[0] >= 0.5
        if func is torch.randint:
            bounds = [
                n for n in (*args[:2], kwargs.get("low"), kwargs.get("high")) if type(n) is int
            ]
            if bounds and abs(max(bounds) - self._size) > 1:
                return (sum(bounds) - 1) // 2
        return None


class Jittered(TorchFunctionMode):
    """Adds a few roundings' worth of noise to each layer, to show what rounding could explain."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _PRODUCTS or type(result) is not Tensor or not result.is_floating_point():
            return result
        noise = torch.empty(result.shape[:2]).uniform_(-4, 4, generator=self._generator)
        noise = noise.view(*noise.shape, *[1] * (result.dim() - noise.dim())).to(result)
        return result.addcmul(result, noise, value=torch.finfo(result.dtype).eps)


def batch_norm_of_single_samples(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """For F.batch_norm, which the engines make right by themselves."""
    if running_mean is None or running_var is None:
        running_mean = (input if weight is None else weight).new_zeros(input.shape[1])
        running_var = running_mean + 1
    return _TORCHS_BATCH_NORM(input, running_mean, running_var, weight, bias, False, 0.0, eps)
