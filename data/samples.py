"""The two ways to hold a split: as tensors in memory, or as a Dataset read by workers."""

import signal
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ..general_util.distributed.processes import STOP_SIGNALS
from ..general_util.errors import UserError
from ..general_util.seeding import derive, seed_everything
from ..general_util.tensors import in_single_precision, map_tensors
from .batch import is_pair

Collated = Generator[Any, None, None]
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TensorSamples:
    inputs: Tensor
    targets: Tensor
    indices: np.ndarray | None = None
    """Where the samples were in the whole set, if this is a part of it."""
    files: Sequence[Any] = ()
    """By those indices, the files that the samples were decoded from."""

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + self.targets.nbytes

    def subset(self, indices: np.ndarray) -> "TensorSamples":
        chosen = torch.from_numpy(indices)
        return TensorSamples(
            self.inputs[chosen], self.targets[chosen], self.dataset_indices(indices), self.files
        )

    def dataset_indices(self, places: np.ndarray) -> np.ndarray:
        return places if self.indices is None else self.indices[places]

    def to(self, device: torch.device) -> "TensorSamples":
        return TensorSamples(
            self.inputs.to(device), self.targets.to(device), self.indices, self.files
        )

    def fetch(self, requests: Iterable[Tensor], key: int) -> Collated:
        for indices in requests:
            yield self.inputs.index_select(0, indices), self.targets.index_select(0, indices)


@dataclass(frozen=True)
class DatasetSamples:
    dataset: Any
    indices: np.ndarray
    workers: int = 0
    """With workers, this process never reads a sample: a handle that it opened would be forked."""
    transform: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    keeps_float64: bool = False

    def __len__(self) -> int:
        return len(self.indices)

    def subset(self, indices: np.ndarray) -> "DatasetSamples":
        return replace(self, indices=self.indices[indices])

    def dataset_indices(self, places: np.ndarray) -> np.ndarray:
        return self.indices[places]

    @property
    def files(self) -> Sequence[Any]:
        """The dataset's paths, or (path, label) pairs, under the names that are usual."""
        for name in ("paths", "sources", "files", "samples", "images"):
            if isinstance(listed := getattr(self.dataset, name, None), list | tuple):
                return listed if len(listed) == len(self.dataset) else ()
        return ()

    def fetch(self, requests: Iterable[Tensor], key: int) -> Collated:
        loader = DataLoader(
            _KeyedReader(self.dataset, key, self.transform, self.collate, self.keeps_float64),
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
    transform: Callable[[Any], Any] | None
    collate: Callable[[list[Any]], Any] | None
    keeps_float64: bool

    def __getitem__(self, indices: list[int]) -> Any:
        try:
            samples = [self._read(index) for index in indices]
            if self.collate is None:
                return self._stack(samples)
            seed_everything(derive(self.key, indices[0], len(indices)), _CPU)
            return self.collate(samples)
        except UserError as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.

    def _read(self, index: int) -> Any:
        seed_everything(derive(self.key, index), _CPU)
        sample = self.dataset[index]
        if self.transform is None:
            return sample
        if is_pair(sample):
            return self.transform(sample[0]), sample[1]
        return self.transform(sample)

    def _stack(self, samples: list[Any]) -> Any:
        try:
            batch = default_collate(samples)
        except (TypeError, RuntimeError) as error:
            raise UserError(
                f"cannot stack the samples of {type(self.dataset).__name__} into a batch: {error}\n"
                "Return tensors, arrays or numbers of one shape, such as through ToTensor, or "
                "name a function that pads them in data.collate._target_."
            ) from error
        # NumPy arrays and Python's floats arrive as float64, which few models take.
        batch = batch if self.keeps_float64 else map_tensors(in_single_precision, batch)
        return tuple(batch) if type(batch) is list else batch


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_rank(_worker: int) -> None:
    """Launchers signal every descendant, and the rank needs its workers until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


Samples = TensorSamples | DatasetSamples
