"""Reading a split's samples: from tensors in memory, or from a Dataset, seeded and in workers."""

import math
import os
import signal
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from ..general_util import UserError
from ..general_util.accelerator import CPU, Accelerator
from ..general_util.distributed.processes import STOP_SIGNALS
from ..general_util.seeding import (
    GLOBAL_GENERATORS,
    HeldGenerator,
    Stream,
    derive,
    generators_in,
    keeping_generators,
)
from ..general_util.tensors import in_single_precision, is_dense, map_tensors
from .batch import SampleList, is_pair

Collated = Generator[Any, None, None]
_MAX_AHEAD = 64  # Each waiting tensor holds a file descriptor.
_WATCH_KEY, _PROBES = 0x5EED, 16
_EPOCH, _FURTHEST_EPOCH = "_anyrank_epoch", "_anyrank_furthest_epoch"


class Request(NamedTuple):
    """What a micro-batch is read by."""

    places: Any
    """In the split. For tensors on a device, they are on that device."""
    key: int
    """Seeds the samples' random draws."""
    epoch: int | None = None
    """For the dataset's `set_epoch`. None leaves it as it is."""
    variant: int = 0
    """Another number gives the collate function other draws."""
    positions: Sequence[int] | None = None
    """What decides each sample's draws, if its index does not."""


@dataclass
class TensorSamples:
    inputs: Tensor
    targets: Tensor
    indices: Any = None
    """Where the samples are in the whole set. By default, this is all of it."""
    files: Sequence[Any] = ()
    """By those indices, the files that the samples were decoded from."""
    row_numbers: np.ndarray | None = None
    """By those indices, the samples' rows in the file of a table."""
    entry: Any = None
    """The cache's entry that `inputs` map. Holding it keeps it from being evicted."""
    stream = None

    def __post_init__(self) -> None:
        self.indices = AllIndices(len(self)) if self.indices is None else self.indices

    def __len__(self) -> int:
        return len(self.targets)

    def subset(self, indices: np.ndarray) -> "TensorSamples":
        ((inputs, targets),) = self.fetch([Request(indices, 0)])
        return replace(self, inputs=inputs, targets=targets, indices=self.indices[indices])

    def fetch(self, requests: Iterable[Request], ahead: int = 1) -> Collated:
        for request in requests:
            places = torch.as_tensor(request.places)
            yield self.inputs.index_select(0, places), self.targets.index_select(0, places)


@dataclass(frozen=True)
class AllIndices:
    """`np.arange(size)`, without its memory."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, places: Any) -> Any:
        return places

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[np.arange(self.size)], dtype)


@dataclass
class StreamSource:
    """An IterableDataset of the user's, and what its first samples have shown of it."""

    key: str
    build: Callable[[int], Any]
    """A new stream for this lane."""
    lanes: int
    salt: int
    """Differs by split."""
    copy_state: Callable[[Any], Any] | None = None
    """Gives a copy that a checkpoint can hold. None if the stream has no such state."""
    lengths: list[int] | None = None
    """What each lane says of itself."""
    checks_lengths: bool = False
    reseeds: bool = False
    """Whether it holds generators without a seed. Those with one are left to run."""
    repeats: bool = True
    asks_for_rank: bool = False
    on_read: Callable[[np.ndarray], None] | None = None
    """Every rank calls it with the hashes of the samples that the first epoch has given out."""

    def shares_of(self, batch_size: int) -> list[int]:
        """Each lane's samples in a batch."""
        return np.diff(batch_size * np.arange(self.lanes + 1) // self.lanes).tolist()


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
    row_numbers: np.ndarray | None = None
    """By the dataset's indices, the samples' rows in a table of labels."""
    stream: StreamSource | None = None
    """If the split is a stream, of which `dataset` then holds the first samples."""

    def __len__(self) -> int:
        return len(self.indices)

    def subset(self, indices: np.ndarray) -> "DatasetSamples":
        return replace(self, indices=self.indices[indices], stream=None)

    @property
    def files(self) -> Sequence[Any]:
        """The dataset's paths, or (path, label) pairs, under the names that are usual."""
        for name in ("paths", "sources", "files", "samples", "images"):
            if isinstance(listed := getattr(self.dataset, name, None), list | tuple):
                return listed if len(listed) == len(self.dataset) else ()
        return ()

    def fetch(self, requests: Iterable[Request], ahead: int = 1) -> Collated:
        """Workers read at least `ahead` requests in advance, and last as long as the requests."""
        return map_in_workers(DatasetReader(self).read, requests, self.workers, ahead)

    def scan(self, places: np.ndarray, size: int) -> Collated:
        """These samples in batches of `size`, read by all workers."""
        return self.fetch(Request(places[n : n + size], 0) for n in range(0, len(places), size))

    def each(self, function: Callable[[Any], Any]) -> "DatasetSamples":
        """Its batches list `function` of each sample, so that workers send only the results."""
        return replace(self, collate=partial(_mapped, function), is_lazy=False)


Samples = TensorSamples | DatasetSamples


def _mapped(function: Callable[[Any], Any], samples: list[Any]) -> list[Any]:
    return list(map(function, samples))


def seed_generators(key: int, held: Iterable[HeldGenerator], on: Accelerator = CPU) -> None:
    """The global generators, and those that the user's objects hold."""
    on.seed_everything(key)
    for generator in held:
        generator.seed(key)


def path_in(entry: Any) -> str:
    """The path in an entry of `files`, or "" if it holds none."""
    entry = entry[0] if isinstance(entry, tuple | list) and entry else entry
    return os.fspath(entry) if isinstance(entry, str | os.PathLike) else ""


def peek(samples: Samples, places: Iterable[Any], key: int = 0) -> list[Any]:
    """A micro-batch on the CPU for each list of places."""
    return list(peek_lazily(samples, places, key))


def peek_lazily(samples: Samples, places: Iterable[Any], key: int = 0) -> Collated:
    """One worker reads, if there are any. Closing this puts the global generators back."""
    if isinstance(samples, DatasetSamples):
        samples = replace(samples, workers=min(samples.workers, 1))
    with keeping_generators():
        yield from samples.fetch(Request(np.asarray(chosen), key) for chosen in places)


def looks_at(samples: DatasetSamples, *looks: Callable[[DatasetSamples], Any]) -> Collated:
    """Each function's result in turn. If there are workers, one does all of their peeking."""
    call_with_samples = methodcaller("__call__", replace(samples, workers=0, stream=None))
    return map_in_workers(call_with_samples, looks, min(samples.workers, 1), ahead=1)


def spaced_places(size: int, count: int) -> list[int]:
    return np.unique(np.linspace(0, size - 1, count).astype(np.int64)).tolist()


class DatasetReader:
    """Seeds all generators before each sample, so that no worker's history shows in it.

    That takes longer than reading a row of a table. A lazy reader therefore only watches a
    generator until something draws from it, and then reads that micro-batch again, seeded.
    The cached properties are found in the process that reads, which may have got a pickle.
    """

    def __init__(self, samples: DatasetSamples) -> None:
        self._samples = replace(samples, stream=None)
        self._dataset, self._transform = samples.dataset, samples.transform
        self._epoch_datasets = _with_set_epoch(self._dataset)
        # The batches of a TensorDataset need no reading of single samples.
        is_bare = type(self._dataset) is TensorDataset and not (self._transform or samples.collate)
        self._is_plain_tensors = is_bare and all(
            is_dense(t) and t.is_cpu and t.is_contiguous() and t.dtype != torch.float64
            for t in self._dataset.tensors
        )

    def read(self, request: Request) -> Any:
        places, key, epoch, variant, positions = request
        indices = self._samples.indices[places]
        if self._is_plain_tensors:
            rows = torch.as_tensor(indices)
            return tuple([tensor.index_select(0, rows) for tensor in self._dataset.tensors])
        for dataset in self._epoch_datasets if epoch is not None else ():
            self._set_epoch(dataset, epoch or 0)
        if self._transform:
            _ = self._has_pairs  # It reads samples, so it must not come between seed and draw.
        numbers = positions or indices.tolist()
        samples = self._read(indices.tolist(), numbers, key)
        if self._samples.collate:
            key = derive(key, numbers[0], len(numbers), *([variant] if variant else []))
        return self.collated(samples, key)

    def collated(self, samples: list[Any], key: int) -> Any:
        if self._samples.collate is None:
            return self._stacked(samples)
        self._seed(key)
        count, batch = len(samples), self._samples.collate(samples)
        may_list_samples = count == 2 and type(batch) is list and is_pair(batch)
        return SampleList(batch) if may_list_samples and not self._collates_pairs else batch

    def transformed(self, samples: list[Any], key: int) -> list[Any]:
        """For the samples of a stream, which are like the dataset's."""
        _ = self._has_pairs
        self._seed(key)
        return list(map(self._transformed, samples))

    @cached_property
    def _held(self) -> list[HeldGenerator]:
        samples = self._samples
        return generators_in(samples.dataset, samples.transform, samples.collate, salt=samples.salt)

    @cached_property
    def _generators(self) -> dict[Any, float | None]:
        """For each that is only watched, its first draw under one seed. None for the others."""
        self._seed(_WATCH_KEY)
        generators: list[Any] = [*GLOBAL_GENERATORS, *self._held]
        return {found: found.draw() if self._samples.is_lazy else None for found in generators}

    @cached_property
    def _has_pairs(self) -> bool:
        """Decided once, since among lists of tokens there may be one of two."""
        self._seed(_WATCH_KEY)
        if not is_pair(first := self._dataset[0]) or type(first[0]) is not type(first[1]):
            return is_pair(first)
        return all(is_pair(self._dataset[n]) for n in spaced_places(len(self._dataset), _PROBES))

    @cached_property
    def _collates_pairs(self) -> bool:
        """Asked of a single sample, since a list of two samples looks like a pair."""
        self._seed(_WATCH_KEY)
        collate = self._samples.collate
        return is_pair(collate and collate([self._transformed(self._dataset[0])]))

    def _seed(self, key: int) -> None:
        seed_generators(key, self._held)

    def _set_epoch(self, dataset: Any, epoch: int) -> None:
        # Noted on the dataset itself, since training and evaluation may read the same one in turn.
        notes = getattr(dataset, "__dict__", {_FURTHEST_EPOCH: epoch})
        if notes.get(_EPOCH) == epoch:
            return
        size, furthest = len(dataset), notes.get(_FURTHEST_EPOCH, -1)
        # The earlier epochs too, after resuming: a shuffle in place builds on the one before.
        for number in range(min(furthest + 1, epoch), epoch + 1):
            self._seed(derive(self._samples.seed, Stream.AUGMENTATION, number, len(self._dataset)))
            dataset.set_epoch(number)
        notes[_EPOCH], notes[_FURTHEST_EPOCH] = epoch, max(epoch, furthest)
        if len(dataset) != size:
            raise UserError(
                f"set_epoch changed the length of {type(dataset).__name__} from {size:,} to "
                f"{len(dataset):,}, and all epochs have the same steps.\nKeep its length."
            )
        for name in ("_held", "_generators"):  # It may have made new generators.
            vars(self).pop(name, None)

    def _read(self, indices: list[int], numbers: Sequence[int], key: int) -> list[Any]:
        dataset, generators = self._dataset, self._generators.items()
        seeded = [generator for generator, first in generators if first is None]
        watched = [(generator, first) for generator, first in generators if first is not None]
        for generator, _ in watched:
            generator.seed(_WATCH_KEY)
        if not seeded:
            read_many = getattr(dataset, "__getitems__", None)
            samples = read_many(list(indices)) if read_many else [dataset[i] for i in indices]
            samples = list(map(self._transformed, samples)) if self._transform else samples
        else:
            samples = []
            for index, number in zip(indices, numbers, strict=True):
                sample_key = derive(key, number)
                for generator in seeded:
                    generator.seed(sample_key)
                samples.append(self._transformed(dataset[index]))
        used = [generator for generator, first in watched if generator.draw() != first]
        self._generators.update(dict.fromkeys(used))
        return self._read(indices, numbers, key) if used else samples

    def _transformed(self, sample: Any) -> Any:
        if self._transform is None:
            return sample
        if self._has_pairs and is_pair(sample):
            return self._transform(sample[0]), sample[1]
        return self._transform(sample)

    def _stacked(self, samples: list[Any]) -> Any:
        try:
            batch = default_collate(samples)
        except (TypeError, RuntimeError) as error:
            raise UserError(
                f"cannot stack the samples of {type(self._dataset).__name__} into a batch: "
                f"{error}\nReturn tensors, arrays or numbers of one shape, such as through "
                "ToTensor, or name a function that pads them in data.collate._target_."
            ) from error
        # NumPy arrays and Python's floats arrive as float64, which few models take.
        is_ready = self._samples.keeps_float64
        if type(batch) is list:
            batch = tuple(batch)
            is_ready |= torch.float64 not in [getattr(p, "dtype", torch.float64) for p in batch]
        return batch if is_ready else map_tensors(in_single_precision, batch)


def _with_set_epoch(dataset: Any) -> list[Any]:
    """The dataset, or else those that it wraps, as torch's Subset and ConcatDataset do."""
    if callable(getattr(dataset, "set_epoch", None)):
        return [dataset]
    attributes = getattr(dataset, "__dict__", {})
    if not isinstance(wrapped := attributes.get("datasets"), list | tuple):
        wrapped = [attributes.get("dataset")]
    wrapped = [inner for inner in wrapped if inner is not None and inner is not dataset]
    return [found for inner in wrapped for found in _with_set_epoch(inner)]


def map_in_workers(read: Callable[[Any], Any], requests: Any, count: int, ahead: int) -> Collated:
    """`map(read, requests)` in `count` workers of a DataLoader, or with 0 in this process."""
    if not count:
        return (read(request) for request in requests)
    loader = DataLoader(
        _WorkerDataset(read),
        sampler=requests,
        num_workers=count,
        prefetch_factor=max(2, math.ceil(min(ahead, _MAX_AHEAD) / count)),
        collate_fn=itemgetter(0),  # Each of its batches is one request's result.
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),
    )
    return _results_of(loader)


def _results_of(loader: DataLoader[Any]) -> Collated:
    batches: Any = iter(loader)
    try:
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield batch
    finally:
        batches._shutdown_workers()
        for worker in batches._workers:
            worker.kill()  # A busy one outlasts the shutdown, since it ignores TERM.


@dataclass
class _WorkerDataset(Dataset[Any]):
    read: Callable[[Any], Any]

    def __getitem__(self, request: Any) -> Any:
        try:
            return self.read(request)
        except UserError as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.


def _ignore_stop_signals(_worker: int) -> None:
    """Launchers signal every descendant, and the rank needs its workers until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
