"""transformers' `generate`, where every call of a layer gathers weights from all ranks."""

import inspect
from functools import partial
from typing import Any

from torch import nn


def generate_together(model: nn.Module) -> None:
    """A rank that has ended its texts then goes on calling the model until all ranks have."""
    module: Any
    for module in model.modules():
        generate = getattr(type(module), "generate", None)
        if inspect.isfunction(generate) and "synced_gpus" in inspect.signature(generate).parameters:
            module.generate = partial(module.generate, synced_gpus=True)
