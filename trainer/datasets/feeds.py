"""Building the feeds that turn splits into batches."""

import math
from dataclasses import replace
from typing import Any

import torch

from ...data.batch import MicroBatch
from ...data.feed import Feed
from ...data.order import BatchPlan, Span
from ...data.samples import DatasetSamples, Samples
from ...data.splits import DataInfo, Splits
from ...data.streams.feed import Reading, StreamFeed
from ...data.transforms import Augmentation, Normalizer
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.seeding import Stream, derive
from ..config.batches import EVAL_BATCH_SIZE
from ..config.schema import Settings
from ..tasks.kinds import task_kind
from .lengths import lengths_of
from .orders import ordered
from .own import peek
from .source import callable_for
from .streams import planned_stream


def normalizer_for(
    info: DataInfo,
    device: torch.device,
    channels_last: bool = False,
    samples: Samples | None = None,
) -> Normalizer | None:
    """None unless the inputs are pixels that no transform of the user's has prepared."""
    if info.mean is None or info.std is None or getattr(samples, "transform", None):
        return None
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return Normalizer(info.mean, info.std, device, layout)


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
        return StreamFeed(
            samples, *planned_stream(samples.stream, settings, world, plan), **options
        )
    if not trainer.overfit:
        order, plan = ordered(samples, settings, world, plan)
    return Feed(
        samples,
        plan,
        world.device,
        **options,
        order=order,
        normalizer=normalizer,
        augmentation=augmentation if normalizer and not trainer.overfit else None,
        lengths=lengths_of(samples, world) if trainer.group_by_length else None,
        # A callback may change the dataset between epochs, which only new workers would see.
        keeps_workers=not settings.callbacks,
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
            reading = Reading(world, settings.dist.timeout_s, is_held_out=True)
            feeds[name] = StreamFeed(samples, plan, reading, channels_last=channels_last)
            continue
        feeds[name] = Feed(
            samples,
            plan,
            world.device,
            normalizer=normalizer_for(info, world.device, channels_last, samples),
            channels_last=channels_last,
        )
    return feeds
