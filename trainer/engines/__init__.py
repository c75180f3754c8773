"""How a step is run. Each engine's library is imported only when that engine is used."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .base import Engine
    from .inputs import EngineInputs


def create_engine(inputs: "EngineInputs") -> "Engine":
    settings = inputs.settings
    match settings.engine_name:
        case "deepspeed":
            from .zero import ZeroEngine

            return ZeroEngine(inputs)
        case "fsdp":
            from .fsdp import FsdpEngine

            return FsdpEngine(inputs)
        case "pipeline":
            from .pipeline import PipelineEngine

            return PipelineEngine(inputs)
        case "data_parallel":
            from .ddp import DataParallelEngine

            return DataParallelEngine(inputs)
        case _ if settings.trainer.bitwise:
            from .ddp import BitwiseEngine

            return BitwiseEngine(inputs)
        case _:
            from .ddp import DdpEngine

            return DdpEngine(inputs)
