"""The query files of a Lighthouse export, and the settings with which Lighthouse reads it."""

import json
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched, islice
from pathlib import Path
from typing import TYPE_CHECKING

from vidground.pipeline.annotations import Annotations, Query
from vidground.pipeline.annotations.json_stream import encode_query_id
from vidground.pipeline.errors import InputError
from vidground.storage.exchange import exporter
from vidground.storage.exchange.manifest import TEXT_DIRECTORY
from vidground.storage.records import Entry

if TYPE_CHECKING:
    from vidground.pipeline.features.text import TextFeatureProvider

QUERIES_FILE = "queries.jsonl"
_QUERY_BATCH_SIZE = 4096
_STRIDE_TOLERANCE = 0.05
_DEFAULT_MAX_TOKENS = 32  # Lighthouse's max_q_l
_ENDPOINT_FEATURE_COUNT = 2  # Lighthouse appends each row's relative start and end

Settings = dict[str, object]


def create_settings(output_directory: Path, entries: Mapping[str, Entry]) -> Settings:
    """Return the settings for the video features, with None for the paths of queries.

    Raises:
        InputError: the strides differ, so that any `clip_length` would misplace the labels.
    """
    strides = [entry.stride_seconds for entry in entries.values()]
    median_stride = statistics.median_low(strides)
    if not all(math.isclose(s, median_stride, rel_tol=_STRIDE_TOLERANCE) for s in strides):
        raise InputError(
            f"Lighthouse has one clip_length, but these videos' strides range from "
            f"{min(strides):.3g} to {max(strides):.3g} s. Export a set with one stride, "
            "or pass --format npz for the arrays alone."
        )
    return {
        "max_v_l": -1,
        "clip_length": int(median_stride) if median_stride.is_integer() else median_stride,
        "v_feat_dirs": [str(output_directory)],
        "v_feat_dim": next(iter(entries.values())).width + _ENDPOINT_FEATURE_COUNT,
        "t_feat_dir": None,
        "train_path": None,
        "eval_path": None,
    }


def write_query_files(
    staging_directory: Path,
    output_directory: Path,
    annotations: Annotations,
    entries: Mapping[str, Entry],
) -> Settings:
    """Write all queries and, for several annotation files, each file's. Return their settings."""
    files = annotations.files
    splits: dict[str, Sequence[Query]] = {}
    if len(files) > 1 and sum(file.query_count for file in files) == len(annotations.queries):
        queries = iter(annotations.queries)
        splits = {
            f"queries-{number}.jsonl": list(islice(queries, file.query_count))
            for number, file in enumerate(files, 1)
        }
    for name, split_queries in ({QUERIES_FILE: annotations.queries} | splits).items():
        _write_queries(staging_directory / name, split_queries, entries)
    paths = [str(output_directory / name) for name in splits or [QUERIES_FILE]]
    return dict(zip(("train_path", "eval_path"), paths, strict=False))


def write_text_features(
    staging_directory: Path,
    output_directory: Path,
    export_format: exporter.ExportFormat,
    queries: Sequence[Query],
    text_provider: "TextFeatureProvider",
) -> Settings:
    """Write each query's text features. Return their settings."""
    max_token_count, width = _DEFAULT_MAX_TOKENS, 0
    for batch in batched(queries, _QUERY_BATCH_SIZE):
        features = text_provider.get_features([query.sentence for query in batch])
        features_by_id = {q.query_id: text for q, text in zip(batch, features, strict=True)}
        exporter.write_queries(staging_directory / TEXT_DIRECTORY, export_format, features_by_id)
        max_token_count = max(max_token_count, *(len(text.tokens) for text in features))
        width = features[0].tokens.shape[1]
    return {
        "t_feat_dir": str(output_directory / TEXT_DIRECTORY),
        "t_feat_dim": width,
        "max_q_l": max_token_count,
    }


def _write_queries(path: Path, queries: Iterable[Query], entries: Mapping[str, Entry]) -> None:
    """Write the queries of `entries` as JSON Lines, with ids that equal their files' names."""
    queries = [query for query in queries if query.video_id in entries]
    video_names = exporter.get_safe_names(entries)
    query_names = exporter.get_safe_names(query.query_id for query in queries)
    with path.open("w", encoding="utf-8") as file:
        for query in queries:
            record: dict[str, object] = {
                "qid": encode_query_id(query_names[query.query_id]),
                "query": query.sentence,
                "vid": video_names[query.video_id],
                "duration": query.duration_seconds or entries[query.video_id].duration_seconds,
            }
            if query.spans_seconds:
                record["relevant_windows"] = query.spans_seconds
            print(json.dumps(record), file=file)
