"""How a step is run. Each engine's library is imported only when that engine is used."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .base import Engine
    from .inputs import EngineInputs

_ENGINES = {
    "ddp": "ddp:DdpEngine",
    "bitwise": "ddp:BitwiseEngine",
    "data_parallel": "ddp:DataParallelEngine",
    "deepspeed": "zero:ZeroEngine",
    "fsdp": "fsdp:FsdpEngine",
    "pipeline": "pipeline:PipelineEngine",
}


def create_engine(inputs: "EngineInputs") -> "Engine":
    name = "bitwise" if inputs.settings.trainer.bitwise else inputs.settings.engine_name
    return resolve_name(f"{__name__}.{_ENGINES[name]}")(inputs)
