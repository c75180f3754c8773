"""Built-in loggers. A logger lives on rank 0, and gets each line of metrics.jsonl."""

from pathlib import Path

import numpy as np
from PIL import Image

from .reports.mlflow import MLflow
from .reports.trackers import require_package
from .reports.wandb import Wandb

__all__ = ["MLflow", "TensorBoard", "Wandb"]  # Stored configs name them here.


class TensorBoard:
    def __init__(self, run_dir: Path, start_step: int) -> None:
        require_package("tensorboard", "logger=tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides what a killed attempt logged after its last checkpoint.
        purge_step = start_step + 1 if start_step else 0
        self._writer = SummaryWriter(str(run_dir / "tensorboard"), purge_step=purge_step)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def log_image(self, step: int, name: str, path: Path) -> None:
        with Image.open(path) as picture:
            pixels = np.atleast_3d(np.array(picture))
        self._writer.add_image(name, pixels, step, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()
