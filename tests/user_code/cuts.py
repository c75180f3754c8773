"""Models and losses whose result may depend on how a batch is cut, and some that only look so."""

import copy
import io
import os

import lab
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import anyrank


class OwnNorm(nn.BatchNorm1d):
    """Calls the function itself, as timm's BatchNormAct2d does."""

    def forward(self, x):
        self.num_batches_tracked += self.training
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training, 0.3).tanh()


class Normed(nn.Module):
    """Every kind of norm with running statistics, one of them called twice, and a skip."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(5, 6), nn.Linear(6, 3)
        self.usual, self.own = nn.BatchNorm1d(6), OwnNorm(6, momentum=0.3)
        self.mean = nn.BatchNorm1d(6, momentum=None, affine=False)
        self.synced = nn.SyncBatchNorm(6)

    def forward(self, x):
        hidden = self.stem(x)
        mixed = self.own(self.usual(self.usual(hidden).tanh()))
        return self.head(self.mean(mixed).tanh() + self.synced(hidden.sin()) + hidden)


def chain():
    first = nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Unflatten(1, (2, 3))
    instance = nn.InstanceNorm1d(2, track_running_stats=True, eps=0.1)
    return nn.Sequential(*first, instance, nn.Flatten(), nn.Linear(6, 6), nn.BatchNorm1d(6))


class Decayed(anyrank.Task):
    def step(self, model, batch):
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        return F.cross_entropy(model(batch[0]), batch[1]) + 0.05 * penalty


class Penalised(anyrank.Task):
    """A second derivative, through whatever the model has."""

    def __init__(self, start=0):
        self.start = start

    def step(self, model, batch):
        if self.start and self.run.step < self.start:
            return F.cross_entropy(model(batch[0]), batch[1])
        with torch.enable_grad():
            inputs = batch[0].clone().requires_grad_()
            outputs = model(inputs)
            (slope,) = torch.autograd.grad(outputs.tanh().sum(), inputs, create_graph=True)
        return F.cross_entropy(outputs, batch[1]) + slope.square().sum(1).mean()


class Routed(nn.Module):
    """An expert without samples is not called. The last gets few, and `spare` none."""

    def __init__(self, normed=False):
        super().__init__()
        self.stem, self.spare = nn.Linear(5, 6), nn.Linear(2, 2)
        make = (lambda: nn.BatchNorm2d(1)) if normed else (lambda: nn.Linear(6, 6))
        self.experts, self.head = nn.ModuleList(make() for _ in range(3)), nn.Linear(6, 3)

    def choose(self, x):
        return (x[:, 0] > 0).long() + (x[:, 0] > 1.6).long()

    def forward(self, x):
        hidden, choice = self.stem(x).tanh(), self.choose(x)
        for number, expert in enumerate(self.experts):
            if len(rows := (choice == number).nonzero()[:, 0]):
                hidden = hidden.index_add(0, rows, expert(hidden[rows, None, None])[:, 0, 0])
        return self.head(hidden)


class RoutedLater(Routed):
    """All samples take one expert for the first steps."""

    def choose(self, x):
        return super().choose(x) * (self.stem.bias.detach().sum() != self.first_sum)

    def __init__(self):
        super().__init__()
        self.first_sum = self.stem.bias.detach().sum().item()


class RoutedWithin(lab.Small):
    """Its experts are parameters of one layer."""

    def __init__(self):
        super().__init__()
        self.shifts = nn.ParameterList(torch.randn(3) for _ in range(3))

    def forward(self, x):
        logits, choice = self[2](self[0](x).tanh()), Routed.choose(self, x)
        return torch.stack([row + self.shifts[n] for row, n in zip(logits, choice, strict=True)])


class Looped(nn.Module):
    def __init__(self, times=2):
        super().__init__()
        self.stem, self.block, self.head = nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.times = times

    def forward(self, x):
        hidden = self.stem(x)
        for _ in range(self.times):
            is_recorded = torch.is_grad_enabled()
            hidden = checkpoint(self.block, hidden, use_reentrant=is_recorded).tanh()
        return self.head(hidden)


class Quantised(lab.Small):
    """Its codebook follows the samples, through `data`. With `reduces`, those of all ranks."""

    def __init__(self, reduces=False, persistent=True, from_call=0):
        super().__init__()
        self.register_buffer("codebook", torch.randn(4, 5), persistent)
        self.reduces, self.from_call, self.calls = reduces, from_call, 0

    def forward(self, x):
        nearest = torch.cdist(x, self.codebook).argmin(1)
        codes = self.codebook[nearest]
        if self.training and self.calls >= self.from_call:
            pull = torch.zeros(4, 5).index_add_(0, nearest, 0.02 * (x - codes))
            if self.reduces and dist.is_initialized():
                dist.all_reduce(pull)
            self.codebook.data += pull
        self.calls += self.training
        return super().forward(x + codes)


def spectral():
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 7))
    return nn.Sequential(normed, nn.Tanh(), nn.Linear(7, 3))


def spectral_with_batch_norm():
    first, *rest = spectral()
    return nn.Sequential(first, nn.BatchNorm1d(7), *rest)


class Uneven(lab.Table):
    @property
    def lengths(self):
        return [index * 7 % 11 for index in range(len(self))]


class Neighbours(anyrank.Task):
    """Its loss depends on the order of the samples."""

    def step(self, model, batch):
        return {"outputs": model(batch[0])}

    def combine(self, rows):
        return rows["outputs"].diff(dim=0).square().mean()


class Cooling(lab.Small):
    """What it changes does not depend on the samples, or does not matter."""

    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.ones(()), persistent=False)
        self.calls, self.last_mean = 0, None

    def forward(self, x):
        if self.training:
            self.temperature, self.calls = self.temperature * 0.9, self.calls + 1
        self.last_mean = x.mean()
        return super().forward(x) / (self.temperature + 1 / (1 + self.calls))


class Centring(lab.Small):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Weighted(lab.Small):
    def forward(self, features, labels):
        weight = torch.tensor([1.0, 9.0, 0.1])
        return {"loss": F.cross_entropy(super().forward(features), labels, weight)}


def hardest(outputs, labels):
    """A value for each sample, which depends on the others."""
    distances = torch.cdist(outputs, outputs.detach() + 1)
    return (distances * (labels[:, None] != labels)).amax(1)


class Variational(anyrank.Task):
    """Draws at random. Its second term has no weight in the first steps."""

    def __init__(self, reduction="mean", warmup=0, source="torch"):
        self.reduce, self.warmup, self.source = getattr(torch, reduction), warmup, source

    def step(self, model, batch):
        mean = F.dropout(model(batch[0]), 0.3, model.training)
        noise = torch.randn_like(mean)
        if self.source == "numpy":
            noise = torch.from_numpy(np.random.normal(size=mean.shape)).float()
        divergence = self.reduce(mean.square().sum(1) + 5) * (self.run.step >= self.warmup)
        return F.cross_entropy(mean + 0.1 * noise, batch[1]) + divergence


class MixUp(anyrank.Task):
    def step(self, model, batch):
        (inputs, labels), other = batch, torch.randperm(len(batch[0]))
        outputs = model(0.7 * inputs + 0.3 * inputs[other])
        return 0.7 * F.cross_entropy(outputs, labels) + 0.3 * F.cross_entropy(
            outputs, labels[other]
        )


class Baseline(anyrank.Task):
    """Keeps a running mean of its loss, which it may use or merely keep."""

    def __init__(self, uses=True):
        self.uses, self.mean = uses, 1.0

    def step(self, model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        scale, self.mean = self.mean, 0.5 * self.mean + 0.5 * loss.item()
        return loss / scale if self.uses else loss


class NearlyExact(anyrank.Task):
    """Its loss is all rounding: a large output against the same from a fixed product."""

    def step(self, model, batch):
        first, exact = model[0], model[0].weight.double()
        error = F.linear(1e4 * batch[0], first.weight) - (1e4 * batch[0].double() @ exact.T).float()
        return 1e3 * error.abs().mean().detach() + 1e-3 * model(batch[0]).mean()


class Balancing(anyrank.Task):
    def __init__(self, declares=True):
        self.declares = declares

    def step(self, model, batch):
        logits = model(batch[0])
        balancing = 5 * logits.softmax(1).mean(0).square().sum()
        loss = F.cross_entropy(logits, batch[1]) + balancing + (logits.shape[0] / 8)
        return {"loss": loss} | (
            {"balancing_loss": balancing + len(logits) / 8} if self.declares else {}
        )


calls = 0


def annealed(outputs, targets):
    """Counts its calls in a global."""
    global calls
    calls += 1
    return F.cross_entropy(outputs, targets) * min(calls / 20, 1)


class Ragged(lab.Table):
    """Samples of many lengths, which can be stacked only one at a time."""

    def __getitem__(self, index):
        return self.rows[: 1 + index % 5], index % 3


class Pooling(lab.Small):
    def forward(self, x):
        return super().forward(x).mean(1)


class Adaptive(nn.Module):
    """Normalises each sample by itself, as MUNIT's adaptive instance normalisation does."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(5, 24), nn.BatchNorm1d(24), nn.Linear(24, 3)

    def forward(self, x):
        own = F.batch_norm(self.first(x).view(1, -1, 8), None, None, training=True)
        return self.last(self.norm(own.view(len(x), 24).tanh()))


class Ghostly(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))

    def forward(self, x):
        return self[2](torch.cat([self[1](group) for group in self[0](x).split(4)]).tanh())


class Functional(lab.Small):
    def forward(self, x):
        return super().forward(F.batch_norm(x, None, None, training=True))


class Following(nn.Module):
    """Its second layer follows the first, as a momentum encoder does."""

    def __init__(self, assigns=False):
        super().__init__()
        self.online, self.assigns = nn.Linear(5, 3), assigns
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, x):
        for own, theirs in zip(self.target.parameters(), self.online.parameters(), strict=True):
            if self.training and self.assigns:
                own.data = own.data.lerp(theirs.data, 0.1)
            elif self.training:
                own.data.lerp_(theirs.data, 0.1)
        return self.online(x) + self.target(x)


class Rescaled(anyrank.Task):
    """Its value is a mean over samples, but the weight in its gradient is the batch's."""

    def step(self, model, batch):
        outputs = model(batch[0])
        fit, size = F.cross_entropy(outputs, batch[1]), outputs.square().mean()
        return fit + size * (fit / size).detach()


class MaskedSum(anyrank.Task):
    def step(self, model, batch):
        errors = (model(batch[0]) - batch[0][:, :3]).square()
        return (errors * (torch.rand_like(errors) < 0.3)).sum()


class Stratified(anyrank.Task):
    """Spreads its noise levels evenly over the samples, from one random offset."""

    def step(self, model, batch):
        rows, noise = batch[0], torch.randn_like(batch[0])
        times = (torch.rand(()) + torch.arange(len(rows)) / len(rows)) % 1
        return F.mse_loss(model(rows.lerp(noise, times[:, None])), (noise - rows)[:, :3])


class Decorrelated(anyrank.Task):
    """Its `combine` has a norm and a counter of its own, and reads what `step` has left."""

    def __init__(self):
        self.norm, self.calls = nn.BatchNorm1d(3, affine=False), 0

    def step(self, model, batch):
        self.trains = model.training
        return {"rows": model(batch[0])}

    def combine(self, outputs):
        self.calls += self.trains
        rows = self.norm(outputs["rows"])
        return (rows.T @ rows / len(rows) - torch.eye(3)).square().sum() * self.calls / 20


class Copying(anyrank.Callback):
    def after_step(self, run):
        torch.optim.swa_utils.AveragedModel(run.model)
        torch.save(run.model, io.BytesIO())


class Scripted(nn.Sequential):
    def __init__(self):
        super().__init__(torch.jit.script(nn.Linear(5, 4)), nn.Linear(4, 3))


class Traced(anyrank.Task):
    def __init__(self):
        self.teacher = torch.jit.trace(nn.Linear(5, 3), torch.ones(2, 5))

    def step(self, model, batch):
        return F.mse_loss(model(batch[0]), self.teacher(batch[0]))


class OneAtATime(lab.Small):
    """Under FSDP, its last layer must still be in slices when the model begins."""

    def __init__(self):
        super().__init__()
        self.process = os.getpid()

    def forward(self, x):
        is_trial = os.getpid() != self.process
        assert is_trial or hasattr(self[2].weight, "full_tensor")
        return super().forward(x)


class SetOnce(lab.Small):
    """Sets a buffer from the samples of its third step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5))
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        if self.training and self.calls == 3:
            self.centre.copy_(x.mean(0))
        return super().forward(x - self.centre)
