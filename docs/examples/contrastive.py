"""Two towers, trained so that each pair's rows find each other in the whole batch."""

import torch
from torch import nn
from torch.nn import functional as F

import anyrank


class TwoViews(torch.utils.data.TensorDataset):
    def __init__(self, size=48, seed=0):
        first = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
        super().__init__(first, first.flip(1)[:, :5].tanh())


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 8))
        self.right = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 8))
        self.log_scale = nn.Parameter(torch.ones(1))


class Contrastive(anyrank.Task):
    def step(self, model, batch):
        """A row for each sample. The learned scale goes into the rows, so it gets its gradient."""
        left = F.normalize(model.left(batch[0])) * model.log_scale.exp()
        return {"left": left, "right": F.normalize(model.right(batch[1]))}

    def combine(self, outputs):
        """The rows of the whole batch, from all micro-batches and ranks."""
        logits = outputs["left"] @ outputs["right"].T
        own = torch.arange(len(logits), device=logits.device)
        loss = (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2
        return {"loss": loss, "acc": logits.argmax(1) == own}
