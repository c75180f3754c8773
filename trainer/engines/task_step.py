"""The module that engines wrap, so that they see one forward pass whatever the task does.

Also the precision of that pass: autocast, the loss scale of fp16, and the fp32 masters of weights
that are stored in half precision.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ...data.batch import MicroBatch
from ...general_util import replaced
from ..tasks.task import Scores, Task, TaskRunner, count_of
from ..tasks.task_parts import TaskParts
from .collectives import CollectiveOrderCheck
from .state_tree import Holders

AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self._device = name, device
        self.scaler = torch.amp.GradScaler(device.type) if name == "fp16" else None

    def autocast(self) -> AbstractContextManager[Any]:
        if self.name not in AUTOCAST_TYPES:
            return nullcontext()
        return torch.autocast(self._device.type, AUTOCAST_TYPES[self.name])

    def scaled(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss) if self.scaler else loss

    def export_loss_scale(self) -> dict[str, Any] | None:
        if not self.scaler:
            return None
        state = self.scaler.state_dict()
        return {"scale": state["scale"], "good_steps": state["_growth_tracker"]}

    def import_loss_scale(self, scale: float, good_steps: int) -> None:
        if self.scaler:
            state = {**self.scaler.state_dict(), "scale": scale, "_growth_tracker": good_steps}
            self.scaler.load_state_dict(state)


class StoredTypes:
    """Shows each master to the model's code in the type that it was stored in, while that runs.

    This is for a model that cannot compute in fp32 throughout, as when its frozen part stays in
    bf16. Names do not change, and gradients reach the masters through the conversion.
    """

    def __init__(self, owner: nn.Module, types: dict[str, torch.dtype], model: nn.Module) -> None:
        """`owner` is the model, or a view with a task's parameters. Other names are passed over."""
        self._depth = 0
        members: dict[nn.Module, dict[str, Any]] = {}
        named = dict(owner.named_parameters(remove_duplicate=False))
        for name, dtype in (item for item in types.items() if item[0] in named):
            *path, key = name.split(".")
            inner = [owner.get_submodule(".".join(path[: end + 1])) for end in range(len(path))]
            for module in (model, *inner):  # Code often asks its first parameter for the type.
                members.setdefault(module, {"parameters": _parameters})
            members[[model, *inner][-1]][key] = property(partial(self._master, key, dtype))
        for module, added in members.items():
            module.__class__ = type(type(module).__name__, (type(module),), added)
            # For callbacks, which call layers themselves but change the masters. Copies of the
            # model share these functions, as they share the classes.
            module.register_forward_pre_hook(lambda *_: self._change_depth(1))
            module.register_forward_hook(lambda *_: self._change_depth(-1), always_call=True)

    def _master(self, name: str, dtype: torch.dtype, module: nn.Module) -> Tensor:
        master: Any = nn.Module.__getattr__(module, name)
        return master.to(dtype) if self._depth else master

    def _change_depth(self, change: int) -> None:
        self._depth += change

    def shown(self) -> AbstractContextManager[None]:
        return replaced(self, "_depth", self._depth + 1)


def _parameters(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    for name, _ in module.named_parameters(recurse=recurse):
        yield attrgetter(name)(module)


class StepCall:
    """One micro-batch going in, and its scores coming out. Wrappers pass it on unopened."""

    scores: Scores

    def __init__(self, part: MicroBatch, count: float) -> None:
        self.part, self.count = part, count


class TaskStep(nn.Module):
    task: TaskRunner

    def __init__(self, model: nn.Module, task: TaskRunner, parts: TaskParts | None = None) -> None:
        super().__init__()
        self.model, self.parts = model, parts
        if parts and task.user_object is not None:
            self.task_module = parts.module
        self.runs_compiled = True
        self.recomputes = False
        self.phase: str | None = None
        """The one whose turn it is. Outside training, a pass goes through all phases."""
        self.stored_types: StoredTypes | None = None
        # Neither is registered: the task's modules are frozen, and these share the model's weights.
        vars(self)["task"] = task
        self.callables: dict[str, Any] = {"training": model, "evaluation": model}
        """What the task gets as the model, such as its compiled form."""
        holders = [*model.modules(), *Holders(task.user_object).values()]
        configs = [vars(holder).get("config") for holder in holders]
        self._caching = list({id(c): c for c in configs if getattr(c, "use_cache", 0)}.values())

    def with_task(self) -> nn.Module:
        """The model, and the task's own parameters as `task.NAME`."""
        return self.parts.with_task_modules(self.model) if self.parts else self.model

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.with_task().named_parameters() if p.requires_grad}

    def in_stored_types(self) -> AbstractContextManager[Any]:
        return self.stored_types.shown() if self.stored_types else nullcontext()

    def forward(self, call: StepCall) -> Any:
        """Returns only what is differentiated: the loss, or the rows for `combine`."""
        model = self.callables["training" if self.training and self.runs_compiled else "evaluation"]
        if self.parts:
            self.parts.refresh(self.training)
        with self._adapted(call.part.data) if self._caching or self.stored_types else nullcontext():
            if self.task.combines:
                return self.task.rows(model, call.part, self.phase)
            call.scores = self.task.scores(model, call.part, call.count, self.phase)
        return call.scores.loss

    def _adapted(self, data: Any) -> ExitStack:
        """Shows the stored types, and switches transformers' cache off.

        That lets packed samples see each other, and breaks recomputation. A user's task may rely
        on it otherwise. Generating has a separate setting.
        """
        stack, is_packed = ExitStack(), isinstance(data, Mapping) and "position_ids" in data
        stack.enter_context(self.in_stored_types())
        is_users_task = isinstance(self.task.user_object, Task)
        if is_packed or self.recomputes or not is_users_task:
            for config in self._caching:
                stack.enter_context(replaced(config, "use_cache", False))
        return stack


@dataclass
class Inference:
    """Passes that no backward pass follows. By default they run in fp32, as saved weights do."""

    step: TaskStep
    forward: Callable[[StepCall], Any]
    precision: Precision
    release_parameters: Callable[[], None] = lambda: None
    """For sharded parameters, which stay gathered after such a pass."""
    masters: Callable[[], dict[Tensor, Tensor]] = dict
    """The sharded parameter behind each gathered one."""
    order_check: CollectiveOrderCheck | None = None
    """Where each layer's call gathers its weights."""

    def __call__(self, part: MicroBatch) -> Scores | None:
        """None for a filler, and on the ranks of a pipeline that do not see the outputs."""
        # Where parameters are sharded, the other ranks need this one's even for a filler.
        if part.span.is_filler and not self.order_check:
            return None
        result = self._run(call := StepCall(part, count_of(self.step.task, part)))
        return None if part.span.is_filler or result is None else call.scores

    def rows(self, part: MicroBatch) -> dict[str, Tensor]:
        """For a task with `combine`."""
        return self._run(StepCall(part, part.size))

    def in_order(self, kind: str) -> AbstractContextManager[Any]:
        return self.order_check.during(kind) if self.order_check else nullcontext()

    def _run(self, call: StepCall) -> Any:
        with self.precision.autocast(), self.in_order("evaluation"):
            return self.forward(call)


def run_on_example(
    task: TaskRunner,
    example: MicroBatch,
    model: nn.Module,
    training: bool = False,
    stored_types: dict[str, torch.dtype] | None = None,
) -> Any:
    """For trials on a copy of the model."""
    step = TaskStep(model, task).train(training)
    step.stored_types = StoredTypes(model, stored_types, model) if stored_types else None
    return step.forward(StepCall(example, 1.0))
