"""How close `auto` comes to the best precision and layout, for several models and batch sizes."""

import copy
import itertools
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import nn
from torch.nn import functional as F

from anyrank.data.batch import MicroBatch
from anyrank.data.order import Span
from anyrank.general_util.accelerator import accelerator_of, tune_allocator
from anyrank.general_util.tensors import to_channels_last
from anyrank.models.convnet import ConvNet
from anyrank.models.linear import Linear
from anyrank.models.net import Net
from anyrank.models.pyramidnet import PyramidNet
from anyrank.models.resnet import resnet18
from anyrank.trainer.config.schema import TrainerSettings
from anyrank.trainer.engines.task_step import AUTOCAST_TYPES
from anyrank.trainer.loop import auto
from anyrank.trainer.tasks.supervised import Classification

from . import plain_models
from .baselines import DEVICE

SHAPE, BATCH_SIZES, ROUNDS, TURN_S = (3, 32, 32), (4, 64), 7, 0.05


def small_network(*widths: int) -> nn.Module:
    """As users write one, from torch's own layers."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise((3, *widths)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(10))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "linear": partial(Linear, SHAPE, 10),
    "net": partial(Net, SHAPE),
    "convnet": ConvNet,
    "pyramidnet, depth 20": partial(PyramidNet, depth=20),
    "resnet18": partial(resnet18, SHAPE, 10),
    "own: MLP 512": lambda: nn.Sequential(Linear(SHAPE, 512), nn.ReLU(), nn.Linear(512, 10)),
    "own: CNN 6, 16": partial(small_network, 6, 16),
    "own: CNN 16, 32, 64": partial(small_network, 16, 32, 64),
    "own: CNN 32, 64, 128": partial(small_network, 32, 64, 128),
    "own: PyramidNet-20": partial(plain_models.PyramidNet, 20),
}


def step_seconds(model: nn.Module, batch_size: int, precision: str, layout: str) -> float:
    inputs = torch.randn(batch_size, *SHAPE, device=DEVICE)
    inputs = to_channels_last(inputs) if layout == "channels_last" else inputs
    targets = torch.randint(10, [batch_size], device=DEVICE)
    started, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < TURN_S:
        with torch.autocast(DEVICE.type, AUTOCAST_TYPES.get(precision), precision != "fp32"):
            outputs = model(inputs)
        (loss := F.cross_entropy(outputs.float(), targets)).backward()
        model.zero_grad()
        loss.item()
        steps += 1
    return seconds / steps


def main() -> None:
    tune_allocator(0)
    accelerator = accelerator_of(DEVICE)
    precisions = ["fp32", "bf16"] if accelerator.fast_half_precision() == "bf16" else ["fp32"]
    options = list(itertools.product(precisions, ("contiguous", "channels_last")))
    names = " | ".join(" ".join(option) for option in options)
    print(f"| Model | Batch | {names} | auto, over the best |")
    print("| --- " * (len(options) + 3) + "|")
    for (name, make), size in itertools.product(MODELS.items(), BATCH_SIZES):
        model, example = make(), torch.randn(2, *SHAPE)
        model(example)  # Sizes its lazy layers.
        part = MicroBatch((example, torch.zeros(2, dtype=torch.long)), Span(0, 2, 0))
        read = partial(copy.copy, part)
        facts = auto.find_facts(model, Classification(), read, accelerator, TrainerSettings())
        precision = auto.choose_precision(accelerator, facts, size)
        chosen = precision, auto.choose_layout(accelerator, facts, precision)
        model.to(DEVICE)
        rounds = [[step_seconds(model, size, *o) for o in options] for _ in range(1 + ROUNDS)]
        times = dict(zip(options, map(median, zip(*rounds[1:], strict=True)), strict=True))
        cells = [
            ("**{:.1f}**" if o == chosen else "{:.1f}").format(1e3 * times[o]) for o in options
        ]
        over_best = times[chosen] / min(times.values())
        print(f"| {name} | {size} | {' | '.join(cells)} | {over_best:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
