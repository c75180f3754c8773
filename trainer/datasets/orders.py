"""The order of the training samples, and the plan that cuts it into batches."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, TensorDataset

from ...data.mixture import Mixed, sources_of
from ...data.order import BatchPlan, DrawnPlan, InTurn, Order, Shuffled
from ...data.samplers import Drawn, UsersSampler
from ...data.samples import AllIndices, Samples, TensorSamples
from ...data.splits import DataInfo
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..config.data_nodes import sampler_key
from ..config.schema import Node, Settings
from ..storage.record import Record
from ..targets.build import build, locate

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
