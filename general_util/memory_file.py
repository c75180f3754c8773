"""A file that lives in memory, which other processes of the node can map."""

import ctypes
import os
import tempfile

_CLOSE_ON_EXEC = 1


def memory_file(name: str) -> int:
    """The descriptor of a new file without a path, whose link in /proc holds `name`.

    Unlike /dev/shm, containers leave memfd_create unlimited. A Python that was built for an old C
    library, as conda-forge's is, lacks that call even where the machine's own library has it.
    """
    if create := getattr(os, "memfd_create", None):
        return create(name)
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create and (descriptor := create(name.encode(), _CLOSE_ON_EXEC)) >= 0:
        return descriptor
    descriptor, path = tempfile.mkstemp(prefix=name)
    os.unlink(path)
    return descriptor
