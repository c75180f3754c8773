"""Data and models with everyday mistakes, and correct ones that look like them."""

import json
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate, random_split

import anyrank

UNSEEDED = np.random.default_rng()


def job(train, test=None, *more, model="linear"):
    """The overrides for a model and for datasets of this module."""
    words = ["model=custom", f"model._target_=everyday.{model}", "data=custom"]
    words += [f"data.train._target_=everyday.{train}"]
    words += [f"data.test._target_=everyday.{test}", "+data.test.seed=2"] if test else []
    words += ["trainer.max_epochs=1", "trainer.plot=false", "trainer.device=cpu"]
    return [*words, "scheduler=constant", *(word for own in more for word in own.split())]


def draws(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def points(size=120, seed=1, shared=0):
    """Four numbers and one of three classes. The first `shared` are the same for every seed."""
    x = torch.cat([draws(shared, 4, seed=0), draws(size - shared, 4, seed=seed)])
    return TensorDataset(x, x[:, :3].argmax(1))


def retargeted(target):
    def make(seed=1):
        x = draws(120, 4, seed=seed)
        return TensorDataset(x, target(x))

    return make


yes_no = retargeted(lambda x: (x[:, 0] > 0).long())
yes_no_floats = retargeted(lambda x: (x[:, 0] > 0).float())
rare_yes = retargeted(lambda x: (torch.arange(120) == 1).float())
rare_amounts = retargeted(lambda x: (torch.arange(120) == 1) * 2.5 + (torch.arange(120) == 0))


def halves(seed=1, is_seeded=False):
    generator = torch.Generator().manual_seed(0) if is_seeded else torch.default_generator
    return random_split(points(200), [0.7, 0.3], generator)[seed - 1]


def repeated_rows():
    x, y = points(100).tensors
    return TensorDataset(x.repeat(4, 1), y.repeat(4))


def switches(seed=1, size=400, count=6):
    """Standardised yes-or-no features, of which every combination turns up again by chance."""
    x = draws(size, count, seed=seed) > 0
    return TensorDataset(x * 1.37 - 0.61, (x[:, 0] ^ x[:, 1]).long())


def sorted_by_class(seed=1):
    x, y = points(300, seed).tensors
    return TensorDataset(x[y.argsort()], y.sort().values)


def measurements(seed=1):
    x, y = points(seed=seed).tensors
    return TensorDataset(x * 10 + 100, y)


def masks(seed=1, classes=3):
    labels = torch.arange(60 * 8).view(60, 8) % classes
    x = draws(60, 4, 8, seed=seed)
    return TensorDataset(x, labels.where(x[:, 3] < 1.5, 255))


class Augmented:
    """No two readings of a row are alike."""

    def __init__(self, seed=1, rows_seed=None):
        self.x, self.y = points(seed=rows_seed or seed).tensors

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(4), self.y[index]


class Generated:
    """Makes a new sample at each reading, so one class serves all splits."""

    classes = ("a", "b", "c")

    def __init__(self, seed=1):
        pass

    def __len__(self):
        return 60

    def __getitem__(self, index):
        x = torch.randn(4)
        return x, x[:3].argmax()


class Stored:
    def __init__(self, path="rows.pt", seed=1):
        self.x, self.y = torch.load(path)
        self.classes = ["a", "b", "c"]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Noisy(Stored):
    def __getitem__(self, index):
        return self.x[index] + UNSEEDED.normal(), self.y[index]


class Hidden:
    """Has no column at hand."""

    def __init__(self, kind="Stored"):
        self.inner = globals()[kind]()

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class Caching(Hidden):
    """Its cache begins with whatever was in memory, and its samples name where they lie."""

    def __init__(self):
        super().__init__()
        self.classes = self.inner.classes
        self.cache, self.cached = UNSEEDED.normal(size=(len(self), 4)), set()

    def __getitem__(self, index):
        if index not in self.cached:
            self.cache[index] = self.inner.x[index].numpy()
            self.cached.add(index)
        return self.cache[index], self.inner.y[index], str(Path("rows.pt").resolve())


def without_paths(samples):
    x, y = default_collate([sample[:2] for sample in samples])
    return x.float(), y


def lines(path="lines.json"):
    return [(text, len(text) % 3) for text in json.loads(Path(path).read_text())]


def sentences(seed=1, copies=1):
    """A third of the lines are blank, as in a corpus."""
    chooser = random.Random(seed)
    texts = [" ".join(f"w{chooser.randrange(999)}" for _ in range(12)) for _ in range(100)]
    return [(text, len(text) % 3) for text in texts * copies + [""] * 50]


def lengths(samples):
    texts, labels = zip(*samples, strict=True)
    return torch.tensor([[len(text) / 50] * 4 for text in texts]), torch.tensor(labels)


def standardise(x):
    return (x - 100) / 10


def mirror(x):
    return x.flip(0)


def jitter(x):
    return x + 0.1 * torch.randn_like(x)


def jitter_and_standardise(x):
    return standardise(jitter(x))


def linear(in_features, num_classes):
    return nn.Linear(in_features, num_classes)


def pixelwise(num_classes):
    return nn.Conv1d(4, num_classes, 1)


class Headed(nn.Linear):
    def __init__(self, outputs=3, head="none"):
        super().__init__(4, outputs)
        self.head = head

    def forward(self, x):
        logits = super().forward(x)
        return {
            "none": logits,
            "sigmoid": logits.sigmoid().squeeze(1),
            "softmax": logits.softmax(1),
            "log_softmax": logits.log_softmax(1),
            "small": logits / 100 + 1 / logits.shape[1],  # They look like probabilities.
            "capped": 30 * logits.sigmoid() - 15,
        }[self.head]


def with_nll(outputs, targets):
    loss = F.cross_entropy(outputs, targets, reduction="none")
    return {"loss": loss, "nll": loss}


class Misnamed(anyrank.Callback):
    def on_epoch_end(self, run):
        run.stop()


class Delegating(Misnamed):
    def after_evaluation(self, run, metrics):
        self.on_epoch_end(run)
