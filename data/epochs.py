"""Telling a user's dataset which epoch it is, as a plain loop does with `set_epoch`."""

from collections.abc import Callable
from typing import Any

from ..general_util.errors import UserError

_TOLD, _FURTHEST = "_anyrank_epoch", "_anyrank_furthest_epoch"


def tell_epoch(dataset: Any, epoch: int, seed: Callable[[int], None]) -> bool:
    """Returns whether that was news. `seed` makes every process draw alike within `set_epoch`."""
    if not callable(getattr(dataset, "set_epoch", None)):
        # As in torch's Subset and ConcatDataset.
        attributes = getattr(dataset, "__dict__", {})
        listed = attributes.get("datasets")
        inside = listed if isinstance(listed, list | tuple) else [attributes.get("dataset")]
        inside = [own for own in inside if own is not None and own is not dataset]
        return sum(tell_epoch(own, epoch, seed) for own in inside) > 0
    # Noted on the dataset itself, since training and evaluation may read the same one in turn.
    notes = getattr(dataset, "__dict__", {_FURTHEST: epoch})
    if notes.get(_TOLD) == epoch:
        return False
    size, furthest = len(dataset), notes.get(_FURTHEST, -1)
    # The earlier ones too, after resuming: a shuffle in place builds on the one before.
    for number in range(min(furthest + 1, epoch), epoch + 1):
        seed(number)
        dataset.set_epoch(number)
    notes[_TOLD], notes[_FURTHEST] = epoch, max(epoch, furthest)
    if len(dataset) != size:
        raise UserError(
            f"set_epoch changed the length of {type(dataset).__name__} from {size:,} to "
            f"{len(dataset):,}, and all epochs have the same steps.\nKeep its length."
        )
    return True
