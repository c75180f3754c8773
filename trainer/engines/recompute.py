"""Activation checkpointing. It changes neither parameter names nor results."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint

from .modules import has_parameters, is_chain, is_container


def recomputed(function: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a function of `module`'s layers, keeping only its inputs for the backward pass."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    if torch.compiler.is_compiling() and next(module.buffers(), None) is None:
        return checkpoint(function, *args, use_reentrant=False, **kwargs)
    return _recomputed_with_buffers(function, module, *args, **kwargs)


@torch.compiler.disable  # The compiler cannot trace the swapping of buffers.
def _recomputed_with_buffers(
    function: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    owners = [m for m in module.modules() if not isinstance(m, _NormBase)]
    before = [(m, name, b.clone()) for m in owners for name, b in m.named_buffers(recurse=False)]
    return checkpoint(
        partial(function, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _Replaying(module, before)),
        # ZeRO 3 has emptied the parameters by the time that their shapes would be compared.
        determinism_check="none",
    )


def recompute_activations(module: nn.Module) -> bool:
    """Recompute the model's chains, in about √n segments, and its listed blocks. True if any."""
    if is_chain(module):
        segments = _segments(list(_links(module)))
        module.forward = partial(_run_segments, segments)
        return True
    if is_container(module):
        for block in module.children():
            if is_container(block):
                recompute_activations(block)
            elif has_parameters(block):
                block.forward = partial(recomputed, block.forward, block)
        return True
    return any([recompute_activations(child) for child in module.children()])  # noqa: C419


def _links(chain: Any) -> Iterator[nn.Module]:
    for layer in chain:
        yield from _links(layer) if is_chain(layer) else [layer]


def _segments(layers: list[nn.Module]) -> list[nn.Sequential]:
    length = math.isqrt(len(layers))
    segments = [nn.Sequential()]
    for layer in layers:
        # Starting at a layer with parameters keeps an in-place activation off the saved input.
        if len(segments[-1]) >= length and has_parameters(layer):
            segments.append(nn.Sequential())
        segments[-1].append(layer)
    return segments


def _run_segments(segments: list[nn.Sequential], value: Any) -> Any:
    for segment in segments:
        value = recomputed(segment, segment, value)
    return value


class _Replaying(ExitStack):
    """A further pass starts from the buffers that the first one saw, and leaves no trace.

    A gradient penalty enters it once for each derivative.
    """

    def __init__(self, module: nn.Module, buffers: list[tuple[nn.Module, str, Tensor]]) -> None:
        super().__init__()
        self._module, self._buffers = module, buffers

    def __enter__(self) -> Any:
        changes: list[Any] = [(owner, name, kept.clone()) for owner, name, kept in self._buffers]
        for norm in self._module.modules():
            if isinstance(norm, _NormBase) and norm.track_running_stats:
                changes += [(norm, "momentum", 0.0), (norm, "num_batches_tracked", None)]
        for owner, name, value in changes:
            self.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
