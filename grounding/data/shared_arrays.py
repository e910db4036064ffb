"""Read-only arrays that DataLoader workers share without a copy, under any start method."""

import mmap
import os
import tempfile
from functools import cached_property
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT_BYTES = 64

ArrayKey = tuple[int, tuple[int, ...], str]  # offset in bytes, shape and dtype


class SharedArrays:
    """Add every array before the first `get`.

    The arrays are in an anonymous file, which is freed when its last process exits, even on
    SIGKILL. On Linux it is in memory, and unlike torch's shared tensors, not limited by /dev/shm.
    """

    def __init__(self) -> None:
        self._file: Any = (
            os.fdopen(os.memfd_create("vidground"), "r+b")
            if hasattr(os, "memfd_create")
            else tempfile.TemporaryFile()  # noqa: SIM115 (closed by __del__)
        )
        self.size_bytes = 0

    def add(self, array: NDArray[Any]) -> ArrayKey:
        offset = self.size_bytes
        self.size_bytes += self._file.write(np.ascontiguousarray(array).data)
        self.size_bytes += self._file.write(bytes(-self.size_bytes % ALIGNMENT_BYTES))
        self._file.flush()
        return offset, array.shape, array.dtype.char

    def get(self, key: ArrayKey) -> NDArray[Any]:
        offset, shape, dtype = key
        return np.ndarray(shape, dtype, self._buffer, offset)

    @cached_property
    def _buffer(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), self.size_bytes, access=mmap.ACCESS_READ)

    def __getstate__(self) -> tuple[Any, int]:
        return DupFd(self._file.fileno()), self.size_bytes

    def __setstate__(self, state: tuple[Any, int]) -> None:
        descriptor, self.size_bytes = state
        self._file = os.fdopen(descriptor.detach(), "rb")

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
