"""Video-centric sampling: a training sample is one crop of a video, with several of its queries."""

import math
import zlib
from typing import NamedTuple

import numpy as np

from vidground.grounding.evaluation.metrics import Float64Array
from vidground.grounding.models.base import LabeledVideo
from vidground.grounding.models.snag.settings import SnagSettings
from vidground.pipeline.annotations import Query


class Sample(NamedTuple):
    """Spans that fit in one crop, each with its query."""

    video_id: str
    queries: list[Query]
    spans_seconds: Float64Array  # (len(queries), 2)


def get_crop_length_range(row_count: int, settings: SnagSettings) -> tuple[int, int]:
    """The inclusive bounds of a crop's row count."""
    max_rows = settings.length * settings.embedding_stride
    if settings.resize or row_count > max_rows:
        return max_rows, max_rows
    return math.ceil(settings.min_crop_fraction * row_count), row_count


def group_spans(video: LabeledVideo, window_seconds: float, settings: SnagSettings) -> list[Sample]:
    """Put each span in one sample, whose spans all lie within `window_seconds`."""
    queries = [query for query in video.queries for _ in query.spans_seconds]
    spans = np.array([span for query in video.queries for span in query.spans_seconds])
    if not settings.group_queries:
        return [Sample(video.video_id, queries, spans)]
    rng = np.random.default_rng([settings.seed, zlib.crc32(video.video_id.encode())])
    remaining, samples = np.argsort(spans[:, 0], kind="stable"), []
    while len(remaining):
        is_inside = spans[remaining, 1] <= spans[remaining[0], 0] + window_seconds
        group = rng.permutation(remaining[is_inside]) if is_inside[0] else remaining[:1]
        group = group[: settings.queries_per_sample]
        samples.append(Sample(video.video_id, [queries[index] for index in group], spans[group]))
        remaining = remaining[~np.isin(remaining, group)]
    return samples


def sample_crop(
    row_count: int, midpoints: Float64Array, settings: SnagSettings, rng: np.random.Generator
) -> slice:
    """A random crop that contains `midpoints`, in rows, and so over half of each of their spans.

    If they are too far apart for one crop, it contains the first.
    """
    length = int(rng.integers(*get_crop_length_range(row_count, settings), endpoint=True))
    if np.ptp(midpoints) >= length - 1:
        midpoints = midpoints[:1]
    bounds = math.floor(midpoints.max()) + 1 - length, math.ceil(midpoints.min()) - 1
    first, last = np.sort(np.clip(bounds, 0, row_count - length))
    start = int(rng.integers(first, last, endpoint=True))
    return slice(start, start + length)
