"""What using a stored run needs beyond its model's state dict: the task's state, and attributes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..engines.saved import MODEL_STATE, TASK_STATE, TaskState
from ..engines.state import Entry
from ..engines.state_tree import Holders, StateTree
from ..tasks.held import PREFIX, TaskParts
from ..tasks.task import Task

STATE_KEYS = (f"{PREFIX}/", MODEL_STATE, TASK_STATE)
"""What the keys of those entries begin with."""


def flattened(entries: Iterable[Entry]) -> Iterator[Entry]:
    """A checkpoint's entries as state.safetensors has them. Modes are of no use after training."""
    for key, value in entries:
        if key in (MODEL_STATE, TASK_STATE):
            kept = (name for name in value[0] if not name.endswith("/training"))
            yield from ((f"{key}/{name}", value[0][name]) for name in kept)
        elif key.startswith(STATE_KEYS):
            yield key, value


def _under(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) + 1 :]: state[key] for key in state if key.startswith(f"{prefix}/")}


def load_model_state(model: nn.Module, state: Mapping[str, Any], device: torch.device) -> None:
    tree = StateTree(Holders(model), device, of_model=True, since_start=False)
    tree.load_state_dict(_under(MODEL_STATE, state))


def load_task_state(
    task: Task, parts: TaskParts, state: Mapping[str, Any], device: torch.device
) -> None:
    """Before an engine shards the task's parameters."""
    for name, value in _under(PREFIX, state).items():
        parts.module.get_parameter(name).detach().copy_(value)
    TaskState(task, device).load_state_dict(_under(TASK_STATE, state))
