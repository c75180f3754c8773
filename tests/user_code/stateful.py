"""Optimizers, tasks, models and datasets that keep state in places of their own."""

import copy
import dataclasses
import random
from collections import deque

import lab
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import anyrank


class Wrapping(torch.optim.Optimizer):
    """Looks ahead with an inner Adam. Its state is in three places."""

    def __init__(self, params, lr):
        self.inner, self.taken = torch.optim.Adam(params, lr), 0
        super().__init__(self.inner.param_groups, self.inner.defaults)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.taken += 1
        for parameter in (p for group in self.param_groups for p in group["params"]):
            slow = self.state[parameter].setdefault("slow", parameter.clone())
            if self.taken % 3 == 0:
                parameter.copy_(slow.lerp_(parameter, 0.5))

    def state_dict(self):
        return {"fast": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["fast"])
        self.param_groups = self.inner.param_groups


class Counting(torch.optim.Optimizer):
    """Keeps one counter for all parameters in `state`, as MADGRAD does."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                parameter.sub_(parameter.grad, alpha=group["lr"] / self.state["k"].item())


class ScheduleFree(torch.optim.Optimizer):
    """Trains between two points and is evaluated at one. Switching there and back rounds."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "trains": False})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            assert group["trains"]
            for parameter in group["params"]:
                other = self.state[parameter].setdefault("z", parameter.detach().clone())
                parameter.lerp_(other.sub_(parameter.grad, alpha=group["lr"]), 0.3)

    @torch.no_grad()
    def _switch(self, trains, weight):
        for group in self.param_groups:
            for parameter in group["params"] if group["trains"] != trains else ():
                if "z" in self.state[parameter]:
                    parameter.lerp_(self.state[parameter]["z"], weight)
            group["trains"] = trains

    def train(self):
        self._switch(True, 0.1)

    def eval(self):
        self._switch(False, 1 - 1 / 0.9)


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in (p for group in self.param_groups for p in group["params"]):
            parameter.add_(torch.randn_like(parameter), alpha=0.01)


class Margin(anyrank.Task):
    """A head and a scale of its own, a loss with a buffer, and a weight that follows the step."""

    trained = ("head", "scale")

    def __init__(self):
        self.head, self.scale = nn.Linear(3, 3, bias=False), nn.Parameter(torch.ones(1))
        self.criterion = Fading()

    def step(self, model, batch):
        logits = self.head(model(batch[0])) * self.scale
        return self.criterion(logits, batch[1]) * (1 + self.run.step / 10 + self.run.epoch)


class Fading(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("smoothing", torch.tensor(0.5))

    def forward(self, outputs, targets):
        if self.training:
            self.smoothing.mul_(0.8)
        return F.cross_entropy(outputs, targets, label_smoothing=self.smoothing.item())


class Centred(nn.Module):
    """Moves its centre in any mode, as DINO's loss does, and learns a scale."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, outputs, targets):
        loss = F.cross_entropy((outputs - self.centre) * self.log_scale.exp(), targets)
        self.centre = self.centre.lerp(outputs.detach().mean(0), 0.5)
        return loss


class Ramp:
    steps = 0

    def advance(self):
        self.steps += 1
        return self.steps / 9


class Remembering(anyrank.Task):
    """A teacher that follows the model, a queue, a helper object, a generator, and the rest."""

    def __init__(self, slow):
        self.slow, self.recent, self.ramp = slow, deque([1.0], maxlen=3), Ramp()
        self.generator, self._pair = torch.Generator().manual_seed(3), complex(1, 0)

    def step(self, model, batch):
        outputs, weight = model(batch[0]), 1.0
        if model.training:
            for own, theirs in zip(self.slow.parameters(), model.parameters(), strict=True):
                own.data.lerp_(theirs.data, 0.3)
            weight = self.ramp.advance() + torch.rand((), generator=self.generator)
            self._pair *= complex(0.9, 0.1)
        loss = F.cross_entropy(outputs, batch[1]) + F.mse_loss(outputs, self.slow(batch[0]))
        self.recent.append(loss.item())
        return loss * weight * self._pair.real / max(self.recent)

    def state_dict(self):
        return [self._pair.real, self._pair.imag]

    def load_state_dict(self, state):
        self._pair = complex(*state)


class Undeclared(anyrank.Task):
    def __init__(self):
        self.critic = nn.Linear(3, 3)

    def step(self, model, batch):
        return F.cross_entropy(self.critic(model(batch[0])), batch[1])


class Declared(Undeclared):
    frozen = ("critic",)


class Misspelt(Undeclared):
    trained = ("critc",)


class FreezeNorm(anyrank.Callback):
    def __init__(self, hook):
        self.hook = hook

    def after_step(self, run):
        if self.hook == "after_step" and run.step == 3:
            run.model[1].eval()

    def after_evaluation(self, run, metrics):
        assert not any(module.training for module in run.model.modules())
        run.model.eval()(9 + torch.eye(5))
        if self.hook == "after_evaluation" and run.step == 3:
            run.model[1].eval()


def normed():
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3))


class MaxNorm(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)

    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.7)
        return super().forward(x)


class Halved(nn.Sequential):
    """Stored in half precision. With `insists`, its code names that type."""

    def __init__(self, dtype="bfloat16", insists=False):
        super().__init__(nn.Linear(5, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 3))
        self.to(torch.bfloat16).to(getattr(torch, dtype))
        self.insists = insists

    def forward(self, x):
        dtype = torch.bfloat16 if self.insists else next(self.parameters()).dtype
        return super().forward(x.to(dtype)).float()


class ByEpoch(lab.Table):
    """Its rows are those of its epoch, part of which it draws when it is told."""

    epoch, shift = None, 0.0

    def set_epoch(self, epoch):
        self.epoch, self.shift = epoch, random.random()

    def __getitem__(self, index):
        row, target = super().__getitem__(index)
        return row + (self.epoch or 0) + 0 * self.shift, target


def wrapped_by_epoch():
    return torch.utils.data.ConcatDataset([torch.utils.data.Subset(ByEpoch(), range(41))])


_GENERATOR = np.random.default_rng(0)


class Drawing(lab.Table):
    def __init__(self):
        super().__init__()
        self.sources = {
            "torch": torch.Generator(),
            "others": [random.Random(), np.random.RandomState()],
        }

    def __getitem__(self, index):
        draws = [own.random() for own in (*self.sources["others"], _GENERATOR)]
        draws.append(torch.rand((), generator=self.sources["torch"]).item())
        return torch.tensor([*draws, index]), index % 3


class Jitter:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __call__(self, row):
        return row + torch.tensor([0, 0, 0, 0, self.generator.random()])


class Sampling(anyrank.Callback):
    """Puts layers into eval mode to look at them, and means to leave them as they were."""

    def __init__(self, way):
        self.way = way

    def after_evaluation(self, run, metrics):
        norm, was_training = run.model[1], run.model[1].training
        norm.eval()
        if self.way == "back":
            norm.train(was_training)
        else:
            run.model.train()


class Pruned(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 1024), nn.Linear(1024, 3))
        self.register_buffer("mask", torch.ones(1024), persistent=False)

    def forward(self, x):
        return self[1](self[0](x).tanh() * self.mask) / 10


class Pruning(anyrank.Callback):
    def after_step(self, run):
        if run.step == 2:
            run.model.mask[:512] = 0


class Inspected(lab.Small):
    """Counts its passes, beside things that are kept to look at and a cache with its size."""

    def __init__(self):
        super().__init__()
        self.passes, self.last, self.attention, self.table, self.length = 0, None, None, None, 0

    def forward(self, x):
        self.passes += self.training
        if self.length < 70_000:
            self.table, self.length = torch.ones(70_000), 70_000
        outputs = super().forward(x) * (self.table[-1] + self.passes / 10)
        self.last = torch.distributions.Categorical(logits=outputs.detach())
        self.attention = torch.ones(100, 1000)
        return outputs


@dataclasses.dataclass
class Weight:
    value: float


class Replacing(anyrank.Task):
    def __init__(self):
        self.weight, self.recent = Weight(1.0), {"losses": deque([1.0], maxlen=5)}

    def step(self, model, batch):
        loss, self.weight = (
            F.cross_entropy(model(batch[0]), batch[1]),
            Weight(self.weight.value * 0.9),
        )
        self.recent["losses"].append(loss.item())
        return loss * self.weight.value / np.mean(self.recent["losses"])


class Averaging(anyrank.Task):
    """Moves its teacher in any mode. Without one, it copies the model in its first step."""

    def __init__(self, teacher=None):
        self.teacher = teacher

    def step(self, model, batch):
        self.teacher = self.teacher or copy.deepcopy(model).requires_grad_(False)
        for own, theirs in zip(self.teacher.parameters(), model.parameters(), strict=True):
            own.data.lerp_(theirs.data, 0.1)
        outputs = model(batch[0])
        return F.cross_entropy(outputs, batch[1]) + F.mse_loss(outputs, self.teacher(batch[0]))


class Delegating(torch.optim.Optimizer):
    """Its state dict knows nothing of the optimizer that does the work, as in SAM."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.base = torch.optim.Adam(self.param_groups, lr)
        self.param_groups = self.base.param_groups

    def step(self):
        self.base.step()


class Repaired(lab.Table):
    """Each epoch makes a new generator, and shuffles the last one's pairs again."""

    def __init__(self):
        super().__init__()
        self.partners, self.generator = list(range(41)), np.random.default_rng(0)

    def set_epoch(self, epoch):
        self.generator = np.random.default_rng(epoch)
        random.shuffle(self.partners)

    def __getitem__(self, index):
        row, target = super().__getitem__(index)
        return row + self.rows[self.partners[index]] * self.generator.random(), target


class CallingLayers(anyrank.Callback):
    def after_evaluation(self, run, metrics):
        rows = torch.ones(2, 5, dtype=torch.bfloat16)
        for layer in run.model:
            rows = layer(rows)
        run.log({"called": rows.sum().item()})


def repeated():
    blocks = (nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2))
    return nn.Sequential(*blocks, nn.Linear(5, 3))


class Pointing(anyrank.Task):
    def step(self, model, batch):
        self.block = model[0]
        return F.cross_entropy(model(batch[0]), batch[1])


def overflowing(outputs, targets):
    return F.cross_entropy(outputs, targets) * 1e4
