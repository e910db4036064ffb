"""The percentile bootstrap over videos, whose queries are not independent samples."""

from collections.abc import Sequence

import numpy as np

from vidground.grounding.evaluation.metrics import Float64Array

CONFIDENCE_PERCENT = 95
_MAX_WEIGHT_COUNT = 1 << 21  # resamples * videos in memory at once


def resample_means(
    values: Float64Array, video_ids: Sequence[str], resample_count: int
) -> Float64Array:
    """Return (resample_count, ...): the mean of `values` (Q, ...) over each resample's queries.

    A resample draws as many videos as there are, with replacement. The draws depend only on the
    set of `video_ids` (Q,), so they are repeatable, and paired across the columns of `values`.
    """
    _, video_indices, query_counts = np.unique(video_ids, return_inverse=True, return_counts=True)
    video_count = len(query_counts)
    columns = values.reshape(len(values), -1).T
    sums = np.transpose([np.bincount(video_indices, column) for column in columns])  # (V, C)
    rng, batch_size = np.random.default_rng(0), max(1, _MAX_WEIGHT_COUNT // video_count)
    means = [np.empty((0, len(columns)))]
    for start in range(0, resample_count, batch_size):
        draws = rng.integers(
            video_count, size=(min(batch_size, resample_count - start), video_count)
        )
        weights = np.array([np.bincount(row, minlength=video_count) for row in draws], np.float64)
        means.append(weights @ sums / (weights @ query_counts)[:, None])
    return np.concatenate(means).reshape(resample_count, *values.shape[1:])


def compute_interval(samples: Float64Array) -> tuple[float, float] | None:
    """Return the central CONFIDENCE_PERCENT of `samples`, or None if there are none."""
    if not len(samples):
        return None
    tail_percent = (100 - CONFIDENCE_PERCENT) / 2
    low, high = np.percentile(samples, [tail_percent, 100 - tail_percent]).tolist()
    return low, high
