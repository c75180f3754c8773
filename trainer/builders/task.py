"""Building the task that the config names, or choosing one from the data."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from ...data.samples import Samples
from ...data.splits import DataInfo
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ..attempts.starting_weights import init_from_path
from ..config.identity import flatten
from ..config.job import Job
from ..config.schema import Node, Settings
from ..datasets.own import peek
from ..datasets.source import awaits_an_argument
from ..targets.build import arguments_of, build, check_arguments, locate, parameters_of
from ..tasks.held import freeze_modules
from ..tasks.loss_function import task_for
from ..tasks.task import Task
from ..training.split_metrics import SplitMetrics
from ..weights.loading import load_weights
from ..weights.model import build_model, offered_by
from ..weights.stored_weights import open_weights
from .language import language_setup, task_for_text
from .task_choice import choose_task

_SHOWN_SAMPLES = 32


def build_task(settings: Settings, info: DataInfo, model: nn.Module, samples: Samples) -> Task:
    node = settings.task

    def batches() -> list[Any]:
        places = np.unique(np.linspace(0, len(samples) - 1, _SHOWN_SAMPLES).astype(np.int64))
        return peek(samples, [[place] for place in places.tolist()])

    if "_target_" not in node:
        taken = ("name", "generate") if info.text else ("name",)
        if extra := {key for key in node if key not in taken and not key.startswith("_")}:
            raise UserError(
                f"task.{min(extra)} needs a task.\nAdd task=classification, or another."
            )
        task = task_for_text(info, node.get("generate")) or choose_task(info, model, batches())
    else:
        task = _named(settings, info)
    _take_phases(task, settings)
    task._adapt_to_data(model, info, not settings.data.source.is_code, batches)
    task._adapt_to_language(model, language_setup(settings, info, model, samples))
    return task


def _take_phases(task: Task, settings: Settings) -> None:
    if not settings.phases:
        phase = parameters_of(task.step).get("phase")
        if phase and phase.default is phase.empty:
            raise UserError(
                "the task's step takes a phase, and this run has none.\nList them, as in "
                """'phases=[{name:critic,match:["critic.*"]},{name:generator,match:["generator.*"]}]'"""
            )
        return
    methods: Node = {"step(model, batch, phase)": task.step}
    methods |= {"combine(outputs, phase)": task.combine} if task._combines else {}
    for form, method in methods.items():
        try:
            inspect.signature(method).bind(*form.split(","))
        except TypeError:
            raise UserError(
                f"phases needs a task that has {form}.\nWrite a subclass of anyrank.Task, and name "
                "it with task=custom task._target_=module.Class"
            ) from None
    task._phases = tuple(phase.name for phase in settings.phases)


def _starting_model(settings: Settings, info: DataInfo) -> nn.Module:
    """A copy of the model's node, from ${model}, means the model as the run starts with it."""
    model = build_model(settings.model, info, settings.seed)
    if settings.init_from:
        config = {"init_from": settings.init_from, "run_dir": settings.run_dir}
        source = init_from_path(Job("train", config))
        load_weights(model, open_weights(source).entries(model), source, settings.init_skip or [])
    return model


def _named(settings: Settings, info: DataInfo) -> Task:
    nested = {key: value for key, value in settings.task.items() if isinstance(value, dict)}
    copies = [key for key, value in nested.items() if flatten(value) == flatten(settings.model)]
    ready: Node = {key: _starting_model(settings, info) for key in copies}
    node = {key: value for key, value in settings.task.items() if key not in ready}
    target = locate(node, "task")
    is_loss = not inspect.isclass(target) and awaits_an_argument(target, settings.task)
    if is_loss:
        arguments = arguments_of(node, "task") | ready
        check_arguments(target, "task", ["outputs", "targets"], arguments)
        return task_for(target, arguments)
    # torch's losses take their class weights as tensors alone.
    is_torchs = str(node["_target_"]).startswith("torch.nn.")
    lists = [
        key for key in ("weight", "pos_weight") if is_torchs and isinstance(node.get(key), list)
    ]
    tensors = {key: torch.tensor(node[key], dtype=torch.float32) for key in lists}
    built = build(
        {key: node[key] for key in node if key not in lists},
        "task",
        **offered_by(info) | tensors | ready,
    )
    trained = [getattr(built, name, None) for name in _trained_names(built)]
    freeze_modules([own for own in ready.values() if not any(own is other for other in trained)])
    if isinstance(built, Task):
        return built
    if hasattr(built, "step") or not callable(built):
        raise UserError(
            f"task._target_={node['_target_']} is neither a loss of (outputs, targets) nor a task."
            "\nA class with step(model, batch) must be a subclass of anyrank.Task."
        )
    return task_for(built, {})


def _trained_names(built: Any) -> Sequence[str]:
    names = built.trained if isinstance(built, Task) else ()
    return [names] if isinstance(names, str) else names if isinstance(names, list | tuple) else ()


def build_metrics(settings: Settings, task: Task, world: World) -> SplitMetrics:
    metrics = {}
    for name, node in named_nodes(settings.metrics, "metrics").items():
        if name in ("loss", "count", *task._logged_names):
            raise UserError(f"metrics.{name} has the name of one of the task's values.\nRename it.")
        metrics[name] = metric = build(node, f"metrics.{name}")
        if not all(hasattr(metric, method) for method in ("update", "compute", "reset")):
            raise UserError(
                f"metrics.{name} lacks update, compute or reset.\nUse a torchmetrics class."
            )
    if metrics:
        task._request_metric_inputs()
    return SplitMetrics(metrics, world)


def named_nodes(group: Node | None, key: str) -> dict[str, Node]:
    """The entries of `metrics` or `callbacks`. One that is set to null is switched off."""
    nodes = {name: node for name, node in (group or {}).items() if node is not None}
    for name, node in nodes.items():
        if not isinstance(node, dict) or "_target_" not in node:
            raise UserError(
                f"{key}.{name} names no class.\nWrite +{key}.NAME._target_=module.Class"
            )
    return nodes
