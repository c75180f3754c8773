"""Building a user's stream for each lane, and finding out from its first samples what it allows."""

import copy
import math
import re
import sys
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch.distributed as dist

from ...general_util.errors import UserError
from ...general_util.patches import patched
from ...general_util.seeding import keeping_generators
from ...general_util.tensors import cpu_copy
from ...trainer.config.data_nodes import sampler_key
from ...trainer.config.schema import Node, Settings
from ...trainer.runs.weights import decode, encode
from ..order import BatchPlan
from ..samples import StreamSource
from ..source import build_dataset, number_of, takes_lanes
from .reading import BLOCK, Lane, Watchdog, checksum_of


@dataclass(frozen=True)
class FirstSamples:
    """They stand for a stream wherever anyrank looks at a few samples."""

    held: list[Any]
    classes: Any

    def __len__(self) -> int:
        return len(self.held)

    def __getitem__(self, index: int) -> Any:
        return copy.deepcopy(self.held[index])


def open_stream(
    settings: Settings, node: Node, key: str, built: Any
) -> tuple[FirstSamples, StreamSource]:
    """`built` is the node's stream, which has not been read."""
    lanes = (settings.data.lanes or 1) if key == "train" else 1
    if is_sharded := lanes > 1 and not takes_lanes(node, key):
        _check_can_be_sharded(built, lanes)
    build = partial(_shard if is_sharded else build_dataset, node, key, lanes=lanes)
    source = StreamSource(f"data.{key}", build, lanes, number_of(key))
    count = max(BLOCK, settings.trainer.batch_size if settings.trainer.overfit else 0)

    def read(number: int) -> tuple[list[Any], Lane]:
        lane = Lane(source, number, seed=0)
        lane.begin(0)
        with Watchdog(source.key, settings.dist.timeout_s) as watchdog:
            return [sample for sample, _ in watchdog.next(map(lane.take, [count]))], lane

    def gives_first(number: int) -> bool:
        return checksum_of(read(number)[0]) == checksum_of(first)

    calls, get_world_size = list[Any](), dist.get_world_size

    def noting_calls(group: Any = None) -> int:
        calls.append(group)
        return get_world_size(group)

    with keeping_generators(), patched("torch.distributed.get_world_size", noting_calls):
        for number in range(lanes):
            first, lane = read(number)
            if first:
                break
        else:
            raise UserError(f"data.{key} ({node['_target_']}) has no samples.")
        if not gives_first(number):
            if is_sharded:
                raise UserError(
                    f"data.{key} has another order each time that it is built, so its lanes would "
                    "not share out the shards.\nGive its shuffle a seed."
                )
            source = replace(source, reseeds=True)
            first = read(number)[0]
            source = replace(source, repeats=gives_first(number))
        if number + 1 < lanes and gives_first(number + 1):
            raise UserError(
                f"lanes {number} and {number + 1} of data.{key} give the same samples.\nLet each "
                "read its own part, such as files[lane::lanes]."
            )
        if key == "train":
            source = replace(
                source,
                copy_state=_copy if _has_state(lane.stream) else None,
                lengths=_lengths_of(source) if isinstance(built, Sized) else None,
                checks_lengths=bool(settings.trainer.max_epochs),
            )
    first_samples = FirstSamples(first, getattr(built, "classes", None))
    return first_samples, replace(source, asks_for_rank=bool(calls))


def _shard(node: Node, key: str, lane: int, lanes: int) -> Any:
    """A lane's part of a stream of the `datasets` library."""
    stream = build_dataset(node, key)
    # `shard` would share a `skip` or a `take` out among the lanes, which leaves other samples.
    if re.search(r"'(skipped|taken|num_taken)':", repr(stream.state_dict())):
        return stream.filter(lambda _, index: index % lanes == lane, with_indices=True)
    return stream.shard(lanes, lane)


def _check_can_be_sharded(stream: Any, lanes: int) -> None:
    kinds: Any = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    if not isinstance(stream, kinds):
        raise UserError(
            f"data.lanes={lanes} needs a stream that can be split.\nLet its constructor take "
            "`lane` and `lanes`, or leave data.lanes out."
        )
    if stream.num_shards < lanes:
        raise UserError(
            f"data.lanes={lanes} exceeds the stream's {stream.num_shards} shards.\nUse fewer lanes."
        )


def _copy(state: Any) -> Any:
    return decode(encode(state, "the stream's state", cpu_copy), lambda tensor: tensor)


def _has_state(stream: Any) -> bool:
    # If a checkpoint cannot hold it, reading the stream again gives the same run.
    with suppress(UserError, NotImplementedError):
        if hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict"):
            _copy(stream.state_dict())
            return True
    return False


def _lengths_of(source: StreamSource) -> tuple[int, ...] | None:
    try:
        lengths = tuple(len(source.build(lane)) for lane in range(source.lanes))
    except (TypeError, NotImplementedError):  # As from a DataLoader or a ChainDataset.
        return None
    return lengths if any(lengths) else None


def planned_stream(source: StreamSource, settings: Settings, plan: BatchPlan) -> BatchPlan:
    data, trainer, scheduler = settings.data, settings.trainer, settings.scheduler
    for key, is_given in (
        (f"data.{sampler_key(data)}", sampler_key(data)),
        ("data.shuffle=true", data.shuffle),
        ("trainer.group_by_length", trainer.group_by_length),
    ):
        if is_given:
            raise UserError(f"{key} needs indices, and data.train is a stream.\nLeave it out.")
    steps = 0
    if source.lengths:
        rounded = math.floor if data.drop_last else math.ceil
        shares = source.shares_of(plan.batch_size)
        steps = max(rounded(a / b) for a, b in zip(source.lengths, shares, strict=True))
    elif trainer.max_epochs or not trainer.max_steps:
        raise UserError(
            "data.train is a stream without a length, so its epochs cannot be counted.\nSet "
            "trainer.max_steps and no trainer.max_epochs, or give it a __len__."
        )
    elif scheduler.name == "step" or (scheduler.name == "multistep" and scheduler.milestones):
        raise UserError(
            f"scheduler={scheduler.name} goes by epochs, and data.train is a stream without a "
            "length.\nUse a schedule over steps, such as scheduler=cosine."
        )
    return replace(plan, epoch_size=steps * plan.batch_size or None)


def describe_stream(source: StreamSource, workers: int) -> str:
    lanes = "one lane" if source.lanes == 1 else f"{source.lanes} lanes"
    resuming = (
        "Resuming loads its state, and reads it again only if that fails a check."
        if source.copy_state
        else "It has no state_dict that a checkpoint can hold, so resuming reads it again."
    )
    idle = " Only one process can read a lane." if workers > source.lanes else ""
    return f"The stream has {lanes}. {resuming}{idle}"
