"""Which kind of file system a path is on."""

from pathlib import Path

import psutil

LEASE_S = 120
"""NFS keeps a dead client's locks for a lease, by default 90 seconds."""
_NETWORK_TYPES = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs")


def is_on_network(path: Path) -> bool:
    # Of two mounts at one place, such as an automounter's and the real one, the later counts.
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    kind = next((types[place] for place in (path, *path.parents) if place in types), "")
    return kind.removeprefix("fuse.").startswith(_NETWORK_TYPES)
