"""The reference models as people usually write them. They share no code with anyrank's."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Net(nn.Module):
    def __init__(self, fc_dropout: float = 0.5) -> None:
        super().__init__()
        self.fc_dropout = fc_dropout
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.fc1, self.fc2 = nn.Linear(9216, 128), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.conv2(self.conv1(x).relu()).relu(), 2)
        x = self.fc1(F.dropout(x, 0.25, self.training).flatten(1)).relu()
        return self.fc2(F.dropout(x, self.fc_dropout, self.training)).log_softmax(1)


class BasicBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.BatchNorm2d(before),
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(inplace=True),
            nn.Conv2d(after, after, 3, 1, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.pool = nn.AvgPool2d(2) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        out, shortcut = self.body(x), self.pool(x)
        zeros = shortcut.new_zeros(len(x), out.shape[1] - x.shape[1], *out.shape[2:])
        return out + torch.cat([shortcut, zeros], dim=1)


class PyramidNet(nn.Sequential):
    def __init__(self, depth: int = 110, alpha: int = 48) -> None:
        n = (depth - 2) // 6
        widths = [round(16 + alpha * k / (3 * n)) for k in range(3 * n + 1)]
        super().__init__(
            nn.Conv2d(3, 16, 3, 1, 1, bias=False),
            nn.BatchNorm2d(16),
            *(BasicBlock(widths[k], widths[k + 1], 1 + (k in (n, 2 * n))) for k in range(3 * n)),
            nn.BatchNorm2d(widths[-1]),
            nn.ReLU(inplace=True),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(widths[-1], 10),
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
