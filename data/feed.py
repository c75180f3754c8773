"""A split's samples as batches on the device, from any position."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..general_util.seeding import Stream, derive, permutation
from ..general_util.tensors import map_tensors, to_channels_last
from .batch import Batch, MicroBatch
from .order import BatchPlan, Span
from .samples import Pairs, Samples, TensorSamples
from .transforms import Augmentation, Normalizer

Pick = tuple[Span, Tensor, Tensor | None]
"""A micro-batch's span, its samples' indices, and their draws for augmentation."""
_WINDOW_SAMPLES = 2**16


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
        channels_last: bool = False,
    ) -> None:
        self.plan, self._device, self._seed, self._shuffle = plan, device, seed, shuffle
        self._normalizer, self._augmentation = normalizer, augmentation
        self._restride = channels_last and normalizer is None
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

    def _epoch(self, epoch: int, numbers: range) -> Iterator[Batch]:
        before = epoch * self.plan.steps_per_epoch
        key = derive(self._seed, Stream.AUGMENTATION, epoch)
        ahead, behind = itertools.tee(self._picks(epoch, numbers, key))
        requests = (indices for picks in ahead for _, indices, _ in picks)
        with closing(self._samples.fetch(requests, key)) as fetched:
            pairs = fetched if self._home == self._device else _copied_ahead(fetched, self._device)
            for number, picks in zip(numbers, behind, strict=True):
                parts = [self._prepare(next(pairs), span, draws) for span, _, draws in picks]
                yield Batch(before + number, self.plan.size_of(number), parts)

    def _picks(self, epoch: int, numbers: range, augmentation_key: int) -> Iterator[list[Pick]]:
        """For each batch. The order is made a window at a time, so no epoch's is ever held."""
        count, size = self.plan.samples, self.plan.batch_size
        order_key, width = derive(self._seed, Stream.ORDER, epoch), -(-_WINDOW_SAMPLES // size)
        for window in (numbers[at : at + width] for at in range(0, len(numbers), width)):
            start, stop = window.start * size, min(window.stop * size, count)
            if self._shuffle:
                order = permutation(order_key, count, start, stop)
            else:  # A plan that is longer than the samples repeats them, to overfit one batch.
                order = np.arange(start, stop) % len(self._samples)
            indices, draws = torch.from_numpy(order).to(self._home), None
            if self._augmentation:
                draws = self._augmentation.draw(augmentation_key, order).to(self._device)
            for number in window:
                picks: list[Pick] = []
                for span in self.plan.spans_of(number):
                    part = slice(span.start - start, span.stop - start)
                    picks.append((span, indices[part], None if draws is None else draws[part]))
                yield picks

    def _prepare(self, pair: tuple[Any, Any], span: Span, draws: Tensor | None) -> MicroBatch:
        inputs, targets = pair
        if self._augmentation and draws is not None:
            inputs = self._augmentation.apply(inputs, draws)
        if self._normalizer:
            inputs = self._normalizer(inputs)
        elif self._restride:
            inputs = map_tensors(to_channels_last, inputs)
        return MicroBatch(inputs, targets, span)


def _copied_ahead(pairs: Iterable[tuple[Any, Any]], device: torch.device) -> Pairs:
    """Copy on a stream of its own. The CPU runs ahead of the GPU, so copies overlap compute."""
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        moved = tensor.pin_memory().to(device, non_blocking=True)
        moved.record_stream(computing)
        return moved

    for pair in pairs:
        with torch.cuda.stream(copying):
            inputs, targets = map_tensors(copy, pair)
        computing.wait_stream(copying)
        yield inputs, targets
