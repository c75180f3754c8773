"""Building a run's feeds from its settings: the order, the batch sizes and the augmentation."""

import inspect
import math
import re
from dataclasses import replace
from itertools import starmap
from typing import Any

import torch

from ..general_util.distributed.world import World
from ..general_util.errors import UserError
from ..general_util.seeding import Stream, derive
from ..general_util.user_code import is_users_module
from ..trainer.config.data_nodes import sampler_key
from ..trainer.config.schema import EVAL_BATCH_SIZE, Settings
from ..trainer.config.targets import locate
from ..trainer.config.task_kinds import task_kind
from .batch import MicroBatch
from .feed import Feed
from .images.pixels import Augmentation, normalizer_for
from .lengths import lengths_of
from .mixture import Mixed, sources_of
from .order import BatchPlan, InTurn, Order, Shuffled, Span
from .samplers import SamplerOrder
from .samples import DatasetSamples, Samples, peek
from .source import callable_for
from .splits import DataInfo, Splits
from .streams.feed import StreamFeed
from .streams.source import planned_stream

_WAYS_TO_DATA = {"data", "global", "import", "environ", "type", "cls", "__class__"}


def example_of(samples: Samples, info: DataInfo) -> MicroBatch:
    """Two samples on the CPU, to try a copy of the model on."""
    (data,) = peek(samples, [[0, len(samples) - 1]])
    if normalizer := normalizer_for(info, torch.device("cpu"), samples=samples):
        data = normalizer(data[0]), data[1]
    return MicroBatch(data, Span(0, 2, 0))


def training_feed(
    samples: Samples,
    info: DataInfo,
    settings: Settings,
    world: World,
    micro_batch_size: int,
    channels_last: bool,
) -> Feed:
    trainer, mesh = settings.trainer, world.mesh
    flip = settings.data.flip
    alternation_key = derive(settings.seed, Stream.ALTERNATION) if flip == "alternate" else None
    augmentation = Augmentation(settings.data.crop_padding, bool(flip), alternation_key)
    normalizer = normalizer_for(info, world.device, channels_last, samples)
    batch_transform = callable_for(settings.data, "batch_transform", num_classes=info.num_outputs)
    # Overfitting repeats its one batch, and has no epochs.
    epoch, batch = (None, len(samples)) if trainer.overfit else (len(samples), trainer.batch_size)
    plan, order = BatchPlan(epoch, batch, micro_batch_size, mesh.data, mesh.data_rank), None
    options: dict[str, Any] = {
        "seed": settings.seed,
        "batch_transform": None if trainer.overfit else batch_transform,
        "channels_last": channels_last,
    }
    if isinstance(samples, DatasetSamples) and samples.stream:
        plan = planned_stream(samples.stream, settings, plan)
        return StreamFeed(samples, plan, settings, world, **options)
    if not trainer.overfit:
        order, plan = _ordered(samples, settings, world, plan)
    return Feed(
        samples,
        plan,
        world.device,
        **options,
        order=order,
        normalizer=normalizer,
        augmentation=augmentation if normalizer and not trainer.overfit else None,
        lengths=lengths_of(samples, world) if trainer.group_by_length else None,
        keeps_workers=not any(starmap(_may_change_data, (settings.callbacks or {}).items())),
    )


def evaluation_feeds(
    splits: Splits,
    info: DataInfo,
    settings: Settings,
    world: World,
    micro_batch_size: int,
    channels_last: bool,
    combines: bool = False,
) -> dict[str, Feed]:
    """For a task that `combines`, each batch is what one loss is taken over."""
    trainer, mesh = settings.trainer, world.mesh
    feeds: dict[str, Feed] = {}
    for name, samples in splits.items():
        size, unit = micro_batch_size, trainer.eval_batch_size or EVAL_BATCH_SIZE
        count = min(len(samples), unit * (trainer.max_eval_batches or len(samples)))
        # Users' code may pad, mask or combine within a batch, so there the cuts ignore the ranks.
        is_built_in = not settings.data.source.is_code and task_kind(settings.task) != "custom"
        is_built_in &= str(settings.model["_target_"]).startswith("anyrank.")
        if is_built_in and not trainer.bitwise:
            size = min(size, math.ceil(count / mesh.data))
        batch_size = size * mesh.data
        if combines:
            batch_size = trainer.eval_batch_size or trainer.batch_size
        plan = BatchPlan(count, batch_size, size, mesh.data, mesh.data_rank)
        if isinstance(samples, DatasetSamples) and samples.stream:
            if name == "train":
                raise UserError("the training stream may have no end.\nName a held-out split.")
            plan = replace(
                plan, epoch_size=trainer.max_eval_batches and unit * trainer.max_eval_batches
            )
            feeds[name] = StreamFeed(
                samples, plan, settings, world, is_held_out=True, channels_last=channels_last
            )
            continue
        feeds[name] = Feed(
            samples,
            plan,
            world.device,
            normalizer=normalizer_for(info, world.device, channels_last, samples),
            channels_last=channels_last,
        )
    return feeds


def _ordered(
    samples: Samples, settings: Settings, world: World, plan: BatchPlan
) -> tuple[Order, BatchPlan]:
    """`plan` is for one pass over the samples in each epoch."""
    data, size = settings.data, len(samples)
    if sampler_key(data):
        order = SamplerOrder(samples, settings, world, plan)
        return order, order.plan
    if data.drop_last:
        if size < plan.batch_size:
            raise UserError(
                f"data.drop_last leaves no batch of the {size:,} training samples.\n"
                "Lower trainer.batch_size."
            )
        plan = replace(plan, epoch_size=size - size % plan.batch_size)
    seed = None if data.shuffle is False else settings.seed
    if sources := sources_of(samples):
        sizes = {name: len(source) for name, source in sources.items()}
        weights = data.weights or sizes
        if empty := [name for name in sizes if weights[name] and not sizes[name]]:
            raise UserError(
                f"no sample of data.train.{empty[0]} is left to train on.\nRaise data.train_size, "
                "or hold samples out in data.val instead."
            )
        return Mixed(sizes, [weights[name] for name in sizes], seed), plan
    taken = plan.epoch_size or size
    return InTurn(taken) if seed is None else Shuffled(size, seed, taken), plan


def _may_change_data(name: str, node: Any) -> bool:
    """Whether a callback may change a dataset between epochs, which only new workers would see.

    It cannot if its code names neither `run.data` nor anything of the user's outside itself.
    """
    if not (isinstance(node, dict) and node.get("_target_")):
        return False
    target = locate(node, f"callbacks.{name}")
    if not inspect.isclass(target) or any(isinstance(v, dict | list) for v in node.values()):
        return True
    words, module_level = set[str](), []
    for kind in target.__mro__:
        if not kind.__module__.startswith(("anyrank.", "builtins")):
            try:
                named = set(re.findall(r"\w+", inspect.getsource(kind).partition(":")[2]))
            except (OSError, TypeError):  # It was typed into a prompt.
                return True
            words |= named
            module = vars(inspect.getmodule(kind))
            module_level += [module[word] for word in named & module.keys()]
    return bool(words & {"after_step", "after_evaluation"}) and (
        bool(words & _WAYS_TO_DATA) or not all(map(_is_constant_or_library, module_level))
    )


def _is_constant_or_library(value: Any) -> bool:
    if inspect.ismodule(value):
        return not is_users_module(value.__name__)
    if inspect.isclass(value) or inspect.isroutine(value):
        return not is_users_module(value.__module__ or "")
    return isinstance(value, int | float | str)
