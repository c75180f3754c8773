"""Activation checkpointing. It changes neither parameter names nor results."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint

from .modules import has_parameters, is_chain, is_container


def recomputed(function: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a function of `module`'s layers, keeping only its inputs for the backward pass."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    return checkpoint(
        partial(function, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _statistics_frozen(module)),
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


@contextmanager
def _statistics_frozen(module: nn.Module) -> Iterator[None]:
    """The second pass over a batch must not count in BatchNorm's running statistics again."""
    norms = [m for m in module.modules() if isinstance(m, _NormBase) and m.track_running_stats]
    before = [(norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm in norms:
        norm.momentum, norm.num_batches_tracked = 0.0, None
    try:
        yield
    finally:
        for norm, (momentum, count) in zip(norms, before, strict=True):
            norm.momentum, norm.num_batches_tracked = momentum, count
