"""A split's samples as batches on the device, from any position."""

import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..general_util.seeding import Stream, derive, permutation, seed_everything
from ..general_util.tensors import in_single_precision, map_tensors, moved_to
from .batch import Batch, MicroBatch, is_pair, with_channels_last
from .order import BatchPlan, Span
from .samples import Collated, Samples, TensorSamples
from .transforms import Augmentation, Normalizer

Pick = tuple[Span, Tensor, Tensor | None]
"""A micro-batch's span, its samples' indices, and their draws for augmentation."""
_WINDOW_SAMPLES = 2**16
_BATCH_DRAWS = 2**62  # Takes an epoch's place in the key, and is no epoch's number.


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
        shuffle: bool = False,
        normalizer: Normalizer | None = None,
        augmentation: Augmentation | None = None,
        batch_transform: Callable[..., Any] | None = None,
        channels_last: bool = False,
    ) -> None:
        self.plan, self._device, self._seed, self._shuffle = plan, device, seed, shuffle
        self._normalizer, self._augmentation = normalizer, augmentation
        self._batch_transform = batch_transform
        self._restride = channels_last and (normalizer is None or batch_transform is not None)
        self._home = torch.device("cpu")
        if (
            device.type == "cuda"
            and isinstance(samples, TensorSamples)
            and fits_on_device(samples.nbytes, torch.cuda.mem_get_info(device)[0])
        ):
            samples, self._home = samples.to(device), device
        self._samples = samples

    def batches(self, start: int, stop: int) -> Generator[Batch, None, None]:
        """The batches of steps `start` to `stop`. Nothing before `start` is read."""
        per_epoch = self.plan.steps_per_epoch
        for epoch in range(start // per_epoch, -(-stop // per_epoch)):
            before = epoch * per_epoch
            numbers = range(max(start - before, 0), min(stop - before, per_epoch))
            yield from self._epoch(epoch, numbers)

    def indices_of(self, step: int) -> list[int]:
        """The dataset's indices of all samples of a step's global batch, in batch order."""
        epoch, number = divmod(step, self.plan.steps_per_epoch)
        start = number * self.plan.batch_size
        order = self._order(epoch, start, start + self.plan.size_of(number))
        return self._samples.dataset_indices(order).tolist()

    def file_of(self, index: int) -> str:
        """The file of the dataset's sample, or "" where that is not known."""
        files = self._samples.files
        entry = files[index] if files else None
        entry = entry[0] if isinstance(entry, tuple | list) and entry else entry
        return os.fspath(entry) if isinstance(entry, str | os.PathLike) else ""

    def _order(self, epoch: int, start: int, stop: int) -> np.ndarray:
        if self._shuffle:
            key = derive(self._seed, Stream.ORDER, epoch)
            return permutation(key, self.plan.samples, start, stop)
        # A plan that is longer than the samples repeats them, to overfit one batch.
        return np.arange(start, stop) % len(self._samples)

    def _epoch(self, epoch: int, numbers: range) -> Iterator[Batch]:
        before = epoch * self.plan.steps_per_epoch
        key = derive(self._seed, Stream.AUGMENTATION, epoch)
        ahead, behind = itertools.tee(self._picks(epoch, numbers, key))
        requests = (indices for picks in ahead for _, indices, _ in picks)
        with closing(self._samples.fetch(requests, key)) as fetched:
            moved = fetched if self._home == self._device else _on_device(fetched, self._device)
            for number, picks in zip(numbers, behind, strict=True):
                step = before + number
                parts = [self._prepare(next(moved), step, span, draws) for span, _, draws in picks]
                yield Batch(step, self.plan.size_of(number), parts)

    def _picks(self, epoch: int, numbers: range, augmentation_key: int) -> Iterator[list[Pick]]:
        """For each batch. The order is made a window at a time, so no epoch's is ever held."""
        count, size = self.plan.samples, self.plan.batch_size
        width = math.ceil(_WINDOW_SAMPLES / size)
        for window in (numbers[at : at + width] for at in range(0, len(numbers), width)):
            start, stop = window.start * size, min(window.stop * size, count)
            order = self._order(epoch, start, stop)
            indices, draws = torch.from_numpy(order).to(self._home), None
            if self._augmentation:
                draws = self._augmentation.draw(augmentation_key, order).to(self._device)
            for number in window:
                picks: list[Pick] = []
                for span in self.plan.spans_of(number):
                    part = slice(span.start - start, span.stop - start)
                    picks.append((span, indices[part], None if draws is None else draws[part]))
                yield picks

    def _prepare(self, data: Any, step: int, span: Span, draws: Tensor | None) -> MicroBatch:
        if self._augmentation and draws is not None:
            data = self._augmentation.apply(data[0], draws), data[1]
        if self._normalizer:
            data = self._normalizer(data[0]), data[1]
        if self._batch_transform:
            key = derive(self._seed, Stream.AUGMENTATION, _BATCH_DRAWS, step, span.number)
            seed_everything(key, self._device)
            data = self._batch_transform(*data) if is_pair(data) else self._batch_transform(data)
        return MicroBatch(with_channels_last(data) if self._restride else data, span)


def _on_device(batches: Iterable[Any], device: torch.device) -> Collated:
    """CUDA copies on a stream of its own, so that copies overlap with computing."""
    if device.type != "cuda":
        yield from (moved_to(device, map_tensors(in_single_precision, data)) for data in batches)
        return
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        with torch.cuda.stream(copying):
            moved = tensor.pin_memory().to(device, non_blocking=True)
        moved.record_stream(computing)
        return moved

    for data in batches:
        moved = moved_to(device, data, copy)
        computing.wait_stream(copying)
        yield moved
