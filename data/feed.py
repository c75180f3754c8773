"""A split's samples as batches on the device, from any position."""

import itertools
import math
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..general_util.accelerator import accelerator_of
from ..general_util.seeding import Stream, derive, derive_each, generators_in
from ..general_util.tensors import map_tensors, tensors_in
from .batch import Batch, MicroBatch, is_pair, with_channels_last
from .mixture import Mixed
from .order import BatchPlan, InTurn, Order, Shuffled, Span
from .reading import Request
from .samples import DatasetSamples, Samples, TensorSamples, path_in

# Turning a batch of uint8 pixels into a model's input.


@dataclass(frozen=True)
class Augmentation:
    crop_padding: int = 0
    flip: bool = False
    alternation_key: int | None = None
    """If set, it picks the images to flip in even epochs, and odd epochs flip the others."""

    def __bool__(self) -> bool:
        return self.crop_padding > 0 or self.flip

    def draw(
        self, key: int, samples: np.ndarray, epoch: int = 0, positions: np.ndarray | None = None
    ) -> Tensor:
        """A row for each sample index: the crop's top and left, and whether it is flipped."""
        bits = derive_each(key, samples if positions is None else positions)
        offsets = 2 * self.crop_padding + 1
        columns = [(bits & 0xFFFFFF) % offsets, (bits >> 24 & 0xFFFFFF) % offsets]
        if self.alternation_key is None:
            columns.append((bits >> 63) * self.flip)
        else:
            columns.append((derive_each(self.alternation_key, samples) >> 63) ^ (epoch % 2))
        return torch.from_numpy(np.stack(columns, axis=1).astype(np.int16))

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        """Pad with black, crop and flip N×H×W×C images, all in one gather."""
        count, height, width, channels = images.shape
        pad, device = self.crop_padding, images.device
        padded = F.pad(images, (0, 0, pad, pad, pad, pad))
        top, left, flipped = draws.long().unsqueeze(2).unbind(1)
        across = torch.arange(width, device=device)
        columns = left + torch.where(flipped.bool(), width - 1 - across, across)
        rows = top + torch.arange(height, device=device)
        rows = rows + torch.arange(count, device=device).unsqueeze(1) * padded.shape[1]
        pixels = (rows * padded.shape[2]).unsqueeze(2) + columns.unsqueeze(1)
        return padded.reshape(-1, channels).index_select(0, pixels.flatten()).view(images.shape)


class Normalizer:
    """From N×H×W×C bytes to N×C×H×W floats, with torchvision's arithmetic."""

    def __init__(
        self,
        mean: list[float],
        std: list[float],
        device: torch.device,
        layout: torch.memory_format = torch.contiguous_format,
    ) -> None:
        self._mean = torch.tensor(mean, device=device).view(-1, 1, 1)
        self._std = torch.tensor(std, device=device).view(-1, 1, 1)
        self._layout = layout

    def __call__(self, images: Tensor) -> Tensor:
        floats = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=self._layout)
        return floats.div_(255).sub_(self._mean).div_(self._std)


_WINDOW_SAMPLES = 2**16
_BATCH_DRAWS = 2**62  # Takes an epoch's place in the key, and is no epoch's number.


class Pick(NamedTuple):
    """What a micro-batch is made from."""

    span: Span
    indices: Tensor
    """On the device that holds the samples."""
    places: np.ndarray
    """The same on the host."""
    key: int
    epoch: int
    draws: Tensor | None
    """For the built-in augmentation."""

    def request(self, may_repeat: bool) -> Request:
        positions = range(self.span.start, self.span.stop) if may_repeat else None
        return Request(self.indices, self.key, self.epoch, 0, positions)


def fits_on_device(nbytes: int, free_bytes: int) -> bool:
    """Data may take a quarter of what is free: the rest is for the model."""
    return nbytes <= free_bytes // 4


class Feed:
    def __init__(
        self,
        samples: Samples,
        plan: BatchPlan,
        device: torch.device,
        *,
        seed: int = 0,
        order: Order | None = None,
        normalizer: Normalizer | None = None,
        augmentation: Augmentation | None = None,
        batch_transform: Callable[..., Any] | None = None,
        channels_last: bool = False,
        lengths: np.ndarray | None = None,
        keeps_workers: bool = True,
    ) -> None:
        """With the samples' `lengths`, each global batch is sorted before it is cut."""
        self._lengths, self._keeps_workers = lengths, keeps_workers
        self.plan, self._device, self._seed = plan, device, seed
        self.order = order or InTurn(len(samples))
        # Where an epoch may have a sample twice, its draws go by its position and not its index.
        self._may_repeat = not isinstance(self.order, InTurn | Shuffled)
        self.saved: dict[str, Any] = {}
        """By checkpoint key, what has a state. An order has none."""
        self._normalizer, self._augmentation = normalizer, augmentation
        self._batch_transform = batch_transform
        self._transforms_generators = generators_in(batch_transform)
        self._restride = channels_last and (normalizer is None or batch_transform is not None)
        self._accelerator, self._home = accelerator_of(device), torch.device("cpu")
        free = self._accelerator.free_memory()
        self._targets_on_host: Tensor | None = None
        if free and isinstance(samples, TensorSamples) and fits_on_device(samples.nbytes, free):
            self._targets_on_host = samples.targets
            samples, self._home = samples.to(device), device
        self._samples = samples

    def batches(self, start: int, stop: int | None) -> Generator[Batch, None, None]:
        """The batches of steps `start` to `stop`, or without end. No earlier one is read."""
        steps = range(start, sys.maxsize if stop is None else stop)
        for own in [steps] if self._keeps_workers and steps else self._within_epochs(steps):
            yield from self._stream(own)

    def _within_epochs(self, steps: range, most: int = sys.maxsize) -> Iterator[range]:
        """The steps in stretches of at most `most`, of which none straddles two epochs."""
        while steps:
            count = min(most, self.plan.end_of_epoch(steps.start) - steps.start)
            yield steps[:count]
            steps = steps[count:]

    def indices_of(self, step: int) -> list[int]:
        """The dataset's indices of all samples of a step's global batch, in batch order."""
        return self._samples.dataset_indices(self._order_of(step, step + 1)).tolist()

    def whole_and_parts(self, step: int, sizes: list[int], variant: int) -> list[MicroBatch]:
        """Some of a step's samples as one micro-batch, and then in parts of these sizes.

        The `variant` decides the draws of the collate function and of the batch transform.
        """
        epoch, edges = self.plan.epoch_of(step), [0, *itertools.accumulate(sizes)]
        order = self._order_of(step, step + 1)
        # A batch may be sorted by length, and the parts should differ as much as its samples do.
        order = order[np.linspace(0, len(order) - 1, edges[-1]).round().astype(np.int64)]
        indices = torch.from_numpy(order).to(self._home)
        spans = [Span(a, b, variant) for a, b in [(0, edges[-1]), *itertools.pairwise(edges)]]
        key = derive(self._seed, Stream.AUGMENTATION, epoch)
        requests = [(indices[span.start : span.stop], key, epoch, variant) for span in spans]
        with closing(self._samples.fetch(requests)) as fetched:
            moved = zip(self._on_device(fetched, ahead=0), spans, strict=True)
            return [self._prepare(data, host, step, span, None) for (data, host), span in moved]

    def counts_after(self, steps: int) -> dict[str, int]:
        """How many samples each source of a mixture has given."""
        return self.order.counts(self.plan.start_of(steps)) if isinstance(self.order, Mixed) else {}

    def file_of(self, index: int) -> str:
        """The file of the dataset's sample, or "" where that is not known."""
        return path_in(files[index]) if (files := self._samples.files) else ""

    def _order_of(self, start: int, stop: int) -> np.ndarray:
        """The samples of these steps, which lie in one epoch."""
        order = self.order.at(self.plan.start_of(start), self.plan.start_of(stop))
        if self._lengths is None:
            return order
        # Longest first, so that the step's peak of memory comes first and is reused.
        sizes = np.diff([self.plan.start_of(step) for step in range(start, stop + 1)])
        batch_numbers = np.repeat(np.arange(stop - start), sizes)
        return order[np.lexsort((-self._lengths[order], batch_numbers))]

    def _stream(self, steps: range) -> Iterator[Batch]:
        # The order is made a window at a time, so no epoch's is ever held.
        windows = self._within_epochs(steps, math.ceil(_WINDOW_SAMPLES / self.plan.batch_size))
        ahead, behind = itertools.tee(picks for window in windows for picks in self._picks(window))
        requests = (pick.request(self._may_repeat) for picks in ahead for pick in picks)
        count = len(self.plan.spans_of(0))
        # Without workers, a dataset is read no sooner than in the plain loop.
        is_read_here = isinstance(self._samples, DatasetSamples) and not self._samples.workers
        with (
            closing(self._samples.fetch(requests, count)) as fetched,
            closing(self._on_device(fetched, ahead=0 if is_read_here else count)) as moved,
        ):
            for step, picks in zip(steps, behind, strict=True):
                parts = []
                for pick in picks:
                    if is_read_here and self._home != self._device:  # It may draw on the device.
                        self._accelerator.seed_torch(derive(pick.key, pick.span.start))
                    data, on_host = next(moved)
                    if self._targets_on_host is not None:
                        on_host = data[0], self._targets_on_host[pick.places]
                    parts.append(self._prepare(data, on_host, step, pick.span, pick.draws))
                size = self.plan.start_of(step + 1) - self.plan.start_of(step)
                yield Batch(step, size, parts, picks[0].epoch)

    def _on_device(self, fetched: Iterator[Any], ahead: int) -> Generator[Any, None, None]:
        """Each micro-batch, and the host's copy of it or None."""
        if self._home == self._device:
            yield from zip(fetched, itertools.repeat(None))
        else:
            yield from self._accelerator.upload(fetched, ahead)

    def _picks(self, steps: range) -> Iterator[list[Pick]]:
        """For each of these steps, which lie in one epoch."""
        epoch, start = self.plan.epoch_of(steps.start), self.plan.start_of(steps.start)
        key = derive(self._seed, Stream.AUGMENTATION, epoch)
        order = self._order_of(steps.start, steps.stop)
        indices, draws = torch.from_numpy(order).to(self._home), None
        if self._augmentation:
            positions = start + np.arange(len(order)) if self._may_repeat else None
            draws = self._augmentation.draw(key, order, epoch, positions).to(self._device)
        for step in steps:
            picks = []
            for span in self.plan.spans_of(step):
                part = slice(span.start - start, span.stop - start)
                own = None if draws is None else draws[part]
                picks.append(Pick(span, indices[part], order[part], key, epoch, own))
            yield picks

    def _prepare(
        self, data: Any, on_host: Any, step: int, span: Span, draws: Tensor | None
    ) -> MicroBatch:
        copies = None if on_host is None else _HostCopies(data, on_host)
        if self._augmentation and draws is not None:
            data = self._augmentation.apply(data[0], draws), data[1]
        if self._normalizer:
            data = self._normalizer(data[0]), data[1]
        if self._batch_transform:
            key = derive(self._seed, Stream.AUGMENTATION, _BATCH_DRAWS, step, span.number)
            self._accelerator.seed_everything(key)
            for generator in self._transforms_generators:
                generator.seed(key)
            data = self._batch_transform(*data) if is_pair(data) else self._batch_transform(data)
        on_host = map_tensors(copies.of, data) if copies else None
        return MicroBatch(with_channels_last(data) if self._restride else data, span, on_host)


class _HostCopies:
    """Finds the host's copy of a tensor that no transform has changed since it was uploaded."""

    def __init__(self, on_device: Any, on_host: Any) -> None:
        pairs = zip(tensors_in(on_device), tensors_in(on_host), strict=True)
        # Holding each tensor keeps its id from going to another.
        self._known = {_identity(own): (own, copy) for own, copy in pairs}

    def of(self, tensor: Tensor) -> Tensor:
        return self._known.get(_identity(tensor), (tensor, tensor))[1]


def _identity(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), 0 if tensor.is_inference() else tensor._version
