"""Built-in loggers. A logger lives on rank 0, and gets each line of metrics.jsonl."""

from .tensorboard import TensorBoard

__all__ = ["TensorBoard"]  # Stored configs name it here.
