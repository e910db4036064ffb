"""Temporal IoU, non-maximum suppression and recall. A span is (start, end) in any one unit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

RANKS = (1, 5)
IOU_THRESHOLDS = (0.3, 0.5, 0.7)
SCORE_KEYS = (*(f"R{rank}@{iou}" for rank in RANKS for iou in IOU_THRESHOLDS), "mIoU")

Float64Array = NDArray[np.float64]


@dataclass(frozen=True)
class Ranking:
    """One sentence's spans, best first."""

    spans_seconds: Float64Array  # (K, 2)
    scores: Float64Array  # (K,)


def compute_iou(first: ArrayLike, second: ArrayLike) -> Float64Array:
    """Intersection over union of spans (..., 2), broadcast. An empty or reversed span gives 0."""
    a, b = np.asarray(first, np.float64), np.asarray(second, np.float64)
    intersection = np.minimum(a[..., 1], b[..., 1]) - np.maximum(a[..., 0], b[..., 0])
    hull = np.maximum(a[..., 1], b[..., 1]) - np.minimum(a[..., 0], b[..., 0])
    return np.maximum(intersection, 0) / np.maximum(hull, np.finfo(np.float64).tiny)


def apply_nms(
    spans: ArrayLike,
    scores: ArrayLike,
    max_iou: float,
    count: int,
    soft_sigma: float = 0,
    voting_iou: float = 0,
) -> list[Ranking]:
    """Greedy NMS for each row of scores (Q, M), over spans (M, 2) or (Q, M, 2).

    A selected span removes the candidates whose IoU with it exceeds `max_iou`. With `soft_sigma`,
    it also multiplies the others' scores by exp(-IoU^2 / soft_sigma), which is Soft-NMS. With
    `voting_iou`, it is returned as the mean of all candidates that have at least that IoU with it,
    weighted by their original scores. Both need non-negative scores.

    It makes `count` passes over the candidates, which avoids sorting them.
    """
    original_scores = np.asarray(scores, np.float64)
    remaining_scores = original_scores.copy()
    candidates = np.asarray(spans, np.float64)
    rows = np.arange(len(remaining_scores))
    per_row = np.broadcast_to(candidates, (*remaining_scores.shape, 2))
    count = min(count, remaining_scores.shape[1])
    kept_spans, kept_scores = np.empty((len(rows), count, 2)), np.empty((len(rows), count))
    for rank in range(count):
        best = remaining_scores.argmax(axis=1)
        kept_spans[:, rank] = per_row[rows, best]
        kept_scores[:, rank] = remaining_scores[rows, best]
        if rank + 1 == count and not voting_iou:
            break
        ious = compute_iou(candidates, kept_spans[:, rank, None])
        if voting_iou:
            votes = np.where(ious >= voting_iou, original_scores.clip(0), 0)
            votes[rows, best] += 1e-30  # an empty span overlaps nothing, and a score can be 0
            kept_spans[:, rank] = (votes[:, None] @ per_row)[:, 0] / votes.sum(1, keepdims=True)
        if soft_sigma:
            decay = np.exp(-(ious**2) / soft_sigma)
            np.multiply(remaining_scores, decay, remaining_scores, where=remaining_scores > 0)
        remaining_scores[ious > max_iou] = -np.inf
        remaining_scores[rows, best] = -np.inf
    return [
        Ranking(kept_spans[row, valid_mask], kept_scores[row, valid_mask])
        for row, valid_mask in enumerate(kept_scores > -np.inf)
    ]


class SpanGroups:
    """Each query's true spans. They are concatenated, as padding would cost Q * max length."""

    def __init__(self, groups: Sequence[ArrayLike]) -> None:
        arrays = [np.reshape(group, (-1, 2)) for group in groups]
        arrays = [spans if len(spans) else np.zeros((1, 2)) for spans in arrays]
        self.spans = np.concatenate(arrays)
        self.span_counts = np.array([len(spans) for spans in arrays])

    def repeat_rows(self, values: NDArray) -> NDArray:
        """Expand `values` from one row per query (Q, ...) to one per true span (S, ...)."""
        return values.repeat(self.span_counts, axis=0)

    def reduce_max(self, values: NDArray) -> NDArray:
        """Reduce `values` from one row per true span (S, ...) to each query's maximum (Q, ...)."""
        return np.maximum.reduceat(values, self.span_counts.cumsum() - self.span_counts)

    def compute_ious(self, candidates: Float64Array) -> Float64Array:
        """Return (S, K): the IoU of each true span with its query's `candidates` (Q, K, 2)."""
        return compute_iou(self.repeat_rows(candidates), self.spans[:, None])

    def compute_max_iou(self, candidates: Float64Array) -> Float64Array:
        """Return (Q, K): the best IoU of `candidates` (Q, K, 2) with their query's spans."""
        return self.reduce_max(self.compute_ious(candidates))


def pad_spans(groups: Sequence[ArrayLike], width: int | None = None) -> Float64Array:
    """Stack lists of spans into (Q, width, 2), truncated or padded with empty spans."""
    arrays = [np.reshape(group, (-1, 2))[:width] for group in groups]
    padded = np.zeros((len(arrays), width or max([1, *map(len, arrays)]), 2))
    for row, spans in zip(padded, arrays, strict=True):
        row[: len(spans)] = spans
    return padded


def compute_recall(
    predicted: Sequence[ArrayLike],
    ground_truth: Sequence[ArrayLike],
    iou_thresholds: Sequence[float] = IOU_THRESHOLDS,
) -> dict[str, float]:
    """Percentages over queries, given each query's ranked spans and its true spans.

    A hit is IoU >= threshold with any true span. A query with no prediction is a miss.
    """
    overlaps = SpanGroups(ground_truth).compute_max_iou(pad_spans(predicted, max(RANKS)))
    return average_scores(compute_query_recall(overlaps, iou_thresholds))


def compute_query_recall(
    ious: Float64Array, iou_thresholds: Sequence[float]
) -> dict[str, Float64Array]:
    """Return each query's hits and first IoU (Q,) by score key, given ranked `ious` (Q, K)."""
    hits = {
        f"R{rank}@{threshold}": (ious[:, :rank].max(1) >= threshold).astype(np.float64)
        for rank in RANKS
        for threshold in iou_thresholds
    }
    return hits | {"mIoU": ious[:, 0]}


def average_scores(query_scores: Mapping[str, Float64Array]) -> dict[str, float]:
    """Return the mean of each array of `query_scores`, as a percentage."""
    return {key: 100 * float(values.mean()) for key, values in query_scores.items()}
