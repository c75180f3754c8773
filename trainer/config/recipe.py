"""What `auto` stands for in the keys of a recipe: the batch, the length and the best epoch."""

import math

from .schema import Node

_USUAL_ROWS = 4096


def with_recipe(config: Node, rows: int = 0, batch_size: int | None = None) -> Node:
    """The config with values in place of `auto`, for this many training samples.

    A run stores `auto` itself, so that its folds and sweeps stay one experiment. Until the data is
    read, and for a stream of unknown size, a usual size stands in.
    `batch_size` is what an earlier attempt chose.
    """
    trainer, data, metric = dict(config["trainer"]), config["data"], config.get("optimized_metric")
    rows = rows or _USUAL_ROWS
    if trainer.get("batch_size") == "auto":
        by_rows = min(32 * math.ceil(rows**0.6 / 24), 4096)
        micro = trainer.get("micro_batch_size")
        trainer["batch_size"] = batch_size or max(by_rows, micro if type(micro) is int else 1)
    if trainer.get("max_epochs") == "auto":
        trainer["max_epochs"] = max(min(round(150 / rows ** (1 / 6)), 60), 4)
    # These two keys may change on resuming, and model=tabular must keep its val when they do.
    is_tabular = config["model"].get("_target_") == "anyrank.models.tabular.Tabular"
    is_asked = is_tabular or "auto" in (metric, trainer.get("final_weights"))
    has_val = data.get("val_path") or (
        data.get("name") == "table" and data.get("val_fraction") != 0
    )
    # A test set must not choose the best epoch, so val is held out beside it too.
    is_open = not any(data.get(key) for key in ("val_path", "val_fraction", "folds"))
    if is_asked and has_val and is_open and data.get("test_path"):
        data = data | {"val_fraction": 0.1}
    if metric == "auto":
        metric = "val/loss" if has_val else None
    if trainer.get("final_weights") == "auto":
        by_val = has_val and str(metric or "val").startswith("val") and not trainer.get("overfit")
        trainer["final_weights"] = "best" if by_val else None
    return config | {"trainer": trainer, "data": data, "optimized_metric": metric}
