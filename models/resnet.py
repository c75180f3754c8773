"""torchvision's ResNet-18, fitted to the data's channels and classes."""

from collections.abc import Sequence

from torch import nn


def resnet18(input_shape: Sequence[int] = (3, 224, 224), num_classes: int = 1000) -> nn.Module:
    from torchvision import models

    if len(input_shape) != 3:
        raise ValueError(f"ResNet needs images, not shape {tuple(input_shape)}")
    model = models.resnet18(num_classes=num_classes)
    if input_shape[0] != 3:
        model.conv1 = nn.Conv2d(input_shape[0], 64, 7, stride=2, padding=3, bias=False)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    return model
