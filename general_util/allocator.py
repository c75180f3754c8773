"""glibc's allocator."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MAX_PARAMETERS_TO_KEEP_MEMORY, _MAX_ALONE_ON_CPU = 2**25, 2**28


def tune_allocator(parameters: int, is_alone_on_cpu: bool = False) -> None:
    """Tell glibc whether speed or size matters. It cannot be undone.

    Memory that is returned to the kernel must be zeroed anew in each step, which can double its
    time. Memory that is kept fragments, which costs a large model more than sharding saves.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    most = _MAX_ALONE_ON_CPU if is_alone_on_cpu else _MAX_PARAMETERS_TO_KEEP_MEMORY
    libc, keep = ctypes.CDLL(None), parameters <= most
    libc.mallopt(_M_MMAP_MAX, 0 if keep else 2**16)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if keep else 2**24)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**21)
    libc.malloc_trim(0)
