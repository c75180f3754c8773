"""Models that are large enough to be shared, left empty, and saved in the background."""

import random

import torch
from torch import nn

import anyrank

WIDTH = 1031  # No rank count divides it.


class Wide(nn.Module):
    """Its constructor draws around its weights, and keeps the draws where no checkpoint does."""

    def __init__(self, in_features, num_classes, quirk=None, depth=4):
        super().__init__()
        self.first = nn.Linear(in_features, WIDTH)
        nn.init.trunc_normal_(self.first.weight, std=0.05, a=-0.1, b=0.1)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.again = nn.Linear(WIDTH, WIDTH)
        self.again.weight = self.blocks[0].weight
        self.last = (nn.LazyLinear if quirk == "lazy" else lambda n: nn.Linear(WIDTH, n))(
            num_classes
        )
        self.register_buffer("shift", torch.randn(WIDTH), persistent=False)
        self.order, self.gain = torch.randperm(WIDTH).tolist(), 1 + random.random()
        if quirk == "reads":
            self.gain = 50 * self.blocks[0].weight.std().item()
        if quirk == "numpy":
            self.gain = 50 * float(self.blocks[0].weight.detach().numpy().std())
        if quirk == "keeps":
            kept = self.blocks[0].weight.detach().clone()
            self.anchor = lambda: kept[0]
        self.quirk = quirk

    def state_dict(self, **options):
        state = super().state_dict(**options)
        if self.quirk == "omits":
            del state["first.weight"]
        return state

    def forward(self, x):
        x = self.first(x.flatten(1)) + self.shift + getattr(self, "anchor", int)()
        for block in [*self.blocks, self.again]:
            x = block(x.tanh() * self.gain)
        return self.last(x[:, self.order])


class Taught(anyrank.Task):
    def __init__(self):
        self.teacher = nn.Linear(144, 10)

    def step(self, model, batch):
        return (model(batch[0]) - self.teacher(batch[0].flatten(1))).square().mean(1)


class Witness(anyrank.Callback):
    """Notes each step that ends while a checkpoint is being written, and keeps changing state."""

    def __init__(self):
        self.steps = torch.zeros(1)

    def after_step(self, run):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
