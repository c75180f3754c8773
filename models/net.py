"""The small convolutional network of PyTorch's MNIST example, whose weights it loads."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from .layers import Dropout, Flatten, Linear


class Net(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[int] = (1, 28, 28),
        num_classes: int = 10,
        conv_dropout: float = 0.25,
        fc_dropout: float = 0.5,
    ) -> None:
        super().__init__()
        if len(input_shape) != 3 or min(input_shape[1:]) < 6:
            raise ValueError(f"Net needs images of 6×6 or more, not shape {tuple(input_shape)}")
        channels, height, width = input_shape
        self.conv1 = nn.Conv2d(channels, 32, 3)
        self.conv2 = nn.Conv2d(32, 64, 3)
        self.flatten = Flatten()
        self.conv_dropout = Dropout(conv_dropout)
        self.fc1 = Linear(64 * ((height - 4) // 2) * ((width - 4) // 2), 128)
        self.fc_dropout = Dropout(fc_dropout)
        self.fc2 = nn.Linear(128, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv2(F.relu(self.conv1(x), inplace=True))
        # Max-pooling and ReLU commute, and pooling first leaves a quarter of the work.
        x = self.conv_dropout(F.relu(self.flatten(F.max_pool2d(x, 2))))
        x = self.fc_dropout(F.relu(self.fc1(x)))
        return F.log_softmax(self.fc2(x).float(), dim=1)
