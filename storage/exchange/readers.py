"""Find the video features in an HDF5 or .pt file, or in a directory of array files."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from vidground.storage.errors import InvalidFeaturesError, StoreError
from vidground.storage.exchange import array_files, manifest
from vidground.storage.exchange.array_files import (
    UNNAMED,
    NamedArrays,
    TorchLoader,
    translate_read_errors,
)
from vidground.storage.exchange.manifest import ExportedVideo, Manifest, parse_manifest
from vidground.storage.exchange.text_readers import has_tokens

log = logging.getLogger("vidground")

FEATURES_KEY = "features"
# v-iashin/video_features writes one ID_KEY.npy for each of a video's arrays.
_STREAM_KEYS = {"rgb", "flow"}
_METADATA_KEYS = {"fps", "timestamps_ms"}
_MODEL_KEY_PATTERN = r"resnet\d*|clip|timm|raft|pwc|r21d|s3d|vggish"


@dataclass(frozen=True)
class SourceArray:
    """One video's (rows, width) features, loaded lazily."""

    location: str
    row_count: int
    width: int
    load: Callable[[], NDArray[Any]]
    exported: ExportedVideo | None
    frame_rate: float | None = None

    def read(self) -> NDArray[Any]:
        with translate_read_errors(self.location):
            return self.load().reshape(self.row_count, self.width)


@dataclass
class ImportSource:
    """The importable arrays and the failure reasons of the others, by video id.

    `relative_paths` has each video's file, relative to the imported directory.
    """

    arrays: dict[str, SourceArray] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    origin: Manifest | None = None
    relative_paths: dict[str, Path] = field(default_factory=dict)

    def add(
        self,
        name: str,
        location: str,
        origin: Manifest | None,
        list_arrays: Callable[[], NamedArrays],
        key: str | None,
        frame_rate: float | None = None,
    ) -> None:
        exported = origin.videos.get(name) if origin else None
        if exported and exported.escaped_id:
            name = unquote(exported.escaped_id, errors="surrogatepass")
        if origin and self.origin and origin.set_id != self.origin.set_id:
            raise StoreError(
                f"This directory has exports of both {self.origin.set_id} and {origin.set_id}. "
                "Import one at a time."
            )
        if name in self.arrays or name in self.failures:
            first_location = self.arrays[name].location if name in self.arrays else "another file"
            raise StoreError(
                f"The video {name!r} has features in both {first_location} and {location}. "
                "Import a directory with one file per video."
            )
        self.origin = self.origin or origin
        try:
            with translate_read_errors(location):
                array = array_files.select_array(list_arrays(), key, [FEATURES_KEY])
            self.arrays[name] = SourceArray(
                location, *array.get_matrix_shape(location), array.load, exported, frame_rate
            )
        except InvalidFeaturesError as error:
            self.failures[name] = str(error)


@contextmanager
def open_source(
    path: Path, key: str | None, load_torch_file: TorchLoader
) -> Iterator[ImportSource]:
    """Open the feature files at `path`. `key` selects the array if a video has several."""
    if not path.is_dir() and path.suffix.lower() in array_files.TORCH_SUFFIXES:
        yield _scan_torch_file(path, key, load_torch_file)
    elif path.is_dir() or path.suffix.lower() in array_files.ARRAY_SUFFIXES:
        yield _scan_files(path, key, load_torch_file)
    else:
        with array_files.open_hdf5(path) as file:
            text = file.attrs.get(manifest.HDF5_ATTRIBUTE)
            manifest_location = f"The attribute {manifest.HDF5_ATTRIBUTE!r} of {path}"
            origin = None if text is None else parse_manifest(text, manifest_location)
            source = ImportSource()
            for name in file:
                list_arrays = partial(array_files.list_hdf5_arrays, file, name)
                source.add(name, f"{path}:/{name}", origin, list_arrays, key)
            yield source


def _scan_torch_file(path: Path, key: str | None, load_torch_file: TorchLoader) -> ImportSource:
    """A dictionary is by video id, unless it has `key` or `features` and so is one video."""
    with translate_read_errors(str(path)):
        content = load_torch_file(path)
    source = ImportSource()
    if not isinstance(content, Mapping) or (key or FEATURES_KEY) in content:
        source.add(
            path.stem, str(path), None, partial(array_files.list_object_arrays, content), key
        )
        return source
    for name, value in content.items():
        list_arrays = partial(array_files.list_object_arrays, value)
        source.add(str(name), f"{path}[{name!r}]", None, list_arrays, key)
    return source


def _scan_files(path: Path, key: str | None, load_torch_file: TorchLoader) -> ImportSource:
    read_manifest = cache(manifest.read_manifest)
    list_arrays = partial(array_files.list_file_arrays, load_torch_file=load_torch_file)

    def list_keyed_arrays(group: Mapping[str, Path]) -> NamedArrays:
        names = [key] if key and key in group else group
        return {name: list_arrays(group[name])[UNNAMED] for name in names}

    source = ImportSource()
    text_file_count = 0
    files = list(array_files.iter_array_files(path)) if path.is_dir() else [path]
    # An export's file names are its video ids, even if they end in "_rgb".
    groups = _group_keyed_files([file for file in files if not read_manifest(file.parent)], key)
    grouped_files = {file for group in groups.values() for file in group.values()}
    for (directory, video_id), group in groups.items():
        file = group.get(key or "") or directory / f"{video_id}_*.npy"
        frame_rate = _read_frame_rate(group.get("fps"))
        source.add(video_id, str(file), None, partial(list_keyed_arrays, group), key, frame_rate)
        source.relative_paths[video_id] = file.relative_to(path if path.is_dir() else path.parent)
    for file in files:
        if file in grouped_files:
            continue
        if key is None and has_tokens(file):
            text_file_count += 1
        else:
            origin = read_manifest(file.parent)
            source.add(file.stem, str(file), origin, partial(list_arrays, file), key)
            source.relative_paths[file.stem] = file.relative_to(path)
    if text_file_count:
        log.info("Skipped %d text feature files. Import their directory too.", text_file_count)
    return source


def _group_keyed_files(
    files: Sequence[Path], key: str | None
) -> dict[tuple[Path, str], dict[str, Path]]:
    """Return the files named ID_KEY.npy, as {(directory, video id): {key: path}}.

    A suffix is part of the id, as in "my_clip.npy", unless `key` or a sibling shows otherwise.
    """
    keys = "|".join(map(re.escape, _STREAM_KEYS | _METADATA_KEYS | ({key} if key else set())))
    pattern = re.compile(rf"(.+?)_({keys}|{_MODEL_KEY_PATTERN})\.npy")
    groups: dict[tuple[Path, str], dict[str, Path]] = defaultdict(dict)
    for file in files:
        if match := pattern.fullmatch(file.name):
            groups[file.parent, match[1]][match[2]] = file
    return {
        video: group
        for video, group in groups.items()
        if (key and group.keys() & {key, *_STREAM_KEYS})
        or group.keys() >= _STREAM_KEYS
        or (len(group) > 1 and group.keys() & _METADATA_KEYS)
    }


def _read_frame_rate(path: Path | None) -> float | None:
    """Return the number in an ID_fps.npy, or None if it is absent or invalid."""
    with suppress(*array_files.READ_ERRORS, TypeError):
        if path and 0 < (frame_rate := np.load(path, mmap_mode="r").item()) < math.inf:
            return float(frame_rate)
    return None
