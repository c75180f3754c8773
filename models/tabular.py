"""A small ensemble of perceptrons for tables, in one module, with an embedding for each column.

The ensemble follows TabM (Gorishniy et al., 2025). The soft clipping, and a learnt scale for each
column, follow RealMLP (Holzmüller et al., 2024).
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Adam moves all weights at one pace, so a factor in the forward pass sets a weight's own.
_RISE_PACE, _LEVEL_PACE, _BEND_PACE, _CATEGORY_PACE, _SCALE_PACE = 0.8, 0.15, 2, 2, 6
_FEW_COLUMNS, _FEW_INPUTS = 7, 32
# These follow from the constructor's arguments, so they are no part of the weights.
_constant = partial(nn.Buffer, persistent=False)


class Tabular(nn.Module):
    has_members = True
    """anyrank then trains with `each_member=True`, and gives each member a loss of its own."""

    def __init__(
        self,
        in_features: int,
        num_outputs: int,
        category_sizes: Sequence[int] = (),
        knots: Sequence[Sequence[float]] = (),
        class_names: Sequence[str] = (),
        table_rows: float = math.inf,
        widths: Sequence[int] = (64, 64, 64),
        embedding_size: int = 4,
        dropout: float = 0.1,
        column_dropout: float | None = None,
        members: int = 8,
    ) -> None:
        """The last inputs are numbers of categories, each below its entry of `category_sizes`.

        `knots` has, for each other input, the rising values at which its embedding may bend. With
        `class_names`, the members' probabilities are averaged, and otherwise their outputs.
        `column_dropout` is by default the higher, the more columns there are for `table_rows`.
        """
        super().__init__()
        if min([*widths, embedding_size, members]) < 1:
            raise ValueError("widths, embedding_size and members must be at least 1")
        self.members, self.has_classes = members, bool(class_names)
        self.count, size = in_features - len(category_sizes), members * embedding_size
        # Many columns with sharp embeddings would tell each row apart, and be learnt by heart.
        self.sharpness = min(1, _FEW_COLUMNS / in_features) ** 2
        self.numbers = _Curves(knots or [()] * self.count, size, self.sharpness)
        # One table for all columns. Each starts with the row for unseen categories, which must add
        # no noise where training never shows it.
        *starts, total = itertools.accumulate(category_sizes, initial=0)
        self.starts = _constant(torch.tensor(starts, dtype=torch.long))
        self.categories = nn.Parameter(
            0.15 * torch.randn(total, size).index_fill(0, self.starts, 0)
        )
        self.scales = nn.Parameter(torch.zeros(in_features, 1))
        by_size = min(max(0.3 * (in_features / math.sqrt(table_rows) - 0.25), 0), 0.3)
        self.column_dropout = nn.Dropout(by_size if column_dropout is None else column_dropout)
        sizes = [in_features * embedding_size, *widths, num_outputs]
        # A wide first layer would otherwise change its outputs far faster than the rest.
        self.pace = min(1, math.sqrt(_FEW_INPUTS / sizes[0]))
        *hidden, head = layers = [_Linear(members, *pair) for pair in itertools.pairwise(sizes)]
        layers[0].weight.data /= self.pace
        self.layers, self.dropout, self.head = nn.ModuleList(hidden), nn.Dropout(dropout), head

    def forward(self, input: Tensor, each_member: bool = False) -> Tensor:
        """Gives [batch, outputs], or with `each_member` [batch, members, outputs]."""
        numbers, categories = input.flatten(1).tensor_split([self.count], 1)
        found = F.embedding(categories.long() + self.starts, self.categories)
        embedded = torch.cat([self.numbers(numbers), found * (_CATEGORY_PACE * self.sharpness)], 1)
        hidden = embedded * (self.pace * (1 + _SCALE_PACE * self.scales))
        hidden = hidden.unflatten(2, (self.members, -1))
        if self.training and self.column_dropout.p:  # Each member misses other columns of a row.
            hidden = hidden * self.column_dropout(torch.ones_like(hidden[..., :1]))
        hidden = hidden.permute(2, 0, 1, 3).flatten(2)
        for layer in self.layers:
            hidden = F.silu(layer(hidden))
            if self.training:  # One mask for all members: drawing more takes longer than the layer.
                hidden = hidden * self.dropout(torch.ones_like(hidden[0]))
        outputs = self.head(hidden).transpose(0, 1)
        if each_member:
            return outputs
        if not self.has_classes:
            return outputs.mean(1)
        if outputs.shape[2] == 1:  # The logit of the second of two classes.
            return F.logsigmoid(outputs).logsumexp(1) - F.logsigmoid(-outputs).logsumexp(1)
        return outputs.log_softmax(2).logsumexp(1) - math.log(self.members)


class _Linear(nn.Module):
    """One for each member."""

    def __init__(self, members: int, before: int, after: int) -> None:
        super().__init__()
        bound = math.sqrt(3 / before)
        self.weight = nn.Parameter(torch.empty(members, before, after).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, after).uniform_(-bound, bound))

    def forward(self, input: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, input, self.weight)


class _Curves(nn.Module):
    """For each number: a straight line, plus a curve that is straight between its knots.

    The curve's height at a knot adds up the `rises` before it, which neighbours share, and the
    knot's own `level`, which lets one exact amount differ from the next.
    """

    def __init__(self, knots: Sequence[Sequence[float]], size: int, sharpness: float) -> None:
        super().__init__()
        count, most = len(knots), max([2, *map(len, knots)]) - 1
        starts, slopes, paces = (torch.zeros(count, 1, most) for _ in range(3))
        for column, values in enumerate(map(torch.tensor, knots)):
            used = column, 0, slice(len(gaps := values.diff()))
            starts[used], slopes[used] = values[:-1], 2 / gaps.clamp(min=1e-30)
            paces[used] = _RISE_PACE / math.sqrt(len(gaps) or 1)
        self.starts, self.slopes, self.paces = map(_constant, (starts, slopes, paces))
        self.sharpness = sharpness
        self.line = nn.Parameter(0.5 * torch.randn(count, 1, size))
        # Each member starts with random curves of its own, so that their errors differ.
        self.rises = nn.Parameter(3 * torch.randn(count, most, size))
        self.levels = nn.Parameter(torch.zeros(count, most + 1, size))
        self.bends = nn.Parameter(torch.zeros(count, 1, 1))

    def forward(self, input: Tensor) -> Tensor:
        values = input.T.contiguous()[..., None]
        # From -1 before each pair of knots to 1 after it.
        ramps = (values - self.starts).mul_(self.slopes).sub_(1).clamp_(-1, 1)
        weights = self.rises * self.paces.mT + self.levels.diff(dim=1) * _LEVEL_PACE
        curves = ramps @ (weights * (self.sharpness * (1 + _BEND_PACE * self.bends)))
        clipped = values * torch.rsqrt(1 + (values / 3).square())  # To within ±3.
        return torch.addcmul(curves, clipped, self.line).transpose(0, 1)
