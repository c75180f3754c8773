"""Letting every rank read stored tensors for itself, where they all see the same files."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...general_util.distributed.world import World
from ...general_util.files import file_sha256
from .checkpoint import Checkpoint


def all_ranks_see(world: World, files: list[Path]) -> bool:
    """On one node the files' identity decides, and between nodes their checksums."""
    own: Any = None
    with suppress(OSError):
        own = world.hosts[world.rank], *((s.st_dev, s.st_ino) for s in map(Path.stat, files))
    views = world.gather(own)
    if None in views or len(set(views)) == 1:
        return None not in views
    checksums = None
    if views.index(own) == world.rank:
        with suppress(OSError):
            checksums = tuple(map(file_sha256, files))
    found = world.gather(checksums)
    return found[0] is not None and all(found[views.index(view)] == found[0] for view in views)


def visible_to_all(world: World, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """Rank 0's checkpoint, on every rank, if they can all read it."""
    checkpoint = world.broadcast(checkpoint)
    return checkpoint if checkpoint and all_ranks_see(world, list(checkpoint.files)) else None


def entries_of(checkpoint: Checkpoint, *, weights: bool) -> Iterator[tuple[str, Any]]:
    for part in checkpoint.parts(weights=weights):
        yield from ((key.removeprefix("model/"), value) for key, value in part.items())
