"""The named arrays of a NumPy file, an HDF5 node or a loaded object, each read lazily."""

import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from numpy.typing import NDArray

from vidground.storage.errors import InvalidFeaturesError, StoreError

UNNAMED = ""  # the name of an array that is a whole file or dataset
TORCH_SUFFIXES = (".pt", ".pth")
ARRAY_SUFFIXES = (".npy", ".npz", *TORCH_SUFFIXES)
READ_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,  # zipfile's, for encryption and unknown compression methods
    SyntaxError,
    tokenize.TokenError,  # NumPy's, for a damaged header
    zipfile.BadZipFile,
    zlib.error,
)
_MAX_VALUE_COUNT = 1 << 31  # six days of 4096-d rows at a 1 s stride

TorchLoader = Callable[[Path], object]
"""Returns a .pt file's content with NumPy arrays for its tensors, or raises ValueError."""


@dataclass(frozen=True)
class LazyArray:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], NDArray[Any]]

    def get_matrix_shape(self, location: str, allow_vector: bool = False) -> tuple[int, int]:
        """Drop axes of size 1, as in LGI's (T, 1, 1, 1024), until two are left."""
        shape = self.shape
        if self.dtype.kind not in "fiub":
            raise InvalidFeaturesError(
                f"{location} has dtype {self.dtype}. Save an array of real numbers."
            )
        sizes = [size for size in shape if size != 1]
        if len(shape) < (1 if allow_vector else 2) or len(sizes) > 2 or min(shape) < 1:
            raise InvalidFeaturesError(
                f"{location} has shape {shape}. Save it as (rows, feature width)."
            )
        row_count, width = shape if len(shape) == 2 else [1, 1, *sizes][-2:]
        if row_count * width > _MAX_VALUE_COUNT:
            raise InvalidFeaturesError(f"{location} has shape {shape}, which exceeds 2**31 values.")
        return row_count, width


NamedArrays = Mapping[str, LazyArray]


@contextmanager
def translate_read_errors(location: str) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        raise InvalidFeaturesError(f"Cannot read {location}: {error}") from None


def select_array(
    arrays: NamedArrays, key: str | None, default_keys: Sequence[str], min_axis_count: int = 2
) -> LazyArray:
    """Return the array `key`, else the first of `default_keys`, else the only candidate."""
    for name in (UNNAMED, *([key] if key else default_keys)):
        if name in arrays:
            return arrays[name]
    candidates = [array for array in arrays.values() if len(array.shape) >= min_axis_count]
    if key is None and len(candidates) == 1:
        return candidates[0]
    missing_key_text = f"has no array {key!r}, but " if key else ""
    raise ValueError(f"it {missing_key_text}contains {list(arrays)!r:.200}. Select one with --key.")


def open_hdf5(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r", locking=False)  # cluster file systems often have no locks
    except OSError as error:
        raise StoreError(
            f"Cannot read {path} as HDF5: {error}. "
            "Pass a complete HDF5 file, or a directory of .npy, .npz or .pt files."
        ) from None


def list_hdf5_arrays(file: h5py.File, name: str) -> NamedArrays:
    # Reopened on load, since thousands of open datasets would each keep a chunk cache.
    def load(path: str) -> NDArray[Any]:
        dataset = file[path]
        if dataset.size and not dataset.is_virtual and not dataset.id.get_storage_size():
            raise ValueError("it was created but never written.")  # it would read as zeros
        return dataset[()]

    node = file[name]
    if not isinstance(node, h5py.Group | h5py.Dataset):
        raise ValueError("it is not an array.")
    return {
        key: LazyArray(member.shape or (), member.dtype, partial(load, f"{name}/{key}"))
        for key, member in (node.items() if isinstance(node, h5py.Group) else [(UNNAMED, node)])
        if isinstance(member, h5py.Dataset)
    }


def list_object_arrays(content: object) -> NamedArrays:
    """List an array, or the arrays among the values of a dictionary."""
    if not isinstance(content, np.ndarray | Mapping):
        raise ValueError(f"it holds a {type(content).__name__}, not an array or a dictionary.")
    return {
        str(name): LazyArray(value.shape, value.dtype, partial(np.asarray, value))
        for name, value in (
            content.items() if isinstance(content, Mapping) else [(UNNAMED, content)]
        )
        if isinstance(value, np.ndarray)
    }


def list_file_arrays(path: Path, load_torch_file: TorchLoader) -> NamedArrays:
    """List a .npy, .npz or .pt file. The result holds neither its data nor a descriptor."""
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            header = _read_numpy_header(file, path.stat().st_size)
        return {UNNAMED: LazyArray(*header, partial(np.load, path, allow_pickle=False))}

    @contextmanager
    def open_arrays() -> Iterator[NamedArrays]:
        if path.suffix.lower() in TORCH_SUFFIXES:
            yield list_object_arrays(load_torch_file(path))
        else:
            with zipfile.ZipFile(path) as archive:
                yield list_archive_arrays(archive)

    def load(name: str) -> NDArray[Any]:
        with open_arrays() as arrays:
            return arrays[name].load()

    with open_arrays() as arrays:
        return {
            name: LazyArray(a.shape, a.dtype, partial(load, name)) for name, a in arrays.items()
        }


def list_archive_arrays(archive: zipfile.ZipFile) -> NamedArrays:
    """List an .npz file, which must stay open while its arrays are loaded."""

    def load(member: zipfile.ZipInfo) -> NDArray[Any]:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    arrays = {}
    for member in archive.infolist():
        with archive.open(member) as file:
            header = _read_numpy_header(file, member.file_size)
        arrays[member.filename.removesuffix(".npy")] = LazyArray(*header, partial(load, member))
    return arrays


def iter_array_files(directory: Path) -> Iterator[Path]:
    """Yield the array files, except hidden ones: macOS's "._a.npy" and unfinished exports."""

    def raise_listing_error(error: OSError) -> None:
        raise StoreError(f"Cannot list {error.filename}: {error.strerror}.")

    visited_directories = set()
    for parent, subdirectories, names in os.walk(
        directory, onerror=raise_listing_error, followlinks=True
    ):
        if (real_path := os.path.realpath(parent)) in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and name.lower().endswith(ARRAY_SUFFIXES):
                yield Path(parent, name)


def _read_numpy_header(file: IO[bytes], size_bytes: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the header, after checking that the file has the data: NumPy allocates it first."""
    formats = np.lib.format
    is_version_1 = formats.read_magic(file) == (1, 0)
    read = formats.read_array_header_1_0 if is_version_1 else formats.read_array_header_2_0
    shape, _, dtype = read(file)
    expected_bytes = file.tell() + math.prod(shape) * dtype.itemsize
    if size_bytes < expected_bytes and not dtype.hasobject:
        raise ValueError(
            f"it is truncated: its shape {shape} needs {expected_bytes:,} bytes, "
            f"and it has {size_bytes:,}."
        )
    return shape, dtype
