"""Every shortcut in reading gives what seeding all generators before each sample would."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

import anyrank
from anyrank.data.batch_feed import Feed
from anyrank.data.custom import as_lazy_as_possible
from anyrank.data.order import BatchPlan, Shuffled
from anyrank.data.read_samples import DatasetSamples
from anyrank.general_util.seeding import Stream, derive
from tests import orders


def restoring():
    state = random.getstate()
    value = random.random()
    random.setstate(state)
    return value


DRAWS = {
    "none": lambda index: 0.5,
    "torch": lambda index: torch.randn(()).item(),
    "numpy": lambda index: np.random.normal(),
    "python": lambda index: random.gauss(0, 1),
    "rare": lambda index: np.random.random() if index == 17 else 0.5,
    "chained": lambda index: random.random() if torch.rand(()) < 0.1 else 0.5,
    "reseeding": lambda index: random.seed(index) or random.random() + np.random.random(),
    "looking": lambda index: float(torch.initial_seed() % 1000),
    "restoring": lambda index: restoring(),
}


class Drawn:
    def __init__(self, draw):
        self.draw, self.reads = draw, 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor(self.draw(index), dtype=torch.float32), index


def feed_of(dataset, workers=0, **options):
    samples = as_lazy_as_possible(DatasetSamples(dataset, np.arange(40), workers))
    return Feed(
        samples, BatchPlan(40, 10, 4), torch.device("cpu"), order=Shuffled(40, 0), **options
    )


def seeded_read(draw, epoch, index):
    key = derive(derive(0, Stream.AUGMENTATION, epoch), index)
    torch.manual_seed(key), np.random.seed(key % 2**32), random.seed(key)
    return torch.tensor(draw(index), dtype=torch.float32).item()


@pytest.mark.parametrize(
    ("name", "workers", "wrap"),
    [*((name, 0, wrap) for name in DRAWS for wrap in (False, True)), ("chained", 2, True)],
)
def test_each_sample_draws_as_if_seeded_by_epoch_and_index(name, workers, wrap):
    dataset = Drawn(DRAWS[name])
    batches = list(feed_of(Subset(dataset, range(40)) if wrap else dataset, workers).batches(1, 9))
    assert len(batches) == 8
    for batch in batches:
        for values, indices in (part.data for part in batch.parts):
            expected = [seeded_read(DRAWS[name], batch.step // 4, n) for n in indices.tolist()]
            assert values.tolist() == expected


@pytest.mark.parametrize(("name", "reads"), [("none", 80), ("numpy", 84), ("looking", 80)])
def test_a_sample_is_read_twice_only_when_a_generator_first_moves(name, reads):
    feed = feed_of(dataset := Drawn(DRAWS[name]))
    dataset.reads = 0
    list(feed.batches(0, 8))
    assert dataset.reads == reads


def test_a_dataset_that_pads_in_getitems_is_read_through_it():
    class Padding(Drawn):
        def __getitem__(self, index):
            return self.__getitems__([index])[0]

        def __getitems__(self, indices):
            return [(torch.arange(max(indices) + 1) <= index, index) for index in indices]

    for part in next(feed_of(Padding(None)).batches(0, 1)).parts:
        assert torch.equal(part.data[0].sum(1), part.data[1] + 1)


def test_a_getitems_that_gives_other_samples_is_not_used():
    class Inherited(Drawn):
        def __getitems__(self, indices):
            return [(torch.tensor(-1.0), index) for index in indices]

    assert next(feed_of(Inherited(DRAWS["none"])).batches(0, 1)).parts[0].data[0][0] == 0.5


@pytest.mark.parametrize(("keeps_workers", "count"), [(True, 2), (False, 6)])
def test_workers_outlive_the_epoch_where_they_may(keeps_workers, count):
    feed = feed_of(Drawn(lambda _: os.getpid()), workers=2, keeps_workers=keeps_workers)
    assert len({int(p.data[0][0]) for batch in feed.batches(0, 12) for p in batch.parts}) == count


def test_a_tensor_dataset_gives_the_batches_of_torchs_loader():
    for dtype in (torch.float32, torch.float64):
        dataset = TensorDataset(torch.rand(40, 2, 3, dtype=dtype), torch.arange(40))
        for part in next(feed_of(dataset).batches(1, 2)).parts:
            expected = default_collate([dataset[index] for index in part.data[1].tolist()])
            assert torch.equal(part.data[0], expected[0].float())
            assert part.data[0].dtype == torch.float32


SEEN = []


class Reporting(Drawn):
    """Each sample holds the process that read it, and the level that this saw."""

    def __init__(self):
        self.level = 0

    def __getitem__(self, index):
        return torch.tensor([os.getpid(), self.level]).float(), 0.5


class Recording(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, inputs):
        SEEN.append(inputs[0].tolist())
        return super().forward(inputs * 0)


class ThroughTheRun(anyrank.Callback):
    def after_step(self, run):
        run.data["train"].level = run.step


def test_workers_start_anew_only_so_that_a_callback_may_change_data(train):
    keys = ["data=custom", f"data.train._target_={__name__}.Reporting"]
    assert orders.feed_of(*keys)[0].keeps_workers
    train(
        *keys,
        *("model=custom", f"model._target_={__name__}.Recording"),
        f"+callbacks.change._target_={__name__}.ThroughTheRun",
        *("data.num_workers=1", "trainer.batch_size=40", "trainer.max_epochs=3"),
    )
    processes, levels = zip(*SEEN[-3:], strict=True)
    assert (len(set(processes)), levels[-1]) == (3, 2)
