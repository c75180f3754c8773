"""A network for small images, after Keller Jordan's airbench (arXiv:2404.00498)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .batch_norm import BatchNorm2d

_LOGIT_SCALE = 1 / 9
_SHIFTS = {1: (0,), 2: (0,), 6: (-1, 0, 1)}


def _cosine_basis(size: int) -> Tensor:
    angles = torch.outer(torch.arange(size), torch.arange(size) + 0.5) * math.pi / size
    return F.normalize(angles.cos(), dim=1)


def _unscaled_norm(channels: int, eps: float = 1e-12) -> BatchNorm2d:
    """Its statistics follow quickly, since a short run ends soon after its last large step."""
    norm = BatchNorm2d(channels, eps=eps, momentum=0.4)
    norm.weight.requires_grad_(False)
    return norm


class Whitening(nn.Module):
    """Uncorrelated features of unit variance for each 2×2 patch, with both signs.

    Cosines over space and colour are close to the principal components of photographs' patches,
    and unlike those they need no look at the data before training. Nothing here is trained.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        basis = torch.kron(_cosine_basis(channels), torch.kron(*[_cosine_basis(2)] * 2))
        self.filters = nn.Buffer(basis.view(-1, channels, 2, 2))
        self.norm = _unscaled_norm(len(basis), eps=1e-3).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(F.conv2d(x, self.filters))
        return F.gelu(torch.cat([x, -x], dim=1))


def _identity_conv(channels_in: int, width: int) -> nn.Conv2d:
    conv = nn.Conv2d(channels_in, width, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight[:channels_in])
    return conv


def _stage(channels_in: int, width: int) -> nn.Sequential:
    first = [_identity_conv(channels_in, width), nn.MaxPool2d(2), _unscaled_norm(width), nn.GELU()]
    return nn.Sequential(*first, _identity_conv(width, width), _unscaled_norm(width), nn.GELU())


class WhitenedNet(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[int] = (3, 32, 32),
        num_classes: int = 10,
        widths: Sequence[int] = (64, 256, 256),
        views: int = 1,
    ) -> None:
        super().__init__()
        if not widths or not all(isinstance(width, int) and width > 0 for width in widths):
            raise ValueError(f"widths must list whole numbers above 0, not {widths!r}")
        if len(input_shape) != 3 or min(input_shape[1:]) <= 2 ** len(widths):
            raise ValueError(f"{len(widths)} stages need larger images than shape {input_shape}")
        if views not in _SHIFTS:
            raise ValueError(f"views must be 1, 2 or 6, not {views!r}")
        self.views = views
        self.whitening = Whitening(input_shape[0])
        self.stages = nn.Sequential(*map(_stage, [8 * input_shape[0], *widths], widths))
        self.fc = nn.Linear(widths[-1], num_classes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.training or self.views == 1:
            return self._logits(x)
        height, width = x.shape[2:]
        padded = F.pad(x, (1, 1, 1, 1), mode="reflect")
        shifted = [padded[:, :, 1 + by :, 1 + by :] for by in _SHIFTS[self.views]]
        views = [view[:, :, :height, :width] for view in shifted]
        views += [view.flip(3) for view in views]
        return torch.stack([self._logits(view) for view in views]).mean(0)

    def _logits(self, x: Tensor) -> Tensor:
        return self.fc(self.stages(self.whitening(x)).amax(dim=(2, 3))) * _LOGIT_SCALE
