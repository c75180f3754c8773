"""A small residual network for accuracy in little time. It pools early, where pixels cost most."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from .batch_norm import BatchNorm2d

# Max-pooled features are large, and the loss trains best on small logits.
_LOGIT_SCALE = 0.25


class Stage(nn.Module):
    def __init__(self, channels_in: int, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels_in, width, 3, padding=1, bias=False)
        self.norm1 = BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm2 = BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.norm1(F.max_pool2d(self.conv1(x), 2)), inplace=True)
        return x + F.relu(self.norm2(self.conv2(x)), inplace=True)


class ConvNet(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[int] = (3, 32, 32),
        num_classes: int = 10,
        widths: Sequence[int] = (32, 64, 128),
    ) -> None:
        super().__init__()
        if not widths or not all(isinstance(width, int) and width > 0 for width in widths):
            raise ValueError(f"widths must list whole numbers above 0, not {widths!r}")
        if len(input_shape) != 3 or min(input_shape[1:]) < 2 ** len(widths):
            raise ValueError(f"{len(widths)} stages need larger images than shape {input_shape}")
        self.stages = nn.Sequential(*map(Stage, [input_shape[0], *widths], widths))
        self.fc = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.stages(x).amax(dim=(2, 3))) * _LOGIT_SCALE
