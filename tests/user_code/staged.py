"""Models whose own forward pass does more than call its layers, and callbacks that steer them."""

import random

import torch
from torch import nn

import anyrank


class Tempered(nn.Module):
    """Its outputs follow a number, a plain tensor and a buffer. It keeps features to look at."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.extra = nn.Linear(5, 7), nn.Linear(7, 3), nn.Linear(3, 3)
        self.scale, self.offsets, self.is_grown, self.features = 1.0, torch.ones(3), False, None
        self.register_buffer("log_gain", torch.zeros(()))

    def forward(self, x):
        self.features = self.first(x).tanh()
        outputs = self.last(self.features) * self.scale * self.log_gain.exp() + 2 * self.offsets
        return self.extra(outputs) if self.is_grown else outputs


class Anneal(anyrank.Callback):
    def after_step(self, run):
        run.model.scale *= 1.5
        run.model.offsets = run.model.offsets * torch.tensor([0.5, 1.0, 1.5])
        run.model.log_gain.add_(0.2)


class Grow(anyrank.Callback):
    def after_step(self, run):
        run.model.is_grown = True


class Habitual(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.first, self.last = nn.Linear(5, 7), nn.Linear(7, 3)
        self.habit, self.passes, self.features = habit, 0, None

    def forward(self, x):
        if self.habit == "counts" and self.training:
            self.passes += 1
        if self.habit == "switches":
            self.first.eval()
        if self.habit == "draws" and random.random() < 0.01:
            x = -x
        with torch.set_grad_enabled(self.habit != "stops"):
            x = self.first(x)
        if self.habit == "remembers" and self.features is not None:
            x = x + self.features.mean(0).detach()
        self.features = x
        return self.last(x)
