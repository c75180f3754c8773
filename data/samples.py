"""The two ways to hold a split: as tensors in memory, or as a Dataset read by workers."""

import math
import os
import signal
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..general_util.distributed.processes import STOP_SIGNALS
from ..general_util.errors import UserError
from .reading import KeyedReader, Request
from .streams.lane import StreamSource

Collated = Generator[Any, None, None]
_MAX_AHEAD = 64  # Each waiting tensor holds a file descriptor.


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
        return replace(self, inputs=self.inputs.to(device), targets=self.targets.to(device))

    def fetch(self, requests: Iterable[Sequence[Any]], ahead: int = 1) -> Collated:
        for indices, *_ in requests:
            yield self.inputs.index_select(0, indices), self.targets.index_select(0, indices)


@dataclass(frozen=True)
class AllIndices:
    """`np.arange(size)`, without its memory."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, places: Any) -> Any:
        return places

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.arange(self.size, dtype=dtype)


@dataclass(frozen=True)
class DatasetSamples:
    dataset: Any
    indices: np.ndarray | AllIndices
    workers: int = 0
    """With workers, this process never reads a sample: a handle that it opened would be forked."""
    transform: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    keeps_float64: bool = False
    is_lazy: bool = False
    """Whether a generator is seeded for each sample only once the samples have drawn from it."""
    salt: int = 0
    """Differs by split, as the seeds of the generators that their datasets hold did."""
    seed: int = 0
    """The run's, for the draws in the dataset's `set_epoch`."""
    stream: StreamSource | None = None
    """If the split is a stream, of which `dataset` then holds the first samples."""
    on_read: Callable[[np.ndarray], None] | None = None
    """For a stream: every rank calls it with the hashes of the samples that were given out."""
    hashes: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    """What a survey has read. It is shared with all subsets."""

    def __len__(self) -> int:
        return len(self.indices)

    def subset(self, indices: np.ndarray) -> "DatasetSamples":
        return replace(self, indices=self.indices[indices], stream=None)

    def dataset_indices(self, places: np.ndarray) -> np.ndarray:
        return self.indices[places]

    @property
    def files(self) -> Sequence[Any]:
        """The dataset's paths, or (path, label) pairs, under the names that are usual."""
        for name in ("paths", "sources", "files", "samples", "images"):
            if isinstance(listed := getattr(self.dataset, name, None), list | tuple):
                return listed if len(listed) == len(self.dataset) else ()
        return ()

    def reader(self) -> KeyedReader:
        return KeyedReader(
            self.dataset,
            self.transform,
            self.collate,
            self.keeps_float64,
            self.is_lazy,
            self.salt,
            self.seed,
        )

    def fetch(self, requests: Iterable[Sequence[Any]], ahead: int = 1) -> Collated:
        """Workers read at least `ahead` requests in advance, and last as long as the requests."""
        reader = self.reader()
        listed = (Request(self.indices[own.numpy()].tolist(), *rest) for own, *rest in requests)
        if self.workers:
            read = read_by_workers(reader, listed, self.workers, ahead)
        else:
            read = (reader[request] for request in listed)
        with closing(read):
            for batch in read:
                if isinstance(batch, UserError):
                    raise batch
                yield batch


def path_in(entry: Any) -> str:
    """The path in an entry of `files`, or "" if it holds none."""
    entry = entry[0] if isinstance(entry, tuple | list) and entry else entry
    return os.fspath(entry) if isinstance(entry, str | os.PathLike) else ""


def read_by_workers(
    reader: Dataset[Any], requests: Iterable[Any], count: int, ahead: int
) -> Collated:
    loader = DataLoader(
        reader,
        batch_size=None,
        sampler=requests,
        num_workers=count,
        prefetch_factor=max(2, math.ceil(min(ahead, _MAX_AHEAD) / count)),
        collate_fn=_unchanged,
        worker_init_fn=_leave_signals_to_the_rank,
        generator=torch.Generator(),
    )
    batches: Any = iter(loader)
    workers = list(batches._workers)
    try:
        yield from batches
    finally:
        batches._shutdown_workers()
        for worker in workers:
            worker.kill()  # A busy one outlasts the shutdown, since it ignores TERM.


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_rank(_worker: int) -> None:
    """Launchers signal every descendant, and the rank needs its workers until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


Samples = TensorSamples | DatasetSamples


def stream_of(samples: Samples) -> StreamSource | None:
    return samples.stream if isinstance(samples, DatasetSamples) else None


def size_of(samples: Samples) -> int:
    """0 for a stream that does not say."""
    return sum(stream.lengths or ()) if (stream := stream_of(samples)) else len(samples)
