"""`make bench`: every contender in a process of its own, in turns. Needs MNIST and CIFAR-10."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import jobs
from .measure import ROOT, Anyrank, Figures, Script, Sweep
from .summary import draw_chart, summarise

Contenders = dict[str, Callable[[], Figures]]


def own_code(model: str, data: str, *overrides: str) -> list[str]:
    targets = {"model": model, "data.train": data, "data.test": data}
    named = [f"{key}._target_=benchmarks.own_code.{name}" for key, name in targets.items()]
    named.append("data.allow_overlap=true")  # Only the speed is measured.
    return ["model=custom", "data=custom", "scheduler=constant", *named, *overrides]


REGRESSION = ["experiment=linear_regression"]
MLP = own_code("mlp", "Rows", "+data.test.size=64", "data.num_classes=10")
RESNET = own_code("resnet18", "photos", "optimizer=sgd", "trainer.batch_size=32")
GPT2 = own_code("gpt2", "Paragraphs", "task=causal_lm", "trainer.batch_size=32")
GPT2 += ["data.collate._target_=benchmarks.own_code.pad"]
# anyrank's overrides, warm-up steps, timed steps, and the workers of the usual script.
WORKLOADS = {
    "mlp": (MLP, 100, 1400, 0),
    "resnet": (RESNET, 3, 9, 2),
    "gpt2": (GPT2, 3, 9, 0),
    "net": (["experiment=mnist_net"], 20, 100, 0),
    "pyramidnet": (["experiment=cifar10_pyramidnet"], 2, 6, 4),
    "regression": (REGRESSION, 1000, 8000, os.cpu_count() or 1),
}
SECTIONS = (
    *WORKLOADS,
    "start",
    "sweep",
    "ranks",
    "norms",
    "checks",
    "bitwise",
    "growth",
    "cifar10",
)
ON_REQUEST = ("mnist",)
ONE_STEP = """import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(1, 2)).sum().backward()
optimizer.step()"""


def baseline(*arguments: Any) -> Script:
    return Script(["-m", "benchmarks.baselines", *map(str, arguments)])


def timed(overrides: list[str], warmup: int, steps: int, *more: str) -> Anyrank:
    length = [f"trainer.max_steps={warmup + steps}", f"trainer.log_every={warmup}"]
    lean = ["data.test_size=64", "trainer.plot=false"]  # The baselines do not evaluate or plot.
    return Anyrank([*overrides, *length, *lean, *more])


def workload(name: str, machine: dict[str, Any]) -> Contenders:
    overrides, warmup, steps, usual = WORKLOADS[name]
    if machine["device"] == "cuda" and steps < 1000:
        warmup, steps = (10, 50) if name == "gpt2" else (50, 300)  # All within one epoch.
    if name == "resnet":
        Script(["-c", "from benchmarks.own_code import write_photos; write_photos()"])()
    size = [name, "--warmup", warmup, "--steps", steps]
    speeds = {
        workers: baseline("plain", *size, "--workers", workers)()["samples_per_s"]
        for workers in sorted({0, 1, usual} - ({0} if name == "resnet" else set()))
    }
    print(f"{name}: the plain script's samples per second by workers: {speeds}", file=sys.stderr)
    workers = max(speeds, key=speeds.__getitem__)
    size += ["--workers", workers]
    if "data=custom" in overrides:
        overrides = [*overrides, f"data.num_workers={workers}"]
    contenders: Contenders = {"plain fp32": baseline("plain", *size)}
    if name == "regression":
        contenders["bare fp32"] = baseline("bare", *size)
    for precision in machine["rates"] if name not in ("regression", "mlp") else ["fp32"]:
        for loop in ["lightning", "accelerate", *["trainer"] * (name == "gpt2")]:
            contenders[f"{loop} {precision}"] = baseline(loop, *size, "--precision", precision)
        ours = [*overrides, f"trainer.precision={precision}"]
        contenders[f"anyrank {precision}"] = timed(ours, warmup, steps)
        if name == "gpt2":
            grouped = timed(ours, warmup, steps, "trainer.group_by_length=true")
            contenders[f"anyrank grouped {precision}"] = grouped
            if precision == "fp32" and machine["device"] == "cpu":
                onednn = timed(ours, warmup, steps, "trainer.onednn_matmul=true")
                contenders["anyrank oneDNN fp32"] = onednn
    return contenders


def contenders_of(section: str, machine: dict[str, Any]) -> Contenders:
    net = ["experiment=mnist_net", "trainer.threads=1"]
    if section in WORKLOADS:
        return workload(section, machine)
    if section == "start":
        return {"script": Script(["-c", ONE_STEP]), "anyrank": Anyrank(["debug=dry_run"])}
    if section == "sweep":
        tiny = [*REGRESSION, "data.train_size=256", "data.test_size=64", "trainer.max_epochs=1"]
        return {"one job": Anyrank(tiny), "20 jobs": Sweep(tiny, 20)}
    if section == "ranks":
        wide = [*net, "trainer.batch_size=256", "trainer.device=cpu"]
        return {
            f"{name} {precision}": timed(
                wide, 5, 40, f"trainer.precision={precision}", f"dist.nproc={ranks}"
            )
            for precision in (machine["rates"] if machine["device"] == "cpu" else ["fp32"])
            for name, ranks in (("one", 1), ("two", 2))
        }
    if section == "norms":
        two = (["experiment=cifar10_pyramidnet", "dist.nproc=2", "trainer.precision=fp32"], 2, 6)
        return {"each rank's": timed(*two, "trainer.micro_batch_size=32"), "whole": timed(*two)}
    if section == "checks":
        own = [*MLP, "task=custom", "task._target_=benchmarks.own_code.Focal", "data.test_size=64"]
        own += ["trainer.max_steps=1000", "trainer.micro_batch_size=32", "trainer.plot=false"]
        return {"unchecked": Anyrank([*own, "trainer.approximate=true"]), "checked": Anyrank(own)}
    if section == "bitwise":
        fixed = (net, 10, 80, "trainer.micro_batch_size=16")
        return {"default": timed(*fixed), "bitwise": timed(*fixed, "trainer.bitwise=true")}
    return {
        "base": timed(REGRESSION, 1000, 8000),
        "10× samples": timed(REGRESSION, 1000, 8000, "data.train_size=10000000"),
        "10× steps": timed(REGRESSION, 1000, 80_000),
        "40 tensors": timed(MLP, 50, 500, "+model.width=16", "+model.depth=19"),
        "400 tensors": timed(MLP, 10, 100, "+model.width=16", "+model.depth=199"),
    }


def rounds_of(section: str, machine: dict[str, Any], count: int) -> list[Contenders]:
    if section == "cifar10":
        names = ("cifar10_fast", "cifar10_muon")
        return [{name: Anyrank([f"experiment={name}"]) for name in names}]
    if section == "mnist":
        return [
            {
                "plain": baseline("plain", "net", "--until", 0.99, "--seed", seed),
                "anyrank": Anyrank(["experiment=mnist_fast", f"seed={seed}"]),
            }
            for seed in (1, 2, 3)
        ]
    # The MLP is timed for about a second, which a shared host disturbs most.
    return [contenders_of(section, machine)] * count * (5 if section == "mlp" else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    listed = f"default: {', '.join(SECTIONS)}, jobs; on request: {', '.join(ON_REQUEST)}"
    parser.add_argument("sections", nargs="*", help=listed)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=ROOT / "outputs/bench")
    options = parser.parse_args()
    if unknown := set(options.sections) - {*SECTIONS, *ON_REQUEST, "jobs"}:
        parser.error(f"there is no section {min(unknown)}")
    options.output.mkdir(parents=True, exist_ok=True)
    machine: dict[str, Any] = Script(["-m", "benchmarks.machine"])()
    path = options.output / "results.json"
    results = json.loads(path.read_text()) if path.exists() and options.sections else {}
    results["machine"] = machine
    sections = options.sections or [*SECTIONS, "jobs"]
    for section in (name for name in sections if name != "jobs"):
        results[section] = {}
        for contenders in rounds_of(section, machine, options.rounds):
            for name, contender in contenders.items():
                results[section].setdefault(name, []).append(figures := contender())
                print(section, name, json.dumps(figures), file=sys.stderr, flush=True)
        path.write_text(json.dumps(results, indent=1))
    print(summarise(results))
    draw_chart(results, options.output / "speed.png")
    if "jobs" in sections:
        whole_jobs = jobs.measure(list(jobs.JOBS), options.rounds)
        (options.output / "jobs.json").write_text(json.dumps(whole_jobs, indent=1))
        print(jobs.summarise(whole_jobs))


if __name__ == "__main__":
    main()
