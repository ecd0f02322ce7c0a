"""Makes glibc give freed memory back to the operating system.

Left alone, it keeps the buffers of a snapshot or a backlog, which are as large as 25,000 GPUs.
"""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 1 << 20


def fix_thresholds() -> None:
    """glibc would raise them to the size of the largest buffer that was ever freed."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)


def trim() -> None:
    """Return the free pages that lie between blocks in use."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
