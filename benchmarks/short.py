"""A minute's comparison with a plain loop, on synthetic images. `make test-gpu` ends with it."""

import tempfile
import time
from statistics import median

import torch
from torch import nn
from torch.nn import functional as F

import anyrank

from .plain_models import Net, PyramidNet

_BATCH_SIZE, _WINDOW, _WINDOWS = 128, 20, 4


def plain_speed(model: nn.Module, shape: tuple[int, ...], device: torch.device) -> float:
    """The batch is already on the device, so no loader holds this loop up."""
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.01, momentum=0.9)
    inputs = torch.randn(_BATCH_SIZE, *shape, device=device)
    targets = torch.randint(10, (_BATCH_SIZE,), device=device)
    speeds = []
    for _ in range(_WINDOWS):
        started = time.perf_counter()
        for _ in range(_WINDOW):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(inputs), targets)).backward()
            optimizer.step()
        loss.item()  # Waits for the device.
        speeds.append(_WINDOW * _BATCH_SIZE / (time.perf_counter() - started))
    return median(speeds[1:])


def anyrank_speed(model: str, precision: str) -> float:
    steps = _WINDOW * _WINDOWS
    recipe = [f"model={model}", "optimizer=sgd", "optimizer.lr=0.01", "trainer.plot=false"]
    sizes = [f"data.train_size={steps * _BATCH_SIZE}", f"trainer.batch_size={_BATCH_SIZE}"]
    length = ["trainer.max_epochs=1", f"trainer.log_every={_WINDOW}"]
    with tempfile.TemporaryDirectory() as folder:
        options = [f"trainer.precision={precision}", f"run_dir={folder}"]
        lines = anyrank.train([*recipe, *sizes, *length, *options]).history()
    return median([line["samples_per_s"] for line in lines if "samples_per_s" in line][1:])


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rows = []
    for name, model, shape in (("net", Net, (1, 28, 28)), ("pyramidnet", PyramidNet, (3, 32, 32))):
        speeds = [plain_speed(model(), shape, device)]
        speeds += [anyrank_speed(name, precision) for precision in ("fp32", "auto")]
        rows.append(f"| {name} | {' | '.join(f'{speed:,.0f}' for speed in speeds)} |")
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    print(f"\nSamples per second on {where}, with torch {torch.__version__}:\n")
    print("| Model | Plain fp32 | anyrank fp32 | anyrank auto |\n| --- | --- | --- | --- |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
