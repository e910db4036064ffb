"""Out-of-memory handling for training, prediction and search."""

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vidground.extractors.errors import EncoderError

# How torch, CUDA, oneDNN, C++, the dynamic loader and Python's threads report a failed allocation.
_ALLOCATION_FAILURE = re.compile(
    "out of memory|can't allocate memory|Cannot allocate memory|ALLOC_FAILED|bad_alloc|"
    "could not create a (primitive|memory)$|Could not allocate|can't start new thread|"
    "failed to map segment|Storage size calculation overflowed"
)


class OutOfMemoryError(EncoderError):
    """An allocation failed on the device or on the host."""


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or bool(_ALLOCATION_FAILURE.search(str(error)))
        or (error.__context__ is not None and is_out_of_memory(error.__context__))
    )


@contextmanager
def translate_allocation_errors(activity: str, hint: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError, ImportError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            f"{activity} ran out of memory. {hint}, or free the device."
        ) from error


def translate_inference_memory_errors[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to raise EncoderError, naming --device, when it runs out of memory."""
    return translate_allocation_errors("Inference", "Use a --device with more memory")(function)
