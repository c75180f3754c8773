"""Drop-in layers that compute what torch's own do, in less time on a CPU."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """Draws eight mask values from each random number, where the rate is a multiple of 1/256."""

    def forward(self, input: Tensor) -> Tensor:
        levels = self.p * 256
        usable = self.training and 0 < levels < 256 and levels == int(levels)
        if not usable or input.device.type != "cpu" or torch.compiler.is_compiling():
            return super().forward(input)
        words = torch.empty((input.numel() + 7) // 8, dtype=torch.int64).random_(-(2**63), None)
        noise = words.view(torch.uint8)[: input.numel()].view(input.shape)
        return input * noise.ge_(int(levels)).to(input.dtype).mul_(1 / (1 - self.p))
