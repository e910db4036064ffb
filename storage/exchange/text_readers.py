"""Find text features, each under a key that is a sentence or a query id."""

import io
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vidground.storage.errors import InvalidFeaturesError
from vidground.storage.exchange import array_files, manifest
from vidground.storage.exchange.array_files import (
    UNNAMED,
    LazyArray,
    NamedArrays,
    TorchLoader,
    translate_read_errors,
)
from vidground.storage.exchange.pickles import PICKLE_SUFFIXES, PickledArray, load_pickle
from vidground.storage.records import TextFeatures

TOKENS_KEY, POOLED_KEY = "last_hidden_state", "pooler_output"
_DEFAULT_KEYS = (TOKENS_KEY, "token", "features")  # Lighthouse uses `token` for TVSum
_MAC_VECTOR_KEY, _MAC_SENTENCE_KEY = "sent_skip_thought_vec", "sentence"


@dataclass(frozen=True)
class SourceText:
    """One sentence's features, loaded lazily. `name` is the sentence or a query id."""

    name: str
    location: str
    list_arrays: Callable[[], NamedArrays]

    def read(self, key: str | None) -> TextFeatures:
        """A vector is a sentence of one token. Without `pooler_output`, the mean is pooled."""

        def load_matrix(array: LazyArray) -> NDArray[Any]:
            shape = array.get_matrix_shape(self.location, allow_vector=True)
            return array.load().reshape(shape).astype(np.float32)

        with translate_read_errors(self.location), np.errstate(all="ignore"):
            arrays = self.list_arrays()
            tokens = load_matrix(array_files.select_array(arrays, key, _DEFAULT_KEYS, 1))
            if key or POOLED_KEY not in arrays:
                return TextFeatures(tokens, tokens.mean(0))
            pooled = load_matrix(arrays[POOLED_KEY])
        if pooled.shape != (1, tokens.shape[1]):
            raise InvalidFeaturesError(
                f"{self.location} has tokens of shape {tokens.shape} and a {POOLED_KEY} of shape "
                f"{arrays[POOLED_KEY].shape}. Select one array with --key."
            )
        return TextFeatures(tokens, pooled[0])


def has_tokens(path: Path) -> bool:
    """Whether `path` is one query's .npz file, as Lighthouse reads it."""
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{TOKENS_KEY}.npy" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def is_text_source(path: Path) -> bool:
    """Whether the layout of `path` is one that only text features have."""
    if path.is_dir():
        groups = groupby(array_files.iter_array_files(path), key=attrgetter("parent"))
        return {has_tokens(next(files)) for _, files in groups} == {True}  # a file per directory
    return path.suffix.lower() in PICKLE_SUFFIXES or has_tokens(path)


def read_exported_set(path: Path) -> dict[str, Any] | None:
    """Return the attributes of the text set that vidground exported to the directory `path`."""
    if not path.is_dir() or path.name != manifest.TEXT_DIRECTORY:
        return None
    origin = manifest.read_manifest(path.parent)
    return origin.text_set_attributes if origin else None


@contextmanager
def open_text_source(path: Path, load_torch_file: TorchLoader) -> Iterator[list[SourceText]]:
    """Open a directory with a file for each key, or one file with all keys."""
    suffix = path.suffix.lower()
    with ExitStack() as stack:
        with translate_read_errors(str(path)):
            if path.is_dir() or suffix == ".npy" or has_tokens(path):
                list_arrays = partial(_read_small_file, load_torch_file=load_torch_file)
                texts = [
                    SourceText(file.stem, str(file), partial(list_arrays, file))
                    for file in (array_files.iter_array_files(path) if path.is_dir() else [path])
                ]
            elif suffix in (*PICKLE_SUFFIXES, *array_files.TORCH_SUFFIXES):
                content = (load_pickle if suffix in PICKLE_SUFFIXES else load_torch_file)(path)
                texts = [
                    SourceText(name, f"{path}[{name!r}]", partial(_list_loaded_arrays, value))
                    for name, value in _list_items(content)
                ]
            elif suffix == ".npz":
                archive = stack.enter_context(zipfile.ZipFile(path))
                arrays = array_files.list_archive_arrays(archive)
                texts = [
                    SourceText(name, f"{path}[{name!r}]", {UNNAMED: array}.copy)
                    for name, array in arrays.items()
                ]
            else:
                hdf5 = stack.enter_context(array_files.open_hdf5(path))
                texts = [
                    SourceText(n, f"{path}:/{n}", partial(array_files.list_hdf5_arrays, hdf5, n))
                    for n in hdf5
                ]
        yield texts


def _read_small_file(path: Path, load_torch_file: TorchLoader) -> NamedArrays:
    """Open the file once, since a directory has tens of thousands."""
    if path.suffix.lower() in array_files.TORCH_SUFFIXES:
        return array_files.list_object_arrays(load_torch_file(path))
    if path.suffix.lower() == ".npz":
        return array_files.list_archive_arrays(zipfile.ZipFile(io.BytesIO(path.read_bytes())))
    return array_files.list_file_arrays(path, load_torch_file)


def _list_items(content: object) -> list[tuple[str, object]]:
    """Return the sentence and vector of each of MAC's records, or else a dictionary's items."""
    items: list[tuple[str, object]] = []
    containers, visited_ids = [content], set()  # a pickle may contain cycles
    while containers:
        container = containers.pop()
        if id(container) in visited_ids or not isinstance(container, dict | list | tuple):
            continue
        visited_ids.add(id(container))
        if not isinstance(container, dict):
            containers += reversed(container)
        elif _MAC_VECTOR_KEY in container and _MAC_SENTENCE_KEY in container:
            vector = container[_MAC_VECTOR_KEY]  # a list of one (1, 4800) array
            vector = vector[0] if isinstance(vector, list) and vector else vector
            items.append((str(container[_MAC_SENTENCE_KEY]), vector))
        else:
            containers += reversed(container.values())
    if items:
        return items
    if not isinstance(content, Mapping):
        raise ValueError(
            f"it holds a {type(content).__name__}, not a dictionary by sentence or query id. "
            "Of MAC's files, pass those named *_semantic_sentence_VP_sub_obj.pkl."
        )
    return [(str(name), value) for name, value in content.items()]


def _list_loaded_arrays(value: object) -> NamedArrays:
    def convert(item: object) -> object:
        return item.to_array() if isinstance(item, PickledArray) else item

    if isinstance(value, Mapping):
        value = {name: convert(item) for name, item in value.items()}
    return array_files.list_object_arrays(convert(value))
