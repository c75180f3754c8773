"""Halving, parallel jobs, a sweep of 1,000 jobs and `status`, each timed as a whole command.

Everything runs on two CPUs. Halving needs Lightning, Optuna, and MNIST in $ANYRANK_DATA.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median

from anyrank.trainer.runs.stored_run import open_run

from .measure import ROOT, Figures, Script, run_process

GRID = {
    "optimizer.lr": (0.01, 0.1, 1.0),
    "scheduler.gamma": (0.3, 0.7, 1.0),
    "+model.dropout": (0.25, 0.5, 0.75),
}
TRAINING, VALIDATION, BATCH_SIZE, EPOCHS = 10240, 1000, 64, 4
SECTIONS = ("halving", "parallel", "large", "status")
_READ_RECORDS = """import glob, json, sys
print(len([json.load(open(path)) for path in glob.glob(sys.argv[1] + "/*/run.json")]))"""
# The code of a project is copied into each run. A user's project is no checkout of anyrank.
_IN_FOLDER = (
    "import os, sys; os.chdir(sys.argv.pop(1)); from anyrank.trainer.cli import main; main()"
)


def sweep_command(folder: Path, *overrides: str) -> list[str]:
    shutil.copy(ROOT / "benchmarks/searches.py", folder)
    sweep = ["train", "-m", "trainer.device=cpu", *overrides, "run_dir=sweep"]
    return ["-c", _IN_FOLDER, str(folder), *sweep]


def anyrank_search(folder: Path, seed: int, more: str = "") -> Figures:
    """Leaves the weights of the run that is best on validation as best.pt."""
    import torch
    from safetensors.torch import load_file

    overrides = (
        "model=custom model._target_=searches.SmallNet optimizer=adadelta scheduler=step "
        f"data=mnist data.train_size={TRAINING + VALIDATION} data.test_size=10 "
        f"data.val_fraction={VALIDATION / (TRAINING + VALIDATION)} optimized_metric=val/loss "
        f"trainer.max_epochs={EPOCHS} trainer.batch_size={BATCH_SIZE} trainer.precision=fp32 "
        f"sweep.parallel=2 seed={seed} {more}"
    )
    swept = [f"{key}={','.join(map(str, values))}" for key, values in GRID.items()]
    figures, _ = run_process(sweep_command(folder, *overrides.split(), *swept))
    runs = [open_run(path.parent) for path in folder.glob("sweep/*/run.json")]
    best = min((r for r in runs if r.status == "finished"), key=lambda r: r.metrics["val/loss"])
    torch.save(load_file(best.path / "model.safetensors"), folder / "best.pt")
    forecast = int(0.03 * best.stored.total_steps)  # The steps at a rung that are thrown away.
    steps = sum(run.stored.step + forecast * len(run.stored.rungs) for run in runs)
    return figures | {"val/loss": best.metrics["val/loss"], "steps": steps}


def lightning_search(folder: Path, seed: int, more: str = "") -> Figures:
    return Script(["-m", "benchmarks.lightning_search", str(folder), str(seed), *more.split()])()


def measured(contender: Callable[[Path, int], Figures], seed: int) -> Figures:
    """Every winner is scored by the same code on all test images, outside the timing."""
    import torch

    from .own_code import published
    from .searches import SmallNet

    before, model = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), SmallNet().eval()
    with tempfile.TemporaryDirectory() as name:
        figures = contender(Path(name), seed)
        model.load_state_dict(torch.load(Path(name, "best.pt")))
    images, labels = map(torch.as_tensor, published("mnist", "test"))
    with torch.no_grad():
        logits = model((images.reshape(-1, 1, 28, 28) / 255 - 0.1307) / 0.3081)
    return figures | {
        "cpu": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before,
        "test/loss": torch.nn.functional.cross_entropy(logits, labels.long()).item(),
        "test/acc": (logits.argmax(1) == labels).float().mean().item(),
    }


def halving(seeds: int, has_full: bool) -> list[str]:
    from .own_code import published

    contenders: dict[str, Callable[[Path, int], Figures]] = {
        "anyrank, halving by 3": partial(anyrank_search, more="sweep.halving=3"),
        "Lightning with Optuna's pruner": lightning_search,
        "The same in two processes, on ready tensors": partial(lightning_search, more="--tuned"),
    }
    if has_full:
        contenders["anyrank, in full"] = anyrank_search
    # Whoever is first must not pay for a download, or for reading libraries from the disk.
    published("mnist", "test")
    run_process(["-c", "import benchmarks.lightning_search, anyrank.trainer.commands.attempt"])
    results: dict[str, list[Figures]] = {name: [] for name in contenders}
    for seed in range(seeds):
        for name, contender in contenders.items():
            results[name].append(measured(contender, seed))
            print(f"Seed {seed}, {name}:", json.dumps(results[name][-1]), file=sys.stderr)
    ours = mean(figures["seconds"] for figures in results["anyrank, halving by 3"])
    lines = [
        f"| 27 configs, means of {seeds} seeds | Seconds | Over halving | CPU seconds | Steps "
        "| Winner's val/loss | Its test/loss (range) | Its test/acc |",
        "| --- " * 8 + "|",
    ]
    for name, rounds in results.items():
        own = {key: mean(figures[key] for figures in rounds) for key in rounds[0]}
        losses = [figures["test/loss"] for figures in rounds]
        lines.append(
            f"| {name} | {own['seconds']:.1f} | {own['seconds'] / ours:.2f}× | {own['cpu']:.0f} "
            f"| {own['steps']:,.0f} | {own['val/loss']:.4f} | {own['test/loss']:.4f} "
            f"({min(losses):.4f}–{max(losses):.4f}) | {own['test/acc']:.2%} |"
        )
    return lines


def sweep_seconds(*overrides: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        return run_process(sweep_command(Path(name), *overrides))[0]["seconds"]


def large() -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        swept = ["optimizer.lr=range(0.1,1.05,0.1)", "scheduler=step,cosine", "seed=range(50)"]
        command, started = [sys.executable, "-u", *sweep_command(Path(name), *swept)], time.time()
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
            times = []
            for line in process.stdout or ():
                times.append(time.time() - started)
                if " parameters, " in line:
                    process.terminate()
                    process.communicate()
                    break
    return [
        f"A sweep of 1,000 jobs prints its first line after {times[0]:.1f} s, and its first job "
        f"begins to train after {times[-1]:.1f} s."
    ]


def parallel(rounds: int = 5) -> list[str]:
    small = ["experiment=linear_regression", "trainer.max_steps=8000", "seed=range(8)"]
    times = [
        [sweep_seconds(*small, f"sweep.parallel={count}") for count in (1, 2)]
        for _ in range(rounds)
    ]
    one, two = map(median, zip(*times, strict=True))
    ratios = [serial / together for serial, together in times]
    return [
        f"Eight runs of a linear model take {one:.1f} s one at a time, and {two:.1f} s two at a "
        f"time: {one / two:.2f}× ({min(ratios):.2f}–{max(ratios):.2f} in {rounds} rounds)."
    ]


def status(count: int = 1000) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        first = Path(name, "0")
        run_process(["train.py", "debug=dry_run", f"run_dir={first}"])
        for number in range(1, count):
            Path(name, str(number)).mkdir()
            shutil.copy(first / "run.json", Path(name, str(number)))
        commands = [["-m", "anyrank", "status", name], ["-c", _READ_RECORDS, name]]
        rounds = [[run_process(words)[0]["seconds"] for words in commands] for _ in range(5)]
    ours, reading = map(median, zip(*rounds, strict=True))
    return [
        f"`status` on {count:,} runs takes {ours:.2f} s, and a script that only reads their "
        f"run.json files {reading:.2f} s."
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: the first")
    parser.add_argument("--seeds", type=int, default=5, help="how often each search runs")
    parser.add_argument("--full", action="store_true", help="add the sweep without halving")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    for name in ("OMP_NUM_THREADS", "OMP_WAIT_POLICY"):  # Each contender chooses for itself.
        os.environ.pop(name, None)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    sections: dict[str, Callable[[], list[str]]] = {
        "halving": partial(halving, options.seeds, options.full),
        "parallel": parallel,
        "large": large,
        "status": status,
    }
    for name in options.sections or SECTIONS[:1]:
        print("\n".join(sections[name]()), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
