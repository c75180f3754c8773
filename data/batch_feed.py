"""A feed is anyrank's DataLoader: a split's samples as batches on the device, from any step."""

import itertools
import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..general_util.accelerator import accelerator_of
from ..general_util.seeding import Stream, derive, generators_in
from ..general_util.tensors import map_tensors, tensors_in
from .batch import Batch, MicroBatch, Span, is_pair, with_channels_last
from .images.transforms import Augmentation
from .order import WINDOW_SAMPLES, BatchPlan, InTurn, Mixed, Order, Shuffled
from .read_samples import DatasetSamples, Request, Samples, TensorSamples, path_in, seed_generators

_BATCH_DRAWS = 2**62  # Takes an epoch's place in the key, and is no epoch's number.
_Part = tuple[Span, Request, np.ndarray, Tensor | None]
"""A micro-batch to be: with its places on the host, and the built-in augmentation's draws."""


def fits_on_device(nbytes: int, free_bytes: int) -> bool:
    """Data may take a quarter of what is free: the rest is for the model."""
    return nbytes <= free_bytes // 4


@dataclass(eq=False)
class Feed:
    samples: Samples
    plan: BatchPlan
    device: torch.device
    order: Order
    channels_last: bool = False
    seed: int = 0
    normalizer: Callable[[Tensor], Tensor] | None = None
    augmentation: Augmentation | None = None
    batch_transform: Callable[..., Any] | None = None
    lengths: np.ndarray | None = None
    """If they are given, each global batch is sorted by them before it is cut."""
    keeps_workers: bool = True
    """If not, each epoch has new ones, which see the dataset as it is then."""

    def __post_init__(self) -> None:
        self.saved: dict[str, Any] = {}
        """By checkpoint key, what has a state. An order has none."""
        self._transform_generators = generators_in(self.batch_transform)
        self._restride = self.channels_last and (self.batch_transform or not self.normalizer)
        self._accelerator, self._home = accelerator_of(self.device), torch.device("cpu")
        self._targets_on_host: Tensor | None = None
        if isinstance(self.samples, TensorSamples) and (free := self._accelerator.free_memory()):
            inputs, targets = self.samples.inputs, self.samples.targets
            if fits_on_device(inputs.nbytes + targets.nbytes, free):
                self._targets_on_host, self._home = targets, self.device
                inputs, targets = inputs.to(self.device), targets.to(self.device)
                self.samples = replace(self.samples, inputs=inputs, targets=targets)

    def batches(self, start: int, stop: int | None) -> Generator[Batch, None, None]:
        """The batches of steps `start` to `stop`, or without end. No earlier one is read."""
        steps = range(start, sys.maxsize if stop is None else stop)
        # Without workers, a dataset is read no sooner than in the plain loop.
        is_read_here = isinstance(self.samples, DatasetSamples) and not self.samples.workers
        seeds_device = is_read_here and self._home != self.device
        count = len(self.plan.spans_between(0, self.plan.start_of(1)))
        for stretch in [steps] if self.keeps_workers and steps else self._within_epochs(steps):
            ahead, behind = itertools.tee(self._planned_steps(stretch))
            requests = map(itemgetter(1), itertools.chain.from_iterable(map(itemgetter(1), ahead)))
            with (
                closing(self.samples.fetch(requests, count)) as fetched,
                closing(self._on_device(fetched, ahead=0 if is_read_here else count)) as moved,
            ):
                for batch, planned in behind:
                    parts = []
                    for span, request, places, draws in planned:
                        if seeds_device:  # The dataset may draw on it.
                            self._accelerator.seed_torch(derive(request.key, span.start))
                        data, on_host = next(moved)
                        if self._targets_on_host is not None:
                            on_host = data[0], self._targets_on_host[places]
                        parts.append(self._prepare(data, on_host, batch.step, span, draws))
                    yield batch._replace(parts=parts)

    def indices_of(self, step: int) -> list[int]:
        """The dataset's indices of all samples of a step's global batch, in batch order."""
        return self.samples.indices[self._order_of(step, step + 1)[0]].tolist()

    def whole_and_parts(self, step: int, sizes: list[int], variant: int) -> list[MicroBatch]:
        """Some of a step's samples as one micro-batch, and then in parts of these sizes.

        The `variant` decides the draws of the collate function and of the batch transform.
        """
        epoch, edges = self.plan.epoch_of(step), [0, *itertools.accumulate(sizes)]
        order, _ = self._order_of(step, step + 1)
        # A batch may be sorted by length, and the parts should differ as much as its samples do.
        order = order[np.linspace(0, len(order) - 1, edges[-1]).round().astype(np.int64)]
        places = self._at_home(order)
        spans = [Span(a, b, variant) for a, b in [(0, edges[-1]), *itertools.pairwise(edges)]]
        key = derive(self.seed, Stream.AUGMENTATION, epoch)
        requests = [Request(places[a:b], key, epoch, variant) for a, b, *_ in spans]
        with closing(self.samples.fetch(requests)) as fetched:
            moved = zip(self._on_device(fetched, ahead=0), spans, strict=True)
            return [self._prepare(data, host, step, span) for (data, host), span in moved]

    def counts_after(self, steps: int) -> dict[str, int]:
        """How many samples each source of a mixture has given."""
        return self.order.counts(self.plan.start_of(steps)) if isinstance(self.order, Mixed) else {}

    def file_of(self, index: int) -> str:
        """The file of the dataset's sample, or "" where that is not known."""
        return path_in(files[index]) if (files := self.samples.files) else ""

    def _order_of(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The samples of these steps of one epoch, and where sorting by length has put each."""
        order = self.order.at(self.plan.start_of(start), self.plan.start_of(stop))
        if self.lengths is None:
            return order, None
        # Longest first, so that the step's peak of memory comes first and is reused.
        sizes = np.diff([self.plan.start_of(step) for step in range(start, stop + 1)])
        batch_numbers = np.repeat(np.arange(stop - start), sizes)
        sorting = np.lexsort((-self.lengths[order], batch_numbers))
        return order[sorting], sorting.argsort()

    def _within_epochs(self, steps: range, most: int = sys.maxsize) -> Iterator[range]:
        """The steps in stretches of at most `most`, of which none straddles two epochs."""
        while steps:
            count = min(most, self.plan.end_of_epoch(steps.start) - steps.start)
            yield steps[:count]
            steps = steps[count:]

    def _planned_steps(self, steps: range) -> Iterator[tuple[Batch, list[_Part]]]:
        """Each step's batch, which has no parts yet, and this rank's parts."""
        # Where an epoch may have a sample twice, its draws go by its position and not its index.
        may_repeat = not isinstance(self.order, InTurn | Shuffled)
        # The order is made a window at a time, so no epoch's is ever held.
        for window in self._within_epochs(steps, math.ceil(WINDOW_SAMPLES / self.plan.batch_size)):
            epoch = self.plan.epoch_of(window.start)
            order, moved_to = self._order_of(window.start, window.stop)
            key, places = derive(self.seed, Stream.AUGMENTATION, epoch), self._at_home(order)
            first = stop = self.plan.start_of(window.start)
            draws = None
            if self.augmentation:
                positions = first + np.arange(len(order)) if may_repeat else None
                draws = self.augmentation.draw(key, order, epoch, positions).to(self.device)
            for step in window:
                start, stop, parts = stop, self.plan.start_of(step + 1), []
                for span in self.plan.spans_between(start, stop):
                    rows = slice(span.start - first, span.stop - first)
                    numbers = range(span.start, span.stop) if may_repeat else None
                    request = Request(places[rows], key, epoch, 0, numbers)
                    drawn = None if draws is None else draws[rows]
                    parts.append((span, request, order[rows], drawn))
                rows = slice(start - first, stop - first)
                sorted_places = None if moved_to is None else moved_to[rows] - rows.start
                yield Batch(step, stop - start, [], epoch, sorted_places), parts

    def _at_home(self, order: np.ndarray) -> Any:
        """The indices on the device that holds the samples."""
        return order if self._home.type == "cpu" else torch.from_numpy(order).to(self._home)

    def _on_device(self, fetched: Iterable[Any], ahead: int) -> Generator[Any, None, None]:
        """Each micro-batch, and the host's copy of it or None."""
        if self._home == self.device:
            yield from zip(fetched, itertools.repeat(None))
        else:
            yield from self._accelerator.upload(fetched, ahead)

    def _prepare(
        self, data: Any, on_host: Any, step: int, span: Span, draws: Tensor | None = None
    ) -> MicroBatch:
        host_copy = None if on_host is None else _host_copies(data, on_host)
        if draws is not None and self.augmentation:
            data = self.augmentation.apply(data[0], draws), data[1]
        if self.normalizer:
            data = self.normalizer(data[0]), data[1]
        if self.batch_transform:
            key = derive(self.seed, Stream.AUGMENTATION, _BATCH_DRAWS, step, span.number)
            seed_generators(key, self._transform_generators, self._accelerator)
            data = self.batch_transform(*data) if is_pair(data) else self.batch_transform(data)
        on_host = map_tensors(host_copy, data) if host_copy else None
        return MicroBatch(with_channels_last(data) if self._restride else data, span, on_host)


def _host_copies(on_device: Any, on_host: Any) -> Callable[[Tensor], Tensor]:
    """Finds the host's copy of a tensor that no transform has changed since it was uploaded."""
    pairs = zip(tensors_in(on_device), tensors_in(on_host), strict=True)
    # Holding each tensor keeps its id from going to another.
    known = {_identity(tensor): (tensor, copy) for tensor, copy in pairs}
    return lambda tensor: known.get(_identity(tensor), (tensor, tensor))[1]


def _identity(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), 0 if tensor.is_inference() else tensor._version
