"""Samples of the form (a, b, target)."""

import torch
from torch import nn


def samples(size=40):
    draws = torch.Generator().manual_seed(size)
    numbers, words = (
        torch.randn(size, 4, generator=draws),
        torch.randint(5, [size], generator=draws),
    )
    return torch.utils.data.TensorDataset(numbers, words, (numbers.argmax(1) + words) % 3)


class Model(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.linear, self.embedding = nn.Linear(4, num_classes), nn.Embedding(5, num_classes)

    def forward(self, numbers, words):
        return self.linear(numbers) + self.embedding(words)


def loss(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets)
