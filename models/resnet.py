"""ResNet-18 for the data's channels and classes, with torchvision's names and initial weights."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn


class BasicBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride, shortcut = after // before, None
        if stride > 1:  # Made first and registered last, so that a seed gives the same weights.
            projection = nn.Conv2d(before, after, 1, stride, bias=False)
            shortcut = nn.Sequential(projection, nn.BatchNorm2d(after))
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.downsample = shortcut

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(residual + (x if self.downsample is None else self.downsample(x)))


def resnet18(input_shape: Sequence[int] = (3, 224, 224), num_classes: int = 1000) -> nn.Module:
    if len(input_shape) != 3:
        raise ValueError(f"ResNet needs images, not shape {tuple(input_shape)}")
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=_stem(3),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for number, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        blocks = BasicBlock(before, after), BasicBlock(after, after)
        layers[f"layer{number}"] = nn.Sequential(*blocks)
    layers.update(
        avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, num_classes)
    )
    model = nn.Sequential(layers)
    model.apply(_initialise)
    if input_shape[0] != 3:
        model.conv1 = _stem(input_shape[0]).apply(_initialise)
    return model


def _stem(channels: int) -> nn.Module:
    return nn.Conv2d(channels, 64, 7, 2, 3, bias=False)


def _initialise(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d):
        nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
