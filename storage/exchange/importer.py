"""Import other tools' feature arrays into a store, aligned to its timeline."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vidground.storage.errors import (
    DamagedEntryError,
    InvalidFeaturesError,
    NotStoredError,
    StoreError,
)
from vidground.storage.exchange.destination import Destination
from vidground.storage.exchange.readers import ImportSource, SourceArray
from vidground.storage.exchange.timing import SourceTimeline, create_timeline
from vidground.storage.layout import nodes
from vidground.storage.records import FeatureKind, FeatureSet
from vidground.storage.schema import from_attributes
from vidground.storage.store import StoreLike, validate_set_name

ProgressWrapper = Callable[[Collection[str]], Iterable[str]]
"""Wraps the video ids to report progress, like `tqdm` and `rich.progress.track`."""

DTYPES = ("float16", "float32")


@dataclass(frozen=True)
class ImportReport:
    """Video ids, or a text set's sentences, by result. `missing` are annotated but absent."""

    feature_set: FeatureSet
    imported: list[str]
    unchanged: list[str]
    failed: dict[str, str]
    missing: list[str]


def import_source(
    source: ImportSource,
    location: StoreLike,
    *,
    name: str | None,
    stride_seconds: float | None,
    window_seconds: float | None,
    durations_seconds: Mapping[str, float],
    dtype: str | None,
    replace: bool,
    progress: ProgressWrapper,
) -> ImportReport:
    """Commit each array as an entry. The store is created only when an entry is written."""
    arrays, failed = _filter_by_common_width(source)
    timeline = create_timeline(arrays, stride_seconds, window_seconds, durations_seconds)
    settings: dict[str, Any] = {"width": next(iter(arrays.values())).width}
    if timeline.window_seconds:
        settings["window"] = float(timeline.window_seconds)
    origin_attributes = source.origin.set_attributes if source.origin else None
    stride_seconds = stride_seconds and float(stride_seconds)  # 1 and 1.0 hash differently
    feature_set = create_imported_set(
        name, "video", settings, dtype, origin_attributes, stride_seconds
    )
    destination = Destination(location)
    destination.warn_about_second_set(feature_set)
    imported: list[str] = []
    unchanged: list[str] = []
    for video_id in progress(arrays):
        try:
            was_written = _write_if_changed(
                destination, feature_set, video_id, arrays[video_id], timeline, replace
            )
        except MemoryError:
            failed[video_id] = f"{arrays[video_id].location} does not fit in memory."
        except InvalidFeaturesError as error:
            failed[video_id] = str(error)
        else:
            (imported if was_written else unchanged).append(video_id)
    return ImportReport(feature_set, imported, unchanged, failed, [])


def _filter_by_common_width(source: ImportSource) -> tuple[dict[str, SourceArray], dict[str, str]]:
    """Return the arrays of the most common width, and the failure reasons of all others."""
    if not source.arrays:
        first_reason = next(iter(source.failures.values()))
        raise StoreError(
            f"No video can be imported ({len(source.failures):,} failed). {first_reason}"
        )
    [(width, array_count)] = Counter(array.width for array in source.arrays.values()).most_common(1)
    outliers = {key: array for key, array in source.arrays.items() if array.width != width}
    if len(outliers) >= array_count:
        example = next(iter(outliers.values()))
        raise StoreError(
            f"The arrays differ in width: {example.location} has {example.width} and others have "
            f"{width}. Import one kind of features at a time, each array as (rows, feature width)."
        )
    failed = {
        key: f"{array.location} has width {array.width}, expected {width} as in the others."
        for key, array in outliers.items()
    }
    return {k: a for k, a in source.arrays.items() if k not in outliers}, source.failures | failed


def create_imported_set(
    name: str | None,
    kind: FeatureKind,
    settings: Mapping[str, Any],
    dtype: str | None,
    origin_attributes: dict[str, Any] | None,
    stride_seconds: float | None = None,
) -> FeatureSet:
    """`origin_attributes` are those of the exported set, which provides the defaults."""
    origin = from_attributes(FeatureSet, origin_attributes or {})
    if name is None and origin is None:
        raise StoreError("Pass --name, the name of the feature set to create.")
    defaults = origin or FeatureSet("", kind, stride_seconds=stride_seconds)
    validate_set_name(name := defaults.name if name is None else name)
    if (dtype := dtype or defaults.dtype) not in DTYPES:
        raise StoreError(f"The dtype must be {' or '.join(DTYPES)}, not {dtype!r}.")
    return FeatureSet(
        name,
        kind,
        settings={"imported": True, **settings} | ({"origin": origin.id} if origin else {}),
        dtype=dtype,
        stride_seconds=defaults.stride_seconds,
        untrained=defaults.untrained,
        details={"origin": origin_attributes} if origin else {},
    )


def cast_imported_values(values: NDArray[Any], dtype: str, location: str) -> NDArray[Any]:
    _validate_range(values, dtype, location)
    return nodes.cast_for_storage(values, dtype, location)


def _validate_range(values: NDArray[Any], dtype: str, location: str) -> None:
    """Reject an array whose largest magnitude overflows `dtype` or is subnormal in it.

    Small values beside larger ones are accepted: they lose less than the larger ones do.
    """
    peak, limits = max(abs(float(values.min())), abs(float(values.max()))), np.finfo(dtype)
    overflows = float(limits.max) < peak < float("inf")
    underflows = 0 < peak < float(limits.smallest_normal) and (values.astype(dtype) != values).any()
    if overflows or underflows:
        raise InvalidFeaturesError(
            f"The largest magnitude in {location} is {peak:.3g}, which "
            f"{'overflows' if overflows else 'underflows'} {dtype}. "
            + ("Pass --dtype float32." if dtype == "float16" else "Rescale the features.")
        )


def _write_if_changed(
    destination: Destination,
    feature_set: FeatureSet,
    video_id: str,
    array: SourceArray,
    timeline: SourceTimeline,
    replace: bool,
) -> bool:
    """Commit the array unless the store has it already. Return whether it was written."""
    timing, values = timeline.resolve_timing(video_id, array), array.read()
    _validate_range(values, feature_set.dtype, array.location)
    values = nodes.cast_for_storage(
        timeline.align_rows(values, timing), feature_set.dtype, array.location
    )
    entry, is_equal = None, False
    if store := destination.store:
        try:
            entry = store.entry(feature_set, video_id)
            is_equal = np.array_equal(store.read_entry(feature_set, entry).features, values)
        except (NotStoredError, DamagedEntryError):
            entry = None
    if entry:
        if not (is_equal or replace):
            raise InvalidFeaturesError(
                f"{feature_set} already has other features for this video. "
                "Import under another --name, or pass --replace."
            )
        if is_equal and (
            entry.duration_seconds == timing.duration_seconds or not timing.duration_known
        ):
            return False
    destination.open_for_writing(feature_set).write(
        feature_set,
        video_id,
        values,
        duration_seconds=timing.duration_seconds,
        stride_seconds=timing.stride_seconds,
        provenance={"imported_from": array.location},
    )
    return True
