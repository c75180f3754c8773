"""Looking into a plain model: its layers, its BatchNorms and its arithmetic."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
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


def count_work(run: Callable[[], object]) -> dict[str, int]:
    """The multiply-adds of each module that `run` calls, by name. Their total is under ""."""
    with FlopCounterMode(display=False) as counter:
        run()
    counts = {name: sum(ops.values()) // 2 for name, ops in counter.get_flop_counts().items()}
    # The counter's names start with the model's class.
    named = {name.partition(".")[2]: work for name, work in counts.items()}
    return named | {"": counts.get("Global", 0)}


def has_sparse_gradients(model: nn.Module) -> bool:
    return any(getattr(module, "sparse", None) is True for module in model.modules())


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Undo what forward passes do to buffers and extra state."""
    modules = list(model.modules())
    buffers = [
        (m, name, b, b.clone()) for m in modules for name, b in m.named_buffers(recurse=False)
    ]
    stateful = [m for m in modules if type(m).get_extra_state is not nn.Module.get_extra_state]
    states = [copy.deepcopy(module.get_extra_state()) for module in stateful]
    yield
    for module, name, buffer, value in buffers:
        setattr(module, name, buffer.copy_(value))
    for module, state in zip(stateful, states, strict=True):
        module.set_extra_state(state)


def checksums(model: nn.Module) -> dict[str, float]:
    return {name: p.detach().abs().sum().item() for name, p in model.named_parameters()}


def switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0
