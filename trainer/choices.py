"""Settling a run's `auto` settings: tuning.py's rules, applied to the model at hand."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..data.feed import to_channels_last
from ..data.samples import map_tensors
from ..general_util.world import World
from .config.schema import Node, Settings
from .engines.modules import probe
from .runtime import threads_for
from .tuning import Hardware, Workload, choose_layout, choose_precision, default_micro_batch_size


@dataclass(frozen=True)
class Choices:
    precision: str
    layout: str
    micro_batch_size: int
    threads: int

    @property
    def channels_last(self) -> bool:
        return self.layout == "channels_last"


def describe_workload(
    model: nn.Module, inputs: Any, multiply_adds: int, may_halve: bool, hardware: Hardware
) -> Workload:
    """`inputs` are a few samples on the CPU, which the model is known to take."""
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    # One that has x.view(len(x), -1) does not.
    takes_channels_last = convolves and _runs(model, map_tensors(to_channels_last, inputs))
    takes_half = True  # The CPU cannot tell what CUDA's autocast would do.
    if hardware.cpu_has_bf16 and may_halve:
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            takes_half = _runs(model, inputs)
    return Workload(multiply_adds, takes_channels_last, takes_half and may_halve)


def _runs(model: nn.Module, inputs: Any) -> bool:
    try:
        probe(model, inputs)
    except (RuntimeError, TypeError):
        return False
    return True


def make_choices(
    settings: Settings, world: World, hardware: Hardware, workload: Workload, earlier: Node
) -> Choices:
    """Rank 0 chooses for all. What `auto` chose in an earlier attempt is kept."""
    trainer = settings.trainer
    precision, layout = trainer.precision, trainer.layout
    if precision == "auto":
        precision = earlier.get("precision") or choose_precision(
            hardware, workload, trainer.batch_size
        )
    if layout == "auto":
        layout = earlier.get("layout") or choose_layout(hardware, workload, precision)
    size = trainer.micro_batch_size or default_micro_batch_size(settings, world.mesh.data)
    return world.broadcast(Choices(precision, layout, size, threads_for(trainer, world)))
