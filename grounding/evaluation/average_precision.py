"""Moment-DETR's mean average precision (Lei et al., 2021), overall and by moment length."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vidground.grounding.evaluation.metrics import Float64Array, SpanGroups

Span = tuple[float, float]

MAP_SPAN_COUNT = 10
MAP_IOU_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))
# (exclusive minimum, inclusive maximum). Moment-DETR ends "long" at 150 s, its longest video.
LENGTH_RANGES_SECONDS = {"short": (0, 10), "middle": (10, 30), "long": (30, math.inf)}


def select_top_spans(spans: Sequence[Span], scores: Sequence[float]) -> list[Span]:
    """Return the first MAP_SPAN_COUNT of `spans`, stably sorted by descending score.

    They keep their order if any of their `scores` is missing or NaN.
    """
    indices = list(range(min(len(spans), MAP_SPAN_COUNT)))
    # A comparison with NaN is false, and unlike math.isnan it accepts integers of any size.
    if len(scores) >= len(indices) and all(scores[index] >= -math.inf for index in indices):
        indices.sort(key=lambda index: -scores[index])
    return [spans[index] for index in indices]


def compute_query_map(
    predicted: Float64Array, ground_truth: Sequence[Sequence[Span]]
) -> dict[str, Float64Array]:
    """Return each query's average precision (Q,) by score key, given ranked spans (Q, K, 2)."""
    precision = compute_average_precision(predicted, ground_truth)
    return {"mAP": precision.mean(axis=1)} | {
        f"mAP@{threshold}": precision[:, MAP_IOU_THRESHOLDS.index(threshold)]
        for threshold in (0.5, 0.75)
    }


def compute_map_by_length(
    predicted: Float64Array, ground_truth: Sequence[Sequence[Span]]
) -> dict[str, float | None]:
    """Percentages over queries, given ranked spans (Q, K, 2) and each query's true spans.

    A length range scores only its own true spans, and only the queries that have one. Its value is
    None if no query does.
    """
    scores: dict[str, float | None] = {}
    for name, (min_seconds, max_seconds) in LENGTH_RANGES_SECONDS.items():
        groups = [
            [(start, end) for start, end in spans if min_seconds < end - start <= max_seconds]
            for spans in ground_truth
        ]
        scores[f"mAP_{name}"] = None
        if indices := [index for index, spans in enumerate(groups) if spans]:
            precision = compute_average_precision(predicted[indices], [groups[i] for i in indices])
            scores[f"mAP_{name}"] = 100 * float(precision.mean())
    return scores


def compute_average_precision(
    predicted: Float64Array, ground_truth: Sequence[Sequence[Span]]
) -> Float64Array:
    """Return (Q, T): each query's interpolated average precision at each of MAP_IOU_THRESHOLDS.

    Empty spans that pad `predicted` (Q, K, 2) are trailing false positives, which have no effect.
    """
    true_spans = SpanGroups(ground_truth)
    is_true_positive = _match_spans(predicted, true_spans)
    ranks = np.arange(1, len(is_true_positive) + 1)[:, None, None]
    precision = is_true_positive.cumsum(axis=0) / ranks
    interpolated = np.maximum.accumulate(precision[::-1], axis=0)[::-1]
    # Recall increases by 1 / span count at each true positive.
    return interpolated.sum(axis=0, where=is_true_positive) / true_spans.span_counts[:, None]


def _match_spans(predicted: Float64Array, true_spans: SpanGroups) -> NDArray[np.bool_]:
    """Return (K, Q, T): whether each predicted span is a true positive at each threshold.

    In rank order, a span matches the unmatched true span with the highest IoU, the last if tied.
    Time and memory are linear in S, the total count of true spans.
    """
    thresholds = np.array(MAP_IOU_THRESHOLDS)
    span_indices = np.arange(len(true_spans.spans))[:, None]
    is_matched = np.zeros((len(span_indices), len(thresholds)), bool)  # (S, T)
    true_positives = []
    for ious in true_spans.compute_ious(predicted).T:
        unmatched_ious = np.where(is_matched, 0, ious[:, None])
        max_ious = true_spans.reduce_max(unmatched_ious)  # (Q, T)
        is_max = unmatched_ious == true_spans.repeat_rows(max_ious)
        best_indices = true_spans.reduce_max(np.where(is_max, span_indices, -1))
        is_true_positive = max_ious >= thresholds
        is_matched[best_indices[is_true_positive], is_true_positive.nonzero()[1]] = True
        true_positives.append(is_true_positive)
    return np.stack(true_positives)
