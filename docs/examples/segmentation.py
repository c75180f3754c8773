"""A class for each pixel, where the label 255 marks pixels that do not count."""

import torch
from torch import nn

VOID = 255


class Scenes:
    classes = ("dark", "middle", "bright")

    def __init__(self, size=48, start=0):
        self.seeds = range(start, start + size)

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, index):
        image = torch.rand(1, 8, 8, generator=torch.Generator().manual_seed(self.seeds[index]))
        mask = (image[0] * 3).long()
        mask[: index % 9] = VOID  # From no row of the image to all of them.
        return image, mask


def segmenter(in_channels, num_classes):
    return nn.Sequential(
        nn.Conv2d(in_channels, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, num_classes, 1)
    )
