"""A Wasserstein GAN with a gradient penalty, which learns eight clusters of points on a ring."""

import math

import torch
from torch import nn

import anyrank

NOISE = 8


class Ring(torch.utils.data.TensorDataset):
    def __init__(self, size=8192, seed=0):
        generator = torch.Generator().manual_seed(seed)
        angles = torch.randint(8, (size,), generator=generator) * math.pi / 4
        centres = torch.stack([angles.cos(), angles.sin()], 1)
        super().__init__(centres + 0.05 * torch.randn(size, 2, generator=generator))


def mlp(inputs, width, outputs):
    hidden = [nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class WGAN(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.generator, self.critic = mlp(NOISE, width, 2), mlp(2, width, 1)

    def forward(self, noise):
        return self.generator(noise)


class Wasserstein(anyrank.Task):
    def __init__(self, penalty=0.1):
        self.penalty = penalty

    def step(self, model, batch, phase):
        (real,) = batch
        fake = model.generator(torch.randn(len(real), NOISE, device=real.device))
        if phase == "generator":
            return -model.critic(fake).flatten()
        distance = (model.critic(real) - model.critic(fake)).flatten()
        share = torch.rand(len(real), 1, device=real.device)
        between = (share * real + (1 - share) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square()
        return {"loss": self.penalty * penalty - distance, "distance": distance, "penalty": penalty}
