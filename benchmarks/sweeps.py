"""Halving, parallel jobs and `status`, each timed as a whole command on the CPU. Needs MNIST."""

import argparse
import itertools
import json
import random
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from anyrank.trainer.runs.stored_run import open_run

from .measure import Figures, Script, run_process

RATES, GAMMAS, DROPOUTS = (0.01, 0.1, 1.0), (0.3, 0.7, 1.0), (0.25, 0.5, 0.75)
TRAINING, VALIDATION, TEST, BATCH_SIZE = 5184, 324, 1000, 64
"""An epoch has 81 steps, so every rung lies at a whole step."""
SECTIONS = ("halving", "parallel", "status")
_READ_RECORDS = """import glob, json, sys
print(len([json.load(open(path)) for path in glob.glob(sys.argv[1] + "/*/run.json")]))"""


def sweep(*overrides: str) -> Figures:
    """Its time, and the scores of the finished run that is best on validation."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["train.py", "-m", "trainer.device=cpu", *overrides, f"run_dir={folder}"]
        figures, _ = run_process(command)
        runs = [open_run(path.parent) for path in sorted(Path(folder).glob("*/run.json"))]
    finished = [run.metrics for run in runs if run.status == "finished"]
    best = max(finished, key=lambda metrics: metrics.get("val/acc", 0))
    return figures | best | {"steps": sum(run.stored.step for run in runs)}


def net_sweep(epochs: int, *more: str) -> Figures:
    swept = {"optimizer.lr": RATES, "scheduler.gamma": GAMMAS, "model.fc_dropout": DROPOUTS}
    return sweep(
        "experiment=mnist_net",
        f"data.train_size={TRAINING + VALIDATION}",
        f"data.val_fraction={VALIDATION / (TRAINING + VALIDATION)}",
        f"data.test_size={TEST}",
        f"trainer.max_epochs={epochs}",
        "trainer.precision=fp32",
        *(f"{key}={','.join(map(str, values))}" for key, values in swept.items()),
        *more,
    )


def lightning_search(epochs: int) -> None:
    """All trials share a process, and validate only where the pruner looks and at their end."""
    import lightning
    import optuna
    import torch
    from torch.nn import functional as F
    from torch.utils.data import DataLoader, Subset

    from .baselines import Pictures
    from .plain_models import Net

    total = epochs * TRAINING // BATCH_SIZE
    pictures = Pictures("mnist", "train")
    training = Subset(pictures, range(TRAINING))
    validation = Subset(pictures, range(TRAINING, TRAINING + VALIDATION))
    test = Subset(Pictures("mnist", "test"), range(TEST))

    class Module(lightning.LightningModule):
        def __init__(self, trial: Any) -> None:
            super().__init__()
            self.trial, self.is_pruned = trial, False
            self.rate = trial.suggest_categorical("rate", RATES)
            self.gamma = trial.suggest_categorical("gamma", GAMMAS)
            self.net = Net(trial.suggest_categorical("dropout", DROPOUTS))

        def training_step(self, batch: Any) -> Any:
            return F.nll_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            optimizer = torch.optim.Adadelta(self.parameters(), self.rate)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, self.gamma)]

        def on_train_batch_end(self, *_: Any) -> None:
            if self.global_step in (total // 27, total // 9, total // 3):
                self.trial.report(self.accuracy(validation), self.global_step)
                self.is_pruned = self.trainer.should_stop = self.trial.should_prune()

        @torch.no_grad()
        def accuracy(self, samples: Any) -> float:
            self.eval()
            hits = [self.net(x).argmax(1) == y for x, y in DataLoader(samples, 1000)]
            self.train()
            return torch.cat(hits).float().mean().item()

    def objective(trial: Any) -> float:
        torch.manual_seed(1)
        module = Module(trial)
        quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet)
        trainer.fit(module, DataLoader(training, BATCH_SIZE, shuffle=True))
        trial.set_user_attr("steps", trainer.global_step)
        if module.is_pruned:
            raise optuna.TrialPruned
        trial.set_user_attr("test/acc", module.accuracy(test))
        return module.accuracy(validation)

    pruner = optuna.pruners.SuccessiveHalvingPruner(total // 27, reduction_factor=3)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    # This pruner decides as the trials come, so a grid's rising order would be its worst case.
    configs = list(itertools.product(RATES, GAMMAS, DROPOUTS))
    random.Random(0).shuffle(configs)
    for config in configs:
        study.enqueue_trial(dict(zip(("rate", "gamma", "dropout"), config, strict=True)))
    study.optimize(objective, n_trials=len(configs))
    steps = sum(trial.user_attrs["steps"] for trial in study.trials)
    print(json.dumps(study.best_trial.user_attrs | {"val/acc": study.best_value, "steps": steps}))


def with_cpu_time(contender: Callable[[], Figures]) -> Figures:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    figures = contender()
    return figures | {"cpu": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before}


def halving(epochs: int) -> list[str]:
    contenders: dict[str, Callable[[], Figures]] = {
        "anyrank, halving by 3": lambda: net_sweep(epochs, "sweep.halving=3"),
        "anyrank, in full": lambda: net_sweep(epochs),
        "Lightning with Optuna's pruner": Script(
            ["-c", f"from benchmarks.sweeps import lightning_search; lightning_search({epochs})"]
        ),
    }
    results = {}
    for name, contender in contenders.items():
        results[name] = with_cpu_time(contender)
        print(name, json.dumps(results[name]), file=sys.stderr, flush=True)
    ours = results["anyrank, halving by 3"]["seconds"]
    lines = [
        f"| 27 configs of Net, {epochs} epochs of {TRAINING:,} samples | Seconds | Over halving "
        "| CPU seconds | Steps | Winner's val/acc | Its test/acc |",
        "| --- " * 7 + "|",
    ]
    return lines + [
        f"| {name} | {own['seconds']:.1f} | {own['seconds'] / ours:.2f}× | {own['cpu']:.0f} "
        f"| {own['steps']:,} | {own['val/acc']:.2%} | {own['test/acc']:.2%} |"
        for name, own in results.items()
    ]


def parallel(rounds: int = 5) -> list[str]:
    small = ["experiment=linear_regression", "trainer.max_steps=8000", "seed=range(8)"]
    times = [
        [sweep(*small, f"sweep.parallel={count}")["seconds"] for count in (1, 2)]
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
    parser.add_argument("sections", nargs="*", help=f"default: {', '.join(SECTIONS)}")
    parser.add_argument("--epochs", type=int, default=4, help="of each run of Net")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    sections = {"halving": lambda: halving(options.epochs), "parallel": parallel, "status": status}
    for name in options.sections or SECTIONS:
        print("\n".join(sections[name]()), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
