"""Turning a batch of uint8 pixels into a model's input, on the device that holds it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...general_util.seeding import derive_each
from ..samples import Samples
from ..splits import DataInfo


@dataclass(frozen=True)
class Augmentation:
    crop_padding: int = 0
    flip: bool = False
    alternation_key: int | None = None
    """If set, it picks the images to flip in even epochs, and odd epochs flip the others."""

    def __bool__(self) -> bool:
        return self.crop_padding > 0 or self.flip

    def draw(
        self, key: int, samples: np.ndarray, epoch: int = 0, positions: np.ndarray | None = None
    ) -> Tensor:
        """A row for each sample index: the crop's top and left, and whether it is flipped."""
        bits = derive_each(key, samples if positions is None else positions)
        offsets = 2 * self.crop_padding + 1
        columns = [(bits & 0xFFFFFF) % offsets, (bits >> 24 & 0xFFFFFF) % offsets]
        if self.alternation_key is None:
            columns.append((bits >> 63) * self.flip)
        else:
            columns.append((derive_each(self.alternation_key, samples) >> 63) ^ (epoch % 2))
        return torch.from_numpy(np.stack(columns, axis=1).astype(np.int16))

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        """Pad with black, crop and flip N×H×W×C images, all in one gather."""
        count, height, width, channels = images.shape
        pad, device = self.crop_padding, images.device
        padded = F.pad(images, (0, 0, pad, pad, pad, pad))
        top, left, flipped = draws.long().unsqueeze(2).unbind(1)
        across = torch.arange(width, device=device)
        columns = left + torch.where(flipped.bool(), width - 1 - across, across)
        rows = top + torch.arange(height, device=device)
        rows = rows + torch.arange(count, device=device).unsqueeze(1) * padded.shape[1]
        pixels = (rows * padded.shape[2]).unsqueeze(2) + columns.unsqueeze(1)
        return padded.reshape(-1, channels).index_select(0, pixels.flatten()).view(images.shape)


class Normalizer:
    """From N×H×W×C bytes to N×C×H×W floats, with torchvision's arithmetic."""

    def __init__(
        self,
        mean: list[float],
        std: list[float],
        device: torch.device,
        layout: torch.memory_format = torch.contiguous_format,
    ) -> None:
        self._mean = torch.tensor(mean, device=device).view(-1, 1, 1)
        self._std = torch.tensor(std, device=device).view(-1, 1, 1)
        self._layout = layout

    def __call__(self, images: Tensor) -> Tensor:
        floats = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=self._layout)
        return floats.div_(255).sub_(self._mean).div_(self._std)


def normalizer_for(
    info: DataInfo,
    device: torch.device,
    channels_last: bool = False,
    samples: Samples | None = None,
) -> Normalizer | None:
    """None unless the inputs are pixels that no transform of the user's has prepared."""
    if info.mean is None or info.std is None or getattr(samples, "transform", None):
        return None
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return Normalizer(info.mean, info.std, device, layout)
