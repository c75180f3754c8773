"""The workloads outside anyrank: a plain script, a bare loop, Lightning, Accelerate and Trainer.

Prints one line of JSON.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from . import own_code, plain_models

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Pictures(Dataset):
    """Like torchvision's datasets: one PIL image at a time."""

    def __init__(self, name: str, split: str) -> None:
        from torchvision import transforms

        self.images, self.labels = own_code.published(name, split)
        steps = [transforms.ToTensor(), transforms.Normalize([0.1307], [0.3081])]
        if name == "cifar10":
            steps[1] = transforms.Normalize([0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010])
            steps[:0] = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        from PIL import Image

        picture = Image.fromarray(self.images[index].squeeze())
        return self.transform(picture), int(self.labels[index])


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    criterion: Callable[[Tensor, Tensor], Tensor] | None
    """None for a model that takes a dict, and gives its own loss."""
    dataset: Any
    batch_size: int
    collate: Callable[[list[Any]], Any] | None = None

    def loader(self, workers: int) -> DataLoader:
        options: Any = {"num_workers": workers, "pin_memory": DEVICE.type == "cuda"}
        return DataLoader(self.dataset, self.batch_size, True, collate_fn=self.collate, **options)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if self.criterion is None:
            return model(**{name: value.to(DEVICE) for name, value in batch.items()}).loss
        return self.criterion(model(batch[0].to(DEVICE)), batch[1].to(DEVICE))


def build(name: str) -> Workload:
    model: nn.Module
    if name == "net":
        model = plain_models.Net().to(DEVICE)
        adadelta = torch.optim.Adadelta(model.parameters(), lr=1.0)
        return Workload(model, adadelta, F.nll_loss, Pictures("mnist", "train"), 64)
    if name in ("pyramidnet", "resnet"):
        model = (own_code.resnet18() if name == "resnet" else plain_models.PyramidNet()).to(DEVICE)
        sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
        if name == "resnet":
            return Workload(model, sgd, F.cross_entropy, own_code.photos(), 32)
        return Workload(model, sgd, F.cross_entropy, Pictures("cifar10", "train"), 64)
    makers: Any = {
        "mlp": own_code.mlp,
        "gpt2": own_code.gpt2,
        "regression": lambda: nn.Linear(2, 1),
    }
    model = makers[name]().to(DEVICE)
    adamw = torch.optim.AdamW(model.parameters(), 1e-3)
    if name == "mlp":
        return Workload(model, adamw, F.cross_entropy, own_code.Rows(), 64)
    if name == "gpt2":
        return Workload(model, adamw, None, own_code.Paragraphs(), 32, own_code.pad)
    inputs = torch.rand(1_000_000, 2)
    return Workload(
        model,
        adamw,
        lambda outputs, targets: (outputs - targets).norm(dim=1).mean(),
        TensorDataset(inputs, inputs[:, :1] + 1),
        32,
    )


class Stopwatch:
    """Times the steps after the warm-up."""

    def __init__(self, warmup: int, steps: int) -> None:
        self.total, self._marks, self._count = warmup + steps, (warmup, warmup + steps), 0
        self.times: list[float] = []

    def stepped(self) -> None:
        self._count += 1
        if self._count in self._marks:
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def run_steps(work: Workload, batches: Iterable[Any], stepped: Callable[[], None]) -> None:
    for batch in batches:
        work.optimizer.zero_grad()
        work.loss(work.model, batch).backward()
        work.optimizer.step()
        stepped()


def plain(work: Workload, watch: Stopwatch, workers: int, precision: str) -> None:
    run_steps(work, itertools.islice(work.loader(workers), watch.total), watch.stepped)


def bare(work: Workload, watch: Stopwatch, workers: int, precision: str) -> None:
    inputs, targets = (tensor.to(DEVICE) for tensor in work.dataset.tensors)
    order = torch.randperm(len(inputs), device=DEVICE).split(work.batch_size)[: watch.total]
    run_steps(work, ((inputs[batch], targets[batch]) for batch in order), watch.stepped)


def accelerate(work: Workload, watch: Stopwatch, workers: int, precision: str) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="no" if precision == "fp32" else precision)
    model, optimizer, loader = accelerator.prepare(work.model, work.optimizer, work.loader(workers))
    for batch in itertools.islice(loader, watch.total):
        optimizer.zero_grad()
        accelerator.backward(work.loss(model, batch))
        optimizer.step()
        watch.stepped()


def lightning(work: Workload, watch: Stopwatch, workers: int, precision: str) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model

        def training_step(self, batch: Any, _index: int) -> Tensor:
            return work.loss(self.model, batch)

        def on_train_batch_end(self, *_: Any) -> None:
            watch.stepped()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer

    # Barebones is Lightning's own setting for comparing speed.
    mode = "32-true" if precision == "fp32" else "bf16-mixed"
    fitter = lightning.Trainer(barebones=True, max_steps=watch.total, precision=mode, devices=1)
    fitter.fit(Module(), work.loader(workers))


def trainer(work: Workload, watch: Stopwatch, workers: int, precision: str) -> None:
    """Hugging Face's, with its own fused AdamW, and without clipping, logging or saving."""
    import transformers

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            watch.stepped()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=work.batch_size,
            max_steps=watch.total,
            learning_rate=1e-3,
            max_grad_norm=0,
            bf16=precision == "bf16",
            use_cpu=DEVICE.type == "cpu",
            dataloader_num_workers=workers,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        transformers.Trainer(
            work.model, arguments, work.collate, work.dataset, callbacks=[Timing()]
        ).train()


def epochs_until(accuracy: float, workers: int) -> dict[str, float]:
    """The plain mnist_net, evaluated after each epoch, until it reaches the accuracy."""
    work, test = build("net"), DataLoader(Pictures("mnist", "test"), 1000, num_workers=workers)
    scheduler = torch.optim.lr_scheduler.StepLR(work.optimizer, 1, 0.7)
    for epoch in range(1, 15):  # noqa: B007
        work.model.train()
        run_steps(work, work.loader(workers), lambda: None)
        scheduler.step()
        work.model.eval()
        with torch.no_grad():
            right = sum(int((work.model(x.to(DEVICE)).argmax(1).cpu() == y).sum()) for x, y in test)
        if right / 10_000 >= accuracy:
            break
    return {"accuracy": right / 10_000, "epochs": epoch}


def main() -> None:
    loops = {loop.__name__: loop for loop in (plain, bare, accelerate, lightning, trainer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loop", choices=loops)
    parser.add_argument(
        "workload", choices=["net", "pyramidnet", "regression", "mlp", "resnet", "gpt2"]
    )
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    for name, default in (("workers", 0), ("warmup", 1), ("steps", 10), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--until", type=float, help="train Net to this test accuracy instead")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    if options.until:
        print(json.dumps(epochs_until(options.until, options.workers)))
        return
    work, watch = build(options.workload), Stopwatch(options.warmup, options.steps)
    loops[options.loop](work, watch, options.workers, options.precision)
    speed = options.steps * work.batch_size / (watch.times[1] - watch.times[0])
    print(json.dumps({"samples_per_s": speed}))


if __name__ == "__main__":
    main()
