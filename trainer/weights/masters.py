"""Deciding how a model computes whose trained weights are stored in half precision."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import nn

from ...data.batch import MicroBatch
from ...general_util.distributed.world import World
from ...general_util.trial import TrialFailed, try_on_copy
from ..config.schema import Node
from ..engines.inputs import shortest
from ..engines.model.masters import HALF_TYPES, convert_buffers, widen
from ..engines.task_step import run_on_example
from ..tasks.held import PREFIX
from ..tasks.task import Task


class Masters:
    """Trained weights become fp32. The model then computes like any other, if it can."""

    def __init__(self, freeze: list[str] | None, earlier: Node) -> None:
        self._freeze, self._earlier = freeze or [], earlier.get("masters")
        self._types: dict[str, torch.dtype] = {}
        self._buffer_types: dict[str, torch.dtype] = {}
        self._is_mixed = False

    def widen(self, model: nn.Module) -> None:
        """Before any stored weights are loaded, which half precision would round."""
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if any(fnmatchcase(name, pattern) for pattern in self._freeze):
                parameter.requires_grad_(False)
        self._types = widen(model)
        self._is_mixed = any(parameter.dtype in HALF_TYPES for parameter in model.parameters())
        buffers = {n: b.dtype for n, b in model.named_buffers() if b.dtype in HALF_TYPES}
        computes_in_fp32 = self._types and not self._is_mixed and self._earlier != "as_stored"
        self._buffer_types = buffers if computes_in_fp32 else {}
        convert_buffers(model, dict.fromkeys(self._buffer_types, torch.float32))

    def choose(
        self,
        model: nn.Module,
        task: Task,
        of_task: nn.Module,
        example: Callable[[], MicroBatch],
        world: World,
    ) -> str | None:
        """For `Choices.masters`."""
        tasks_types = {f"{PREFIX}.{name}": dtype for name, dtype in widen(of_task).items()}
        self._types |= tasks_types
        if not self._types:
            return None
        choice = self._earlier
        if not choice and world.rank == 0:
            is_free = not (self._is_mixed or tasks_types) and _runs_in_fp32(model, task, example())
            choice = "fp32" if is_free else "as_stored"
        if (choice := world.broadcast(choice)) == "as_stored":
            convert_buffers(model, self._buffer_types)
        return choice

    def stored_types(self, choice: str | None) -> dict[str, torch.dtype]:
        return self._types if choice == "as_stored" else {}


def _runs_in_fp32(model: nn.Module, task: Task, example: MicroBatch) -> bool:
    """Its code or its data may name the half type."""
    run = partial(run_on_example, task)
    try:
        try_on_copy(model, partial(run, shortest(example, model, run)), exact=False)
    except TrialFailed:
        return False
    return True
