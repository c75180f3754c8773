"""The modes that a callback finds the model in, and those that it leaves behind."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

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
    """Modes go back afterwards, as by a plain loop's model.train(), but a norm can be frozen.

    That is a norm whose own mode is set just once, to eval. It changes no flag now, so the calls
    are noted.
    """
    modes, switch = modes_of(step), nn.Module.train
    calls: list[tuple[nn.Module, bool]] = []

    def noting(module: nn.Module, mode: bool = True) -> nn.Module:
        known = len(calls)
        switch(module, mode)
        # In place of its children's, and of all before if the whole model is to train again.
        calls[0 if module is model and mode else known :] = [(module, mode)]
        return module

    step.eval()
    with replaced(nn.Module, "train", noting):
        yield
    restore_modes(modes)
    counts = Counter(module for module, _ in calls)
    for module, mode in calls:
        if isinstance(module, _NormBase) and counts[module] == 1 and not mode:
            module.eval()
