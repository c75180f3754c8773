"""Samplers, sources and streams as users write them."""

import collections
import os
import random
import signal
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import anyrank

READS = collections.Counter()


def row(number):
    values = torch.randn(5, generator=torch.Generator().manual_seed(number))
    return values, int(values[:3].argmax())


class Rows:
    def __init__(self, first=0, size=41, noise=0.0):
        self.first, self.size, self.noise = first, size, noise
        self.targets = [row(first + index)[1] for index in range(size)]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        values, label = row(self.first + index)
        return (values + self.noise * torch.randn(5) if self.noise else values), label


class Huge:
    classes = ("a", "b", "c")

    def __len__(self):
        return 10**11

    def __getitem__(self, index):
        return row(index)


def balanced(dataset):
    counts = collections.Counter(dataset.targets)
    return WeightedRandomSampler([1 / counts[label] for label in dataset.targets], len(dataset))


class Rotating:
    """It counts its epochs itself."""

    def __init__(self, data_source):
        self.size, self.epochs = len(data_source), 0

    def __iter__(self):
        self.epochs += 1
        return iter([(7 * place + self.epochs) % self.size for place in range(self.size)])


class Budget:
    """Batches of any size, and another number of them in each epoch."""

    def __init__(self, dataset):
        self.size = len(dataset)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order, batch = random.Random(self.epoch).sample(range(self.size), self.size), []
        for index in order:
            if sum(n % 9 + 1 for n in [*batch, index]) > 90 - 25 * self.epoch:
                yield batch
                batch = []
            batch.append(index)
        yield batch


def endless(dataset):
    while True:
        yield from torch.randperm(len(dataset)).tolist()


def distributed(dataset):
    return DistributedSampler(dataset, num_replicas=1, rank=0)


def by_rank(dataset):
    return range(dist.get_rank(), len(dataset), dist.get_world_size())


class Unseeded(Rotating):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(self.size))


def listed(indices):
    return indices


class Opaque(IterableDataset):
    """It splits itself among workers, as torch's documentation shows."""

    classes = ("a", "b", "c")

    def __init__(self, size=41, first=0):
        self.numbers = range(first, first + size)

    def __iter__(self):
        worker = get_worker_info()
        return map(row, self.numbers[worker.id :: worker.num_workers] if worker else self.numbers)


class Sized(Opaque):
    def __init__(self, size=41, claims=41):
        super().__init__(size)
        self.claims = claims

    def __len__(self):
        return self.claims


class Shards(IterableDataset):
    """Each lane has its own number of rows, and another order in each epoch."""

    classes = ("a", "b", "c")

    def __init__(self, lane, lanes, sizes=(150, 90, 131, 7)):
        starts = np.cumsum([0, *sizes]).tolist()
        shards = range(lane, len(sizes), lanes)
        self.numbers = [n for k in shards for n in range(starts[k], starts[k + 1])]
        self.epoch = self.done = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = random.Random(self.epoch).sample(self.numbers, len(self.numbers))
        while self.done < len(order):
            self.done += 1
            READS[order[self.done - 1]] += 1
            yield row(order[self.done - 1])
        self.done = 0


class Stateful(Shards):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class OffByOne(Stateful):
    def state_dict(self):
        return {"done": self.done - 1}


class Sticky(Stateful):
    """Once it has loaded a state, every epoch begins there."""

    start = 0

    def load_state_dict(self, state):
        self.start = state["done"]

    def __iter__(self):
        self.done = self.start
        return super().__iter__()


class Counting(Stateful):
    """It counts its epochs itself, and leaves that out of its state."""

    set_epoch = None

    def __iter__(self):
        yield from super().__iter__()
        self.epoch += 1


class Once(Stateful):
    def __iter__(self):
        yield from super().__iter__()
        self.done = len(self.numbers)


class Drawing(Stateful):
    """It draws from the global generators, and from one that has no seed."""

    def __init__(self, lane, lanes):
        super().__init__(lane, lanes)
        self.generator = np.random.default_rng()

    def __iter__(self):
        for values, label in super().__iter__():
            yield values + torch.randn(5) * random.random() * self.generator.random(), label


class IgnoresLanes(Shards):
    def __init__(self, lane, lanes):
        super().__init__(0, 1)


class ByRank(Opaque):
    def __init__(self, shuffles=False):
        super().__init__()
        self.shuffles = shuffles

    def __iter__(self):
        numbers = list(self.numbers[dist.get_rank() :: dist.get_world_size()])
        return map(
            row, np.random.default_rng().permutation(numbers).tolist() if self.shuffles else numbers
        )


class Failing(Shards):
    def __init__(self, lane, lanes, stalls=False):
        super().__init__(lane, lanes, (200, 200))
        self.is_last, self.stalls = lane == lanes - 1, stalls

    def __iter__(self):
        for number, sample in enumerate(super().__iter__()):
            if self.is_last and number == 100:
                time.sleep(300 * self.stalls)
                raise OSError("the shard is gone")
            yield sample


class Editable(Opaque):
    def __iter__(self):
        return (row(n + (n >= 64) * int(os.environ.get("EDIT", 0))) for n in range(300))


def jitter(values):
    return values + 0.1 * torch.randn(5)


def parquet(folder, seed=1):
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0.2  # Five seconds, for each reader that ends.
    rows = datasets.load_dataset("parquet", data_dir=folder, split="train", streaming=True)
    return rows.shuffle(seed=seed, buffer_size=100)


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = torch.nn.Parameter(torch.zeros(640))

    def forward(self, numbers):
        return self.seen[numbers]


class Counts(anyrank.Task):
    """At a rate of the batch size, each weight counts how often its row was trained on."""

    def step(self, model, batch):
        if self.run.step == int(os.environ.get("KILL_AT", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": -model(batch["number"])}
