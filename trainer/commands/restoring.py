"""A stored run's model and task as they were trained, for `evaluate` and `predict`."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from torch import nn

from ...data.batch import MicroBatch
from ...data.feeds import example_of
from ...data.splits import Splits
from ...general_util.distributed.world import World
from ..config.schema import Settings
from ..loop.build_model import size_lazy_layers, with_models_precision
from ..loop.build_task import build_task
from ..loop.stored_model import load_model_state, load_task_state, stored_info, untrained_model
from ..runs.stored_run import StoredRun
from ..runs.stored_weights import load_weights, open_weights_for_all
from ..tasks.task import TaskRunner
from ..tasks.task_parts import TaskParts


class Restored(NamedTuple):
    model: nn.Module
    task: TaskRunner
    task_parts: TaskParts
    splits: Splits
    example: Callable[[], MicroBatch]


def restore(
    run: StoredRun, which: str, settings: Settings, splits: Splits, world: World
) -> Restored:
    """Collective. It builds in training's order, so that a random teacher comes out the same."""
    info, model = stored_info(run), untrained_model(run)
    splits = with_models_precision(splits, model)
    samples = next(iter(splits.values()))
    task = build_task(settings, info, model, samples)
    example = cache(partial(example_of, samples, info))
    size_lazy_layers(model, task, example)
    weights = open_weights_for_all(world, run, which)
    state = world.broadcast(weights.state() if world.rank == 0 else {})
    load_weights(model, weights.entries_from_rank_0(model, world), run.path)
    parts = TaskParts(task, freezes_undeclared=True)
    load_model_state(model, state, world.device)
    load_task_state(task, parts, state, world.device)
    return Restored(model, task, parts, splits, example)
