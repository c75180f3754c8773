"""A multilayer perceptron, with embeddings for a table's categories. It flattens other inputs."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class MLP(nn.Module):
    def __init__(
        self,
        in_features: int,
        num_outputs: int,
        category_sizes: Sequence[int] = (),
        widths: Sequence[int] = (128, 128),
        embedding_size: int = 8,
        dropout: float = 0.0,
    ) -> None:
        """The last inputs are numbers of categories, each below its entry of `category_sizes`."""
        super().__init__()
        if min([*widths, embedding_size]) < 1:
            raise ValueError("widths and embedding_size must be at least 1")
        self.numbers, self.embedding = in_features - len(category_sizes), None
        if category_sizes:
            # One table for all columns takes one lookup.
            *starts, total = itertools.accumulate(category_sizes, initial=0)
            self.starts = nn.Buffer(torch.tensor(starts), persistent=False)
            self.embedding = nn.Embedding(total, embedding_size)
            # A category that training never shows must add no noise.
            nn.init.zeros_(self.embedding.weight)
        sizes = [self.numbers + len(category_sizes) * embedding_size, *widths]
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise(sizes):
            layers += [nn.Linear(before, after), nn.SiLU(), nn.Dropout(dropout)]
        self.layers = nn.Sequential(*layers, nn.Linear(sizes[-1], num_outputs))

    def forward(self, input: Tensor) -> Tensor:
        features = input.flatten(1)
        if self.embedding is not None:
            embedded = self.embedding(features[:, self.numbers :].long() + self.starts)
            features = torch.cat([features[:, : self.numbers], embedded.flatten(1)], 1)
        return self.layers(features)
