"""The shared memory through which a decoder process passes frames to its client."""

import ctypes
import mmap
import os

import numpy as np

from vidground.pipeline.decoding.frames import Pixels

SLOT_COUNT = 2  # the process fills one while the client reads the other
SLOT_BYTES = 32 << 20
_MFD_CLOEXEC = 1


def create_slot_file() -> int | None:
    """A memfd, which /dev/shm's size does not limit. Without one, frames go through the pipe."""
    # Through libc, because standalone Python builds, such as uv's, lack os.memfd_create.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if not memfd_create or (descriptor := memfd_create(b"vidground-frames", _MFD_CLOEXEC)) < 0:
        return None
    try:
        os.ftruncate(descriptor, SLOT_COUNT * SLOT_BYTES)
    except OSError:  # above `ulimit -f`
        os.close(descriptor)
        return None
    return descriptor


def map_slots(descriptor: int | None) -> Pixels:
    """(SLOT_COUNT, SLOT_BYTES), or (SLOT_COUNT, 0) without a file."""
    if descriptor is None:
        return np.empty((SLOT_COUNT, 0), np.uint8)
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(SLOT_COUNT, SLOT_BYTES)
