"""A user's own models, data and tasks, as the tests' runs import them."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


class Smooth(nn.Sequential):
    """No kinks, so rounding is not amplified, and runs can be compared after several steps."""

    def __init__(self, in_channels, num_classes, dropout=0.25):
        super().__init__(
            nn.Conv2d(in_channels, 5, 3, stride=2, bias=False),
            nn.BatchNorm2d(5),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.AdaptiveAvgPool2d(3),
            nn.Flatten(),
            nn.Linear(45, 16),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(16, num_classes),
        )


class Viewing(nn.Module):
    """Written as many are: with a view that fails on channels-last, and a lazy layer."""

    def __init__(self, num_classes):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3)
        self.fc = nn.LazyLinear(num_classes)

    def forward(self, x):
        return self.fc(F.dropout(self.conv(x), 0.1, self.training).view(x.size(0), -1))


class Scattering(nn.Module):
    """Adds a layer's outputs into fp32 zeros, which fails under autocast."""

    def __init__(self, in_features, num_classes):
        super().__init__()
        self.fc = nn.Linear(in_features, num_classes)

    def forward(self, x):
        outputs = self.fc(x.flatten(1))
        return torch.zeros(outputs.shape).index_add_(0, torch.arange(len(x)), outputs)


class Quirky(nn.Module):
    """Tied weights, a frozen layer, an unused one, and a buffer that steers training."""

    def __init__(self, in_features, num_classes):
        super().__init__()
        self.frozen = nn.Linear(in_features, 12).requires_grad_(False)
        self.first, self.second = nn.Linear(12, 12), nn.Linear(12, 12)
        self.second.weight = self.first.weight
        self.unused = nn.Linear(2, 2)
        self.out = nn.utils.parametrizations.spectral_norm(nn.Linear(12, num_classes))

    def forward(self, x):
        x = self.first(self.frozen(x.flatten(1))).tanh()
        return self.out(self.second(x) * (1 + 0.1 * np.random.rand() * self.training))


def spectrally_normed(in_features, num_classes):
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(in_features, 8))
    return nn.Sequential(nn.Flatten(), normed, nn.Tanh(), nn.Linear(8, num_classes))


class Borrowing(nn.Module):
    """Uses weights outside their layers' own calls, and is too large for ZeRO 3 to keep whole."""

    def __init__(self, in_features, num_classes):
        super().__init__()
        self.embed, self.gains = nn.Linear(in_features, 800), nn.ParameterList([torch.ones(800)])
        self.hidden, self.out = nn.Linear(in_features, 801), nn.Linear(801, num_classes)

    def forward(self, x):
        x = F.linear(self.embed(x.flatten(1)).tanh() * self.gains[0], self.embed.weight.t())
        return self.out(self.hidden(x).tanh())


class Broken(nn.Linear):
    def __init__(self):
        if os.environ.get("RANK", "0") == os.environ.get("BROKEN_RANK", "0"):
            raise ZeroDivisionError("a bug in the user's model")
        super().__init__(2, 1)


class Noisy(torch.utils.data.Dataset):
    """Its transform draws from all three generators."""

    def __init__(self, size=40, offset=0.0, numbered=False):
        self.inputs = np.random.default_rng(size).normal(size=(size, 6)) + offset
        self.numbered = numbered

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = np.random.normal(size=6) * random.random() + torch.rand(6).numpy()
        features = self.inputs[index] + 0.1 * noise
        if self.numbered:
            features[-1] = index
        return features, int(self.inputs[index, 0] > 0)


class Witness(nn.Linear):
    """Notes in $SEEN the numbers of the samples that reach a backward pass."""

    def __init__(self):
        super().__init__(6, 2)

    def forward(self, x):
        def note(_gradient):
            with open(os.environ["SEEN"], "a") as file:
                file.write("".join(f"{int(number)}\n" for number in x[:, -1]))

        output = super().forward(x)
        if output.requires_grad:
            output.register_hook(note)
        return output


_training_calls = 0


def tripwire(outputs, targets):
    """Classification that misbehaves on cue: TRIP="1 3 SIGTERM" is rank 1's third training pass."""
    global _training_calls
    if outputs.requires_grad and "TRIP" in os.environ:
        _training_calls += 1
        rank, call, action = os.environ["TRIP"].split()
        if _training_calls <= int(call):
            time.sleep(0.13)  # Quicker steps would share one vote on stopping.
        if _training_calls == int(call) and rank in ("all", os.environ.get("RANK", "0")):
            _misbehave(action)
    if outputs.requires_grad:
        time.sleep(float(os.environ.get("STEP_S", 0)))
    loss = F.cross_entropy(outputs, targets, reduction="none")
    return {"loss": loss, "acc": outputs.argmax(1) == targets}


def _misbehave(action):
    if action == "raise-once" and os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        return
    if action.startswith("raise"):
        raise ValueError("the tripwire was hit")
    if action == "exit":
        raise SystemExit(0)
    os.kill(os.getpid(), signal.Signals[action])


class AbsoluteError:
    def __init__(self, factor=1.0):
        self.factor = factor

    def __call__(self, outputs, targets):
        error = (outputs - targets).abs().sum(1)
        return {"loss": self.factor * error, "mae": error}


class CountingSGD(torch.optim.Optimizer):
    """Keeps plain numbers in its state and in its groups, as many published optimizers do."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                count = self.state[p]["count"] = self.state[p].get("count", 0) + 1
                p.sub_(p.grad, alpha=group["lr"] / (count + group["calls"]))


class FileLogger:
    def __init__(self, run_dir, suffix):
        self.path, self.lines = Path(run_dir) / f"mine.{suffix}", []

    def log(self, step, metrics):
        self.lines.append({"step": step, **metrics})

    def close(self):
        self.path.write_text(json.dumps(self.lines))


def asks_a_child_for_its_place():
    """A model whose constructor starts a process, which must not take itself for a rank."""
    program = (
        "import os, anyrank.general_util.distributed.topology as t; p = t.read_topology(os.environ)"
    )
    program += "; print('child:', p.launcher, p.world_size, t.INHERITED in os.environ)"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    return Smooth(1, 10)


def with_gradient_hooks():
    """One hook cancels the last weight's gradient, and another its bias's."""
    model = Smooth(1, 10)
    model[9].weight.register_hook(torch.zeros_like)
    model[9].bias.register_post_accumulate_grad_hook(lambda p: (p.grad.zero_(), None)[1])
    return model
