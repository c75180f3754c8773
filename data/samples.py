"""The two ways to hold a split: as tensors in memory, or as a Dataset read by workers."""

import signal
from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ..general_util.distributed.processes import STOP_SIGNALS
from ..general_util.errors import UserError
from ..general_util.seeding import derive, seed_everything
from ..general_util.tensors import map_tensors

Pairs = Generator[tuple[Any, Any], None, None]
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TensorSamples:
    inputs: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + self.targets.nbytes

    def subset(self, indices: np.ndarray) -> "TensorSamples":
        chosen = torch.from_numpy(indices)
        return TensorSamples(self.inputs[chosen], self.targets[chosen])

    def to(self, device: torch.device) -> "TensorSamples":
        return TensorSamples(self.inputs.to(device), self.targets.to(device))

    def fetch(self, requests: Iterable[Tensor], key: int) -> Pairs:
        for indices in requests:
            yield self.inputs.index_select(0, indices), self.targets.index_select(0, indices)


@dataclass(frozen=True)
class DatasetSamples:
    dataset: Any
    """Map-style, of (input, target)."""
    indices: np.ndarray
    workers: int = 0

    def __len__(self) -> int:
        return len(self.indices)

    def subset(self, indices: np.ndarray) -> "DatasetSamples":
        return replace(self, indices=self.indices[indices])

    def fetch(self, requests: Iterable[Tensor], key: int) -> Pairs:
        loader = DataLoader(
            _KeyedReader(self.dataset, key),
            batch_size=None,
            sampler=(self.indices[request.numpy()].tolist() for request in requests),
            num_workers=self.workers,
            collate_fn=_unchanged,
            worker_init_fn=_leave_signals_to_the_rank,
            generator=torch.Generator(),
        )
        batches: Any = iter(loader)
        workers = list(getattr(batches, "_workers", ()))
        try:
            for batch in batches:
                if isinstance(batch, UserError):
                    raise batch
                yield batch
        finally:
            if workers:
                batches._shutdown_workers()
            for worker in workers:
                worker.kill()  # A busy one outlasts the shutdown, since it ignores TERM.


@dataclass(frozen=True)
class _KeyedReader(torch.utils.data.Dataset):
    """Seeds every generator before each sample, so that no worker's history shows in it."""

    dataset: Any
    key: int

    def __getitem__(self, indices: list[int]) -> tuple[Any, Any] | UserError:
        try:
            return self._collate([self._read(index) for index in indices])
        except UserError as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.

    def _read(self, index: int) -> Any:
        seed_everything(derive(self.key, index), _CPU)
        sample = self.dataset[index]
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise UserError(
                f"sample {index} of {type(self.dataset).__name__} is a {type(sample).__name__}, "
                "not a pair.\nReturn (input, target) from __getitem__."
            )
        return sample

    def _collate(self, samples: list[Any]) -> tuple[Any, Any]:
        try:
            inputs, targets = map_tensors(_single_precision, default_collate(samples))
        except (TypeError, RuntimeError) as error:
            raise UserError(
                f"cannot stack the samples of {type(self.dataset).__name__} into a batch: {error}\n"
                "Return tensors, arrays or numbers of one shape, such as through ToTensor."
            ) from error
        return inputs, targets


def _single_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_rank(_worker: int) -> None:
    """Launchers signal every descendant, and the rank needs its workers until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


Samples = TensorSamples | DatasetSamples
