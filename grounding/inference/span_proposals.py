"""Span proposals from per-row cosine similarities, without a prior on span length.

A local maximum of the cosines locates a moment. Its extent comes mostly from row-to-row similarity,
since two frames of one moment are much more similar to each other than to the sentence.
"""

import numpy as np
from numpy.typing import NDArray

from vidground.grounding.evaluation.metrics import Float64Array, Ranking

Float32Array = NDArray[np.float32]

BACKGROUND_QUANTILE = 0.2  # below the median, since a moment may fill most of its video
MIN_SIMILARITY_DROP = (
    0.002  # smaller drops are rounding or codec noise, so a static video is one span
)


def normalize_vectors(vectors: Float32Array) -> Float32Array:
    norms = np.sqrt(np.einsum("...d,...d->...", vectors, vectors))
    return vectors / np.maximum(norms, 1e-12)[..., None]


def smooth_features(features: Float32Array) -> Float32Array:
    """L2-normalize (T, D) and smooth it with a [1, 2, 1] kernel, to suppress outlier frames."""
    rows = normalize_vectors(features)
    smoothed = 2 * rows
    smoothed[1:] += rows[:-1]
    smoothed[:-1] += rows[1:]
    smoothed[0] += rows[0]
    smoothed[-1] += rows[-1]
    return normalize_vectors(smoothed)


def rank_spans(
    rows: Float32Array, cosines: Float32Array, spans_seconds: Float64Array, count: int
) -> Ranking:
    """Return up to `count` disjoint spans, from smoothed rows (T, D) and their cosines (T,).

    A span's score is the cosine at its peak, which is comparable across videos.
    """
    padded = np.pad(cosines, 1, constant_values=-np.inf)
    peaks = np.flatnonzero((cosines >= padded[:-2]) & (cosines >= padded[2:]))
    used_mask = np.zeros(len(rows), dtype=bool)
    row_seconds = spans_seconds[:, 1] - spans_seconds[:, 0]
    spans, scores = [], []
    for peak in peaks[np.argsort(-cosines[peaks], kind="stable")]:
        if used_mask[peak]:
            continue
        similarity = rows @ rows[peak] + cosines
        # A row's gain is positive if its similarity is closer to the peak's than the background's.
        drop = (similarity[peak] - np.quantile(similarity, BACKGROUND_QUANTILE)) / 2
        gains = np.where(
            used_mask, -np.inf, similarity - similarity[peak] + max(drop, MIN_SIMILARITY_DROP)
        )
        first_row = peak - gains[peak::-1].cumsum().argmax()
        last_row = peak + gains[peak:].cumsum().argmax()
        if first_row > 0 and row_seconds[first_row] < row_seconds[0] / 2:
            first_row -= 1  # a video's last row may be too short to be a moment
            if used_mask[first_row]:
                continue
        used_mask[first_row : last_row + 1] = True
        spans.append((spans_seconds[first_row, 0], spans_seconds[last_row, 1]))
        scores.append(cosines[peak])
        if len(spans) == count:
            break
    return Ranking(np.array(spans), np.array(scores, dtype=np.float64))
