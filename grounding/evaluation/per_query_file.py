"""The CSV file of `evaluate --per-query`."""

from collections.abc import Iterator, Sequence

import numpy as np

from vidground.grounding.evaluation.csv_format import format_csv
from vidground.grounding.evaluation.metrics import SpanGroups
from vidground.grounding.evaluation.outputs import OutputType
from vidground.grounding.evaluation.prediction_files import Prediction
from vidground.grounding.evaluation.query_scores import QueryScores, pad_and_clip_spans
from vidground.pipeline.annotations import Query
from vidground.pipeline.annotations.fields import get_field_values, list_field_names
from vidground.storage.backends.base import PathLike

_COLUMNS = (
    "query_id",
    "video_id",
    "sentence",
    "true_start_seconds",
    "true_end_seconds",
    "predicted_start_seconds",
    "predicted_end_seconds",
    "iou",
)
_HEADER_PREFIX = ",".join(_COLUMNS).encode()

PER_QUERY_OUTPUT = OutputType(
    "vidground evaluate --per-query", lambda data: data.startswith(_HEADER_PREFIX)
)


def write_per_query_file(
    path: PathLike,
    predictions: Sequence[Prediction],
    queries: Sequence[Query],
    query_scores: QueryScores,
) -> None:
    """Write each query's first span, the true span that it overlaps best, scores and fields."""
    text = format_csv(_iter_rows(predictions, queries, query_scores))
    PER_QUERY_OUTPUT.write_file(path, text.encode(errors="backslashreplace"))


def _iter_rows(
    predictions: Sequence[Prediction], queries: Sequence[Query], query_scores: QueryScores
) -> Iterator[Sequence[object]]:
    score_keys = [key for key in query_scores if key != "mIoU"]
    field_names = list_field_names(queries)
    header = [*_COLUMNS, *score_keys]
    yield [*header, *(f"field:{name}" if name in header else name for name in field_names)]

    first_spans = pad_and_clip_spans([p.spans_seconds for p in predictions], queries, 1)
    true_spans = SpanGroups([query.spans_seconds for query in queries])
    true_ious = iter(true_spans.compute_ious(first_spans)[:, 0].tolist())
    scores = np.transpose([query_scores[key] for key in ["mIoU", *score_keys]]).tolist()
    for query, prediction, first_span, row_scores in zip(
        queries, predictions, first_spans[:, 0].tolist(), scores, strict=True
    ):
        ious = [next(true_ious) for _ in query.spans_seconds]
        yield [
            query.query_id,
            query.video_id,
            query.sentence,
            *query.spans_seconds[ious.index(max(ious))],
            *(first_span if prediction.spans_seconds else (None, None)),
            *row_scores,
            *(" | ".join(get_field_values(query, name)) for name in field_names),
        ]
