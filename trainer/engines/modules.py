"""A plain model's layers: their kinds, their modes, and recomputing their activations."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.checkpoint import checkpoint

from ...general_util import patched
from ...general_util.compat import not_compiled


def is_chain(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def is_container(module: nn.Module) -> bool:
    return is_chain(module) or isinstance(module, nn.ModuleList | nn.ModuleDict)


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The module's children, with containers and the holders of lists of blocks opened."""
    for child in module.children():
        holds_blocks = any(isinstance(inner, nn.ModuleList) for inner in child.modules())
        is_opened = is_container(child) or (holds_blocks and not is_container(module))
        yield from layers_of(child) if is_opened else [child]


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_product(module: nn.Module) -> bool:
    """Whether its weights go into products, for which autocast rounds them in any case."""
    is_gpt2s = type(module).__name__ == "Conv1D"
    return is_gpt2s or isinstance(module, nn.Linear | _ConvNd | nn.MultiheadAttention)


def weights_for_half(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Those that sharded engines gather in half precision, by their layer and their name in it.

    They are the weights of products, embeddings, and stacks of matrices such as experts'. Norms,
    the parts of a weight that is computed, and the user's other parameters stay exact.
    """
    found, exact = [], set()
    for module in model.modules():
        is_table = type(module).forward is nn.Embedding.forward
        is_computed = isinstance(module, ParametrizationList)
        for name, parameter in module.named_parameters(recurse=False):
            if is_product(module) or is_table:
                suits = name.endswith(("weight", "bias"))
            else:
                is_stack = parameter.dim() == 3 and min(parameter.shape) > 1
                suits = is_stack and not is_computed
            if suits and parameter.dtype == torch.float32:
                found.append((module, name))
            else:
                exact.add(parameter)
    return [(module, name) for module, name in found if module._parameters[name] not in exact]


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def count_work(run: Callable[[], object]) -> dict[str, int]:
    """The multiply-adds of each module that `run` calls, by name. Their total is under ""."""
    from torch.utils.flop_counter import FlopCounterMode  # It imports triton, which is slow.

    with FlopCounterMode(display=False) as counter:
        run()
    counts = {name: sum(ops.values()) // 2 for name, ops in counter.get_flop_counts().items()}
    # The counter's names start with the model's class.
    named = {name.partition(".")[2]: work for name, work in counts.items()}
    return named | {"": counts.get("Global", 0)}


def has_sparse_gradients(*modules: nn.Module) -> bool:
    return any(getattr(module, "sparse", None) is True for module in modules)


def switch_off_dropout(*modules: nn.Module) -> None:
    for module in modules:
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0


def generate_together(model: nn.Module) -> None:
    """Make transformers' `generate` call a sharded model until all ranks have ended their texts."""
    module: Any
    for module in model.modules():
        generate = getattr(type(module), "generate", None)
        if inspect.isfunction(generate) and "synced_gpus" in inspect.signature(generate).parameters:
            module.generate = partial(module.generate, synced_gpus=True)


def restore_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Through `train`, from the top down, since some modules do more there than set their flag."""
    for module, training in modes:
        if module.training != training:
            module.train(training)


@contextmanager
def in_eval_mode(root: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in root.modules()]
    root.eval()
    yield
    restore_modes(modes)


@contextmanager
def in_eval_mode_for_callbacks(step: nn.Module, model: nn.Module) -> Iterator[None]:
    """Modes go back afterwards, as by a plain loop's model.train(), but a norm can be frozen.

    That is a norm whose mode is set directly, just once, to eval. This changes no flag now, so the
    calls are noted.
    """
    switch, calls = nn.Module.train, list[tuple[nn.Module, bool]]()

    def noting(module: nn.Module, mode: bool = True) -> nn.Module:
        known = len(calls)
        switch(module, mode)
        # In place of its children's, and of all before if the whole model is to train again.
        calls[0 if module is model and mode else known :] = [(module, mode)]
        return module

    with in_eval_mode(step), patched("torch.nn.Module.train", noting):
        yield
    counts = Counter(module for module, _ in calls)
    for module, mode in calls:
        if isinstance(module, _NormBase) and counts[module] == 1 and not mode:
            module.eval()


# Activation checkpointing. It changes neither parameter names nor results.


def recomputed(function: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a function of `module`'s layers, keeping only its inputs for the backward pass."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    if torch.compiler.is_compiling() and next(module.buffers(), None) is None:
        return checkpoint(function, *args, use_reentrant=False, **kwargs)
    return _recomputed_with_buffers(function, module, *args, **kwargs)


@not_compiled  # The compiler cannot trace the swapping of buffers.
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
        module.forward = partial(_run_segments, _segments(list(_links(module))))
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
