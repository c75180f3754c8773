"""Building the task that the config names."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import nn

from ...general_util.errors import UserError
from ..config.schema import Node
from ..tasks.supervised import Task, classification, regression
from .targets import arguments_of, build, check_arguments, locate


def build_task(node: Node, has_classes: bool) -> Task:
    if "_target_" not in node:
        if extra := set(node) - {"name"}:
            raise UserError(
                f"task.{min(extra)} needs a task.\nAdd task=classification, or another."
            )
        return classification if has_classes else regression
    target = locate(node, "task")
    if not inspect.isclass(target):
        arguments = arguments_of(node, "task")
        check_arguments(target, "task", ["outputs", "targets"], arguments)
        return partial(target, **arguments)
    task = build(node, "task")
    if isinstance(task, nn.Module) and any(p.requires_grad for p in task.parameters()):
        raise UserError(
            "the task has parameters, which would be neither trained nor saved.\n"
            "Put them in the model, and return them among its outputs."
        )
    return task


def on_device(task: Any, device: torch.device) -> Task:
    """A task that is a module may hold tensors, such as class weights."""
    return task.to(device) if isinstance(task, nn.Module) else task
