"""The configs of tests/user_code/feeding.py, and the plain loop over given batches."""

import itertools

import lab
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from anyrank.data.build_feeds import training_feed
from anyrank.data.load import load_data
from anyrank.general_util.accelerator import CPU
from anyrank.general_util.distributed.topology import Mesh, Topology
from anyrank.general_util.distributed.world import World
from anyrank.trainer.config.checks import check_config
from tests.plain import PLAIN
from tests.support import config_of

BASE = [
    *(key for key in PLAIN if "max_epochs" not in key and "micro_batch" not in key),
    *["model=custom", "model._target_=lab.Small", "data=custom", "task=classification"],
    *["data.test._target_=feeding.Rows", "+data.test.first=5000", "+data.test.size=11"],
]


def on(name, *more):
    return [*BASE, f"data.train._target_=feeding.{name}", *more]


def mixing(*more, noise=0.0):
    sources = {"web": (0, 41), "code": (100, 5), "books": (200, 18)}
    return [
        *BASE,
        *(
            f"+data.train.{name}={{_target_:feeding.Rows,first:{first},size:{size},noise:{noise}}}"
            for name, (first, size) in sources.items()
        ),
        *more,
    ]


def feed_of(*overrides):
    """The training feed of one rank, and the splits."""
    settings = check_config(config_of(*overrides))
    splits, info = load_data(settings)
    alone = World(Topology(), Mesh(), CPU, ["localhost"])
    return training_feed(splits["train"], info, settings, alone, 16, False), splits


def trained_on(batches, steps=None, rate_of=lambda step: 0.1):
    torch.manual_seed(0)
    model = lab.Small()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    for step, (inputs, targets) in enumerate(itertools.islice(batches, steps)):
        optimizer.param_groups[0]["lr"] = rate_of(step)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return model


def epochs_of(loader, count):
    for epoch in range(count):
        if hasattr(loader.batch_sampler, "set_epoch"):
            loader.batch_sampler.set_epoch(epoch)
        yield from loader


def side_by_side(streams, shares, collate=default_collate):
    """Batches in which each stream has its share, until all have ended, and then again."""
    for epoch in itertools.count():
        for stream in streams:
            stream.set_epoch(epoch)
        readers = [iter(stream) for stream in streams]
        pairs = list(zip(readers, shares, strict=True))
        while batch := [item for reader, n in pairs for item in itertools.islice(reader, n)]:
            yield collate(batch)
