"""Whether all ranks see the same files, so that each can read them for itself."""

from contextlib import suppress
from pathlib import Path

from ...general_util.distributed.world import World
from ...general_util.files import files_sha256, json_sha256


def all_ranks_see(world: World, files: list[Path]) -> bool:
    """A shared disk shows a file's number and times to all nodes. Copies are hashed instead."""
    view = None
    with suppress(OSError):
        view = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]
    views = world.gather(None if view is None else json_sha256(view))
    if None in views or len(set(views)) == 1:
        return None not in views

    def checksum() -> str | None:
        with suppress(OSError):
            if views.index(views[world.rank]) == world.rank:
                return json_sha256(files_sha256(files))
        return None

    found = world.gather(world.wait_for(checksum))
    return found[0] is not None and all(found[views.index(view)] == found[0] for view in views)
