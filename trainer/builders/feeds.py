"""Building the feeds that turn splits into batches."""

import math

import torch

from ...data.feed import Feed
from ...data.order import BatchPlan
from ...data.samples import Samples
from ...data.splits import DataInfo, Splits
from ...data.transforms import Augmentation, Normalizer
from ...general_util.distributed.world import World
from ..config.schema import Settings
from .auto import Choices


def normalizer_for(
    info: DataInfo, device: torch.device, channels_last: bool = False
) -> Normalizer | None:
    if info.mean is None or info.std is None:
        return None
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return Normalizer(info.mean, info.std, device, layout)


def training_feed(
    samples: Samples, info: DataInfo, settings: Settings, world: World, choices: Choices
) -> Feed:
    trainer, mesh = settings.trainer, world.mesh
    count, batch_size = len(samples), trainer.batch_size
    augmentation = Augmentation(settings.data.crop_padding, settings.data.flip)
    if trainer.overfit:  # One long epoch of the one batch.
        count, batch_size = count * (trainer.max_steps or 100), count
    return Feed(
        samples,
        BatchPlan(count, batch_size, choices.micro_batch_size, mesh.data, mesh.data_rank),
        world.device,
        seed=settings.seed,
        shuffle=not trainer.overfit,
        normalizer=normalizer_for(info, world.device, choices.channels_last),
        augmentation=augmentation if info.mean and not trainer.overfit else None,
        channels_last=choices.channels_last,
    )


def evaluation_feeds(
    splits: Splits, info: DataInfo, settings: Settings, world: World, channels_last: bool
) -> dict[str, Feed]:
    trainer, mesh = settings.trainer, world.mesh
    feeds = {}
    for name, samples in splits.items():
        size = trainer.eval_batch_size
        count = min(len(samples), size * (trainer.max_eval_batches or len(samples)))
        if not trainer.bitwise:  # There the cuts, like all else, must not depend on the ranks.
            size = min(size, math.ceil(count / mesh.data))
        feeds[name] = Feed(
            samples,
            BatchPlan(count, size * mesh.data, size, mesh.data, mesh.data_rank),
            world.device,
            normalizer=normalizer_for(info, world.device, channels_last),
            channels_last=channels_last,
        )
    return feeds
