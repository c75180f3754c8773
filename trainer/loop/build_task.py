"""Building the task that the config names, or choosing one from the data."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...data.batch import target_key
from ...data.read_samples import Samples, peek, peek_lazily, spaced_places
from ...data.source import awaits_an_argument
from ...data.splits import DataInfo
from ...data.text.tokenizer import find_tokenizer, length_limit
from ...general_util import UserError, log
from .. import tasks
from ..config import Job, Node, Settings, build, locate, task_kind
from ..config.identity import teachers
from ..config.targets import arguments_of, check_arguments, parameters_of
from ..engines import traits_of
from ..runs.pinning import init_from_path
from ..runs.weights import load_weights, open_weights
from ..tasks.metrics import balances_classes
from ..tasks.output_task import compared_part, forward_parameters, target_tensor
from ..tasks.task import PhasedTask, Task, TaskRunner, TaskSetup, UserTask
from ..tasks.task_parts import declared_names, freeze_modules
from ..tasks.user_losses import guess_unit, task_for
from .build_model import build_model, offered_by

_SINGLE_SAMPLES, _SMALL_BATCH = 32, 16


def build_task(
    settings: Settings, info: DataInfo, model: nn.Module, samples: Samples
) -> TaskRunner:
    spread = partial(spaced_places, len(samples))
    data, facts = settings.data, info.text or {}
    is_grouped = data.pack is None and settings.trainer.group_by_length
    # DataParallel would cut the one row that packing makes.
    may_pack = data.name == "text" and not (is_grouped or traits_of(settings).drives_all_gpus)
    setup = TaskSetup(
        model,
        info,
        has_built_in_data=not data.source.is_code,
        pack=data.pack if may_pack else False,
        single_samples=cache(lambda: peek(samples, [[place] for place in spread(_SINGLE_SAMPLES)])),
        small_batch=lambda: peek(samples, [spread(_SMALL_BATCH)])[0],
        tokenizer=lambda: find_tokenizer(settings, model, facts),
    )
    task = _named(settings, info) if "_target_" in settings.task else _guessed(settings.task, setup)
    runner = _runner_of(task, [phase.name for phase in settings.phases or ()])
    _check_fit(model, facts)
    runner.adapt(setup)
    return runner


def with_class_counts(settings: Settings, info: DataInfo, samples: Samples) -> DataInfo:
    """For task.weight=balanced, where the source has not counted. A run stores the counts."""
    is_settled = info.class_counts or info.target_means or info.text or samples.stream
    if is_settled or not balances_classes(settings):
        return info
    size = min(settings.trainer.micro_batch_size or settings.trainer.batch_size, 64)
    places = np.array_split(np.arange(len(samples)), math.ceil(len(samples) / size))
    batches = (target_tensor(batch).double().numpy() for batch in peek_lazily(samples, places))
    if task_kind(settings.task) == "binary":
        rows = (targets if targets.ndim == 2 else targets.reshape(-1, 1) for targets in batches)
        ones, count = map(sum, zip(*((part.sum(0), len(part)) for part in rows), strict=True))
        return replace(info, target_means=np.divide(ones, count).tolist())
    edges = np.arange(len(info.classes or ()) + 1) - 0.5
    counts: Any = sum(np.histogram(targets, edges)[0] for targets in batches)
    return replace(info, class_counts=counts.tolist())


def _guessed(node: Node, setup: TaskSetup) -> Task:
    """What task=auto chooses."""
    info, name = setup.info, _guess_name(setup)
    taken = ("name", "weight", "generate") if info.text else ("name", "weight")
    if extra := {key for key in node if key not in taken and not key.startswith("_")}:
        raise UserError(f"task.{min(extra)} needs a task.\nAdd task={name}, or another.")
    log.info(f"task=auto chose task={name} from the data and the model. Set task= to change that.")
    options = {key: node[key] for key in taken[1:] if node.get(key) is not None}
    if idle := options.keys() - parameters_of(getattr(tasks, name)):
        raise UserError(f"task.{min(idle)} has no effect on task={name}.\nLeave it out.")
    target = f"anyrank.trainer.tasks.{name}{'.guessed' * (name == 'classification')}"
    return build({"_target_": target, **options}, "task", classes=info.classes or [])


def _guess_name(setup: TaskSetup) -> str:
    model, info = setup.model, setup.info
    if info.text:
        return info.text["task"]
    batches = setup.single_samples()
    if isinstance(batches[0], Mapping):
        # A model that takes the labels has a loss of its own, which may have further terms.
        has_loss = target_key(batches[0]) in forward_parameters(model)
        is_causal = not has_loss and guess_unit(model, batches) == "next_tokens"
        return "causal_lm" if is_causal else "model_loss"
    if not isinstance(compared_part(batches[0]), Tensor):
        raise UserError(
            "task=auto needs samples that are dicts, or pairs with numeric targets.\n"
            "Choose task=model_loss, or task=custom with an anyrank.Task."
        )
    if info.classes:
        return "classification"
    return "binary" if info.encoding and info.encoding["task"] == "binary" else "regression"


def _named(settings: Settings, info: DataInfo) -> Task:
    copies = teachers({"task": settings.task, "model": settings.model})
    ready: Node = {key: _starting_model(settings, info) for key in copies}
    node = {key: value for key, value in settings.task.items() if key not in ready}
    target = locate(node, "task")
    if not inspect.isclass(target) and awaits_an_argument(target, settings.task):  # A loss.
        arguments = arguments_of(node, "task") | ready
        check_arguments(target, "task", ["outputs", "targets"], arguments)
        return task_for(target, arguments)
    # torch's losses take their class weights as tensors alone.
    for key in ("weight", "pos_weight") if str(node["_target_"]).startswith("torch.nn.") else ():
        if isinstance(node.get(key), list):
            ready[key] = torch.tensor(node.pop(key), dtype=torch.float32)
    built = build(node, "task", **offered_by(info) | ready)
    names = declared_names(built, "trained") if isinstance(built, Task) else []
    trained = {id(getattr(built, name, None)) for name in names}
    freeze_modules([value for value in ready.values() if id(value) not in trained])
    if isinstance(built, Task):
        return built
    if hasattr(built, "step") or not callable(built):
        raise UserError(
            f"task._target_={node['_target_']} is neither a loss of (outputs, targets) nor a task."
            "\nA class with step(model, batch) must be a subclass of anyrank.Task."
        )
    return task_for(built, {})


def _starting_model(settings: Settings, info: DataInfo) -> nn.Module:
    """A copy of the model's node, from ${model}, means the model as the run starts with it."""
    model = build_model(settings.model, info, settings.seed)
    if settings.init_from:
        config = {"init_from": settings.init_from, "run_dir": settings.run_dir}
        source = init_from_path(Job("train", config))
        load_weights(model, open_weights(source).entries(model), source, settings.init_skip or [])
    return model


def _runner_of(task: Task, phases: list[str]) -> TaskRunner:
    if not phases:
        phase = parameters_of(task.step).get("phase")
        if phase and phase.default is phase.empty:
            raise UserError(
                "the task's step takes a phase, and this run has none.\nList them, as in "
                """'phases=[{name:critic,match:["critic.*"]},{name:generator,match:["generator.*"]}]'"""
            )
        return task if isinstance(task, TaskRunner) else UserTask(task)
    runner = PhasedTask(task, phases)
    methods: Node = {"step(model, batch, phase)": task.step}
    methods |= {"combine(outputs, phase)": task.combine} if runner.combines else {}
    for form, method in methods.items():
        try:
            inspect.signature(method).bind(*form.split(","))
        except TypeError:
            raise UserError(
                f"phases needs a task that has {form}.\nWrite a subclass of anyrank.Task, and name "
                "it with task=custom task._target_=module.Class"
            ) from None
    return runner


def _check_fit(model: Any, facts: dict[str, Any]) -> None:
    if not facts or not hasattr(model, "get_input_embeddings"):
        return
    size, config = getattr(model.get_input_embeddings(), "num_embeddings", math.inf), model.config
    if facts["highest_id"] >= size:
        raise UserError(
            f"the data has the token {facts['highest_id']:,}, and the model's vocabulary has "
            f"{size:,}.\nUse the model's own tokenizer. For a .bin file, check data.dtype."
        )
    # Rotary and relative positions go on beyond the length that a model was trained with.
    most = length_limit(config) or math.inf
    tables = [n for n, layer in model.named_modules() if isinstance(layer, nn.Embedding)]
    has_table = any("position" in name or name.endswith("wpe") for name in tables)
    if has_table and facts["task"] != "seq2seq" and facts["longest"] > most:
        raise UserError(
            f"the longest sample has {facts['longest']:,} tokens, and the model has {most:,} "
            f"positions.\nSet data.max_length={most}."
        )
