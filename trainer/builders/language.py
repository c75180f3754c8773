"""What a run on text settles at its start: its task, its padding, and its length in tokens."""

import bisect
import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from ...data.feed import Feed
from ...data.samples import Samples, stream_of
from ...data.splits import DataInfo
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..attempts.progress import Length
from ..config.job import Job
from ..config.schema import Settings, TrainerSettings
from ..datasets.lengths import counted_tokens_of
from ..datasets.own import peek
from ..datasets.tokenizer import find_tokenizer
from ..tasks.language import CausalLM, LanguageSetup, Seq2Seq
from ..tasks.supervised import GuessedClassification
from ..tasks.task import Task

log = get_child_logger("task")
# Below this, a GPU waits for the host, and four micro-batches take longer than a padded one.
_FEWEST_TOKENS_TO_GROUP_ON_GPU = 4096
_WINDOW_SAMPLES, _PEEKED_SAMPLES = 2**18, 16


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
