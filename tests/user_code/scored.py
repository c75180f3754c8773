"""Samples whose inputs are the model's outputs, so that a test decides every score."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

SIZE = 61


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        return inputs + self.shift


def echo():
    return nn.Sequential(Echo(), Echo())


def samples(kind):
    """The scores have ties, and many of the probabilities are exactly 1."""
    generator = torch.Generator().manual_seed(1)
    width = {"two": 2, "logit": 1, "none": 1, "amounts": 2}.get(kind, 4)
    logits = torch.randint(-3, 4, (SIZE, width), generator=generator).float()
    logits[::3] *= 30
    noise = torch.randn(SIZE, width, generator=generator)
    if kind in ("two", "classes", "ignored"):
        logits[:, 2:3] -= 500  # It is never predicted, and class 3 never occurs.
        targets = (logits.softmax(1) + noise)[:, :3].argmax(1)
        targets[::5] = -100 if kind == "ignored" else targets[::5]
    elif kind == "amounts":
        targets = logits + 10 * noise
    else:
        targets = (logits.tanh() + noise > 0.5).float() * (kind != "none")
        targets[:, 3:] = 0
    return TensorDataset(logits, targets)


def squashed_error(outputs, targets):
    return {
        "loss": (outputs.sigmoid() - targets).square().mean(1),
        "metric_inputs": (outputs.sigmoid(), targets),
    }
