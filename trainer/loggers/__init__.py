"""Built-in loggers. A logger lives on rank 0, and gets each line of metrics.jsonl."""

from .mlflow import MLflow
from .tensorboard import TensorBoard
from .wandb import Wandb

__all__ = ["MLflow", "TensorBoard", "Wandb"]  # Stored configs name them here.
