"""Import and export, with videos selected and named by annotation files."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from vidground.pipeline.annotations import Annotations, AnnotationsLike, Query, read_annotations
from vidground.pipeline.errors import InputError
from vidground.pipeline.features import lighthouse
from vidground.pipeline.features.text_keys import match_sentences
from vidground.pipeline.features.torch_files import load_torch_file
from vidground.pipeline.videos.ids import match_ids
from vidground.storage.backends.base import PathLike
from vidground.storage.errors import StoreError
from vidground.storage.exchange import exporter, manifest, text_readers
from vidground.storage.exchange.importer import ImportReport, ProgressWrapper, import_source
from vidground.storage.exchange.readers import ImportSource, open_source
from vidground.storage.exchange.text_importer import import_texts
from vidground.storage.records import FeatureKind, FeatureSet
from vidground.storage.selectors import format_feature_sets
from vidground.storage.store import Selector, Store, StoreLike, open_store

log = logging.getLogger("vidground")


NO_TEXT = "none"


@dataclass(frozen=True)
class ExportReport:
    """`videos` lists the exported ids; `missing` the annotation ids that are not in the set.

    `lighthouse_settings` has the values for Lighthouse's configuration, for its formats only.
    """

    out: Path
    feature_set: FeatureSet
    videos: list[str]
    missing: list[str]
    text_set: FeatureSet | None = None
    queries: int = 0
    lighthouse_settings: lighthouse.Settings | None = None


def import_features(
    path: PathLike,
    *,
    store: StoreLike,
    name: str | None = None,
    kind: FeatureKind | None = None,
    stride_seconds: float | None = None,
    window_seconds: float | None = None,
    annotations: AnnotationsLike | None = None,
    key: str | None = None,
    dtype: str | None = None,
    replace: bool = False,
    progress: ProgressWrapper = iter,
) -> ImportReport:
    """Import an HDF5 or .pt file, or a directory of .npy, .npz or .pt files, as the set `name`.

    `name` defaults to that of a vidground export's set. `kind` is "text" for features keyed by
    sentence, or by the query ids of `annotations`. Lighthouse's and MAC's are detected as such.

    Row i starts at i * `stride_seconds`. Without a stride, the files must be a vidground export, or
    `annotations` must specify durations over which each video's rows are spread evenly. With
    `annotations`, only annotated videos are imported. A video that cannot be imported is listed in
    the report's `failed` and does not stop the import.

    `window_seconds` is the length of the window that each row was computed from, if it differs
    from the stride. The rows are then interpolated at the centers of the store's rows.
    """
    loaded_annotations = read_annotations(annotations) if annotations else None
    if not (source_path := Path(path).expanduser().absolute()).exists():
        raise StoreError(f"{source_path} does not exist. Check the path.")
    if kind not in (None, *get_args(FeatureKind)):
        raise InputError(f"Cannot use kind={kind}: expected video or text.")
    if kind == "text" or (kind is None and text_readers.is_text_source(source_path)):
        if stride_seconds is not None or window_seconds is not None:
            raise InputError(f"{path} is read as text features, so omit --stride and --window.")
        if manifest.read_manifest(source_path):  # an export's own files are its videos
            source_path /= manifest.TEXT_DIRECTORY
        with text_readers.open_text_source(source_path, load_torch_file) as texts:
            if not texts:
                raise InputError(f"{path} contains no text features.")
            texts_by_sentence, missing = match_sentences(texts, loaded_annotations, str(path))
            report = import_texts(
                texts_by_sentence,
                store,
                name=name,
                key=key,
                dtype=dtype,
                origin_attributes=text_readers.read_exported_set(source_path),
                source_path=str(source_path),
                replace=replace,
                progress=progress,
            )
        return dataclasses.replace(report, missing=missing)
    durations: dict[str, float] = {}
    missing = []
    with open_source(source_path, key, load_torch_file) as source:
        if not (source_ids := [*source.arrays, *source.failures]):
            raise InputError(
                f"{path} contains no video features. "
                "Pass an HDF5 file, or a directory of .npy, .npz or .pt files."
            )
        if loaded_annotations:
            matches, missing = _match_annotated_videos(
                loaded_annotations, source_ids, str(path), source.relative_paths
            )
            selected_ids = set(matches.values())
            source = ImportSource(
                {video: array for video, array in source.arrays.items() if video in selected_ids},
                {
                    video: reason
                    for video, reason in source.failures.items()
                    if video in selected_ids
                },
                source.origin,
            )
            durations = {
                matches[query.video_id]: query.duration_seconds
                for query in loaded_annotations.queries
                if query.video_id in matches and query.duration_seconds
            }
        report = import_source(
            source,
            store,
            name=name,
            stride_seconds=stride_seconds,
            window_seconds=window_seconds,
            durations_seconds=durations,
            dtype=dtype,
            replace=replace,
            progress=progress,
        )
    return dataclasses.replace(report, missing=missing)


def export_features(
    store: StoreLike,
    *,
    format: str,
    out: PathLike,
    features: Selector | None = None,
    annotations: AnnotationsLike | None = None,
    text_features: Selector | None = None,
    key: str | None = None,
    device: str = "auto",
    progress: ProgressWrapper = iter,
) -> ExportReport:
    """Write one video feature set to `out`, which must not exist and is created atomically.

    `features` and `text_features` may be omitted if the store has one such set. With
    `annotations`, only annotated videos are written, under their annotation ids, and the
    Lighthouse formats get a text file per query unless `text_features` is "none".
    """
    export_format = exporter.get_export_format(format)
    store = open_store(store)
    path = _resolve_output_path(out, store)
    video_set = store.get_feature_set(
        features or _get_only_set(store, "video", "--features"), "video"
    )
    if not (entries := store.list_entries(video_set)):
        raise InputError(f"{video_set} has no videos yet. See `vidground status`.")
    missing: list[str] = []
    queries: list[Query] = []
    if loaded_annotations := read_annotations(annotations) if annotations else None:
        matches, missing = _match_annotated_videos(
            loaded_annotations, entries, str(video_set), store
        )
        entries = {annotation_id: entries[video] for annotation_id, video in matches.items()}
        if export_format.text_prefix is not None:
            queries = [query for query in loaded_annotations.queries if query.video_id in entries]
    text_selector = _resolve_text_selector(store, text_features, bool(queries))
    is_lighthouse = export_format.text_prefix is not None
    settings = lighthouse.create_settings(path, entries) if is_lighthouse else {}

    text_set = None
    with exporter.stage_output(path, export_format) as staging_path:
        text_provider = None
        if text_selector:
            from vidground.pipeline.features.text import TextFeatureProvider  # loads torch

            text_provider = TextFeatureProvider(store, text_selector, device=device)
            text_set = text_provider.feature_set
        exporter.write_videos(
            staging_path, export_format, store, video_set, entries, key, progress, text_set
        )
        if loaded_annotations and queries:
            settings |= lighthouse.write_query_files(
                staging_path, path, loaded_annotations, entries
            )
        if text_provider:
            settings |= lighthouse.write_text_features(
                staging_path, path, export_format, queries, text_provider
            )
    for video_id, name in exporter.get_safe_names(entries).items():
        if name != video_id:
            log.warning("%r cannot be a file name, so it is exported as %r.", video_id, name)
    query_count = len(queries) if text_set else 0
    return ExportReport(
        path, video_set, list(entries), missing, text_set, query_count, settings or None
    )


def _match_annotated_videos(
    annotations: Annotations,
    video_ids: Iterable[str],
    source_name: str,
    paths: Store | Mapping[str, PathLike],
) -> tuple[dict[str, str], list[str]]:
    """Return {annotation id: video id}, and the annotation ids that have no video."""
    video_ids = list(video_ids)
    if not (matches := match_ids(annotations.video_ids, video_ids, paths=paths)):
        raise InputError(
            f"{source_name} has none of the annotated videos: its ids are like {video_ids[0]!r} "
            f"and annotated ids such as {annotations.video_ids[0]!r}. Check the paths."
        )
    return matches, [video_id for video_id in annotations.video_ids if video_id not in matches]


def _resolve_output_path(out: PathLike, store: Store) -> Path:
    if "://" in os.fspath(out):
        raise InputError(f"Cannot export to {out}. Specify a local path, and upload it afterwards.")
    path = Path(out).expanduser().resolve()
    if path.is_relative_to(Path(store.location).resolve()):
        raise InputError(f"{out} is inside the store. Specify a path outside it.")
    return path


def _get_only_set(store: Store, kind: FeatureKind, option: str) -> FeatureSet:
    sets = [feature_set for feature_set in store.feature_sets() if feature_set.kind == kind]
    if not sets:
        raise InputError(f"{store.location} has no {kind} features. Extract or import some first.")
    if len(sets) > 1:
        listing = format_feature_sets(sets)
        raise InputError(f"Choose one of the {kind} feature sets with {option}:{listing}")
    return sets[0]


def _resolve_text_selector(
    store: Store, requested: Selector | None, has_queries: bool
) -> Selector | None:
    if requested == NO_TEXT or not (requested or has_queries):
        return None
    if not has_queries:
        raise InputError(
            "Text features are exported only with --annotations and a Lighthouse format."
        )
    if requested or any(feature_set.kind == "text" for feature_set in store.feature_sets()):
        return requested or _get_only_set(store, "text", f"--text-features (or {NO_TEXT})")
    log.warning("The store has no text features. To add them, pass --text-features distilbert.")
    return None
