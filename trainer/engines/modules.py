"""Looking into a plain model: its layers, its BatchNorms and its arithmetic."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd


def is_chain(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def is_container(module: nn.Module) -> bool:
    return is_chain(module) or isinstance(module, nn.ModuleList | nn.ModuleDict)


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The module's children, with containers opened."""
    for child in module.children():
        yield from layers_of(child) if is_container(child) else [child]


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def running_statistics(model: nn.Module) -> list[Tensor]:
    norms = [module for module in model.modules() if isinstance(module, _NormBase)]
    pairs = [(norm.running_mean, norm.running_var) for norm in norms]
    return [tensor for pair in pairs for tensor in pair if tensor is not None]


def other_buffers(model: nn.Module) -> list[Tensor]:
    """The buffers outside normalisation layers. These may steer training, as spectral norm's do."""
    others = [module for module in model.modules() if not isinstance(module, _NormBase)]
    return [buffer for module in others for buffer in module.buffers(recurse=False)]


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


@contextmanager
def tolerating_lone_samples(model: nn.Module) -> Iterator[None]:
    """BatchNorm cannot take statistics of one value a channel; there, use its running ones."""

    def before(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as stack:
        for module in batch_norms(model):
            if module.training:
                stack.callback(module.train)
                stack.enter_context(module.register_forward_pre_hook(before))
        yield


def probe(model: nn.Module, inputs: Any) -> tuple[Any, dict[str, int]]:
    """The outputs in evaluation mode, and the multiply-adds of each layer, by name."""
    work: dict[str, int] = {}

    def count(name: str, module: Any, _inputs: Any, output: Tensor) -> None:
        work[name] = work.get(name, 0) + output.numel() * module.weight[0].numel()

    with ExitStack() as stack, torch.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear | _ConvNd):
                stack.enter_context(module.register_forward_hook(partial(count, name)))
        stack.callback(model.train)
        return model.eval()(inputs), work


def switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0
