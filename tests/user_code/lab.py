"""Small models, datasets, losses and callbacks, written as researchers write theirs."""

import json
import os
import shutil
import signal
import sqlite3

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import anyrank


class Table:
    """41 rows of five numbers. Subclasses choose the target."""

    def __init__(self):
        self.rows = torch.randn(41, 5, generator=torch.Generator().manual_seed(7))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], self.target(self.rows[index], index)

    def target(self, row, index):
        return int(row[:3].argmax())


def table_of(target):
    return type("Table", (Table,), {"target": staticmethod(target)})


Partly = table_of(lambda row, index: int(row[:3].argmax()) if index % 5 == 0 else -100)
Flag = table_of(lambda row, _: int(row[0] > 0))
Flags = table_of(lambda row, _: (row[:3] > 0).float())
Soft = table_of(lambda row, _: row[:3].softmax(0))
OneHot = table_of(lambda row, _: F.one_hot(row[:3].argmax(), 3))
Years = table_of(lambda row, _: int(row[0] * 2 + 6))
Amount = table_of(lambda row, _: row.sum())
Amounts = table_of(lambda row, _: 2 * row[:3])


class Precise(Table):
    def __getitem__(self, index):
        return self.rows[index].double() / 3, self.target(self.rows[index], index)


class Strips(Table):
    """Each row as an image, which MixUp insists on."""

    def __getitem__(self, index):
        row, target = super().__getitem__(index)
        return row.view(1, 1, 5), target


class Named(Table):
    def __getitem__(self, index):
        return dict(zip(("features", "labels"), super().__getitem__(index), strict=True))


class Signals(Table):
    """A class for each of 2 to 8 positions, for `pad_signals`."""

    def __getitem__(self, index):
        signal = self.rows.roll(index, 0)[: 2 + index % 7]
        return signal, signal[:, :3].argmax(1)


def pad_signals(samples):
    signals, labels = zip(*samples, strict=True)
    pad = nn.utils.rnn.pad_sequence
    return pad(signals, True).transpose(1, 2), pad(labels, True, -100)


def masking(samples, rate):
    """Hides random inputs, as collators for masked language models do."""
    inputs, targets = torch.utils.data.default_collate(samples)
    return inputs * (torch.rand(inputs.shape) > rate) * np.random.uniform(0.5, 1), targets


class Database(Table):
    """Connects on first use, and fails in any process but the one that connected."""

    connection = None

    def __getitem__(self, index):
        if self.connection is None:
            self.connection, self.owner = sqlite3.connect(":memory:"), os.getpid()
        assert self.owner == os.getpid(), "the connection was forked"
        return super().__getitem__(self.connection.execute("select ?", [index]).fetchone()[0])


class Jittered(Table):
    def __init__(self, chance=1.0):
        super().__init__()
        self.generator, self.chance = np.random.default_rng(), chance

    def __getitem__(self, index):
        row, target = super().__getitem__(index)
        return row + self.generator.normal() * (self.generator.random() < self.chance), target


class Small(nn.Sequential):
    def __init__(self, outputs=3):
        super().__init__(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, outputs))


def column():
    return Small(1)


def wide():
    return Small(9)


def broad():
    """Its middle layer is large enough for trainer.onednn_matmul, at 32 samples."""
    return nn.Sequential(
        nn.Linear(5, 768), nn.Tanh(), nn.Linear(768, 768), nn.Tanh(), nn.Linear(768, 3)
    )


def doubled():
    return Small().double()


def per_position():
    return nn.Conv1d(5, 3, 1)


def recurrent(in_features):
    return nn.GRU(in_features + 1, 3)


class Squeezing(Small):
    def forward(self, x):
        return super().forward(x).squeeze()


class Flattening(Small):
    def forward(self, x):
        return super().forward(x.flatten(1))


def number():
    return Squeezing(1)


class Keyworded(Small):
    def forward(self, features, labels=None):
        logits = super().forward(features)
        return {"logits": logits} | (
            {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
        )


class Watched(Small):
    """Notes each call in $CALLS, whichever process or copy makes it."""

    def forward(self, x):
        with open(os.environ["CALLS"], "a") as file:
            file.write(f"{len(x)}\n")
        return super().forward(x)


class Centred(nn.Module):
    """Initialises a parameter from its first batch, counts its calls, and has a convolution."""

    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv2d(5, 4, 1), nn.LazyLinear(3)
        self.shift = nn.Parameter(torch.zeros(5))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        if self.calls == 0:
            self.shift.data.copy_(-x.mean(0))
        self.calls += self.training
        return self.out(self.conv((x + self.shift)[..., None, None]).flatten(1))


class Lookup(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(32, 3, **options)

    def forward(self, x):
        return self.table((x[:, 0].abs() * 8).long())


class Unchained(Small):
    def train(self, mode=True):
        super().train(mode)


class PairLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x), x


class Paired(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.unused_conv = PairLinear(5, 3), nn.Conv2d(1, 1, 1).requires_grad_(False)

    def forward(self, x):
        return self.layer(x)[0]


class Remembering(Small):
    """Its extra state has a tensor inside a dict, and changes what it computes."""

    def __init__(self):
        super().__init__()
        self.memory = {"calls": 0, 3: (torch.ones(()), "text")}

    def forward(self, x):
        if self.training:
            self.memory = {"calls": self.memory["calls"] + 1, 3: (self.memory[3][0] * 0.9, "text")}
        return super().forward(x) * self.memory[3][0]

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


def normed():
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(0.3), nn.Linear(7, 3))


class Drifting(Small):
    """Its gradient differs between ranks, as with kernels that are not deterministic."""

    def __init__(self):
        super().__init__()
        self[0], self[2] = nn.Linear(5, 8), nn.Linear(8, 3)
        self.append(nn.Linear(3, 3))
        self[3].bias.register_hook(lambda gradient: gradient + int(os.environ["RANK"]))


def absolute_error(outputs, targets):
    return (outputs - targets).abs().sum(dim=1)


def summed_error(outputs, targets):
    return (outputs - targets).square().sum()


def focal(outputs, targets, gamma):
    losses = F.cross_entropy(outputs, targets, reduction="none")
    return ((1 - (-losses).exp()) ** gamma * losses).mean()


class Masked(anyrank.Task):
    """A mean over the labelled samples. Without any, its loss and its gradient are NaN."""

    def __init__(self):
        self.teacher = nn.Sequential(nn.Dropout(0.9), nn.Linear(5, 3))

    def count(self, batch):
        return (batch[1] >= 0).sum()

    def step(self, model, batch):
        inputs, labels = batch
        errors = (model(inputs) - self.teacher(inputs)).square().sum(1)
        return {"loss": (errors * (labels >= 0)).sum() / (labels >= 0).sum(), "first": inputs[:, 0]}


class Spread(anyrank.Task):
    """A loss over the whole batch. It notes how many of its graphs are alive at once."""

    alive = most_alive = 0

    def step(self, model, batch):
        rows = model(batch[0])
        if rows.requires_grad:
            Spread.alive += 1
            Spread.most_alive = max(Spread.most_alive, Spread.alive)
            rows.register_hook(lambda _: setattr(Spread, "alive", Spread.alive - 1))
        return {"rows": rows, "labels": batch[1]}

    def combine(self, outputs):
        return (outputs["rows"].var(0).sum() - outputs["labels"].float().mean()).square()


class Hoarding(Spread):
    def step(self, model, batch):
        self.bias = model[2].bias
        return super().step(model, batch)

    def combine(self, outputs):
        return super().combine(outputs) * self.bias.sum()


class Diary(anyrank.Callback):
    """Keeps a running sum of weights and of random draws. $STOP_AT signals the run, once."""

    def __init__(self):
        self.state = {"total": torch.zeros(()), "steps": []}

    def after_step(self, run):
        first = next(filter(torch.is_tensor, run.weights().values()))
        self.state["total"] += first.sum() + torch.rand(())
        self.state["steps"].append(run.step)
        mark = run.folder / "signalled"
        if run.step == int(os.environ.get("STOP_AT", 0)) and run.rank == 0 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.Signals[os.environ.get("STOP_WITH", "SIGTERM")])

    def after_evaluation(self, run, metrics):
        self.state["total"] += metrics["test/loss"]
        run.log({"diary/total": self.state["total"], "diary/steps": len(self.state["steps"])})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Meddling(anyrank.Callback):
    def __init__(self, action, rank=0):
        self.action, self.rank = action, rank

    def after_step(self, run):
        if self.action == "clamp":
            with torch.no_grad():
                run.model[0].weight.clamp_(-0.1, 0.1)
        elif self.action == "shrink":
            run.model[0].weight.data.mul_(0.5)
        elif self.action == "compare":
            copies = [None] * run.world_size
            torch.distributed.all_gather_object(copies, run.model[3].bias.tolist())
            assert copies[0] == copies[1]
        elif run.step == 2 and run.rank == self.rank:
            {"stop": run.stop, "raise": lambda: 1 / 0, "thaw": run.model.requires_grad_}[
                self.action
            ]()

    def on_end(self, run):
        (run.folder / "ended").write_text(f"{run.step} {run.epoch} {run.config['seed']}")


def cropped(picture, blank=False):
    corner = torch.from_numpy(np.array(picture.crop((0, 0, 4, 4)))).permute(2, 0, 1)
    return corner / 255 * (not blank)


def halving(step, total):
    return 0.5 ** (4 * step / total)


def without_decay_on_vectors(params, lr):
    groups = [{"params": [p for p in params if p.dim() > 1], "weight_decay": 0.5}]
    return torch.optim.SGD([*groups, {"params": [p for p in params if p.dim() == 1]}], lr)


class Normalized(torch.optim.SGD):
    """Scales each gradient by its own norm, as LARS and LAMB do."""

    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"]):
            parameter.grad /= parameter.grad.norm()
        super().step()


class Poisoned(Table):
    """Sample 17 is the bad one."""

    def __init__(self, value):
        super().__init__()
        self.clean = self.rows.clone()
        self.rows[17] = float(value) * torch.tensor([1, -1, 1, -1, 1])

    def __getitem__(self, index):
        return self.rows[index], self.clean[index, :3]


class Noise(nn.Module):
    def forward(self, x):
        return x + np.random.default_rng().normal()


class Annealed(nn.Module):
    calls = 0

    def forward(self, x):
        Annealed.calls += self.training  # On the class, where no checkpoint looks.
        return x * (1 + 1 / (1 + self.calls))


def with_layer(layer):
    return nn.Sequential(nn.Linear(5, 7), globals()[layer](), nn.Linear(7, 3))


class Mixing(anyrank.Task):
    def step(self, model, batch):
        return (model(batch[0]).var(0).sum() - 1).square()


class MovingHouse(anyrank.Callback):
    def __init__(self, to=None):
        self.to = to

    def after_step(self, run):
        if (
            run.step == 2
            and len(json.loads((run.folder / "run.json").read_text())["attempts"]) == 1
        ):
            run.folder.rename(self.to) if self.to else shutil.rmtree(run.folder)


Mislabelled = table_of(lambda row, index: row[:3] + 9 * (index == 17))


def exploding(step, total):
    return 1 if step < 5 else 1000


class Prying(anyrank.Callback):
    """Leaves the model in eval mode, with gradients, as code for saliency maps does."""

    def after_step(self, run):
        run.model.zero_grad()
        run.model.eval()(torch.ones(2, 5)).sum().backward()


class Penalised(Keyworded):
    def forward(self, features, labels):
        outputs = super().forward(features, labels)
        return {"loss": outputs["loss"] + outputs["logits"].square().mean()}


class Late(Small):
    """Its last layer joins in from the second step."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        hidden = self[0](x)
        return self[2](hidden) if self.calls > 1 else hidden[:, :3]


class Both(Small):
    def forward(self, x):
        return super().forward(x), x[:, :3]


def in_batch_negatives(outputs, _targets):
    return F.cross_entropy(outputs[0] @ outputs[1].T, torch.arange(len(outputs[0])))


def chamfer(outputs, targets):
    return torch.cdist(outputs[..., None], targets[..., None]).amin(2).mean(1) + 0 * torch.stack(
        [outputs, targets]
    ).sum((0, 2))


class Anchored(anyrank.Task):
    def __init__(self, reference=None, learns=False):
        self.reference, self.scale = reference, nn.Parameter(torch.ones(()), learns)

    def step(self, model, batch):
        return (model(batch[0]) - self.reference(batch[0])).abs().sum(1)


class Labelled(anyrank.Task):
    names = ("cat", "dog", "eel")  # Its own business: predict must make no columns of them.

    def count(self, batch):
        return (batch[1] >= 0).sum()

    def step(self, model, batch):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1], reduction="none"), "one": 1.0}
