"""Label assignment: which points of a pyramid are positive for a span."""

import torch
from torch import Tensor

from vidground.grounding.models.pyramid.layout import Layout

CENTER_RADIUS = 1.5  # in strides
MAX_REACH = 4  # of a positive point to its span's farther end, in strides


def assign_points(
    spans: Tensor,
    span_videos: Tensor,
    layout: Layout,
    max_reach: float = MAX_REACH,
    use_fallback: bool = True,
) -> tuple[Tensor, Tensor]:
    """The span and point index of each positive pair, by center sampling.

    A level takes reaches from a quarter of `max_reach` up to it. With `use_fallback`, a span
    without a positive point takes the nearest point of the finest level.
    """
    starts, ends = spans.T[:, :, None]
    in_video = span_videos[:, None] == layout.video_indices
    distances = (layout.centers - (starts + ends) / 2).abs() / layout.strides
    reach = distances + (ends - starts) / 2 / layout.strides
    is_positive = (
        in_video & (distances < CENTER_RADIUS) & (starts < layout.centers) & (layout.centers < ends)
    )
    is_positive &= (reach >= max_reach / 4) | (layout.strides == 1)
    is_positive &= (reach < max_reach) | (layout.strides == layout.strides[-1])
    if use_fallback:
        nearest = distances.masked_fill(~in_video | (layout.strides > 1), torch.inf).argmin(1)
        is_positive[torch.arange(len(spans)), nearest] |= ~is_positive.any(1)
    span_indices, point_indices = is_positive.nonzero().T
    return span_indices, point_indices
