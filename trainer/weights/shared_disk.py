"""Whether all ranks see the same files, so that each can read them for itself."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ...general_util.distributed.world import World
from ...general_util.files import file_sha256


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
