"""The order that a user's sampler or batch sampler gives.

It is drawn twice: once at the start, to count the run's steps, and again as training goes. Both
begin at the first epoch with a new sampler, so one that remembers earlier epochs resumes exactly.
"""

import bisect
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Sized
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler, TensorDataset

from ..general_util.distributed.world import World
from ..general_util.errors import UserError
from ..general_util.logger import get_child_logger
from ..general_util.seeding import Stream, derive, generators_in, keeping_generators
from ..trainer.config.data_nodes import sampler_key
from ..trainer.config.schema import Settings
from ..trainer.config.targets import build, locate
from ..trainer.runs.run_folder import Record
from .order import BatchPlan, Order
from .samples import Samples, TensorSamples, seed_generators
from .splits import DataInfo

log = get_child_logger("data")
_WINDOW_SAMPLES = 2**16
MAX_PASSES, MIN_ENDLESS = 100, 10**7
"""An epoch without a length is taken for endless past both: so often the dataset, and so long."""
_ANYRANK_SPLITS = (
    "anyrank splits each batch over the ranks itself.\nGive the order of the whole run: leave "
    "DistributedSampler out, and take no rank into account."
)


class Window(NamedTuple):
    """Some whole batches of one epoch."""

    places: np.ndarray
    sizes: np.ndarray

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.sizes.data, zlib.crc32(self.places.data))


@dataclass(frozen=True, kw_only=True)
class SamplerPlan(BatchPlan):
    """The batches that a sampler gives, for the whole run."""

    starts: np.ndarray
    """The position of each step's batch."""
    parts: int | None
    """If set, a batch of any size is cut into so many micro-batches."""

    def epoch_of(self, step: int) -> int:
        return bisect.bisect_right(self.epoch_ends, step)

    def end_of_epoch(self, step: int) -> int:
        return self.epoch_ends[self.epoch_of(step)]

    def part_size(self, samples: int) -> int:
        return math.ceil(samples / self.parts) if self.parts else self.micro_batch_size

    def start_of(self, step: int) -> int:
        return int(self.starts[step])


class SamplerOrder:
    """Collective. An `Order` that holds only the stretch in use."""

    def __init__(self, samples: Samples, settings: Settings, world: World, plan: BatchPlan) -> None:
        self._settings, name = settings, str(sampler_key(settings.data))
        self._key, self._node = f"data.{name}", getattr(settings.data, name)
        self._gives_batches = name == "batch_sampler"
        # Whole, since a sampler may go by any attribute.
        self._dataset: Any = getattr(samples, "dataset", None)
        if isinstance(samples, TensorSamples):
            self._dataset = TensorDataset(samples.inputs, samples.targets)
            vars(self._dataset).update(targets=samples.targets, labels=samples.targets)
        self._place_of: np.ndarray | None = None
        """Each index's place in the training split, or -1, if that is a part of the dataset."""
        if len(samples) < len(self._dataset):
            self._place_of = np.full(len(self._dataset), -1)
            self._place_of[samples.indices] = np.arange(len(samples))
            log.info(
                f"Where {self._key} draws a sample outside the training split, it is left out."
            )
        self.checksums: list[int] = []
        self.plan = self._drawn_plan(plan)
        if any(world.gather(world.broadcast(self.checksums) != self.checksums)):
            raise UserError(
                f"{self._key} gives another order on each rank, and {_ANYRANK_SPLITS} Sort any set "
                "that it goes through, and draw from a global generator or one that it holds."
            )
        self._begin()

    def _begin(self) -> None:
        self._coming = zip(self.checksums, filter(None, self._windows()), strict=False)
        self._kept, self._first = np.empty(0, np.int64), 0

    def at(self, start: int, stop: int) -> np.ndarray:
        if start < self._first:
            self._begin()
        while stop > self._first + len(self._kept):
            # The step that is being trained may lie in the stretch that was asked for before.
            dropped = min(max(start - 3 * _WINDOW_SAMPLES - self._first, 0), len(self._kept))
            self._kept = np.concatenate([self._kept[dropped:], self._draw_again()])
            self._first += dropped
        return self._kept[start - self._first : stop - self._first]

    def _drawn_plan(self, plan: BatchPlan) -> SamplerPlan:
        """It goes through the whole run, and notes the checksums."""
        trainer, steps, sizes, ends = self._settings.trainer, 0, [np.zeros(1, np.int64)], []
        for window in self._windows():
            if window is None:
                ends.append(steps)
                if len(ends) == trainer.max_epochs or steps == trainer.max_steps:
                    break
                continue
            self.checksums.append(window.checksum)
            sizes.append(window.sizes)
            steps += len(window.sizes)
            if trainer.max_steps and steps > trainer.max_steps:
                ends.append(trainer.max_steps + 1)  # The run does not finish this epoch.
                break
        scales = self._gives_batches and trainer.micro_batch_size is None
        return SamplerPlan(
            **asdict(replace(plan, epoch_size=None, epoch_ends=tuple(ends))),
            starts=np.concatenate(sizes).cumsum(),
            parts=math.ceil(plan.batch_size / plan.micro_batch_size) if scales else None,
        )

    def _draw_again(self) -> np.ndarray:
        checksum, window = next(self._coming)
        if window.checksum != checksum:
            raise UserError(
                f"{self._key} gives another order each time that it is built, so the run "
                "could be neither resumed nor shared by ranks.\nDraw from the global generator of "
                "torch, NumPy or Python, or from one that the sampler holds, and let the order "
                "depend on the epoch but not on training."
            )
        return window.places

    def _build(self) -> Iterable[Any]:
        node, key, size = self._node, self._key, self._settings.trainer.batch_size
        offered = {"dataset": self._dataset, "data_source": self._dataset, "batch_size": size}
        target = locate(node, key)
        is_distributed = isinstance(target, type) and issubclass(target, DistributedSampler)
        sampler = None if is_distributed else build(node, key, **offered)
        inner = getattr(sampler, "sampler", None)
        if is_distributed or any(isinstance(s, DistributedSampler) for s in (sampler, inner)):
            raise UserError(f"{key} is a DistributedSampler, and {_ANYRANK_SPLITS}")
        if not isinstance(sampler, Iterable):
            raise UserError(
                f"{key}._target_={node['_target_']} gives no sampler.\nReturn an iterable."
            )
        return sampler

    def _windows(self) -> Iterator[Window | None]:
        """Without end. None marks the end of an epoch."""
        with keeping_generators():
            seed_generators(derive(self._settings.seed, Stream.ORDER), ())
            sampler = self._build()
        held = generators_in(sampler)
        may_be_long = self._settings.trainer.max_steps or isinstance(sampler, Sized)
        limit = max(MAX_PASSES * len(self._dataset), MIN_ENDLESS)
        for epoch in itertools.count():
            windows, drawn = self._epoch(sampler, epoch), 0
            for number in itertools.count():
                with keeping_generators():
                    seed_generators(derive(self._settings.seed, Stream.ORDER, epoch, number), held)
                    if (window := next(windows, None)) is None:
                        break
                drawn += len(window.places)
                if drawn > limit and not may_be_long:
                    raise UserError(
                        f"{self._key} has given over {limit:,} samples in one epoch.\nIf it has no "
                        "end, set trainer.max_steps. If it has, give it a __len__."
                    )
                yield window
            if not drawn:
                raise UserError(
                    f"{self._key} gives no batch in epoch {epoch + 1}.\nLet its __iter__ begin "
                    "anew each time, which a generator does not, and give a batch's worth of "
                    "indices."
                )
            yield None

    def _epoch(self, sampler: Iterable[Any], epoch: int) -> Iterator[Window]:
        # torch's BatchSampler does not pass it on.
        for holder in (sampler, getattr(sampler, "sampler", None)):
            if callable(set_epoch := getattr(holder, "set_epoch", None)):
                set_epoch(epoch)
                break
        yield from (self._joined if self._gives_batches else self._cut)(iter(sampler))

    def _cut(self, drawn: Iterator[Any]) -> Iterator[Window]:
        places, size = np.empty(0, np.int64), self._settings.trainer.batch_size
        while indices := list(itertools.islice(drawn, _WINDOW_SAMPLES)):
            places = np.concatenate([places, self._places(indices)])
            if count := len(places) // size:
                yield Window(places[: count * size], np.full(count, size))
                places = places[count * size :]
        if len(places) and not self._settings.data.drop_last:
            yield Window(places, np.array([len(places)]))

    def _joined(self, drawn: Iterator[Any]) -> Iterator[Window]:
        batches, count = list[np.ndarray](), 0
        for places in filter(len, map(self._places, drawn)):
            batches.append(places)
            if (count := count + len(places)) >= _WINDOW_SAMPLES:
                yield Window(np.concatenate(batches), np.array([*map(len, batches)]))
                batches, count = [], 0
        if batches:
            yield Window(np.concatenate(batches), np.array([*map(len, batches)]))

    def _places(self, drawn: Any) -> np.ndarray:
        try:
            indices = np.array(list(drawn))
        except (TypeError, ValueError):
            indices = np.array(None)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise UserError(
                f"{self._key} gives {drawn if self._gives_batches else drawn[0]!r:.60}.\n"
                "data.sampler must give whole numbers, and data.batch_sampler lists of them."
            )
        indices = indices.astype(np.int64)
        if len(stray := indices[(indices < 0) | (indices >= len(self._dataset))]):
            raise UserError(
                f"{self._key} gives the index {stray[0]}, and the dataset has "
                f"{len(self._dataset):,} samples.\nLet it take `dataset`, and go by that."
            )
        places = indices if self._place_of is None else self._place_of[indices]
        return places[places >= 0]


def with_checked_order(
    info: DataInfo, order: Order, settings: Settings, stored: Record | None
) -> DataInfo:
    """A sampler may repeat within a process, and yet differ in the next: a set of text does."""
    if not isinstance(order, SamplerOrder):
        return info
    name = f"train: order of seed {settings.seed} in batches of {settings.trainer.batch_size}"
    before, now = DataInfo.of(stored) or info, str(order.checksums[0])
    has_trained = stored and stored.step and before.fingerprint == info.fingerprint
    has_changed = has_trained and (before.checksums or {}).get(name, now) != now
    if has_changed and not settings.data.allow_changed:
        raise UserError(
            f"data.{sampler_key(settings.data)} gives another order than when the run began.\n"
            "Sort any set that it goes through, or go on with data.allow_changed=true."
        )
    return replace(info, checksums={**(info.checksums or {}), name: now})
