"""The small convolutional network of PyTorch's MNIST example, whose weights it loads.

Its layers compute what torch's do, in less time on a CPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Below this many values, the extra calls cost more than they save.
_MIN_VALUES = 2**16
_CPU = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}  # From 2.11.
# MKL leaves AVX-512 unused on AMD's processors, and oneDNN does not.
_ONEDNN_MULTIPLIES_FASTER = (
    torch.backends.mkldnn.is_available()
    and "AMD" in _CPU.get("cpu_name", "")
    and _CPU.get("avx512_f", False)
)


def _trains_on_cpu(layer: nn.Module, input: Tensor) -> bool:
    return layer.training and input.device.type == "cpu" and not torch.compiler.is_compiling()


class Dropout(nn.Dropout):
    """Draws eight mask values from each random number, where the rate is a multiple of 1/256."""

    def forward(self, input: Tensor) -> Tensor:
        levels = self.p * 256
        if not (_trains_on_cpu(self, input) and 0 < levels < 256 and levels == int(levels)):
            return super().forward(input)
        words = torch.empty((input.numel() + 7) // 8, dtype=torch.int64).random_(-(2**63), None)
        noise = words.view(torch.uint8)[: input.numel()].view(input.shape)
        return input * noise.ge_(int(levels)).to(input.dtype).mul_(1 / (1 - self.p))


class OneDnnLinear(nn.Linear):
    """Multiplies fp32 matrices with oneDNN instead of MKL, where that is faster."""

    def forward(self, input: Tensor) -> Tensor:
        if not (
            _ONEDNN_MULTIPLIES_FASTER
            and _trains_on_cpu(self, input)
            and input.dtype == self.weight.dtype == torch.float32
            and input.numel() >= _MIN_VALUES
            and not torch.is_autocast_enabled("cpu")
        ):
            return super().forward(input)
        return torch._C._nn.mkldnn_linear(input.to_mkldnn(), self.weight, self.bias).to_dense()


class Flatten(nn.Flatten):
    """Returns gradients in the input's layout; max-pooling's backward pass is slow in any other."""

    def forward(self, input: Tensor) -> Tensor:
        if _trains_on_cpu(self, input) and input.requires_grad and not input.is_contiguous():
            input.register_hook(lambda grad: grad.contiguous(memory_format=torch.channels_last))
        return super().forward(input)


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
        self.fc1 = OneDnnLinear(64 * ((height - 4) // 2) * ((width - 4) // 2), 128)
        self.fc_dropout = Dropout(fc_dropout)
        self.fc2 = nn.Linear(128, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv2(F.relu(self.conv1(x), inplace=True))
        # Max-pooling and ReLU commute, and pooling first leaves a quarter of the work.
        x = self.conv_dropout(F.relu(self.flatten(F.max_pool2d(x, 2))))
        x = self.fc_dropout(F.relu(self.fc1(x)))
        return F.log_softmax(self.fc2(x).float(), dim=1)
