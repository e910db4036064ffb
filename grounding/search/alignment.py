"""Selection of non-overlapping spans from each label's candidates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vidground.grounding.evaluation.metrics import Float64Array, Ranking

# These were chosen on CaptainCook4D's validation split.
OVERLAP_PENALTY = 0.2  # of the video's best score, per overlapped fraction of the shorter span
MAX_OVERLAP_FRACTION = 0.3  # of the shorter span
MIN_SCORE_FRACTION = 0.3  # of the video's best score
MIN_REPEAT_FRACTION = 0.9  # of the label's best score

MIN_SEGMENT_SECONDS = 0.5


class LabeledSpans(NamedTuple):
    label_indices: NDArray[np.intp]  # (N,)
    spans_seconds: Float64Array  # (N, 2)
    scores: Float64Array  # (N,)


def align_steps(rankings: Sequence[Ranking], duration_seconds: float) -> LabeledSpans:
    """Return one span for each step, in order, with the highest sum of scores.

    A step that has no candidate in its position gets the gap between its neighbors, and scores 0.
    """
    labels, spans, scores = _concatenate_rankings(rankings)
    # `totals` becomes the best sum of a sequence of candidates that ends with each one.
    (starts, ends), totals = spans.T, np.maximum(scores / scores.max(initial=1e-12), 1e-6)
    lengths, predecessors = np.maximum(ends - starts, 1e-9), np.full(len(labels), -1)
    for step in range(1, len(rankings)):
        first, end = np.searchsorted(labels, [step, step + 1])
        if first == 0:
            continue
        current, earlier = (slice(first, end), None), slice(first)
        overlaps = np.maximum(ends[earlier] - starts[current], 0)
        fractions = overlaps / np.minimum(lengths[earlier], lengths[current])
        values = np.where(fractions < 1, totals[earlier] - OVERLAP_PENALTY * fractions, 0)
        best_values = values.max(axis=1).clip(min=0)
        predecessors[first:end] = np.where(best_values > 0, values.argmax(axis=1), -1)
        totals[first:end] += best_values
    edges, step_scores = np.full((len(rankings), 2), np.nan), np.zeros(len(rankings))
    index = totals.argmax() if len(totals) else -1
    while index >= 0:
        edges[labels[index]], step_scores[labels[index]] = spans[index], scores[index]
        index = predecessors[index]
    edges = _separate_spans(_fill_gaps(edges, duration_seconds), duration_seconds)
    return LabeledSpans(np.arange(len(rankings)), edges, step_scores)


def select_segments(rankings: Sequence[Ranking], duration_seconds: float) -> LabeledSpans:
    """Select spans greedily, and return them by time. A label may be absent, or may repeat."""
    labels, spans, scores = _concatenate_rankings(rankings)
    selected: list[int] = []
    best_label_scores: dict[int, float] = {}
    is_likely = scores >= max(MIN_SCORE_FRACTION * scores.max(initial=0), 1e-12)
    for index in np.argsort(-scores, kind="stable")[: is_likely.sum()]:
        if scores[index] < MIN_REPEAT_FRACTION * best_label_scores.get(labels[index], 0):
            continue
        (start, end), (other_starts, other_ends) = spans[index], spans[selected].T
        overlaps = np.minimum(end, other_ends) - np.maximum(start, other_starts)
        shorter_lengths = np.minimum(end - start, other_ends - other_starts)
        if (overlaps <= MAX_OVERLAP_FRACTION * shorter_lengths).all():
            selected.append(index)
            best_label_scores.setdefault(labels[index], scores[index])
    selected.sort(key=lambda index: spans[index].sum())
    edges = _separate_spans(spans[selected], duration_seconds)
    return LabeledSpans(labels[selected], edges, scores[selected])


def _concatenate_rankings(rankings: Sequence[Ranking]) -> LabeledSpans:
    return LabeledSpans(
        np.arange(len(rankings)).repeat([len(ranking.scores) for ranking in rankings]),
        np.concatenate([ranking.spans_seconds.reshape(-1, 2) for ranking in rankings]),
        np.concatenate([ranking.scores for ranking in rankings]),
    )


def _fill_gaps(spans: Float64Array, duration_seconds: float) -> Float64Array:
    """Divide the time between known spans (N, 2) equally among the NaN spans there."""
    is_known = ~np.isnan(spans[:, 0])
    # An unknown span has length 1 on this axis, and each known edge has its own position.
    lengths = np.stack([np.full(len(spans), 1e-6), np.where(is_known, 1e-6, 1)], axis=1)
    positions = lengths.cumsum().reshape(-1, 2)
    known_positions = [0, *positions[is_known].ravel(), positions[-1, 1] + 1e-6]
    return np.interp(positions, known_positions, [0, *spans[is_known].ravel(), duration_seconds])


def _separate_spans(spans: Float64Array, duration_seconds: float) -> Float64Array:
    """Move the edges of spans (N, 2) into order. Two that overlap meet in the middle."""
    min_seconds = min(MIN_SEGMENT_SECONDS, duration_seconds / max(len(spans), 1))
    offsets = min_seconds * (np.arange(1, spans.size + 1) // 2)
    edges = spans.ravel() - offsets
    edges = (np.maximum.accumulate(edges) + np.minimum.accumulate(edges[::-1])[::-1]) / 2
    edges = edges.clip(0, max(duration_seconds - min_seconds * len(spans), 0)) + offsets
    return np.minimum(edges.round(9), duration_seconds).reshape(-1, 2)
