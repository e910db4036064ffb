"""The scores of each query, as fractions. Every reported score is the mean of one of them."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from vidground.grounding.evaluation.average_precision import (
    MAP_SPAN_COUNT,
    compute_query_map,
    select_top_spans,
)
from vidground.grounding.evaluation.metrics import (
    RANKS,
    Float64Array,
    SpanGroups,
    compute_iou,
    compute_query_recall,
    pad_spans,
)
from vidground.grounding.evaluation.prediction_files import Prediction
from vidground.pipeline.annotations import Query
from vidground.pipeline.annotations.dataset_records import DIDEMO_SEGMENT_SECONDS

DIDEMO_SPAN_COUNT = 21  # the contiguous ranges of six segments
_SCORED_ANNOTATOR_COUNT = (
    3  # DiDeMo's scorer keeps the annotators that agree best with a prediction
)
_HIT_ANNOTATOR_COUNT = 2  # TVR's scorer requires this many of DiDeMo's annotators for a hit

QueryScores = dict[str, Float64Array]  # (Q,) by score key


def get_default_span_count(queries: Sequence[Query]) -> int:
    """Return the number of spans for each query that the scores of `queries` depend on."""
    if any(query.annotator_spans_seconds for query in queries):
        return DIDEMO_SPAN_COUNT
    return MAP_SPAN_COUNT if any(len(query.spans_seconds) > 1 for query in queries) else max(RANKS)


def score_queries(
    predictions: Sequence[Prediction], queries: Sequence[Query], iou_thresholds: Sequence[float]
) -> QueryScores:
    """Return recall, mIoU and mAP, and DiDeMo's ranks if every query has several annotators."""
    scores = score_recall([p.spans_seconds for p in predictions], queries, iou_thresholds)
    if all(query.annotator_spans_seconds for query in queries):
        mean_ranks = np.array(list(map(_compute_mean_rank, predictions, queries)))
        scores |= {f"Rank@{rank}": (mean_ranks <= rank).astype(np.float64) for rank in RANKS}
    true_spans = [query.spans_seconds for query in queries]
    return scores | compute_query_map(get_map_spans(predictions, queries), true_spans)


def score_recall(
    spans: Sequence[ArrayLike], queries: Sequence[Query], iou_thresholds: Sequence[float]
) -> QueryScores:
    """Return recall and mIoU, given each query's ranked `spans`."""
    predicted = pad_and_clip_spans(spans, queries, max(RANKS))
    ious = SpanGroups([query.spans_seconds for query in queries]).compute_max_iou(predicted)
    first_ious = ious[:, 0].copy()
    annotator_counts = np.array([len(query.annotator_spans_seconds) for query in queries])
    for count in set(annotator_counts.tolist()) - {0}:
        indices: list[int] = np.flatnonzero(annotator_counts == count).tolist()
        true_spans = np.array([queries[index].annotator_spans_seconds for index in indices])
        sorted_ious = np.sort(compute_iou(predicted[indices, :, None], true_spans[:, None]))
        ious[indices] = sorted_ious[..., -min(_HIT_ANNOTATOR_COUNT, count)]
        first_ious[indices] = sorted_ious[:, 0, -_SCORED_ANNOTATOR_COUNT:].mean(axis=1)
    return compute_query_recall(ious, iou_thresholds) | {"mIoU": first_ious}


def get_map_spans(predictions: Sequence[Prediction], queries: Sequence[Query]) -> Float64Array:
    """Return (Q, MAP_SPAN_COUNT, 2): the clipped spans that mAP scores, by descending score."""
    spans = [select_top_spans(p.spans_seconds, p.scores) for p in predictions]
    return pad_and_clip_spans(spans, queries, MAP_SPAN_COUNT)


def pad_and_clip_spans(
    spans: Sequence[ArrayLike], queries: Sequence[Query], span_count: int
) -> Float64Array:
    """Return (Q, span_count, 2): each query's first `spans`, clipped to its video's duration.

    DiDeMo's scorer does not clip: in a video of five segments, the sixth lowers the IoU.
    """
    ends = np.array(
        [np.inf if q.annotator_spans_seconds else q.duration_seconds or np.inf for q in queries]
    )
    return pad_spans(spans, span_count).clip(0, ends[:, None, None])


def _compute_mean_rank(prediction: Prediction, query: Query) -> float:
    """Return the mean 1-based rank in `prediction` of the three best-ranked annotators' spans.

    Predicted spans are rounded to whole segments, and repeats are skipped. The rank of a span that
    is not predicted is infinite.
    """
    step = DIDEMO_SEGMENT_SECONDS
    ranks: dict[tuple[float, float], int] = {}
    for start, end in prediction.spans_seconds:
        rounded = round(start / step) * step, round(end / step) * step
        if start < end and rounded[0] == rounded[1]:  # use the segment that contains its center
            first = (start + end) / 2 // step * step
            rounded = first, first + step
        ranks.setdefault(rounded, len(ranks) + 1)
    true_ranks = sorted(ranks.get(span, math.inf) for span in query.annotator_spans_seconds)
    best_ranks = true_ranks[:_SCORED_ANNOTATOR_COUNT]
    return sum(best_ranks) / len(best_ranks)
