"""The points that a training step fuses with each query, and their labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vidground.grounding.evaluation.metrics import Float64Array
from vidground.grounding.models.pyramid.assignment import assign_points
from vidground.grounding.models.pyramid.layout import Layout
from vidground.grounding.models.snag.fusion import (
    RECEPTIVE_RADIUS,
    PointSequence,
    build_point_sequence,
    round_row_count,
)
from vidground.grounding.models.snag.settings import SnagSettings

NEAR_RADIUS = 8  # in strides from a span's center: the positives and the hardest negatives


class CropQuery(NamedTuple):
    video_index: int
    sentence_index: int  # among the batch's distinct sentences
    spans: Float64Array  # (S, 2), in level-0 strides from the first point


class QueryGroup(NamedTuple):
    """Q queries whose videos have one length, so that they are fused without padding."""

    sentences: list[int]
    sequence: PointSequence
    weights: Tensor  # (Q, N), of each row's score loss
    positive_queries: Tensor  # (K,)
    positive_rows: Tensor  # (K,)
    positive_offsets: Tensor  # (K, 2), in the point's strides


def build_query_group(
    queries: Sequence[CropQuery], layout: Layout, settings: SnagSettings, rng: np.random.Generator
) -> QueryGroup:
    video_indices, sentences, span_groups = zip(*queries, strict=True)
    sequences = {index: build_point_sequence(layout, index) for index in set(video_indices)}
    columns = zip(*(sequences[index] for index in video_indices), strict=True)
    sequence = PointSequence(*map(torch.cat, columns))
    spans = torch.from_numpy(np.concatenate(span_groups)).float()
    span_queries = torch.repeat_interleave(torch.tensor(list(map(len, span_groups))))
    # The videos have the same points, so the first one's rows stand for all.
    points, is_valid = sequence.points[0], sequence.valid_mask[0, :, 0].long()
    centers, strides = layout.centers[points], layout.strides[points]
    valid_rows = is_valid.nonzero()[:, 0]
    span_indices, indices = assign_points(
        spans,
        torch.full_like(span_queries, video_indices[0]),
        layout,
        settings.max_reach,
        use_fallback=False,
    )
    rows = valid_rows[torch.searchsorted(points[valid_rows], indices.contiguous())]
    group = QueryGroup(
        list(sentences),
        sequence,
        sequence.valid_mask[..., 0],
        span_queries[span_indices],
        rows,
        (spans[span_indices] - centers[rows, None]).abs() / strides[rows, None],
    )
    if not settings.points_per_level:
        return group
    is_near = (centers - spans.mean(1, keepdim=True)).abs() <= NEAR_RADIUS * strides
    is_near = torch.zeros_like(group.weights).index_add_(0, span_queries, is_near.float()) > 0
    weights = _sample_weights(sequence, settings.points_per_level, rng)
    return _drop_unused_rows(group._replace(weights=torch.where(is_near, group.weights, weights)))


def _sample_weights(sequence: PointSequence, point_count: int, rng: np.random.Generator) -> Tensor:
    """Weights (Q, N) of mean 1, which are 0 outside one circular window of each level."""
    levels, is_valid = sequence.levels[0], sequence.valid_mask[0, :, 0] > 0
    counts = levels[is_valid].bincount()
    shifts = torch.from_numpy(
        rng.integers(counts.numpy(), size=(len(sequence.levels), len(counts)))
    )
    is_sampled = (torch.arange(len(levels)) + shifts[:, levels]) % counts[levels] < point_count
    return (is_sampled & is_valid) * (counts / point_count).clamp(min=1)[levels]


def _drop_unused_rows(group: QueryGroup) -> QueryGroup:
    """Keep the rows with a weight and their receptive fields, which leaves their logits equal."""
    is_used = (
        functional.max_pool1d(group.weights, 2 * RECEPTIVE_RADIUS + 1, 1, RECEPTIVE_RADIUS) > 0
    )
    rows = (~is_used).argsort(dim=1, stable=True)[:, : round_row_count(int(is_used.sum(1).max()))]
    points, valid_mask, levels = group.sequence
    return group._replace(
        sequence=PointSequence(
            points.gather(1, rows),
            (valid_mask * is_used[..., None]).gather(1, rows[..., None]),
            levels.gather(1, rows),
        ),
        weights=group.weights.gather(1, rows),
        positive_rows=is_used.cumsum(1)[group.positive_queries, group.positive_rows] - 1,
    )
