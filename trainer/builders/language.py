"""What a run on text settles at its start: its task, its padding, and its length in tokens."""

import bisect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.batch import MicroBatch
from ...data.feed import Feed
from ...data.samples import Samples, stream_of
from ...data.splits import DataInfo
from ...general_util.distributed.world import World
from ...general_util.errors import RunError, UserError
from ...general_util.logger import get_child_logger
from ...general_util.seeding import keeping_generators
from ...general_util.tensors import moved_to
from ...general_util.trial import TrialFailed, deep_copy, is_large, try_on_copy
from ..attempts.progress import Length
from ..config.job import Job
from ..config.schema import Settings, TrainerSettings
from ..datasets.lengths import counted_tokens_of
from ..datasets.own import peek
from ..datasets.tokenizer import find_tokenizer
from ..engines.inputs import shortened
from ..engines.model.masters import StoredTypes
from ..engines.model.modules import batch_norms
from ..tasks.language import CausalLM, LanguageSetup, Seq2Seq, logits_in, next_tokens
from ..tasks.own_loss import ModelLoss
from ..tasks.supervised import GuessedClassification
from ..tasks.task import Task
from ..tasks.token_trials import sees_later_tokens, wake_zero_layers

log = get_child_logger("task")
# Below this, a GPU waits for the host, and four micro-batches take longer than a padded one.
_FEWEST_TOKENS_TO_GROUP_ON_GPU = 4096
_WINDOW_SAMPLES, _PEEKED_SAMPLES = 2**18, 16
_ACTIVATION_BYTES_ON_CPU = 2**32
_MOST_PARAMETERS_TO_COPY = 2**30


def task_for_text(info: DataInfo, generate: Any = None) -> Task | None:
    """What task=auto is, for data=text and data=tokens."""
    if not info.text:
        return None
    name = info.text["task"]
    log.info(f"task=auto chose task={name}, from the data and the model. Set task= to change that.")
    if name == "classification" and generate is not None:
        raise UserError("task.generate has no effect on a classifier.\nLeave it out.")
    if name == "classification":
        return GuessedClassification(info.classes or [], info.is_strict)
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
    most = getattr(config, "max_position_embeddings", None) or math.inf
    tables = [n for n, own in model.named_modules() if isinstance(own, nn.Embedding)]
    has_table = any("position" in name or name.endswith("wpe") for name in tables)
    if has_table and facts["task"] != "seq2seq" and facts["longest"] > most:
        raise UserError(
            f"the longest sample has {facts['longest']:,} tokens, and the model has {most:,} "
            f"positions.\nSet data.max_length={most}."
        )


def check_is_causal(
    model: nn.Module,
    task: Task,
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
    if not info.text or world.device.type != "cpu" or not is_open or "cut" in job.options:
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
    return replace(job, options={"max_micro_batch_size": most} | job.options)


def without_padding(job: Job, task: Task, info: DataInfo, world: World) -> Job:
    """The job as it groups its samples by length, where it is to and the task does not pack."""
    data, trainer = job.settings.data, job.settings.trainer
    if data.name != "text" or data.pack is False or task._packs or trainer.group_by_length:
        return job
    tokens = trainer.batch_size * (info.text or {})["mean_length"] // world.mesh.data
    if world.device.type != "cpu" and tokens < _FEWEST_TOKENS_TO_GROUP_ON_GPU and not data.pack:
        return job
    log.info("Each batch is grouped by length into micro-batches; data.pack=false pads it whole.")
    grouping = job.config["trainer"] | {"group_by_length": True}
    return replace(job, config=job.config | {"trainer": grouping})


def within_max_tokens(
    trainer: TrainerSettings, task: Task, samples: Samples, feed: Feed, world: World
) -> TrainerSettings:
    """With the step that reaches trainer.max_tokens as max_steps, which a schedule must know."""
    if not trainer.max_tokens:
        return trainer
    if not task._counts_tokens or stream_of(samples):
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
