"""The search of `benchmarks.sweeps`, in Lightning with Optuna's successive-halving pruner.

Trials share a process, keep no logs or checkpoints, and validate only where the pruner looks and at
their end. Each finished trial leaves its weights and its figures in the folder.
"""

import argparse
import itertools
import json
import multiprocessing
import random
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

import lightning
import optuna
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

from .baselines import Pictures
from .searches import SmallNet
from .sweeps import BATCH_SIZE, EPOCHS, GRID, TRAINING, VALIDATION

TOTAL = EPOCHS * TRAINING // BATCH_SIZE
FIRST_RUNG = TOTAL // 27


class Module(lightning.LightningModule):
    def __init__(self, trial: Any, validation: Any) -> None:
        super().__init__()
        self.trial, self.validation, self.is_pruned = trial, validation, False
        self.rate, self.gamma, dropout = (trial.suggest_categorical(*key) for key in GRID.items())
        self.net = SmallNet(dropout)

    def training_step(self, batch: Any) -> Any:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adadelta(self.parameters(), self.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, self.gamma)]

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step in (FIRST_RUNG, 3 * FIRST_RUNG, 9 * FIRST_RUNG):
            self.trial.report(self.validation_loss(), self.global_step)
            self.is_pruned = self.trainer.should_stop = self.trial.should_prune()

    @torch.no_grad()
    def validation_loss(self) -> float:
        images, labels = next(iter(DataLoader(self.validation, VALIDATION)))
        loss = F.cross_entropy(self.net.eval()(images), labels).item()
        self.net.train()
        return loss


def search(folder: Path, seed: int, is_tuned: bool) -> None:
    samples: Any = Pictures("mnist", "train")
    if is_tuned:
        images = torch.as_tensor(samples.images[: TRAINING + VALIDATION]).reshape(-1, 1, 28, 28)
        labels = torch.as_tensor(samples.labels[: len(images)]).long()
        samples = TensorDataset((images / 255 - 0.1307) / 0.3081, labels)
    training = Subset(samples, range(TRAINING))
    validation = Subset(samples, range(TRAINING, TRAINING + VALIDATION))

    def objective(trial: Any) -> float:
        torch.manual_seed(seed)
        module = Module(trial, validation)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, barebones=True)
        trainer.fit(module, DataLoader(training, BATCH_SIZE, shuffle=True))
        trial.set_user_attr("steps", trainer.global_step)
        if module.is_pruned:
            raise optuna.TrialPruned
        torch.save(module.net.state_dict(), folder / f"{trial.number}.pt")
        return module.validation_loss()

    storage = None
    if is_tuned:  # The processes share one study. This Optuna's SQLite storage is broken.
        BaseManager.register("Storage", optuna.storages.InMemoryStorage)
        manager: Any = BaseManager(ctx=multiprocessing.get_context("fork"))
        manager.start()
        storage = manager.Storage()
    pruner = optuna.pruners.SuccessiveHalvingPruner(FIRST_RUNG, reduction_factor=3)
    study = optuna.create_study(storage=storage, pruner=pruner)
    # This pruner decides as the trials come, so a grid's rising order would be its worst case.
    configs = list(itertools.product(*GRID.values()))
    random.Random(seed).shuffle(configs)
    for config in configs:
        study.enqueue_trial(dict(zip(GRID, config, strict=True)))
    if is_tuned:
        context = multiprocessing.get_context("fork")
        left = context.Semaphore(len(configs))

        def work() -> None:
            while left.acquire(block=False):
                study.optimize(objective, n_trials=1)

        other = context.Process(target=work)
        other.start()
        work()
        other.join()
    else:
        study.optimize(objective, n_trials=len(configs))
    (folder / f"{study.best_trial.number}.pt").rename(folder / "best.pt")
    steps = sum(trial.user_attrs["steps"] for trial in study.trials)
    print(json.dumps({"val/loss": study.best_value, "steps": steps}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("seed", type=int)
    parser.add_argument("--tuned", action="store_true", help="two processes, on ready tensors")
    options = parser.parse_args()
    if options.tuned:
        torch.set_num_threads(1)
    search(options.folder, options.seed, options.tuned)
