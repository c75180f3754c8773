"""A torchvision detector, whose batch is a list of images and a list of targets."""

import torch
from torch import nn
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator


class Squares:
    """One or two bright squares on a dark image."""

    def __init__(self, size=48, start=0):
        self.numbers = range(start, start + size)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        number = self.numbers[index]
        image, corners = torch.zeros(3, 32, 32), [number % 7, 15 + number % 5][: 1 + number % 2]
        for corner in corners:
            image[:, corner : corner + 12, corner : corner + 12] = 1 - number / 1000
        boxes = torch.tensor([[c, c, c + 12, c + 12] for c in corners], dtype=torch.float32)
        return image, {"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.int64)}


def as_lists(samples):
    return [image for image, _ in samples], [target for _, target in samples]


def tiny_retinanet():
    """RetinaNet's losses are means over images, which is what task=model_loss assumes here."""
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.GELU())
    backbone.out_channels = 8
    anchors = AnchorGenerator(sizes=((12,),), aspect_ratios=((1.0,),))
    return RetinaNet(backbone, 2, min_size=32, max_size=32, anchor_generator=anchors)
