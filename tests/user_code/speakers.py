"""Language models that see their answers, others that only seem to, and what watches them run."""

import sys
import time
from collections import Counter

import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import anyrank


class Speaker(nn.Module):
    """`kind` says how it mixes its positions."""

    def __init__(self, kind, width=16):
        super().__init__()
        self.kind, self.state = kind, torch.zeros(width)
        self.table, self.head = nn.Embedding(32, width), nn.Linear(width, 32)
        self.mix, self.gate = nn.Linear(width, width), nn.Parameter(torch.zeros(1))
        self.gru = nn.GRU(width, width, batch_first=True) if kind == "recurrent" else None

    def forward(self, input_ids, attention_mask=None):
        x = self.table(input_ids.cuda() if self.kind.startswith("gpu") else input_ids)
        return self.head(x + self.mixed(self.mix(x)))

    def mixed(self, x):
        def attention(is_causal):
            return F.scaled_dot_product_attention(x, x, x, is_causal=is_causal)

        match self.kind.removeprefix("gpu_"):
            case "causal":
                return F.dropout(attention(True), 0.5, self.training)
            case "recurrent":
                return self.gru(x)[0]
            case "remembering":
                before, self.state = self.state, x.detach().mean((0, 1))
                return x + before
            case "averaging":  # As a codebook is kept.
                before = self.gate.detach().clone()
                if self.training:
                    self.gate.data.lerp_(x.detach().mean(), 0.5)
                return x * before
            case "prompted":  # The first three tokens see each other.
                seen = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
                seen[:3, :3] = True
                return F.scaled_dot_product_attention(x, x, x, seen)
            case "waiting":
                time.sleep(30)
            case "unmasked":
                return attention(False)
            case "next":
                return F.pad(x[:, 1:], (0, 0, 0, 1))
            case "gated":
                return self.gate * attention(False)
            case "in_evaluation":
                return attention(self.training)
            case "in_training":
                return attention(not self.training)


class Widening(Speaker):
    """Has a pair of layers for a tensor plan."""

    def __init__(self, kind):
        super().__init__(kind)
        self.wide = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))

    def mixed(self, x):
        return self.wide(super().mixed(x))


class Scoring(Speaker):
    """Has a loss of its own, on the next tokens or on the same ones."""

    def __init__(self, kind, shift):
        super().__init__(kind)
        self.shift = shift

    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward(input_ids)
        kept = logits[:, : labels.shape[1] - self.shift]
        return {"loss": F.cross_entropy(kept.mT, labels[:, self.shift :]), "logits": logits}


class Noting(Speaker):
    """Writes down each length that it is given, in trials too."""

    def __init__(self, path, length=None):
        super().__init__("causal", 128)
        self.path, self.length = path, length

    def forward(self, input_ids, attention_mask=None):
        assert self.length in (None, input_ids.shape[1])
        with open(self.path, "a") as file:
            print(input_ids.shape[1], torch.is_grad_enabled(), file=file)
        return super().forward(input_ids)


def from_config(kind, dtype="float32", attention=None, **options):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    if attention:  # Loading would look for its package.
        model.config._attn_implementation = attention
    return model


def answered(length=9, count=16, prompt=3):
    """Samples whose first tokens are not learnt."""
    ids = torch.randint(1, 32, (count, length), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(torch.arange(length) < prompt, -100)
    return [{"input_ids": one, "labels": other} for one, other in zip(ids, labels, strict=True)]


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for made in result if isinstance(result, tuple | list) else [result]:
            if isinstance(made, torch.Tensor):
                Watch.largest = max(Watch.largest, made.untyped_storage().nbytes())
                Watch.types.add((func.overloadpacket.__name__, made.dtype))
        return result


class Watch(anyrank.Callback):
    """The largest tensor of the first step, in bytes, and the types that each operator gave."""

    def on_start(self, run):
        Watch.largest, Watch.types, Watch.mode = 0, set(), _Operators().__enter__()

    def after_step(self, run):
        if run.step == 1:
            Watch.mode.__exit__(None, None, None)


class Waits(anyrank.Callback):
    """Where the stand-in's host waits in the third step."""

    def after_step(self, run):
        counts = sys.modules["standin"].counts
        if run.step == 2:
            counts.clear()
        if run.step == 3:
            Waits.latest = Counter(counts)


class InPlace(nn.Module):
    """On a batch of sequences, a linear layer gives a view, which is then changed in place."""

    def __init__(self, size=32):
        super().__init__()
        self.table = nn.Embedding(size, 8)
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, size))

    def forward(self, input_ids):
        return self.layers(self.table(input_ids))
