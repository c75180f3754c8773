"""Models and tasks that meet split layers and sharded parameters."""

import random

import keeping
import torch
from torch import nn
from torch.nn import functional as F

import anyrank


class Hidden(nn.Module):
    """`does` names what happens to the hidden units, or to the layer that makes them."""

    def __init__(self, does=None):
        super().__init__()
        self.up, self.down, self.does = nn.Linear(5, 8), nn.Linear(8, 3), does
        if does == "hook":
            self.up.register_forward_hook(lambda _layer, _inputs, output: output * 2)
        if does == "mask":
            self.up.weight.register_hook(without_first_row)
        if does == "accumulated":
            self.up.weight.register_post_accumulate_grad_hook(print)

    def forward(self, x):
        hidden = self.up(x).tanh()
        if self.training and self.does == "centre":
            hidden = hidden - hidden.mean(1, keepdim=True)
        if self.training and self.does == "noise":
            hidden = F.dropout(hidden) + torch.randn_like(hidden) * random.random()
            return self.down(hidden) + torch.randn(3)[torch.randperm(3)]
        return self.down(hidden)


def without_first_row(gradient):
    return gradient * (torch.arange(len(gradient)) > 0)[:, None]


class Masking(anyrank.Callback):
    def on_start(self, run):
        run.model.up.weight.register_hook(without_first_row)


class Penalised(anyrank.Task):
    def step(self, model, batch):
        penalty = model.up.weight.norm() if model.training else 0
        return F.cross_entropy(model(batch[0]), batch[1]) + 1e-3 * penalty


class Fading(anyrank.Task):
    """A training pass of the check would move it on."""

    weight = 1.0

    def step(self, model, batch):
        if model.training:
            self.weight *= 0.5
        return F.cross_entropy(model(batch[0]), batch[1]) * self.weight


class ScoresItsFakes(keeping.KeepsItsFakes):
    """The critic's phase does not detach them."""

    def step(self, model, batch, phase):
        if phase == "generator":
            return super().step(model, batch, phase)
        on_fake = model.critic(self.fake - batch[0])
        return (F.softplus(-model.critic(batch[0])) + F.softplus(on_fake)).mean()
