"""Export a feature set in the formats that other trainers read."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import h5py
import numpy as np
from numpy.typing import NDArray

from vidground.storage.backends.base import PARTIAL_SUFFIX
from vidground.storage.errors import StoreError
from vidground.storage.exchange import manifest
from vidground.storage.exchange.importer import ProgressWrapper
from vidground.storage.exchange.manifest import ExportedVideo, Manifest
from vidground.storage.exchange.readers import FEATURES_KEY
from vidground.storage.exchange.text_readers import POOLED_KEY, TOKENS_KEY
from vidground.storage.layout import nodes
from vidground.storage.records import Entry, FeatureSet, TextFeatures
from vidground.storage.schema import to_attributes
from vidground.storage.store import Store

NamedArrays = Iterable[tuple[str, NDArray[np.float32]]]

_INVALID_FILE_NAME = re.compile(r"[/\\\x00-\x1f\ud800-\udfff]|^\.")


def _write_hdf5(path: Path, arrays: NamedArrays, key: str, manifest_json: str) -> None:
    with h5py.File(path, "x", locking=False) as file:
        file.attrs[manifest.HDF5_ATTRIBUTE] = manifest_json
        for name, features in arrays:
            file[f"{name}/{key}" if key else name] = features


def _write_numpy(path: Path, arrays: NamedArrays, key: str, manifest_json: str) -> None:
    path.mkdir()
    (path / manifest.FILE_NAME).write_text(manifest_json, encoding="utf-8")
    for name, features in arrays:
        _save_arrays(path, name, {key: features})


def _save_arrays(directory: Path, name: str, arrays: Mapping[str, NDArray[np.float32]]) -> None:
    """Write an .npz file, or an .npy file if the array's key is empty."""
    # Exclusive creation: ids that differ only in case collide on macOS and Windows.
    with (directory / f"{name}.{'npy' if '' in arrays else 'npz'}").open("xb") as file:
        if "" in arrays:
            np.save(file, arrays[""])
        else:
            np.savez(file, allow_pickle=False, **arrays)


@dataclass(frozen=True)
class ExportFormat:
    """`key` names each video's array ("" for none); `text_prefix` prefixes query file names."""

    write: Callable[[Path, NamedArrays, str, str], None]
    key: str = ""
    text_prefix: str | None = None

    @property
    def is_directory(self) -> bool:
        return self.write is _write_numpy


EXPORT_FORMATS = {
    "mmn": ExportFormat(_write_hdf5),
    "mmn-activitynet": ExportFormat(_write_hdf5, "c3d_features"),
    "youmakeup": ExportFormat(_write_hdf5, "{name}_rgb_features"),
    "lighthouse": ExportFormat(_write_numpy, FEATURES_KEY, text_prefix="qid"),
    "lighthouse-tacos": ExportFormat(_write_numpy, FEATURES_KEY, text_prefix=""),
    "npy": ExportFormat(_write_numpy),
    "npz": ExportFormat(_write_numpy, FEATURES_KEY),
}


def get_export_format(name: str) -> ExportFormat:
    if name.lower() not in EXPORT_FORMATS:
        raise StoreError(f"There is no format {name!r}. Choose from {', '.join(EXPORT_FORMATS)}.")
    return EXPORT_FORMATS[name.lower()]


def get_safe_names(ids: Iterable[str]) -> dict[str, str]:
    """Return {id: name}. Readers look up ids verbatim, so only unsafe ones ("../a") are escaped."""
    ids_by_name: dict[str, str] = {}
    for identifier in ids:
        name = (
            nodes.get_node_name(identifier) if _INVALID_FILE_NAME.search(identifier) else identifier
        )
        if ids_by_name.setdefault(name, identifier) != identifier:
            raise StoreError(
                f"{ids_by_name[name]!r} and {identifier!r} would both be exported as {name!r}. "
                "Rename one."
            )
    return {identifier: name for name, identifier in ids_by_name.items()}


@contextmanager
def stage_output(output_path: Path, export_format: ExportFormat) -> Iterator[Path]:
    """Yield a staging path that is atomically renamed to `output_path` if the block succeeds."""
    try:
        _validate_output_path(output_path, export_format)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            PARTIAL_SUFFIX, ".vidground-", output_path.parent
        ) as staging_directory:
            path = Path(staging_directory, output_path.name)
            yield path
            for staged_path in Path(staging_directory).rglob("*"):
                if staged_path.is_file():
                    with staged_path.open("rb+") as file:
                        os.fsync(file.fileno())
            _validate_output_path(output_path, export_format)
            path.replace(output_path)
    except (OSError, UnicodeEncodeError) as error:  # the locale may lack an id's characters
        raise StoreError(f"Cannot write {output_path}: {error}. Nothing was exported.") from error


def _validate_output_path(output_path: Path, export_format: ExportFormat) -> None:
    if not output_path.exists():
        return
    # A rename can replace an empty directory, except a mount point or the working directory.
    is_replaceable = (
        export_format.is_directory
        and output_path.is_dir()
        and not (output_path.is_mount() or output_path == Path.cwd())
    )
    if not is_replaceable or any(output_path.iterdir()):
        kind = "directory" if export_format.is_directory else "file"
        raise StoreError(
            f"{output_path} exists, and export never overwrites. Specify a new {kind}."
        )


def write_videos(
    path: Path,
    export_format: ExportFormat,
    store: Store,
    feature_set: FeatureSet,
    entries: Mapping[str, Entry],
    key: str | None,
    progress: ProgressWrapper,
    text_set: FeatureSet | None = None,
) -> None:
    """Write each entry under its key in `entries`, as float32: MMN passes it to torch uncast."""
    if key is not None and (not export_format.key or not re.fullmatch(r"\w[\w.-]*", key)):
        keyed_formats = [name for name, candidate in EXPORT_FORMATS.items() if candidate.key]
        raise StoreError(
            f"The key {key!r} cannot be used. A key is letters, digits, - and _, and only these "
            f"formats have one: {', '.join(keyed_formats)}."
        )
    names = get_safe_names(entries)
    videos = {
        name: ExportedVideo(
            row_count=entries[video_id].rows,
            duration_seconds=entries[video_id].duration_seconds,
            stride_seconds=entries[video_id].stride_seconds,
            escaped_id=None if name == video_id else quote(video_id, errors="surrogatepass"),
        )
        for video_id, name in names.items()
    }
    export_manifest = Manifest(
        set_id=feature_set.id,
        dtype=feature_set.dtype,  # type: ignore[arg-type]
        stride_seconds=feature_set.stride_seconds,
        untrained=feature_set.untrained,
        set_attributes=to_attributes(feature_set),
        videos=videos,
        text_set_attributes=to_attributes(text_set) if text_set else None,
    )
    arrays = (
        (names[video_id], store.read_entry(feature_set, entries[video_id]).features)
        for video_id in progress(entries)
    )
    key = key or export_format.key.format(name=feature_set.name)
    export_format.write(path, arrays, key, manifest.serialize_manifest(export_manifest))


def write_queries(
    directory: Path, export_format: ExportFormat, queries: Mapping[str, TextFeatures]
) -> None:
    """Write Lighthouse's file for each query id."""
    directory.mkdir(exist_ok=True)
    for query_id, name in get_safe_names(queries).items():
        text = queries[query_id]
        arrays = {TOKENS_KEY: text.tokens, POOLED_KEY: text.pooled}
        _save_arrays(directory, f"{export_format.text_prefix}{name}", arrays)
