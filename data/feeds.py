"""Building the feeds that turn splits into batches."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, TensorDataset

from ..general_util.distributed.world import World
from ..general_util.errors import UserError
from ..general_util.logger import get_child_logger
from ..general_util.seeding import Stream, derive
from ..trainer.config.data_nodes import sampler_key
from ..trainer.config.schema import EVAL_BATCH_SIZE, Node, Settings
from ..trainer.config.targets import build, locate
from ..trainer.config.task_kinds import task_kind
from ..trainer.runs.record import Record
from ..trainer.tasks.task import Task
from .batch import MicroBatch
from .custom import peek
from .feed import Augmentation, Feed, Normalizer
from .mixture import Mixed, Mixture, sources_of
from .order import BatchPlan, DrawnPlan, InTurn, Order, Shuffled, Span
from .samplers import Drawn, UsersSampler
from .samples import AllIndices, DatasetSamples, Samples, TensorSamples
from .source import callable_for
from .splits import DataInfo, Splits
from .streams.feed import Reading, StreamFeed
from .streams.source import planned_stream
from .text.datasets import TokenisedText
from .text.token_files import TokenBlocks

# The order of the training samples, and the plan that cuts it into batches.


log = get_child_logger("data")
_DOES_THE_SPLITTING = (
    "anyrank splits each batch over the ranks itself.\nGive the order of the whole run: leave "
    "DistributedSampler out, and take no rank into account."
)


def ordered(
    samples: Samples, settings: Settings, world: World, plan: BatchPlan
) -> tuple[Order, BatchPlan]:
    """`plan` is for one pass over the samples in each epoch."""
    data, size = settings.data, len(samples)
    if key := sampler_key(data):
        return _drawn(samples, settings, world, plan, key)
    if data.drop_last:
        if size < plan.batch_size:
            raise UserError(
                f"data.drop_last leaves no batch of the {size:,} training samples.\n"
                "Lower trainer.batch_size."
            )
        plan = replace(plan, epoch_size=size - size % plan.batch_size)
    seed = None if data.shuffle is False else settings.seed
    if sources := sources_of(samples):
        sizes = {name: len(own) for name, own in sources.items()}
        weights = data.weights or sizes
        if empty := [name for name in sizes if weights[name] and not sizes[name]]:
            raise UserError(
                f"no sample of data.train.{empty[0]} is left to train on.\nRaise data.train_size, "
                "or hold samples out in data.val instead."
            )
        return Mixed(sizes, [weights[name] for name in sizes], seed), plan
    taken = plan.epoch_size or size
    return InTurn(taken) if seed is None else Shuffled(size, seed, taken), plan


def _drawn(
    samples: Samples, settings: Settings, world: World, plan: BatchPlan, key: str
) -> tuple[Order, BatchPlan]:
    data, trainer, place_of = settings.data, settings.trainer, None
    dataset: Any
    if isinstance(samples, TensorSamples):
        dataset = TensorDataset(samples.inputs, samples.targets)
        dataset.targets = dataset.labels = samples.targets
    else:
        # The whole dataset, since a sampler may go by any of its attributes.
        dataset = samples.dataset
        if not isinstance(samples.indices, AllIndices) and len(samples) < len(dataset):
            place_of = np.full(len(dataset), -1)
            place_of[samples.indices] = np.arange(len(samples))
            log.info(f"Where data.{key} draws a sample outside the training split, it is left out.")
    offered = {"dataset": dataset, "data_source": dataset, "batch_size": plan.batch_size}
    sampler = UsersSampler(
        f"data.{key}",
        partial(_build_sampler, getattr(data, key), f"data.{key}", offered),
        settings.seed,
        plan.batch_size if key == "sampler" else None,
        bool(data.drop_last),
        len(dataset),
        place_of,
    )
    order = Drawn(sampler, trainer.max_epochs, trainer.max_steps)
    if any(world.gather(world.broadcast(order.checksums) != order.checksums)):
        raise UserError(
            f"data.{key} gives another order on each rank, and {_DOES_THE_SPLITTING} Sort any set "
            "that it goes through, and draw from a global generator or one that it holds."
        )
    scales = key == "batch_sampler" and trainer.micro_batch_size is None
    cut = plan.batch_size, plan.micro_batch_size, plan.data_ranks, plan.data_rank
    return order, DrawnPlan(None, *cut, order.starts, tuple(order.epoch_ends), scales)


def _build_sampler(node: Node, key: str, offered: dict[str, Any]) -> Iterable[Any]:
    target = locate(node, key)
    is_distributed = isinstance(target, type) and issubclass(target, DistributedSampler)
    sampler = None if is_distributed else build(node, key, **offered)
    inner = getattr(sampler, "sampler", None)
    if is_distributed or any(isinstance(own, DistributedSampler) for own in (sampler, inner)):
        raise UserError(f"{key} is a DistributedSampler, and {_DOES_THE_SPLITTING}")
    if not isinstance(sampler, Iterable):
        raise UserError(f"{key}._target_={node['_target_']} gives no sampler.\nReturn an iterable.")
    return sampler


def with_checked_order(
    info: DataInfo, order: Order, settings: Settings, stored: Record | None
) -> DataInfo:
    """A sampler may repeat within a process, and yet differ in the next: a set of text does."""
    if not isinstance(order, Drawn):
        return info
    name = f"train: order of seed {settings.seed} in batches of {settings.trainer.batch_size}"
    before, now = (
        DataInfo(**stored.data) if stored and stored.data else info,
        str(order.checksums[0]),
    )
    has_trained = stored and stored.step and before.fingerprint == info.fingerprint
    has_changed = has_trained and (before.checksums or {}).get(name, now) != now
    if has_changed and not settings.data.allow_changed:
        raise UserError(
            f"data.{sampler_key(settings.data)} gives another order than when the run began.\n"
            "Sort any set that it goes through, or go on with data.allow_changed=true."
        )
    return replace(info, checksums={**(info.checksums or {}), name: now})


# The length of each training sample, for trainer.group_by_length and trainer.max_tokens.


_MAX_MEASURED_SAMPLES = 1_000_000
_SAMPLES_PER_REQUEST = 64


@dataclass(frozen=True)
class _Mapped:
    """Numbers of a split's samples, from its datasets' mapped files, of which it copies none."""

    arrays: list[np.ndarray]
    indices: Any

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        indices, start = self.indices[places], 0
        found = np.zeros(len(indices), np.int64)
        for array in self.arrays:
            is_own = (indices >= start) & (indices < start + len(array))
            found[is_own] = array[indices[is_own] - start]
            start += len(array)
        return found


def _files_of(samples: DatasetSamples) -> list[Any]:
    """The datasets of data=text and data=tokens, unless one of the user's is among them."""
    datasets = (
        samples.dataset.datasets if isinstance(samples.dataset, Mixture) else [samples.dataset]
    )
    return datasets if all(isinstance(d, TokenisedText | TokenBlocks) for d in datasets) else []


def lengths_of(samples: Samples, world: World) -> Any:
    """The dataset's own `lengths`, or else the ranks measure a share of the samples each."""
    assert isinstance(samples, DatasetSamples)
    if files := _files_of(samples):
        return _Mapped([own.lengths for own in files], samples.indices)
    if (listed := getattr(samples.dataset, "lengths", None)) is not None:
        lengths = _checked(listed, len(samples.dataset))[samples.indices]
    elif len(samples) > _MAX_MEASURED_SAMPLES:
        raise UserError(
            f"trainer.group_by_length measures at most {_MAX_MEASURED_SAMPLES:,} samples.\n"
            "Give the dataset a `lengths` list, with a number for each sample."
        )
    else:
        lengths = _measured(samples, world, _sizes)
    if lengths.min() == lengths.max():
        log.warning(
            "all samples have one length, so trainer.group_by_length saves nothing. Pad them in "
            "data.collate rather than in the dataset."
        )
    return lengths


def counted_tokens_of(samples: Samples, task: Task, world: World) -> Any:
    """For each sample, or one number where all are blocks of one length."""
    assert isinstance(samples, DatasetSamples)
    if files := _files_of(samples):
        if all(isinstance(own, TokenBlocks) for own in files):
            return int(files[0].counted_tokens[0])
        return _Mapped([own.counted_tokens for own in files], samples.indices)
    if len(samples) > _MAX_MEASURED_SAMPLES:
        raise UserError(
            f"trainer.max_tokens counts the tokens of at most {_MAX_MEASURED_SAMPLES:,} samples of "
            "a dataset of your own.\nUse trainer.max_steps, or data=text or data=tokens."
        )
    collate = samples.collate or torch.utils.data.default_collate
    return _measured(samples, world, lambda some: [int(task.count(collate([s]))) for s in some])


def _measured(samples: DatasetSamples, world: World, measure: Any) -> np.ndarray:
    share = torch.arange(len(samples)).tensor_split(world.size)[world.rank]
    requests = ((places, 0) for places in share.split(_SAMPLES_PER_REQUEST) if len(places))
    found = replace(samples, collate=measure, is_lazy=False).fetch(requests)
    own = np.fromiter((number for some in found for number in some), np.float64)
    return np.concatenate(world.gather(own))


def _checked(listed: Any, count: int) -> np.ndarray:
    try:
        return np.asarray(listed, dtype=np.float64).reshape(count)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"the dataset's `lengths` does not hold a number for each of its {count:,} samples.\n"
            "Correct it, or rename it, and the samples will be measured."
        ) from error


def _sizes(samples: list[Any]) -> list[int]:
    return [_size(sample) for sample in samples]


def _size(value: Any) -> int:
    """The numbers and characters in a sample."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return math.prod(value.shape)
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return sum(1 if type(item) is int else _size(item) for item in value)
    return len(value) if isinstance(value, str | bytes) else 1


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
