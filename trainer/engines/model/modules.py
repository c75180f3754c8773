"""Looking into a plain model: its layers, its BatchNorms and its arithmetic."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils.flop_counter import FlopCounterMode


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
    """BatchNorm cannot take statistics of one value per channel; there, use its running ones."""

    def before(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as stack:
        for module in batch_norms(model):
            if module.training:
                stack.callback(module.train)
                stack.enter_context(module.register_forward_pre_hook(before))
        yield


def probe(model: nn.Module, inputs: Any) -> tuple[Any, dict[str, int]]:
    """The outputs in evaluation mode, and the multiply-adds of each module. The model's is ""."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        outputs = model.eval()(inputs)
    model.train()
    # The counter's names start with the model's class.
    counts = counter.get_flop_counts()
    return outputs, {name.partition(".")[2]: sum(counts[name].values()) // 2 for name in counts}


def switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0
