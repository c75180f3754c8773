"""`make bench`: every contender in a process of its own, in turns. Needs MNIST and CIFAR-10."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .measure import ROOT, Anyrank, Figures, Script
from .summary import draw_chart, summarise

Contenders = dict[str, Callable[[], Figures]]
# Preset, warm-up steps, timed steps, and the workers of the usual script.
WORKLOADS = {
    "net": ("mnist_net", 20, 100, 0),
    "pyramidnet": ("cifar10_pyramidnet", 2, 6, 4),
    "regression": ("linear_regression", 1000, 8000, os.cpu_count() or 1),
}
SECTIONS = (*WORKLOADS, "start", "ranks", "bitwise", "growth", "accuracy")
ONE_STEP = """import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(1, 2)).sum().backward()
optimizer.step()"""


def baseline(*arguments: Any) -> Script:
    return Script(["-m", "benchmarks.baselines", *map(str, arguments)])


def timed(preset: str, warmup: int, steps: int, *overrides: str) -> Anyrank:
    length = [f"trainer.max_steps={warmup + steps}", f"trainer.log_every={warmup}"]
    lean = ["data.test_size=64", "trainer.plot=false"]  # The baselines do not evaluate or plot.
    return Anyrank([f"experiment={preset}", *length, *lean, *overrides])


def workload(name: str, machine: dict[str, Any]) -> Contenders:
    preset, warmup, steps, usual = WORKLOADS[name]
    if machine["device"] == "cuda" and name != "regression":
        warmup, steps = 50, 300
    size = [name, "--warmup", warmup, "--steps", steps]
    speeds = {
        workers: baseline("plain", *size, "--workers", workers)()["samples_per_s"]
        for workers in sorted({0, 1, usual})
    }
    print(f"{name}: the plain script's samples per second by workers: {speeds}", file=sys.stderr)
    size += ["--workers", max(speeds, key=speeds.__getitem__)]
    contenders: Contenders = {"plain fp32": baseline("plain", *size)}
    if name == "regression":
        contenders["bare fp32"] = baseline("bare", *size)
    for precision in machine["rates"] if name != "regression" else ["fp32"]:
        for loop in ("lightning", "accelerate"):
            contenders[f"{loop} {precision}"] = baseline(loop, *size, "--precision", precision)
        # The defaults choose the last of these precisions.
        fixed = ["trainer.precision=fp32"] * (precision == "fp32" and len(machine["rates"]) > 1)
        contenders[f"anyrank {precision}"] = timed(preset, warmup, steps, *fixed)
    return contenders


def contenders_of(section: str, machine: dict[str, Any]) -> Contenders:
    if section in WORKLOADS:
        return workload(section, machine)
    if section == "start":
        return {"script": Script(["-c", ONE_STEP]), "anyrank": Anyrank(["debug=dry_run"])}
    if section == "ranks":
        wide = ("mnist_net", 5, 40, "trainer.batch_size=256", "trainer.threads=1")
        return {
            f"{name} {precision}": timed(
                *wide, "trainer.device=cpu", f"trainer.precision={precision}", f"dist.nproc={ranks}"
            )
            for precision in (machine["rates"] if machine["device"] == "cpu" else ["fp32"])
            for name, ranks in (("one", 1), ("two", 2))
        }
    if section == "bitwise":
        fixed = ("mnist_net", 10, 80, "trainer.micro_batch_size=16", "trainer.threads=1")
        return {"default": timed(*fixed), "bitwise": timed(*fixed, "trainer.bitwise=true")}
    return {
        "base": timed("linear_regression", 1000, 8000),
        "10× samples": timed("linear_regression", 1000, 8000, "data.train_size=10000000"),
        "10× steps": timed("linear_regression", 1000, 80_000),
    }


def rounds_of(section: str, machine: dict[str, Any], count: int) -> list[Contenders]:
    if section != "accuracy":
        return [contenders_of(section, machine)] * count
    return [
        {
            "plain": baseline("plain", "net", "--until", 0.99, "--seed", seed),
            "anyrank": Anyrank(["experiment=mnist_fast", f"seed={seed}"]),
        }
        for seed in (1, 2, 3)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=ROOT / "outputs/bench")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    options.output.mkdir(parents=True, exist_ok=True)
    machine: dict[str, Any] = Script(["-m", "benchmarks.machine"])()
    path = options.output / "results.json"
    results = json.loads(path.read_text()) if path.exists() and options.sections else {}
    results["machine"] = machine
    for section in options.sections or SECTIONS:
        results[section] = {}
        for contenders in rounds_of(section, machine, options.rounds):
            for name, contender in contenders.items():
                results[section].setdefault(name, []).append(figures := contender())
                print(section, name, json.dumps(figures), file=sys.stderr, flush=True)
        path.write_text(json.dumps(results, indent=1))
    print(summarise(results))
    draw_chart(results, options.output / "speed.png")


if __name__ == "__main__":
    main()
