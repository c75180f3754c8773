"""The modules and parameters that a task holds: which are trained, and which are frozen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ...general_util import UserError, suggestion
from ..runs.weights import detach_from_files
from .task import Task, TaskRunner

PREFIX = "task"
"""What the names of a task's parameters begin with, in patterns and in checkpoints."""


class Arguments:
    """A loss function's arguments. It cannot list modules as trained, so they are all frozen."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        vars(self).update(arguments)


class TaskParts:
    """Sorts what a task holds. Engines wrap `module`, and the frozen modules stay outside."""

    def __init__(self, task: TaskRunner, freezes_undeclared: bool = False) -> None:
        self._task, holder = task, task.user_object
        self.module = nn.Module()
        """What is trained, and what follows the model's mode."""
        held = _attributes_of(holder)
        if isinstance(holder, nn.Module) and not isinstance(holder, Task):  # A loss module.
            self.module = holder
            freeze_modules([held.get(name) for name in Task.frozen])
            return
        trained, frozen = declared_names(holder, "trained"), declared_names(holder, "frozen")
        for name, value in held.items():
            if name in trained and not isinstance(value, nn.Module | nn.Parameter):
                raise UserError(
                    f"the task lists {name} as trained, and it is a {type(value).__name__}.\n"
                    "Make it an nn.Module, such as an nn.ModuleList, or an nn.Parameter."
                )
            if name in trained:
                setattr(self.module, name, value)
            elif isinstance(value, nn.Module) and not list(value.parameters()):
                self.module.add_module(name, value.eval() if name in frozen else value)
            else:
                is_frozen = name in frozen or freezes_undeclared or isinstance(holder, Arguments)
                _refuse_parameters(name, value, skips_modules=is_frozen)
                freeze_modules(value)

    def to(self, device: torch.device) -> None:
        """Move all but what is trained, which the engine places."""
        placed = {id(value) for value in (*self.module.children(), *self.module.parameters())}
        holder = self._task if self._task.user_object is None else self._task.user_object
        if device.type == "cpu":  # Moving to a GPU makes the copy.
            held = tree_leaves([self.module, _attributes_of(holder)])
            detach_from_files(nn.ModuleList(item for item in held if isinstance(item, nn.Module)))
        for name, value in () if holder is self.module else _attributes_of(holder).items():
            leaves, structure = tree_flatten(value)
            moved = [leaf if id(leaf) in placed else _moved(leaf, device) for leaf in leaves]
            if any(new is not old for new, old in zip(moved, leaves, strict=True)):
                setattr(holder, name, tree_unflatten(moved, structure))

    def refresh(self, training: bool) -> None:
        """Before each step, since FSDP replaces parameters whenever it gathers them."""
        holder = self._task.user_object
        if holder is not self.module:
            for name in self.module._parameters:
                attributes = holder._parameters if isinstance(holder, nn.Module) else vars(holder)
                attributes[name] = getattr(self.module, name)
            if isinstance(holder, nn.Module):
                holder.training = training

    def with_task_modules(self, model: nn.Module) -> nn.Module:
        """A view of the model that has the task's parameters too, as `task.NAME`."""
        if not [*self.module.parameters(), *self.module.buffers()]:
            return model
        view = nn.Module()
        view._parameters, view._buffers = model._parameters, model._buffers
        view._non_persistent_buffers_set = model._non_persistent_buffers_set
        view._modules = {**model._modules, PREFIX: self.module}
        if PREFIX in model._modules:
            raise UserError(
                f"the model has a layer named {PREFIX}, a name kept for the task's own.\nRename it."
            )
        return view


def _attributes_of(holder: Any) -> dict[str, Any]:
    held = dict(getattr(holder, "__dict__", {}))
    if isinstance(holder, nn.Module):
        held = {name: value for name, value in held.items() if name not in vars(nn.Module())}
        held |= {**holder._modules, **holder._parameters, **holder._buffers}
    return held


def declared_names(holder: Any, kind: str) -> Sequence[str]:
    """The attributes that a task lists as "trained" or as "frozen"."""
    names = getattr(holder if isinstance(holder, Task) else Task, kind)
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple | set) or not all(type(name) is str for name in names):
        # An attribute that only happens to have this name, such as a frozen model.
        return [*Task.frozen, kind] if kind == "frozen" else []
    held = _attributes_of(holder)
    for name in sorted(set(names) - {*held, *Task.frozen}):
        raise UserError(
            f"the task lists {name} as {kind}, and has no such attribute.\n{suggestion(name, held)}"
        )
    return list(names)


def freeze_modules(value: Any) -> None:
    for item in tree_leaves(value):
        if isinstance(item, nn.Module):
            item.requires_grad_(False).eval()


def _refuse_parameters(name: str, value: Any, skips_modules: bool) -> None:
    for item in tree_leaves(value):
        tensors = item.parameters() if isinstance(item, nn.Module) and not skips_modules else [item]
        if any(isinstance(t, Tensor) and t.requires_grad and t.is_leaf for t in tensors):
            raise UserError(
                f"the task's {name} requires gradients, and is neither trained nor frozen.\nGive "
                f'an anyrank.Task trained = ("{name}",) to train it with the model, or frozen = '
                f'("{name}",) for a module that stays as it is. Make a loss an nn.Module.'
            )


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, nn.Parameter):
        value.data = value.data.to(device)
    return value.to(device) if isinstance(value, nn.Module | Tensor) else value
