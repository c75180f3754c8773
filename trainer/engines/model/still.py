"""Running a model so that only its samples decide the result, to compare two ways of running it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ....general_util.tensors import map_tensors

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_UNIFORM, _NORMAL = (torch.rand, torch.rand_like), (torch.randn, torch.randn_like)
_PRODUCTS = (F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.matmul, Tensor.matmul)
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples spread evenly.
_MAX_HELD_DRAWS = 10_000  # A loop that draws until it likes the value has to end.


class HeldStill(TorchFunctionMode):
    """Dropout passes everything, and torch's other draws give one value for all elements.

    Draws that order or choose among the `size` samples are left alone. A uniform draw gives
    `level`, but one number for all samples, such as an offset, differs with the `seed`.
    """

    def __init__(self, size: int, level: float = 0.5, seed: int = 0) -> None:
        super().__init__()
        self._size, self._draws = size, 0
        self._level, self._shared_level = level, (0.5 + seed * _GOLDEN_RATIO) % 1
        self.has_used_level = False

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
        value = self._held(func, args, kwargs, result) if self._draws < _MAX_HELD_DRAWS else None
        if value is not None:
            self._draws += 1
            result.data[...] = value
        return result

    def _held(
        self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any
    ) -> Any:
        def argument(place: int, name: str, default: Any = None) -> Any:
            return args[place] if len(args) > place else kwargs.get(name, default)

        def level() -> float:
            if result.dim() == 0 or result.numel() == 1 < self._size:
                return self._shared_level
            self.has_used_level = True
            return self._level

        if func in _UNIFORM:
            return level()
        if func in _NORMAL:
            return 0.5
        if func is Tensor.normal_:
            return argument(1, "mean", 0.0) + argument(2, "std", 1.0) / 2
        if func is Tensor.uniform_:
            low, high = argument(1, "from", 0.0), argument(2, "to", 1.0)
            return low + (high - low) * level()
        if func is Tensor.bernoulli_:
            return argument(1, "p", 0.5) >= level()
        if func is torch.bernoulli and len(args) == 1 and "p" not in kwargs:
            return args[0] >= level()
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


@contextmanager
def moving_outputs(
    model: nn.Module, distance: Tensor, size: int, sizes: dict[torch.Size, int]
) -> Iterator[None]:
    """The model runs without a graph, and what follows can be differentiated by `distance`.

    That is zero, and the direction is each output's cosine, which no other sample affects.
    That fails for an output that is reduced over the samples, as a model's own loss is. It shows
    by having one shape for another `size` of batch, of which `sizes` keeps track.
    """

    def moved(output: Tensor) -> Tensor:
        if not output.is_floating_point():
            return output
        if sizes.setdefault(output.shape, size) != size:
            raise ValueError("an output has no axis of samples")
        return output.detach() + distance * output.detach().cos().nan_to_num()

    def after(_model: nn.Module, _inputs: Any, outputs: Any) -> Any:
        torch.set_grad_enabled(had_gradients.pop())
        is_plain = type(outputs) in (Tensor, tuple, list, dict)
        return map_tensors(moved, outputs) if is_plain else outputs

    def before(*_: Any) -> None:
        had_gradients.append(torch.is_grad_enabled())
        torch.set_grad_enabled(False)

    had_gradients: list[bool] = []
    with (
        torch.enable_grad(),
        model.register_forward_pre_hook(before),
        model.register_forward_hook(after),
    ):
        yield
