"""Gives freed memory back to the operating system."""

import ctypes

_LIBC = ctypes.CDLL(None)


def trim() -> None:
    """glibc keeps the buffers of a snapshot or a backlog, which are as large as 25,000 GPUs."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
