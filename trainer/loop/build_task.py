"""Building the task that the config names, or choosing one from the data."""

import bisect
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.batch import MicroBatch, target_key
from ...data.feed import Feed
from ...data.lengths import counted_tokens_of
from ...data.samples import Samples, peek, stream_of
from ...data.source import awaits_an_argument
from ...data.splits import DataInfo
from ...data.text.tokenizer import find_tokenizer, length_limit
from ...general_util.distributed.world import World
from ...general_util.errors import RunError, UserError
from ...general_util.logger import get_child_logger
from ...general_util.seeding import keeping_generators
from ...general_util.tensors import moved_to
from ...general_util.trial import TrialFailed, deep_copy, is_large, try_on_copy
from ..config.identity import flatten
from ..config.job import Job
from ..config.schema import Node, Settings, TrainerSettings
from ..config.targets import arguments_of, build, check_arguments, locate, parameters_of
from ..engines.inputs import shortened
from ..engines.modules import batch_norms
from ..engines.precision import StoredTypes
from ..runs.pinning import init_from_path
from ..runs.progress import Length
from ..runs.stored_weights import load_weights, open_weights
from ..tasks.language import CausalLM, LanguageSetup, Seq2Seq, logits_in, next_tokens
from ..tasks.loss_function import task_for
from ..tasks.model_losses import ModelLoss, guess_unit
from ..tasks.output_task import compared_part, forward_parameters
from ..tasks.supervised import Binary, GuessedClassification, Regression
from ..tasks.task import Task, TaskRunner, UserTask
from ..tasks.task_parts import freeze_modules
from ..tasks.token_trials import sees_later_tokens, wake_zero_layers
from .build_model import build_model, offered_by
from .split_metrics import SplitMetrics

# What task=auto chooses, from the model and a few samples.


log = get_child_logger("task")


def choose_task(info: DataInfo, model: nn.Module, batches: list[Any]) -> TaskRunner:
    targets = [compared_part(batch) for batch in batches]
    task: TaskRunner
    if isinstance(batches[0], Mapping):
        # A model that takes the labels has a loss of its own, which may have further terms.
        parameters = forward_parameters(model)
        has_loss = targets[0] is not None and target_key(batches[0]) in parameters
        is_causal = not has_loss and guess_unit(model, batches) == "next_tokens"
        task = CausalLM() if is_causal else ModelLoss()
        name, reason = "causal_lm" if is_causal else "model_loss", "the samples are dicts"
    elif not isinstance(targets[0], Tensor):
        raise UserError(
            "task=auto needs samples that are dicts, or pairs with numeric targets.\n"
            "Choose task=model_loss, or task=custom with an anyrank.Task."
        )
    elif info.classes:
        task, name = GuessedClassification(info.classes), "classification"
        reason = f"the targets are {'classes' if info.table else 'whole numbers'}"
    elif info.table and info.table["task"] == "binary":
        task, name, reason = Binary(), "binary", "each target has two classes"
    else:
        task, name = Regression(), "regression"
        reason = f"the targets are {'amounts' if info.table else 'floats'}"
    log.info(f"task=auto chose task={name}, since {reason}. Set task= to change that.")
    return task


# What a run on text settles at its start: its task, its padding, and its length in tokens.


# Below this, a GPU waits for the host, and four micro-batches take longer than a padded one.
_FEWEST_TOKENS_TO_GROUP_ON_GPU = 4096
_WINDOW_SAMPLES, _PEEKED_SAMPLES = 2**18, 16
_ACTIVATION_BYTES_ON_CPU = 2**32
_MOST_PARAMETERS_TO_COPY = 2**30


def task_for_text(info: DataInfo, generate: Any = None) -> TaskRunner | None:
    """What task=auto is, for data=text and data=tokens."""
    if not info.text:
        return None
    name = info.text["task"]
    log.info(f"task=auto chose task={name}, from the data and the model. Set task= to change that.")
    if name == "classification" and generate is not None:
        raise UserError("task.generate has no effect on a classifier.\nLeave it out.")
    if name == "classification":
        return GuessedClassification(info.classes or [])
    return (Seq2Seq if name == "seq2seq" else CausalLM)(generate)


def language_setup(
    settings: Settings, info: DataInfo, model: nn.Module, samples: Samples
) -> LanguageSetup:
    facts, pack = info.text or {}, settings.data.pack
    _check_fit(model, facts)
    is_cut_by_rows = settings.engine_name == "data_parallel"
    is_grouped = pack is None and settings.trainer.group_by_length
    if settings.data.name != "text" or is_cut_by_rows or is_grouped:
        pack = False

    def some() -> Any:
        places = np.linspace(0, len(samples) - 1, _PEEKED_SAMPLES).astype(np.int64)
        return peek(samples, [np.unique(places).tolist()])[0]

    return LanguageSetup(facts, pack, lambda: find_tokenizer(settings, model, facts), some)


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
    tables = [n for n, own in model.named_modules() if isinstance(own, nn.Embedding)]
    has_table = any("position" in name or name.endswith("wpe") for name in tables)
    if has_table and facts["task"] != "seq2seq" and facts["longest"] > most:
        raise UserError(
            f"the longest sample has {facts['longest']:,} tokens, and the model has {most:,} "
            f"positions.\nSet data.max_length={most}."
        )


def check_is_causal(
    model: nn.Module,
    task: TaskRunner,
    example: Callable[[], MicroBatch],
    stored_types: dict[str, torch.dtype],
    device: torch.device,
) -> None:
    """A model that sees the tokens that it predicts soon has a perplexity of 1, and is useless."""
    has_own_loss = isinstance(task, ModelLoss) and task.unit == "next_tokens"
    whole = example().data if isinstance(task, CausalLM) or has_own_loss else None
    if not isinstance(whole, Mapping) or not whole.keys() & {"input_ids", "labels"}:
        return

    def call(copy: nn.Module, batch: Any) -> Tensor:
        batch = moved_to(next(copy.parameters()).device, batch)
        if isinstance(task, CausalLM):
            return logits_in(task.call(copy, batch))
        logits = logits_in(outputs := copy(**batch))
        loss = F.cross_entropy(logits.flatten(0, 1), next_tokens(batch).flatten())
        given = outputs["loss"] if isinstance(outputs, Mapping) else outputs.loss
        torch.testing.assert_close(given, loss, rtol=1e-4, atol=0)  # Else it has another aim.
        return logits

    def prepared(copy: nn.Module) -> nn.Module:
        wake_zero_layers(copy)
        names = {name for name, _ in copy.named_parameters(remove_duplicate=False)}
        StoredTypes(copy, {name: stored_types[name] for name in names & {*stored_types}}, copy)
        return copy

    def in_first_tokens(copy: nn.Module) -> bool:
        short = {**shortened(whole)}
        short["labels"] = short["input_ids"]
        prepared(copy)
        return short["labels"].unique().numel() < 3 or sees_later_tokens(
            short, call, lambda f: f(copy)
        )

    def on_cpu(function: Callable[[nn.Module], Tensor]) -> Tensor:
        return try_on_copy(model, lambda copy: function(prepared(copy)), exact=False)

    def on_gpu(function: Callable[[nn.Module], Tensor]) -> Tensor:
        with torch.no_grad(), keeping_generators(), torch.autocast(device.type):
            return function(prepared(deep_copy(model)).to(device))

    # One cheap trial clears most models. A prompt may rightly be read both ways, and a model may
    # carry a state from pass to pass, so only fresh copies on the real samples count against it.
    try:
        if not try_on_copy(model, in_first_tokens, exact=False):
            return
    except TrialFailed:
        if has_own_loss:
            return
    is_movable = device.type == "cuda" and not is_large(model, _MOST_PARAMETERS_TO_COPY)
    for run in (on_cpu, on_gpu) if is_movable else (on_cpu,):
        try:
            if not sees_later_tokens(whole, call, run):
                return
        except Exception as error:  # A fault of the model's shows in the first step.
            if type(error) is RunError:
                raise
            cause = str(error).partition("\n")[0]
        else:
            raise UserError(
                "the model sees the later tokens that it is to predict, so its loss would mean "
                "nothing.\nUse a causal decoder, or mask its attention. For an encoder such as "
                "BERT, add +model.is_decoder=true"
            )
    log.warning(f"Whether the model sees later tokens could not be tried ({cause}).")


def within_memory(job: Job, model: nn.Module, info: DataInfo, world: World) -> Job:
    """The job with micro-batches that fit, for a CPU, where lack of memory kills it unannounced.

    The limit follows from the model's shape and not from the machine, so that a run is repeatable.
    """
    trainer = job.settings.trainer
    is_open = not (trainer.micro_batch_size or trainer.approximate or batch_norms(model))
    if not info.text or world.device.type != "cpu" or not is_open or job.cut:
        return job
    length = min(info.text["longest"], 2 * info.text["mean_length"])
    # A pass keeps about two copies of each matrix's inputs and outputs, and three of each score.
    layers = (own for own in model.modules() if not isinstance(own, nn.Embedding))
    weights = (own for layer in layers for own in layer.parameters(recurse=False))
    widths = sum(
        sum(own.shape[-2:]) for own in weights if not nn.parameter.is_lazy(own) and own.dim() > 1
    )
    config = getattr(model, "config", None)
    heads = getattr(config, "num_attention_heads", 0) * getattr(config, "num_hidden_layers", 0)
    most = max(_ACTIVATION_BYTES_ON_CPU // (4 * length * (2 * widths + 3 * heads * length) + 1), 1)
    if most >= trainer.batch_size:
        return job
    return replace(job, max_micro_batch_size=job.max_micro_batch_size or most)


def without_padding(job: Job, task: TaskRunner, info: DataInfo, world: World) -> Job:
    """The job as it groups its samples by length, where it is to and the task does not pack."""
    data, trainer = job.settings.data, job.settings.trainer
    if data.name != "text" or data.pack is False or task.packs or trainer.group_by_length:
        return job
    tokens = trainer.batch_size * (info.text or {})["mean_length"] // world.mesh.data
    if world.device.type != "cpu" and tokens < _FEWEST_TOKENS_TO_GROUP_ON_GPU and not data.pack:
        return job
    log.info("Each batch is grouped by length into micro-batches; data.pack=false pads it whole.")
    grouping = job.config["trainer"] | {"group_by_length": True}
    return replace(job, config=job.config | {"trainer": grouping})


def within_max_tokens(
    trainer: TrainerSettings, task: TaskRunner, samples: Samples, feed: Feed, world: World
) -> TrainerSettings:
    """With the step that reaches trainer.max_tokens as max_steps, which a schedule must know."""
    if not trainer.max_tokens:
        return trainer
    if not task.counts_tokens or stream_of(samples):
        raise UserError(
            "trainer.max_tokens needs task=causal_lm or seq2seq, and data that is no stream.\n"
            "Use trainer.max_steps."
        )
    plan, counts = feed.plan, counted_tokens_of(samples, task, world)
    # Every step that counts anything has a token, so this many are enough.
    bounded = replace(trainer, max_steps=trainer.max_steps or trainer.max_tokens + len(samples))
    steps = range(Length.of(bounded, plan.steps_per_epoch, plan.epoch_ends).total_steps + 1)
    position, left, end = 0, trainer.max_tokens, plan.start_of(steps[-1])
    if isinstance(counts, int):
        position = math.ceil(left / max(counts, 1))
    else:
        while left > 0 and position < end:
            sums = counts[feed.order.at(position, min(position + _WINDOW_SAMPLES, end))].cumsum()
            taken = min(int(np.searchsorted(sums, left)) + 1, len(sums))
            position, left = position + taken, left - int(sums[taken - 1])
    last = bisect.bisect_left(steps, position, key=plan.start_of)
    return replace(trainer, max_steps=min(last, steps[-1]))


_SHOWN_SAMPLES = 32


def build_task(
    settings: Settings, info: DataInfo, model: nn.Module, samples: Samples
) -> TaskRunner:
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
    task.adapt_to_data(model, info, not settings.data.source.is_code, batches)
    task.adapt_to_language(model, language_setup(settings, info, model, samples))
    return task


def _take_phases(task: TaskRunner, settings: Settings) -> None:
    if not settings.phases:
        phase = parameters_of(task.step).get("phase")
        if phase and phase.default is phase.empty:
            raise UserError(
                "the task's step takes a phase, and this run has none.\nList them, as in "
                """'phases=[{name:critic,match:["critic.*"]},{name:generator,match:["generator.*"]}]'"""
            )
        return
    methods: Node = {"step(model, batch, phase)": task.step}
    methods |= {"combine(outputs, phase)": task.combine} if task.combines else {}
    for form, method in methods.items():
        try:
            inspect.signature(method).bind(*form.split(","))
        except TypeError:
            raise UserError(
                f"phases needs a task that has {form}.\nWrite a subclass of anyrank.Task, and name "
                "it with task=custom task._target_=module.Class"
            ) from None
    task.phases = tuple(phase.name for phase in settings.phases)


def _starting_model(settings: Settings, info: DataInfo) -> nn.Module:
    """A copy of the model's node, from ${model}, means the model as the run starts with it."""
    model = build_model(settings.model, info, settings.seed)
    if settings.init_from:
        config = {"init_from": settings.init_from, "run_dir": settings.run_dir}
        source = init_from_path(Job("train", config))
        load_weights(model, open_weights(source).entries(model), source, settings.init_skip or [])
    return model


def _named(settings: Settings, info: DataInfo) -> TaskRunner:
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
        return built if isinstance(built, TaskRunner) else UserTask(built)
    if hasattr(built, "step") or not callable(built):
        raise UserError(
            f"task._target_={node['_target_']} is neither a loss of (outputs, targets) nor a task."
            "\nA class with step(model, batch) must be a subclass of anyrank.Task."
        )
    return task_for(built, {})


def _trained_names(built: Any) -> Sequence[str]:
    names = built.trained if isinstance(built, Task) else ()
    return [names] if isinstance(names, str) else names if isinstance(names, list | tuple) else ()


def build_metrics(settings: Settings, task: TaskRunner, world: World) -> SplitMetrics:
    metrics = {}
    for name, node in named_nodes(settings.metrics, "metrics").items():
        if name in ("loss", "count", *task.logged_names):
            raise UserError(f"metrics.{name} has the name of one of the task's values.\nRename it.")
        metrics[name] = metric = build(node, f"metrics.{name}")
        if not all(hasattr(metric, method) for method in ("update", "compute", "reset")):
            raise UserError(
                f"metrics.{name} lacks update, compute or reset.\nUse a torchmetrics class."
            )
    if metrics:
        task.request_metric_inputs()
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
