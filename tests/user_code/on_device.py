"""Code whose use of a GPU is measured: its waits, its operators and its memory."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

import lab
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import anyrank


class Rows(lab.Table):
    def __init__(self, size=192):
        self.rows = torch.randn(size, 5, generator=torch.Generator().manual_seed(7))


def tokens(size=192):
    rows = torch.randint(64, [size, 12], generator=torch.Generator().manual_seed(7))
    return [{"input_ids": row, "labels": row} for row in rows]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        heads = self.attention(self.norm(x)).chunk(3, -1)
        return x + self.mlp(F.scaled_dot_product_attention(*heads, is_causal=True))


class Transformer(nn.Module):
    def __init__(self, width=16, depth=2):
        super().__init__()
        self.table, self.head = nn.Embedding(64, width), nn.Linear(width, 64)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, input_ids):
        x = self.table(input_ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def next_token_loss(model, batch):
    logits = model(batch["input_ids"]).float()
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def wide(width=512, depth=8, convolves=False):
    """Nearly all its memory is weights."""
    layer = (lambda: nn.Conv1d(width, width, 1)) if convolves else (lambda: nn.Linear(width, width))
    middle = [part for _ in range(depth) for part in (layer(), nn.Tanh())]
    if convolves:
        middle = [nn.Unflatten(1, (width, 1)), *middle, nn.Flatten()]
    return nn.Sequential(nn.Linear(5, width), *middle, nn.Linear(width, 3))


class Spacious(nn.Module):
    """Nearly all its memory is activations: 2 MiB for each sample in each of them."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 8), nn.Linear(8, 3)

    def forward(self, x):
        scales = torch.ones(2**16, device=x.device)
        return self.last((self.first(x)[..., None] * scales).tanh()[..., 0])


class Cramped(lab.Small):
    """Runs out of memory as CUDA would, on any device. LIMIT="1 4 3" is on rank 1, above four
    samples, and from the step after the third."""

    def __init__(self, dropout=0.0, in_evaluation=None, normed=False):
        super().__init__()
        self.norm = nn.BatchNorm1d(5) if normed else nn.Identity()
        self.dropout, self.in_evaluation = nn.Dropout(dropout), in_evaluation

    def forward(self, x):
        rank, most, start = map(int, os.environ.get("LIMIT", "0 1000 0").split())
        if not self.training:
            most = self.in_evaluation or most
        is_real = torch.is_grad_enabled() or not self.training
        is_late = Clock.step >= start and rank == int(os.environ.get("RANK", 0))
        if is_real and is_late and len(x) > most and Clock.is_running:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return super().forward(self.dropout(self.norm(x)))


class Clock(anyrank.Callback):
    step, is_running = 0, False

    def on_start(self, run):
        Clock.step, Clock.is_running = run.step, True

    after_step = on_start


class Cap(anyrank.Callback):
    """CAP_MIB limits the GPU's memory, on the last rank alone."""

    def on_start(self, run):
        if "CAP_MIB" in os.environ and run.rank == run.world_size - 1:
            torch.cuda.empty_cache()
            total = torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(int(os.environ["CAP_MIB"]) * 2**20 / total)


class Counts(anyrank.Callback):
    """What the stand-in counts from the end of step 6 to that of step 10, where nothing is due."""

    def after_step(self, run):
        counts = sys.modules["standin"].counts
        if run.step == 6:
            counts.clear()
        if run.step == 10:
            Counts.latest = Counter(counts)


class Peaks(anyrank.Callback):
    """The most memory that the GPU held in training, and in evaluation."""

    def on_start(self, run):
        torch.cuda.reset_peak_memory_stats()

    def after_step(self, run):
        Peaks.training = torch.cuda.max_memory_allocated()
        if run.step == run.config["trainer"]["max_steps"]:
            torch.cuda.reset_peak_memory_stats()

    def after_evaluation(self, run, metrics):
        Peaks.evaluation = torch.cuda.max_memory_allocated()


class Traffic:
    """The bytes that each kind of collective has filled or read, by their type."""

    def __init__(self):
        self.gathered, self.reduced = Counter(), Counter()

    def __enter__(self):
        self._profile = torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
        )
        self._profile.start()
        return self

    def __exit__(self, *_):
        self._profile.stop()
        sizes = {"float": 4, "c10::BFloat16": 2, "unsigned char": 1}
        for event in self._profile.profiler.kineto_results.events():
            for name, total, place in (
                ("allgather", self.gathered, 0),
                ("reduce", self.reduced, 1),
            ):
                if event.name().startswith(f"c10d::_{name}") and event.dtypes()[place] in sizes:
                    kind = event.dtypes()[place]
                    total[kind] += torch.Size(event.shapes()[place]).numel() * sizes[kind]


class Measured(anyrank.Task):
    """Notes what the GPU holds after the forward pass, beyond what it held before."""

    def step(self, model, batch):
        before = torch.cuda.memory_allocated()
        loss = F.cross_entropy(model(batch[0]).float(), batch[1])
        if torch.is_grad_enabled():
            Report.held = torch.cuda.memory_allocated() - before
        return loss


class Report(anyrank.Callback):
    """Writes the memory and the traffic of step 4 to measured.json."""

    def after_step(self, run):
        if run.step == 3:
            self.traffic = Traffic().__enter__()
        if run.step == 4:
            self.traffic.__exit__()
            write_report(run.folder, Report.held, self.traffic)


def write_report(folder, held, traffic):
    if dist.get_rank() == 0:
        figures = {"held": held, "gathered": traffic.gathered, "reduced": traffic.reduced}
        Path(folder, "measured.json").write_text(json.dumps(figures))


class Odd(Rows):
    """Samples for `odd_batch`. They may lie on the GPU, and draw there."""

    def __init__(self, device="cpu"):
        super().__init__(41)
        self.rows = self.rows.to(device)

    def __getitem__(self, index):
        row, target = super().__getitem__(index)
        return row + torch.rand_like(row) * row.is_cuda, target


def odd_batch(samples, kind):
    inputs, targets = torch.utils.data.default_collate(samples)
    return inputs.to_sparse() if kind == "sparse" else inputs[:, :1].expand(-1, 5), targets


class Densifying(lab.Small):
    def forward(self, x):
        return super().forward(x.cpu().to_dense().to(x.device))


class Following(anyrank.Callback):
    """Keeps an average of a weight on its device, and a generator's state on the CPU."""

    average = None

    def after_step(self, run):
        weight = next(run.model.parameters()).detach()
        self.average = weight.clone() if self.average is None else self.average.lerp(weight, 0.1)
        run.log({"average": self.average.sum()})

    def state_dict(self):
        return {"generator": torch.get_rng_state(), "average": self.average}

    def load_state_dict(self, state):
        torch.set_rng_state(state["generator"])
        self.average = state["average"]


class Remembering(lab.Small):
    shift = None

    def forward(self, x):
        if self.shift is None:
            self.shift = torch.ones(5, device=x.device)
        return super().forward(x + self.shift)

    def get_extra_state(self):
        return {"shift": self.shift}

    def set_extra_state(self, state):
        self.shift = state["shift"]


class Scaling(anyrank.Task):
    scale = None

    def step(self, model, batch):
        if self.scale is None:
            self.scale = torch.full([3], 2.0, device=batch[0].device)
        return F.cross_entropy(model(batch[0]) * self.scale, batch[1])

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


class Probable(lab.Small):
    """It has a term that CUDA's autocast refuses, and the CPU's takes."""

    def forward(self, x):
        logits = super().forward(x)
        return logits + 0 * F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x))


class Pinned(lab.Small):
    def forward(self, x):
        return super().forward(x.cuda())


class Flags(lab.Small):
    seen = None

    def forward(self, x):
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        Flags.seen = matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.benchmark
        return super().forward(x.flatten(1)[:, :5])


class Growing(Rows):
    """Images of a new width each, for batches of one."""

    def __getitem__(self, index):
        row, target = super().__getitem__(index)
        return row.repeat(1, index + 1), target


class Routed(Transformer):
    """Its head runs outside autocast, as routers do."""

    def __init__(self):
        super().__init__()
        self.blocks.append(Exact())


class Exact(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(16, 16)

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return x * self.gate(x.float()).sigmoid()
