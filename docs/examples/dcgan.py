"""A DCGAN for images of 28 × 28, and a callback that draws samples from its averaged weights."""

import torch
from torch import nn
from torch.nn import functional as F

import anyrank

NOISE = 64


class DCGAN(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.generator = nn.Sequential(
            nn.Linear(NOISE, 2 * width * 7 * 7, bias=False),
            nn.Unflatten(1, (2 * width, 7, 7)),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.ConvTranspose2d(width, 1, 4, 2, 1),
            nn.Tanh(),
        )
        self.critic = nn.Sequential(
            nn.Conv2d(1, width, 4, 2, 1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(2 * width * 7 * 7, 1),
        )

    def forward(self, noise):
        return self.generator(noise)


class Adversarial(anyrank.Task):
    def step(self, model, batch, phase):
        """Only the phase's own parameters get gradients, so nothing needs detaching."""
        real = batch[0]
        fake = model.generator(torch.randn(len(real), NOISE, device=real.device))
        if phase == "generator":
            return F.softplus(-model.critic(fake)).flatten()
        on_real, on_fake = model.critic(real).flatten(), model.critic(fake).flatten()
        loss = F.softplus(-on_real) + F.softplus(on_fake)
        return {"loss": loss, "real": on_real.sigmoid(), "fake": on_fake.sigmoid()}


class Samples(anyrank.Callback):
    def after_evaluation(self, run, metrics):
        averaged = DCGAN(run.config["model"]["width"]).eval()
        averaged.load_state_dict(run.weights("ema"))
        noise = torch.randn(64, NOISE, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            run.log_image("samples", averaged(noise) / 2 + 0.5)
