"""A regression with one corrupt row, for the story in docs/debugging.md."""

import torch


def readings(size=2000, corrupt=None):
    inputs = torch.rand(size, 4, generator=torch.Generator().manual_seed(size))
    targets = inputs.sum(1, keepdim=True)
    if corrupt is not None:
        inputs[corrupt, 2] = float("nan")  # A sensor that dropped out.
    return torch.utils.data.TensorDataset(inputs, targets)
