"""A stored run's plain model and its task, with their weights and state."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ...data.build_feeds import example_of
from ...data.images.pretrained import with_models_normalization
from ...data.load import load_data
from ...data.splits import DataInfo, Splits
from ...general_util import UserError
from ...general_util.distributed.world import World
from ...general_util.seeding import keeping_generators
from ..config import Settings, TrainerSettings, check_config
from ..config.schema import eval_micro_batch_size
from ..engines.state import MODEL_STATE, TASK_STATE, TaskState
from ..engines.state_tree import Holders, StateTree
from ..runs import StoredRun
from ..runs.weights import load_weights, open_weights, open_weights_for_all
from ..tasks.task import TaskRunner
from ..tasks.task_parts import PREFIX, TaskParts
from .build_model import Masters, build_model, size_lazy_layers, with_models_precision
from .build_task import build_task
from .huggingface import for_stored_weights


def stored_info(run: StoredRun) -> DataInfo:
    if run.stored.data is None:
        raise UserError(f"{run.path} failed before its first step, so it has no model.")
    if run.stored.data:
        return DataInfo(**run.stored.data)
    # run.json was lost, so the data itself and the model must tell.
    info = load_data(settings := check_config(run.config), stored=run.stored)[1]
    with for_stored_weights():
        model = build_model(settings.model, info, settings.seed) if info.mean else None
    return with_models_normalization(info, model, settings.data)


def model_inputs(info: DataInfo) -> list[tuple[Any, str]]:
    """The shape and the type of each, where they are known."""
    if info.input_shape is not None:
        return [(info.input_shape, info.input_dtype)]
    return [(entry["shape"], entry["dtype"]) for entry in info.several_inputs or ()]


def eval_size_of(run: StoredRun, trainer: TrainerSettings, limit: int | None = None) -> int:
    """As the run itself evaluated, unless `trainer` names a size."""
    limit = limit or run.stored.choices.get("max_eval_batch_size")
    return eval_micro_batch_size(trainer, run.stored.choices, None, limit)


def was_channels_last(run: StoredRun) -> bool:
    """Only in training's layout do the outputs agree with the run's to the last bit."""
    return run.stored.choices.get("layout") == "channels_last"


@contextmanager
def borrowing_generators(device: torch.device) -> Iterator[None]:
    """Afterwards, the global ones and the device's are as they were."""
    with keeping_generators(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield


def untrained_model(run: StoredRun, seed: int | None = None) -> nn.Module:
    seed = run.config["seed"] if seed is None else seed
    with for_stored_weights():
        model = build_model(run.config["model"], stored_info(run), seed)
    if run.stored.choices.get("masters") == "fp32":
        Masters(None, {}).widen(model)
    return model


def load_model(run: StoredRun, which: str) -> nn.Module:
    fill(model := untrained_model(run), run, which, torch.device("cpu"))
    model.eval()  # A user's `train` may return nothing.
    return model


def fill(model: nn.Module, run: StoredRun, which: str, device: torch.device) -> None:
    """With the run's weights, and the state that goes with them."""
    weights = open_weights(run, which)
    load_weights(model, weights.entries(model), run.path)
    _load_model_state(model, weights.state(), device)


def restore(
    run: StoredRun, which: str, settings: Settings, splits: Splits, world: World
) -> tuple[nn.Module, TaskRunner, TaskParts, Splits]:
    """Collective. It builds in training's order, so that a random teacher comes out the same."""
    info, model = stored_info(run), untrained_model(run)
    splits = with_models_precision(splits, model)
    samples = next(iter(splits.values()))
    task = build_task(settings, info, model, samples)
    size_lazy_layers(model, task, partial(example_of, samples, info))
    weights = open_weights_for_all(world, run, which)
    state = world.broadcast(weights.state() if world.rank == 0 else {})
    load_weights(model, weights.entries_from_rank_0(model, world), run.path)
    parts = TaskParts(task, freezes_undeclared=True)
    _load_model_state(model, state, world.device)
    for name, value in _under(PREFIX, state).items():  # Before an engine shards them.
        parts.module.get_parameter(name).detach().copy_(value)
    TaskState(task, world.device).load_state_dict(_under(TASK_STATE, state))
    return model, task, parts, splits


def _load_model_state(model: nn.Module, state: dict[str, Any], device: torch.device) -> None:
    tree = StateTree(Holders(model), device, of_model=True, since_start=False)
    tree.load_state_dict(_under(MODEL_STATE, state))


def _under(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) + 1 :]: state[key] for key in state if key.startswith(f"{prefix}/")}
