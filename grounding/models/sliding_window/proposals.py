"""Sliding windows: generation, matching to spans, and feature pooling with context."""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from vidground.grounding.evaluation.metrics import Float64Array, compute_iou
from vidground.grounding.models.pooling import pool_rows
from vidground.grounding.models.settings import (
    MAX_FRAME_RATE,
    MIN_FRAME_RATE,
    PAPER_FRAME_RATE,
    WindowSettings,
)
from vidground.storage.records import Rows

TOLERANCE_SECONDS = 1e-6  # keeps a window that ends with the video despite rounding
MEDIAN_SPAN_FRAMES = 128  # sets a derived frame rate, so that context and offsets scale with spans
MAX_OCTAVES = 3  # of a derived window length from the median span's


def derive_windows(settings: WindowSettings, span_lengths_seconds: Float64Array) -> WindowSettings:
    """Fill in window lengths that cover the 10th to 90th percentile of `span_lengths_seconds`.

    Lengths that the user gives stay in the papers' frames.
    """
    median_seconds = float(np.median(span_lengths_seconds))
    derived_rate = float(f"{MEDIAN_SPAN_FRAMES / median_seconds:.3g}")
    has_lengths = settings.window_frames or settings.training_window_frames
    frame_rate = settings.frames_per_second or min(
        max(PAPER_FRAME_RATE if has_lengths else derived_rate, MIN_FRAME_RATE), MAX_FRAME_RATE
    )
    octaves = np.log2(np.quantile(span_lengths_seconds, [0.1, 0.9]) / median_seconds)
    lowest, highest = octaves.clip(-MAX_OCTAVES, MAX_OCTAVES).tolist()

    def list_frame_counts(first: int, last: int, ratio: float) -> tuple[int, ...]:
        counts = median_seconds * frame_rate * ratio ** np.arange(first, last + 1)
        return tuple(np.unique(counts.round().clip(1, 100_000)).astype(int).tolist())

    return settings.model_copy(
        update={
            "frames_per_second": frame_rate,
            "window_frames": settings.window_frames
            or list_frame_counts(round(2 * lowest), round(2 * highest), 2**0.5),
            # A positive window lies almost within its span, so training needs shorter ones too.
            "training_window_frames": settings.training_window_frames
            or list_frame_counts(math.floor(lowest - 0.5), math.ceil(highest), 2.0),
        }
    )


def generate_sliding_windows(
    duration_seconds: float, frame_counts: Sequence[int], settings: WindowSettings
) -> Float64Array:
    """(W, 2) in seconds. A size that exceeds the video gives the whole video."""
    windows = []
    for length in {
        min(settings.convert_to_seconds(count), duration_seconds) for count in frame_counts
    }:
        step = length * (1 - settings.overlap)
        starts = np.arange(0, duration_seconds - length + TOLERANCE_SECONDS, step)
        windows.append(np.stack([starts, starts + length], 1))
    return np.unique(np.concatenate(windows), axis=0)


class WindowIndex:
    """Finds the windows near a span in logarithmic time. `windows` must be sorted by start."""

    def __init__(self, windows: Float64Array) -> None:
        self.windows = windows
        self._max_length_seconds = float(np.max(windows[:, 1] - windows[:, 0]))

    def get_nearby_slice(self, span: Sequence[float]) -> slice:
        """Return a range that has every window that overlaps `span`."""
        starts = self.windows[:, 0]
        first = bisect_left(starts, span[0] - self._max_length_seconds - TOLERANCE_SECONDS)
        return slice(first, bisect_left(starts, span[1]))

    def select_positives(
        self, span: Sequence[float], min_iou: float, max_outside: float = 1
    ) -> Float64Array:
        """Equivalent to `select_positive_windows` on all windows."""
        nearby = self.windows[self.get_nearby_slice(span)]
        if not compute_iou(nearby, span).any():
            return self.windows[:1]
        return select_positive_windows(nearby, span, min_iou, max_outside)


def select_positive_windows(
    windows: Float64Array, span: Sequence[float], min_iou: float, max_outside: float = 1
) -> Float64Array:
    """Return the windows within `min_iou` and `max_outside`, or else the one with the best IoU."""
    ious = compute_iou(windows, span)
    outside = 1 - compute_iou(windows, np.clip(span, windows[:, :1], windows[:, 1:]))
    positive_mask = (ious > min_iou) & (outside < max_outside)
    return windows[positive_mask] if positive_mask.any() else windows[ious.argmax(), None]


def pool_with_context(rows: Rows, windows: Float64Array, context_seconds: float) -> Tensor:
    """Pool left, center and right, (W, 3, D). Out-of-bounds context is replaced by the window."""
    starts, ends = windows[:, :1], windows[:, 1:]
    context_starts, context_ends = starts - context_seconds, ends + context_seconds
    duration_seconds = rows.spans_seconds[-1, 1]
    left = np.where(
        context_starts >= -TOLERANCE_SECONDS, np.hstack([context_starts, starts]), windows
    )
    right = np.where(
        context_ends <= duration_seconds + TOLERANCE_SECONDS,
        np.hstack([ends, context_ends]),
        windows,
    )
    return pool_rows(rows, np.hstack([left, windows, right]).reshape(-1, 2)).unflatten(0, (-1, 3))
