"""Building a run's feeds from its settings, and measuring the samples' lengths for them."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ..general_util import UserError
from ..general_util.distributed.world import World
from ..general_util.seeding import Stream, derive
from ..trainer.config import Settings, is_set, task_kind
from ..trainer.config.schema import EVAL_BATCH_SIZE, sampler_key
from .batch import MicroBatch, Span
from .batch_feed import Feed
from .images.transforms import Augmentation, normalizer_for
from .order import BatchPlan, InTurn, Mixed, Mixture, Order, SamplerOrder, Shuffled, sources_of
from .read_samples import DatasetSamples, Samples, peek
from .source import callable_for
from .splits import DataInfo, Splits
from .streams.batch_feed import StreamFeed, planned_stream
from .text.datasets import TokenBlocks

_MAX_MEASURED_SAMPLES = 1_000_000


def example_of(samples: Samples, info: DataInfo) -> MicroBatch:
    """Two samples on the CPU, to try a copy of the model on."""
    (data,) = peek(samples, [[0, len(samples) - 1]])
    if normalizer := normalizer_for(info, torch.device("cpu"), samples=samples):
        data = normalizer(data[0]), data[1]
    return MicroBatch(data, Span(0, 2, 0))


def is_augmented(settings: Settings) -> bool:
    """Whether the built-in augmentation changes the training images."""
    data = settings.data
    return bool(data.augment or data.crop_padding or data.flip) and not settings.trainer.overfit


def training_feed(
    samples: Samples,
    info: DataInfo,
    settings: Settings,
    world: World,
    micro_batch_size: int,
    channels_last: bool,
) -> Feed:
    data, trainer, mesh = settings.data, settings.trainer, world.mesh
    batch_transform = callable_for(data, "batch_transform", num_classes=info.num_outputs)
    # Overfitting repeats its one batch unchanged, and has no epochs.
    epoch, batch = (None, len(samples)) if trainer.overfit else (len(samples), trainer.batch_size)
    plan = BatchPlan(epoch, batch, micro_batch_size, mesh.data, mesh.data_rank)
    options: dict[str, Any] = {"seed": settings.seed, "channels_last": channels_last}
    options["batch_transform"] = None if trainer.overfit else batch_transform
    if samples.stream:
        plan = planned_stream(samples.stream, settings, plan)
        return StreamFeed(samples, plan, settings, world, **options)
    normalizer = normalizer_for(info, world.device, channels_last, samples)
    if normalizer and (data.crop_padding or data.flip) and not trainer.overfit:
        key = derive(settings.seed, Stream.ALTERNATION) if data.flip == "alternate" else None
        options["augmentation"] = Augmentation(data.crop_padding, bool(data.flip), key)
    if data.augment and isinstance(samples, DatasetSamples) and world.device.type != "cpu":
        samples = replace(samples, workers=data.num_workers)  # They crop while the device trains.
    order, plan = _ordered(samples, settings, world, plan)
    if trainer.group_by_length:
        options["lengths"] = _per_sample(samples, "lengths", _size, world, "group_by_length")
    # A callback may change a dataset between epochs, which only new workers would see.
    options["keeps_workers"] = not any(map(is_set, (settings.callbacks or {}).values()))
    return Feed(samples, plan, world.device, order, normalizer=normalizer, **options)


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
    # Users' code may pad, mask or combine within a batch, so there the cuts ignore the ranks.
    is_built_in = not settings.data.source.is_code and task_kind(settings.task) != "custom"
    is_built_in &= str(settings.model["_target_"]).startswith("anyrank.") and not trainer.bitwise
    limit = (trainer.max_eval_batches or 0) * (trainer.eval_batch_size or EVAL_BATCH_SIZE) or None
    loss_batch_size, feeds = trainer.eval_batch_size or trainer.batch_size, dict[str, Feed]()
    for name, samples in splits.items():
        count = min(len(samples), limit or len(samples))
        size = min(micro_batch_size, math.ceil(count / mesh.data) if is_built_in else sys.maxsize)
        batch_size = loss_batch_size if combines else size * mesh.data
        epoch_size = limit if samples.stream else count
        plan = BatchPlan(epoch_size, batch_size, size, mesh.data, mesh.data_rank)
        if not samples.stream:
            order = InTurn(len(samples))
            scale = normalizer_for(info, world.device, channels_last, samples)
            feeds[name] = Feed(samples, plan, world.device, order, channels_last, normalizer=scale)
        elif name == "train":
            raise UserError("the training stream may have no end.\nName a held-out split.")
        else:
            feeds[name] = StreamFeed(samples, plan, settings, world, channels_last=channels_last)
    return feeds


def _ordered(
    samples: Samples, settings: Settings, world: World, plan: BatchPlan
) -> tuple[Order, BatchPlan]:
    """`plan` is for one pass over the samples in each epoch."""
    data, size = settings.data, len(samples)
    if settings.trainer.overfit:
        return InTurn(size), plan
    if sampler_key(data):
        order = SamplerOrder(samples, settings, world, plan)
        return order, order.plan
    if not (taken := size - size % plan.batch_size if data.drop_last else size):
        raise UserError(
            f"data.drop_last leaves no batch of the {size:,} training samples.\n"
            "Lower trainer.batch_size."
        )
    plan = replace(plan, epoch_size=taken)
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
    return InTurn(taken) if seed is None else Shuffled(size, seed, taken), plan


def _datasets_of(samples: Any) -> list[Any]:
    return samples.dataset.datasets if isinstance(samples.dataset, Mixture) else [samples.dataset]


def counted_tokens_of(samples: Any, task: Any, world: World) -> Any:
    """For each sample, or one number where all are blocks of one length."""
    if all(isinstance(dataset, TokenBlocks) for dataset in _datasets_of(samples)):
        return int(_datasets_of(samples)[0].counted_tokens[0])

    def count(sample: Any) -> int:
        return int(task.count((samples.collate or default_collate)([sample])))

    return _per_sample(samples, "counted_tokens", count, world, "max_tokens")


def _per_sample(
    samples: Any, name: str, measure: Callable[[Any], int], world: World, key: str
) -> np.ndarray:
    """The attribute `name`, if all datasets have it. Otherwise each rank measures a share."""
    arrays: list[Any] = [getattr(dataset, name, None) for dataset in _datasets_of(samples)]
    if all(array is not None for array in arrays):
        if list(map(np.shape, arrays)) != [(len(dataset),) for dataset in _datasets_of(samples)]:
            raise UserError(
                f"the dataset's `{name}` does not hold a number for each of its samples.\nCorrect "
                "it, or rename it, and the samples will be measured."
            )
        return np.concatenate(arrays, dtype=np.float64)[samples.indices]
    if len(samples) > _MAX_MEASURED_SAMPLES:
        raise UserError(
            f"trainer.{key} measures at most {_MAX_MEASURED_SAMPLES:,} samples.\nLeave it out, or "
            f"give the dataset a `{name}` list, with a number for each sample."
        )
    share = np.array_split(np.arange(len(samples)), world.size)[world.rank]
    numbers = [number for listed in samples.each(measure).scan(share, 64) for number in listed]
    return np.concatenate(world.gather(np.array(numbers, np.float64)))


def _size(value: Any) -> int:
    """The numbers and characters in a sample."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return math.prod(value.shape)
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return sum(1 if type(item) is int else _size(item) for item in value)
    return len(value) if isinstance(value, str | bytes) else 1
