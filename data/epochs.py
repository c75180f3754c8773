"""Telling a user's dataset which epoch it is, as a plain loop does with `set_epoch`."""

from collections.abc import Callable
from typing import Any

from ..general_util.errors import UserError

_TOLD = "_anyrank_epoch"


def tell_epoch(dataset: Any, epoch: int, seed: Callable[[], None]) -> None:
    """Once for each change. `seed` makes every process draw alike within `set_epoch`."""
    if not callable(getattr(dataset, "set_epoch", None)):
        # As in torch's Subset and ConcatDataset.
        attributes = getattr(dataset, "__dict__", {})
        listed = attributes.get("datasets")
        for inner in listed if isinstance(listed, list | tuple) else [attributes.get("dataset")]:
            if inner is not None and inner is not dataset:
                tell_epoch(inner, epoch, seed)
        return
    # Noted on the dataset itself, since training and evaluation may read the same one in turn.
    notes = getattr(dataset, "__dict__", {})
    if notes.get(_TOLD) == epoch:
        return
    size = len(dataset)
    seed()
    dataset.set_epoch(epoch)
    notes[_TOLD] = epoch
    if len(dataset) != size:
        raise UserError(
            f"set_epoch changed the length of {type(dataset).__name__} from {size:,} to "
            f"{len(dataset):,}, and all epochs have the same steps.\nKeep its length."
        )
