"""A step of the example GANs against a plain loop with the same passes: python -m benchmarks.phases

The sides take turns, each in a process of its own with one thread, and are timed in CPU seconds.
"""

import json
import sys
import tempfile
import time
from importlib import import_module
from statistics import median
from typing import Any

import torch

import anyrank

from .measure import ROOT, Script

_EXAMPLES = ROOT / "docs/examples"
_WARM_UP, _STEPS, _ROUNDS = 10, 100, 5
_SIDES = ("plain", "anyrank")
_TIMES: list[float] = []


class Clock(anyrank.Callback):
    def after_step(self, run: Any) -> None:
        _TIMES.append(time.process_time())


def plain_step_s(model: Any, task: Any, samples: torch.Tensor, size: int, repeat: int) -> float:
    """Like anyrank, it computes no gradient for the network that is not being updated."""
    networks = {"critic": model.critic, "generator": model.generator}
    optimizers = {
        name: torch.optim.Adam(own.parameters(), 4e-4, (0.5, 0.9)) for name, own in networks.items()
    }
    for step in range(_WARM_UP + _STEPS):
        if step == _WARM_UP:
            started = time.process_time()
        batch = [samples[torch.randint(len(samples), (size,))]]
        for phase in ["critic"] * repeat + ["generator"]:
            for name, network in networks.items():
                network.requires_grad_(name == phase)
            optimizers[phase].zero_grad()
            result = task.step(model, batch, phase)
            (result["loss"] if isinstance(result, dict) else result).mean().backward()
            optimizers[phase].step()
    return (time.process_time() - started) / _STEPS


def anyrank_step_s(*overrides: str) -> float:
    _TIMES.clear()
    common = [
        f"trainer.max_steps={_WARM_UP + _STEPS}",
        "trainer.eval_every=1000",
        "trainer.ema=null",
    ]
    common += ["trainer.threads=1", "trainer.device=cpu", "trainer.plot=false"]
    common += [f"++callbacks.clock._target_={__name__}.Clock", "trainer.max_eval_batches=1"]
    with tempfile.TemporaryDirectory() as folder:
        anyrank.train([*overrides, *common, f"run_dir={folder}"], config_dir=_EXAMPLES / "conf")
    return (_TIMES[-1] - _TIMES[_WARM_UP - 1]) / _STEPS


def step_s(name: str, side: str) -> float:
    sys.path.insert(0, str(_EXAMPLES))
    dcgan, wgan = import_module("dcgan"), import_module("wgan")

    torch.set_num_threads(1)
    images, (points,) = torch.rand(6400, 1, 28, 28) * 2 - 1, wgan.Ring().tensors
    synthetic = ["data=synthetic", "data.image_size=28", "data.channels=1", "data.train_size=6400"]
    contests = {
        "DCGAN": (
            lambda: plain_step_s(dcgan.DCGAN(), dcgan.Adversarial(), images, 64, 1),
            lambda: anyrank_step_s("experiment=dcgan", "~callbacks.samples", *synthetic),
        ),
        "WGAN": (
            lambda: plain_step_s(wgan.WGAN(), wgan.Wasserstein(), points, 256, 5),
            lambda: anyrank_step_s("experiment=wgan"),
        ),
    }
    return contests[name][_SIDES.index(side)]()


def main() -> None:
    rounds = {
        name: [
            [Script(["-m", "benchmarks.phases", name, side])()["step_s"] for side in _SIDES]
            for _ in range(_ROUNDS)
        ]
        for name in ("DCGAN", "WGAN")
    }
    print(f"\nMedians of {_ROUNDS} rounds\n\n| Model | Plain loop | anyrank | Speed-up |")
    print("| --- | --- | --- | --- |")
    for name, pairs in rounds.items():
        plain_ms, ours_ms = (1000 * median(times) for times in zip(*pairs, strict=True))
        ratios = [plain / ours for plain, ours in pairs]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {plain_ms:.1f} ms | {ours_ms:.1f} ms | {spread} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps({"step_s": step_s(*sys.argv[1:])}))
    else:
        main()
