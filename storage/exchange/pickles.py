"""Reads a pickle of plain containers and numeric arrays, without running any code that it names.

NumPy's own constructors are not exposed either, since they can build object arrays from raw bytes.
"""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

PICKLE_SUFFIXES = (".pkl", ".pickle")


class _PickledDtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class PickledArray:
    """The state of a NumPy array."""

    def __init__(self, *_: object) -> None:
        self._state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._state = state

    def to_array(self) -> NDArray[Any]:
        try:
            *_, shape, dtype, is_fortran, data = self._state
            if not re.fullmatch(r"[<>|=][fiub]\d+", code := f"{dtype.byte_order}{dtype.code}"):
                raise ValueError(f"it has dtype {dtype.code}, not real numbers.")
            data = data.encode("latin1") if isinstance(data, str) else data  # from Python 2
            return np.frombuffer(data, code).reshape(shape, order="F" if is_fortran else "C")
        except (AttributeError, TypeError) as error:
            raise ValueError("its array is malformed.") from error


def _create_from_buffer(data: object, dtype: object, shape: object, order: str) -> PickledArray:
    array = PickledArray()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "numpy", "_reconstruct" | "ndarray":
                return PickledArray
            case "numpy", "scalar":  # metadata, such as an offset
                return lambda *_: None
            case "numpy", "_frombuffer":
                return _create_from_buffer
            case "numpy", "dtype":
                return _PickledDtype
            case "collections", "OrderedDict":
                return OrderedDict
            case "_codecs", "encode":  # how protocol 2 writes bytes
                return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only arrays are loaded")


def load_pickle(path: Path) -> object:
    """Return the file's content, with a `PickledArray` for each array. Raises ValueError."""
    try:
        with path.open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin1").load()
    except (
        pickle.UnpicklingError,
        AttributeError,
        LookupError,
        MemoryError,
        OverflowError,
        TypeError,
    ) as error:
        raise ValueError(f"{error}.") from error
