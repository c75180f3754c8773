"""From bytes to a model's input: the built-in augmentation and normalisation, or a transform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...general_util import UserError
from ...general_util.seeding import derive_each
from ...trainer.config import task_kind
from ..source import Source
from ..splits import DataInfo, Splits
from .decoding import LabelledImages


class ImageSource(Source):
    fingerprints_by_survey = False

    def describe(self, shape: list[int], classes: Sequence[str], fingerprint: str) -> DataInfo:
        mean, std = self.data.mean, self.data.std
        for key, values in (("mean", mean), ("std", std)):
            if len(values) not in (1, shape[0]):
                raise UserError(
                    f"data.{key} has {len(values)} values, and the images have {shape[0]} "
                    "channels.\nGive one value, or one per channel."
                )
        outputs = 1 if task_kind(self.settings.task) == "binary" else len(classes)
        return DataInfo(shape, outputs, list(classes), mean, std, fingerprint)

    def prepare(self, splits: dict[str, Any], uncut: Splits, info: DataInfo) -> Splits:
        """For splits that are tensors in memory."""
        for name, samples in splits.items():
            if transform := self.transform_for(name):
                # A sample's draws are keyed by its index in the whole set.
                whole: Any = uncut.get(name, uncut["train"])
                dataset: Any = torch.utils.data.TensorDataset(whole.inputs, whole.targets)
                if info.mean:
                    dataset = LabelledImages(whole.inputs.numpy(), whole.targets.numpy())
                splits[name] = self.samples_of(dataset, transform=transform).subset(samples.indices)
        return splits


@dataclass(frozen=True)
class Augmentation:
    crop_padding: int = 0
    flip: bool = False
    alternation_key: int | None = None
    """If set, it picks the images to flip in even epochs, and odd epochs flip the others."""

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


def normalizer_for(
    info: DataInfo, device: torch.device, channels_last: bool = False, samples: Any = None
) -> Callable[[Tensor], Tensor] | None:
    """From N×H×W×C bytes to N×C×H×W floats, with torchvision's arithmetic.

    None unless the inputs are pixels that no transform of the user's has prepared.
    """
    if info.mean is None or info.std is None or getattr(samples, "transform", None):
        return None
    mean, std = (torch.tensor(row, device=device).view(-1, 1, 1) for row in (info.mean, info.std))
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def normalized(images: Tensor) -> Tensor:
        floats = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=layout)
        return floats.div_(255).sub_(mean).div_(std)

    return normalized
