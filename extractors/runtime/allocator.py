"""The C allocator's settings for a process that makes large temporaries over and over."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4  # from glibc's malloc.h
MIB = 1 << 20


def configure_allocator() -> None:
    """Have glibc reuse large blocks, instead of unmapping each and faulting in the next.

    This holds for the whole process. It does nothing on other C libraries.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, 1024 * MIB)
    mallopt(M_TOP_PAD, 64 * MIB)  # a thread's heaps are this size, and are kept only if padded so
