"""Looking into a plain model: its layers, its BatchNorms and its arithmetic."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.flop_counter import FlopCounterMode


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


def count_work(run: Callable[[], object]) -> dict[str, int]:
    """The multiply-adds of each module that `run` calls, by name. Their total is under ""."""
    with FlopCounterMode(display=False) as counter:
        run()
    counts = {name: sum(ops.values()) // 2 for name, ops in counter.get_flop_counts().items()}
    # The counter's names start with the model's class.
    named = {name.partition(".")[2]: work for name, work in counts.items()}
    return named | {"": counts.get("Global", 0)}


def has_sparse_gradients(model: nn.Module, recurse: bool = True) -> bool:
    modules = model.modules() if recurse else [model]
    return any(getattr(module, "sparse", None) is True for module in modules)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def modes_of(model: nn.Module) -> list[tuple[nn.Module, bool]]:
    return [(module, module.training) for module in model.modules()]


def restore_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Through `train`, from the top down, since some modules do more there than set their flag."""
    for module, training in modes:
        if module.training != training:
            module.train(training)


def switch_off_dropout(model: nn.Module, recurse: bool = True) -> None:
    for module in model.modules() if recurse else [model]:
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


class ModeKeeper:
    """The modes that a callback finds the model in, and those that it leaves behind."""

    def __init__(self, step: nn.Module, model: nn.Module) -> None:
        self._step, self._model = step, model
        self._modules = list(step.modules())  # Walking the tree is too slow for each step.

    @contextmanager
    def in_training_mode(self) -> Iterator[None]:
        """A layer's new mode lasts. A whole model that is left in eval mode goes back."""
        modes = [(module, module.training) for module in self._modules]
        yield
        if not self._model.training:
            restore_modes(modes)

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """Modes go back afterwards, as by a plain loop's model.train(), but a norm can be frozen.

        That is a norm whose mode is set directly, just once, to eval. This changes no flag now,
        so the calls are noted.
        """
        modes, switch = modes_of(self._step), nn.Module.train
        calls: list[tuple[nn.Module, bool]] = []

        def noting(module: nn.Module, mode: bool = True) -> nn.Module:
            known = len(calls)
            switch(module, mode)
            # In place of its children's, and of all before if the whole model is to train again.
            calls[0 if module is self._model and mode else known :] = [(module, mode)]
            return module

        self._step.eval()
        with replaced(nn.Module, "train", noting):
            yield
        restore_modes(modes)
        counts = Counter(module for module, _ in calls)
        for module, mode in calls:
            if isinstance(module, _NormBase) and counts[module] == 1 and not mode:
                module.eval()
