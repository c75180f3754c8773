"""The modes that a callback finds the model in, and those that it leaves behind."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from .modules import modes_of, replaced, restore_modes


@contextmanager
def lent_in_training_mode(step: nn.Module, model: nn.Module) -> Iterator[None]:
    """A layer's new mode lasts. A whole model that is left in eval mode goes back."""
    modes = modes_of(step)
    yield
    if not model.training:
        restore_modes(modes)


@contextmanager
def lent_in_eval_mode(step: nn.Module, model: nn.Module) -> Iterator[None]:
    """A layer's new mode lasts here too, so the calls are noted: `eval` changes no flag now."""
    modes, switch = modes_of(step), nn.Module.train
    calls: list[tuple[nn.Module, bool]] = []

    def noting(module: nn.Module, mode: bool = True) -> nn.Module:
        known = len(calls)
        switch(module, mode)
        calls[known:] = [(module, mode)]  # In place of its children's.
        return module

    step.eval()
    with replaced(nn.Module, "train", noting):
        yield
    restore_modes(modes)
    own = set(step.modules()) - {model}
    for module, mode in calls:
        if module in own:
            module.train(mode)
