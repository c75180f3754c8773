"""How a step is run. Each engine's library is imported only when that engine is used."""

from .base import Engine, Ingredients


def create_engine(ingredients: Ingredients) -> Engine:
    settings = ingredients.settings
    match settings.engine_name:
        case "deepspeed":
            from .zero import ZeroEngine

            return ZeroEngine(ingredients)
        case "fsdp":
            from .fsdp import FullyShardedEngine

            return FullyShardedEngine(ingredients)
        case "pipeline":
            from .pipeline import PipelineEngine

            return PipelineEngine(ingredients)
        case "data_parallel":
            from .replicated import DataParallelEngine

            return DataParallelEngine(ingredients)
        case _ if settings.trainer.bitwise:
            from .bitwise import BitwiseEngine

            return BitwiseEngine(ingredients)
        case _:
            from .replicated import ReplicatedEngine

            return ReplicatedEngine(ingredients)
