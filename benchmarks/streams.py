"""`python -m benchmarks.streams`: a stream's speed, and resuming early and late in a long run."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from .measure import Anyrank, Script, run_process

_ROUNDS, _WARMUP, _STEPS, _EARLY, _LATE = 5, 200, 2000, 100, 100_000
_ROWS = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0))


class Table:
    classes = tuple("0123456789")

    def __len__(self) -> int:
        return 10**9

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return _ROWS[index % len(_ROWS)], index % 10


class Rows(IterableDataset[Any]):
    classes = Table.classes

    def __init__(self, lane: int = 0, lanes: int = 1) -> None:
        self.next, self.stride = lane, lanes

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        if worker := get_worker_info():
            self.next, self.stride = worker.id, worker.num_workers
        while True:
            index, self.next = self.next, self.next + self.stride
            yield _ROWS[index % len(_ROWS)], index % 10

    def state_dict(self) -> dict[str, int]:
        return {"next": self.next}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.next = state["next"]


def mlp(width: int = 256) -> nn.Module:
    hidden = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def plain_loop(workers: int) -> None:
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(Rows(), batch_size=64, num_workers=workers)
    for step, (inputs, targets) in zip(range(_WARMUP + _STEPS), loader, strict=False):
        if step == _WARMUP:
            started = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    print(json.dumps({"samples_per_s": 64 * _STEPS / (time.perf_counter() - started)}))


_COMMON = ["model=custom", "model._target_=benchmarks.streams.mlp", "data=custom"]
_COMMON += ["scheduler=constant", "trainer.plot=false", "trainer.precision=fp32"]
_STREAM = ["data.train._target_=benchmarks.streams.Rows"]
_MIXTURE = [f"+data.train.{name}._target_=benchmarks.streams.Table" for name in "abc"]


def speed() -> None:
    for lanes, workers in ((1, 0), (4, 0), (1, 1)):
        keys = [f"data.lanes={lanes}", f"data.num_workers={workers}"]
        keys += [f"trainer.max_steps={_WARMUP + _STEPS}", f"trainer.log_every={_WARMUP}"]
        sides = (
            Anyrank([*_COMMON, *_STREAM, *keys]),
            Script(["-m", "benchmarks.streams", str(workers)]),
        )
        rounds = [[side()["samples_per_s"] for side in sides] for _ in range(_ROUNDS)]
        ratios = sorted(own / plain for own, plain in rounds)
        print(
            f"{lanes} lanes, {workers} workers: {median(ratios):.2f} times the plain loop "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


def resuming(name: str, keys: list[str]) -> None:
    """The whole command that adds one step to a run."""
    with tempfile.TemporaryDirectory() as scratch:

        def train(folder: str, steps: int) -> dict[str, float]:
            small = ["+model.width=4", "optimizer=sgd", "trainer.batch_size=16"]
            length = [f"trainer.max_steps={steps}", f"run_dir={Path(scratch, folder)}"]
            return run_process(["train.py", *_COMMON, *keys, *small, *length])[0]

        train("early", _EARLY)
        shutil.copytree(Path(scratch, "early"), Path(scratch, "late"))
        train("late", _LATE)
        rounds = [(train("early", _EARLY + n), train("late", _LATE + n)) for n in range(1, 4)]
    for figure in ("seconds", "peak_mb"):
        early, late = (median(own[figure] for own in side) for side in zip(*rounds, strict=True))
        print(f"Resuming {name}, {figure}: {early:.1f} at step {_EARLY}, {late:.1f} at {_LATE:,}")


if __name__ == "__main__":
    if sys.argv[1:] == ["speed"]:
        speed()
    elif sys.argv[1:]:
        plain_loop(int(sys.argv[1]))
    else:
        speed()
        resuming("a stream", [*_STREAM, "data.lanes=4"])
        resuming("a mixture", [*_MIXTURE, "data.weights={a:0.7,b:0.2,c:0.1}"])
