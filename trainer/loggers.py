"""Built-in loggers. A logger lives on rank 0, and gets each line of metrics.jsonl."""

from .reports.mlflow import MLflow
from .reports.tensorboard import TensorBoard
from .reports.wandb import Wandb

__all__ = ["MLflow", "TensorBoard", "Wandb"]  # Stored configs name them here.
