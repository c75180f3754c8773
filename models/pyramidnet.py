"""Additive PyramidNet (Han, Kim and Kim, CVPR 2017, arXiv:1610.02915)."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from .batch_norm import BatchNorm2d

_STEM_WIDTH = 16


def _conv(channels_in: int, channels_out: int, size: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(channels_in, channels_out, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class Block(nn.Module):
    def __init__(self, channels_in: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.stride = stride
        self.channels_out = 4 * width if bottleneck else width
        if bottleneck:
            convs = [
                _conv(channels_in, width, 1),
                _conv(width, width, 3, stride),
                _conv(width, self.channels_out, 1),
            ]
        else:
            convs = [_conv(channels_in, width, 3, stride), _conv(width, width, 3)]
        layers: list[nn.Module] = [BatchNorm2d(channels_in)]
        for conv in convs:
            layers += [conv, BatchNorm2d(conv.out_channels), nn.ReLU(inplace=True)]
        self.residual = nn.Sequential(*layers[:-1])

    def forward(self, x: Tensor) -> Tensor:
        out = self.residual(x)
        if self.stride > 1:
            x = F.avg_pool2d(x, 2, ceil_mode=True)
        return out.add_(F.pad(x, (0, 0, 0, 0, 0, out.shape[1] - x.shape[1])))


class PyramidNet(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[int] = (3, 32, 32),
        num_classes: int = 10,
        depth: int = 110,
        alpha: float = 48,
        bottleneck: bool = False,
    ) -> None:
        super().__init__()
        if len(input_shape) != 3:
            raise ValueError(f"PyramidNet needs images, not shape {tuple(input_shape)}")
        if not isinstance(alpha, int | float) or alpha < 0:
            raise ValueError(f"alpha must be a number, 0 or more, not {alpha!r}")
        if not isinstance(bottleneck, bool):
            raise ValueError(f"bottleneck must be true or false, not {bottleneck!r}")
        unit = 9 if bottleneck else 6
        per_stage, rest = divmod(depth - 2, unit)
        if rest or per_stage < 1:
            lower = max(per_stage, 1) * unit + 2
            raise ValueError(f"depth must be {unit}n + 2, such as {lower} or {lower + unit}")
        self.stem = nn.Sequential(_conv(input_shape[0], _STEM_WIDTH, 3), BatchNorm2d(_STEM_WIDTH))
        self.blocks = nn.Sequential()
        channels = _STEM_WIDTH
        for index in range(3 * per_stage):
            width = round(_STEM_WIDTH + alpha * (index + 1) / (3 * per_stage))
            stride = 2 if index in (per_stage, 2 * per_stage) else 1
            block = Block(channels, width, stride, bottleneck)
            self.blocks.append(block)
            channels = block.channels_out
        self.norm = BatchNorm2d(channels)
        self.fc = nn.Linear(channels, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.norm(self.blocks(self.stem(x))))
        return self.fc(x.mean(dim=(2, 3)))
