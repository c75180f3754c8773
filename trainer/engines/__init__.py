"""How a step is run, and what other code may know of an engine without importing torch."""

from typing import NamedTuple

from ..config import Settings


class EngineTraits(NamedTuple):
    shards_weights: bool
    """Each rank holds a slice of the weights, and a layer gathers them when it runs."""
    uses_dtensors: bool
    """The optimizer gets each parameter as a DTensor, which keeps its shape."""
    flattens_parameters: bool
    """The optimizer gets flat pieces of the parameters."""
    drives_all_gpus: bool
    """One process deals the rows of each micro-batch out to all GPUs."""
    uses_deepspeed: bool


def traits_of(settings: Settings) -> EngineTraits:
    name = settings.engine_name
    zero_stage = settings.engine.zero_stage if name == "deepspeed" else 0
    return EngineTraits(
        shards_weights=name == "fsdp" or zero_stage == 3,
        uses_dtensors=name == "fsdp",
        flattens_parameters=zero_stage > 0,
        drives_all_gpus=name == "data_parallel",
        uses_deepspeed=name == "deepspeed",
    )
