"""The plain PyTorch loop over whole batches, which every run must equal."""

import itertools
from functools import partial

import lab
import torch
from torch.utils.data import default_collate

from anyrank.general_util.seeding import Stream, derive, permutation
from tests.support import weights_of

# Three steps of 16, 16 and the rest, with micro-batches that cut them unevenly.
PLAIN = [
    *["optimizer=sgd", "optimizer.lr=0.1", "optimizer.weight_decay=0.01", "scheduler=constant"],
    *["trainer.max_epochs=1", "trainer.batch_size=16", "trainer.micro_batch_size=3"],
    *["trainer.precision=fp32", "trainer.device=cpu", "trainer.plot=false"],
]
ENGINES = {
    "ddp": [],
    "bitwise": ["trainer.bitwise=true"],
    "fsdp": ["engine=fsdp"],
    **{f"zero{n}": ["engine=deepspeed", f"engine.zero_stage={n}"] for n in range(4)},
}


def own(model, data, *more):
    """The overrides for a model and a dataset of tests/user_code/lab.py."""
    splits = [f"data.{split}._target_=lab.{data}" for split in ("train", "test")]
    splits.append("data.allow_overlap=true")  # It is scored on what it trains on.
    return [*PLAIN, "model=custom", f"model._target_=lab.{model}", "data=custom", *splits, *more]


def whole(dataset, collate=default_collate):
    return collate([dataset[index] for index in range(len(dataset))])


def batches(dataset, collate=default_collate, epochs=1, size=16):
    for epoch in range(epochs):
        order = permutation(derive(0, Stream.ORDER, epoch), len(dataset)).tolist()
        for start in range(0, len(order), size):
            yield collate([dataset[index] for index in order[start : start + size]])


def plain_loop(
    make_model,
    dataset,
    loss_of,
    collate=default_collate,
    steps=None,
    weight_decay=0.01,
    rate=0.1,
    make_optimizer=None,
    **options,
):
    torch.manual_seed(0)
    model = make_model()
    model.train()
    sgd = partial(torch.optim.SGD, lr=rate, momentum=0.9, weight_decay=weight_decay)
    optimizer = (make_optimizer or sgd)(model.parameters())
    for batch in itertools.islice(batches(dataset, collate, **options), steps):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    model.eval()
    return model


def assert_has_weights(folder, model, tolerance=1e-5):
    stored = weights_of(folder)
    for name, value in model.state_dict().items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(
                stored[name],
                value,
                atol=tolerance,
                rtol=0,
                msg=lambda m, n=name: f"{folder} {n}: {m}",
            )


def masked_reference(make_model=lab.Small, **options):
    torch.manual_seed(0)
    make_model()
    task = lab.Masked()
    task.teacher.eval().requires_grad_(False)

    def loss_of(model, batch):
        return task.step(model, batch)["loss"] if task.count(batch) else model(batch[0]).sum() * 0

    return plain_loop(make_model, lab.Partly(), loss_of, **options)
