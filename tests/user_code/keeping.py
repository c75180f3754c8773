"""Tasks, models and callbacks whose state is hard to save, to cut or to check."""

import argparse
import collections
import itertools
import os

import lab
import torch
from torch import nn
from torch.nn import functional as F

import anyrank


class Metered(anyrank.Task):
    """Its meter is an object of a library's class."""

    def __init__(self):
        self.meter = argparse.Namespace(total=1.0)

    def step(self, model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        self.meter.total += loss.item() * model.training
        return loss / self.meter.total


class Cycling(anyrank.Task):
    """An iterator cannot be saved."""

    def __init__(self, uses=True):
        self.factors, self.uses = itertools.cycle([1.0, 0.5, 0.25]), uses

    def step(self, model, batch):
        factor = next(self.factors)
        return F.cross_entropy(model(batch[0]), batch[1]) * (factor if self.uses else 1)


class Momentum(torch.optim.Optimizer):
    """Has its velocities by parameter. Only those that are in `state` too can be saved."""

    def __init__(self, params, lr, registers):
        super().__init__(params, {"lr": lr})
        self.velocities, self.registers, self.is_warm = {}, registers, False

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter] if self.registers else {}
            fresh = self.velocities.get(parameter, torch.zeros_like(parameter))
            self.velocities[parameter] = velocity = state.setdefault("velocity", fresh)
            parameter.sub_(velocity.add_(parameter.grad), alpha=0.1 if self.is_warm else 0.01)
        self.is_warm = True


class Banked(lab.Small):
    """Makes a large memory in its first pass."""

    bank = None

    def forward(self, x):
        if self.bank is None:
            self.bank = torch.zeros(70_000)
        if self.training:
            self.bank = self.bank + x.mean()
        return super().forward(x + self.bank[0])


class Smoothing(lab.Small):
    def __init__(self, layout="sparse_coo"):
        super().__init__()
        neighbours = torch.eye(5) + torch.eye(5).roll(1, 0)
        self.register_buffer("adjacency", neighbours.to_sparse(layout=getattr(torch, layout)))

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.adjacency, x.T).T)


def translator():
    return nn.ModuleDict({"generator": lab.Small(5), "critic": lab.Small(1)})


class KeepsItsFakes(anyrank.Task):
    """Whichever phase comes first makes them. The critic sees each beside its source."""

    def __init__(self, first="generator"):
        self.first = first

    def step(self, model, batch, phase):
        source = batch[0]
        if phase == self.first:
            self.fake = model.generator(source)
        if phase == "generator":
            return F.softplus(-model.critic(self.fake - source)).mean()
        on_fake = model.critic(self.fake.detach() - source)
        return (F.softplus(-model.critic(source)) + F.softplus(on_fake)).mean()


def in_fours(outputs, targets, reduction):
    views = outputs.view(-1, 4, 3).transpose(1, 2)
    return F.cross_entropy(views, targets.view(-1, 4), reduction=reduction)


def in_eights(outputs, targets):
    return F.cross_entropy(outputs.view(8, 3), targets)


class Fours(lab.Table):
    def __len__(self):
        return 32


class Rounding(lab.Small):
    """As on a GPU, only the kernel for larger matrices rounds its factors to TF32's 10 bits."""

    def forward(self, x):
        matmul = torch.backends.cuda.matmul
        is_new = hasattr(torch.backends, "fp32_precision")
        rounds = len(x) > 3 and (matmul.fp32_precision == "tf32" if is_new else matmul.allow_tf32)
        for layer in self:
            if rounds and isinstance(layer, nn.Linear):
                x = F.linear(_truncated(x), _truncated(layer.weight), layer.bias)
            else:
                x = layer(x)
        return x * 20


def _truncated(tensor):
    plain = tensor.detach()
    return tensor + ((plain.view(torch.int32) & -(2**13)).view(torch.float32) - plain)


def slightly_summed(outputs, targets):
    return F.cross_entropy(outputs, targets) * (1 + len(outputs) / 5000)


class Touching(anyrank.Callback):
    def __init__(self, way):
        self.way = way

    def after_step(self, run):
        if self.way == "clip":
            run.model[0].bias.data.clamp_(-0.05, 0.05)
        elif self.way == "read":
            run.log({"norm": run.model[2].weight.norm().item()})
        else:
            first = next(run.model.parameters())
            with torch.no_grad():
                run.model(torch.ones(2, 5, dtype=first.dtype, device=first.device))
            run.log({"norm": run.weights()["2.weight"].norm().item()})


class Rewinding(Cycling):
    """Its state dict rebuilds the iterator, unless it `forgets` where that was."""

    def __init__(self, forgets=False):
        self.forgets = forgets
        self.load_state_dict({"taken": 0})

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken, self.uses = state["taken"], True
        start = 0 if self.forgets else self.taken
        self.factors = itertools.islice(itertools.cycle([1.0, 0.5, 0.25, 0.7]), start, None)

    def step(self, model, batch):
        self.taken += 1
        return super().step(model, batch)


class Enclosing(anyrank.Task):
    """All its state is in a closure."""

    def __init__(self):
        number, items, tensor = 1.0, [1.0], torch.ones(())

        def decayed():
            nonlocal number
            number, items[0] = number * 0.9, items[0] * 0.8
            return number * items[0] * tensor.mul_(0.7)

        self.decayed = decayed

    def step(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) * self.decayed()


class HidesItsFakes(KeepsItsFakes):
    """Keeps them in a deque or in a closure."""

    def __init__(self, inside, first="generator"):
        self.first, self.inside, self.queue = first, inside, collections.deque(maxlen=1)

    @property
    def fake(self):
        return self.queue[0] if self.inside == "deque" else self.recall()

    @fake.setter
    def fake(self, value):
        if self.inside == "deque":
            self.queue.append(value)
        else:
            self.recall = lambda: value


class LogsItsFakes(KeepsItsFakes):
    """The generator makes its own, and only logs a statistic of the critic's."""

    def step(self, model, batch, phase):
        if phase == "critic":
            return super().step(model, batch, phase)
        loss = F.softplus(-model.critic(model.generator(batch[0]) - batch[0])).mean()
        return {"loss": loss, "size": self.fake.abs().mean()}


class Clamping(nn.Linear):
    def forward(self, rows):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(rows)


class Untriable(lab.Small):
    """Fails in a forked trial, as a model with kernels for a GPU does."""

    def __init__(self, writes=False):
        super().__init__()
        self.process = os.getpid()
        if writes:
            self[0].__class__ = Clamping

    def forward(self, rows):
        assert os.getpid() == self.process
        return super().forward(rows)


class Rewiring(Smoothing):
    """Its sparse buffer gains entries and changes its values in training."""

    def forward(self, x):
        if self.training:
            dense = self.adjacency.to_dense()
            changed = dense * 0.8 + dense.roll(1, 0) * 0.1
            self.adjacency = changed.to_sparse(layout=self.adjacency.layout)
        return super().forward(x)


class Caching(lab.Small):
    """Makes an object in its first pass, and notes that by a flag or by a length."""

    def __init__(self, note):
        super().__init__()
        self.note, self.made, self.prior = note, 0, None

    def forward(self, x):
        if not self.made:
            self.prior = torch.distributions.Normal(torch.ones(3), 1)
            self.made = True if self.note == "flag" else 3
        return super().forward(x) + self.prior.mean


class KeepsANumber(KeepsItsFakes):
    """The critic's loss is weighed by the generator's, or else by what no sample affects."""

    def __init__(self, first, follows_samples):
        self.follows_samples, self.weight = follows_samples, 1.0

    def step(self, model, batch, phase):
        scores = model.critic(model.generator(batch[0]))
        if phase == "critic":
            return F.softplus(scores).mean() * self.weight
        loss = F.softplus(-scores).mean()
        self.weight = loss.item() if self.follows_samples else torch.tensor(0.5)
        return loss


class Shaping(torch.optim.Optimizer):
    """Has a function among the settings of its inner optimizer, which no checkpoint holds."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        groups = [{"params": g["params"], "shape": torch.Tensor.tanh_} for g in self.param_groups]
        self.inner = torch.optim.Adam(groups, lr)

    def step(self):
        for group in self.inner.param_groups:
            for parameter in group["params"]:
                group["shape"](parameter.grad)
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


class Fading(Smoothing):
    """Writes into its sparse buffer, and into its table by max_norm."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4096, 5))

    def forward(self, x):
        if self.training:
            self.adjacency.mul_(0.99)
        rows = F.embedding(torch.randint(4096, (len(x),)), self.table, max_norm=0.5)
        return super().forward(x + rows * 0)


class Viewing(anyrank.Task):
    """Writes to a tensor, and reads a view of it."""

    def __init__(self):
        self.factors = torch.ones(2)
        self.views = [self.factors[:1]].__iter__

    def step(self, model, batch):
        self.factors.mul_(0.9)
        return F.cross_entropy(model(batch[0]), batch[1]) * next(self.views()).item()
