"""Temporal pooling of feature rows of any stride onto target spans."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vidground.grounding.evaluation.metrics import Float64Array
from vidground.storage.records import Rows


def make_uniform_spans(count: int, duration: float) -> Float64Array:
    edges = np.linspace(0, duration, count + 1)
    return np.stack([edges[:-1], edges[1:]], axis=1)


def pool_rows(rows: Rows, spans_seconds: Float64Array) -> Tensor:
    """Return (S, D): for each span (S, 2), the mean of the rows whose midpoint lies in it.

    A span that contains no row's midpoint takes the row that covers the span's midpoint.
    """
    # Only rows near the spans are read, so the cost of a window is independent of the duration.
    row_starts = rows.spans_seconds[:, 0]
    first = max(bisect_left(row_starts, spans_seconds.min(initial=np.inf)) - 1, 0)
    nearby = slice(first, bisect_left(row_starts, spans_seconds.max(initial=0)) + 1)
    rows = Rows(rows.features[nearby], rows.spans_seconds[nearby])
    midpoints = rows.spans_seconds.mean(1)
    starts, stops = np.searchsorted(midpoints, spans_seconds).T
    covering = np.searchsorted(rows.spans_seconds[:-1, 1], spans_seconds.mean(1), side="right")
    starts, counts = np.where(stops > starts, starts, covering), np.maximum(stops - starts, 1)
    offsets = np.cumsum(counts) - counts
    row_indices = np.repeat(starts - offsets, counts) + np.arange(counts.sum())
    arrays = row_indices, rows.features, offsets
    indices, features, bags = map(torch.from_numpy, arrays)
    return functional.embedding_bag(indices, features, bags, mode="mean")


def concatenate_sets(sets: Sequence[Rows], spans_seconds: Float64Array) -> Rows:
    """Pool each set onto `spans_seconds`, and concatenate them along the feature axis."""
    return Rows(np.hstack([pool_rows(rows, spans_seconds).numpy() for rows in sets]), spans_seconds)


def get_finest_spans(sets: Sequence[Rows]) -> Float64Array:
    return max((rows.spans_seconds for rows in sets), key=len)


def normalize_rows(rows: Rows) -> Rows:
    """L2-normalize each row. Zero rows stay zero."""
    norms = np.sqrt(np.einsum("td,td->t", rows.features, rows.features))[:, None]
    return Rows(rows.features / np.maximum(norms, 1e-12), rows.spans_seconds)


def join_sets(sets: Sequence[Rows], duration_seconds: float, clip_count: int | None) -> Rows:
    """Join `sets` by time: on `clip_count` equal clips, or else on the rows of the finest set."""
    if clip_count:
        return concatenate_sets(sets, make_uniform_spans(clip_count, duration_seconds))
    spans_seconds = get_finest_spans(sets)
    if all(np.array_equal(rows.spans_seconds, spans_seconds) for rows in sets):
        return Rows(np.hstack([rows.features for rows in sets]), spans_seconds)
    return concatenate_sets(sets, spans_seconds)
