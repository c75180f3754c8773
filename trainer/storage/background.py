"""Writing beside training: the thread, and how much memory its snapshot may take."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

_NAME = "anyrank-checkpoint"
# By cgroup version: its folder, the file of the limit, and what cannot be evicted.
_CGROUPS = {
    "": ("", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


class BackgroundWrite(threading.Thread):
    def __init__(self, write: Callable[[], None]) -> None:
        super().__init__(name=_NAME, daemon=True)
        self._writes, self._error = [write], list[BaseException]()
        self.start()

    def run(self) -> None:
        try:
            self._writes.pop()()  # Popped, so that the snapshot is freed once it is written.
        except BaseException as error:
            self._error.append(error)

    def finish(self) -> None:
        self.join()
        if self._error:
            raise self._error.pop()


def _wait_for_writes() -> None:
    for thread in threading.enumerate():
        if thread.name == _NAME and thread is not threading.current_thread():
            thread.join()


# A forked loader would keep the snapshot for its whole life, and any lock that the thread held.
os.register_at_fork(before=_wait_for_writes)


def free_memory(root: Path = Path("/")) -> int:
    """In bytes, within the limits of a SLURM job or a container."""
    free, groups = psutil.virtual_memory().available, []
    with suppress(OSError):
        groups = [
            line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()
        ]
    for _, controller, path in (group for group in groups if group[1] in _CGROUPS):
        mount, limit, kinds = _CGROUPS[controller]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # Without a limit, the file says "max".
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = sum(int(usage.get(kind, 0)) for kind in kinds)
                free = min(free, int((folder / limit).read_text()) - used)
    return max(free, 0)
