"""The training and validation splits of a run."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vidground.grounding.data.feature_cache import VideoIndex
from vidground.grounding.models.base import LabeledVideo
from vidground.pipeline.annotations import Query
from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.ids import format_ids
from vidground.storage.records import FeatureSet

log = logging.getLogger("vidground.training")

HELD_OUT_FRACTION = 0.1


@dataclass(frozen=True)
class Splits:
    training: list[LabeledVideo]
    validation: list[Query]  # includes queries whose video has no features
    durations_seconds: dict[str, float]  # of the videos that have features
    missing_videos: list[str]

    @property
    def training_queries(self) -> list[Query]:
        return [query for video in self.training for query in video.queries]

    def compute_digest(self) -> str:
        rows = [
            [
                (query.video_id, query.sentence, query.spans_seconds, query.duration_seconds)
                for query in queries
            ]
            for queries in (self.training_queries, self.validation)
        ]
        return hashlib.sha256(json.dumps([rows, self.missing_videos]).encode()).hexdigest()


def group_by_video(queries: Sequence[Query]) -> dict[str, list[Query]]:
    groups: dict[str, list[Query]] = {}
    for query in queries:
        groups.setdefault(query.video_id, []).append(query)
    return groups


def make_splits(
    index: VideoIndex,
    train: Sequence[Query],
    val: Sequence[Query],
    seed: int,
    validate: bool = True,
) -> Splits:
    """To `validate` without `val`, a seeded HELD_OUT_FRACTION of the videos is held out."""
    durations = index.resolve_videos(query.video_id for query in [*train, *val])
    missing_ids = sorted({query.video_id for query in [*train, *val]} - durations.keys())
    for split_name, queries in (("training", train), ("validation", val)):
        if queries and not any(query.video_id in durations for query in queries):
            raise InputError(
                f"None of the {split_name} videos, such as {queries[0].video_id!r}, has the "
                f"features of {' and '.join(map(str, index.entries))}. "
                "Extract them, or check --store and the annotated ids."
            )
    if missing_ids:
        log.warning(
            "Annotated videos without features (%d) are excluded from training, and count as "
            "misses in validation: %s",
            *(len(missing_ids), format_ids(missing_ids)),
        )
    warn_on_duration_mismatch([*train, *val], index.get_durations_by_set(durations))
    if validate and not val:
        train, val = hold_out_videos(index, train, seed)
    videos = _build_labeled_videos(train, durations)
    if not videos or (validate and not val):
        raise InputError(
            f"Too few training videos ({len(videos)}) have features and a span within them. "
            "Training needs one, and another to validate on unless --val or --no-validation is "
            "given."
        )
    for split_name, queries, consequence in (
        ("Training", train, "are excluded"),
        ("Validation", val, "count as misses"),
    ):
        if out_of_range_count := sum(
            min(query.spans_seconds)[0] >= durations.get(query.video_id, np.inf)
            for query in queries
            if query.spans_seconds
        ):
            log.warning(
                "%s queries that start after their video ends %s: %d",
                split_name,
                consequence,
                out_of_range_count,
            )
    if overlapping_ids := sorted(
        {index.get_stored_id(video.video_id) for video in videos}
        & {index.get_stored_id(query.video_id) for query in val}
    ):
        log.warning(
            "Videos in both training and validation (%d) inflate the scores: %s",
            *(len(overlapping_ids), format_ids(overlapping_ids)),
        )
    val = [
        replace(query, duration_seconds=query.duration_seconds or durations.get(query.video_id))
        for query in val
    ]
    return Splits(videos, val, durations, missing_ids)


def hold_out_videos(
    index: VideoIndex, queries: Sequence[Query], seed: int
) -> tuple[list[Query], list[Query]]:
    """Split `queries` by stored video, so that `a` and `a.mp4` are on one side.

    Validation is empty if fewer than two videos are usable. Spans are not clipped, so that scores
    equal those of an explicit `val`.
    """
    videos = _build_labeled_videos(queries, index.resolve_videos(q.video_id for q in queries))
    stored_ids = list(dict.fromkeys(index.get_stored_id(video.video_id) for video in videos))
    held_out_count = max(1, round(HELD_OUT_FRACTION * len(stored_ids))) * (len(stored_ids) > 1)
    order = np.random.default_rng(seed).permutation(len(stored_ids))
    held_out_ids = {stored_ids[video_index] for video_index in order[:held_out_count]}
    return (
        [query for query in queries if index.get_stored_id(query.video_id) not in held_out_ids],
        [query for query in queries if index.get_stored_id(query.video_id) in held_out_ids],
    )


def warn_on_duration_mismatch(
    queries: Sequence[Query], seconds_by_set: Mapping[FeatureSet, Mapping[str, float]]
) -> None:
    """Warn of stored durations that indicate a truncated video or an incorrect stride.

    The reference is the annotated duration or, without one, the maximum over the feature sets.
    """
    annotated_seconds = {
        query.video_id: query.duration_seconds for query in queries if query.duration_seconds
    }
    for feature_set, durations in seconds_by_set.items():
        mismatches = []
        for video_id, actual in durations.items():
            longest_set = max(seconds_by_set, key=lambda other: seconds_by_set[other][video_id])
            expected = annotated_seconds.get(video_id, seconds_by_set[longest_set][video_id])
            if abs(actual - expected) > max(3, 0.05 * expected):
                source = "the annotations" if video_id in annotated_seconds else longest_set
                mismatches.append(f"{video_id} ({actual:.0f} s, but {expected:.0f} s in {source})")
        if mismatches:
            log.warning(
                "Videos with an unexpected length in %s (%d): %s. Check the files, or the stride "
                "of imported features.",
                *(feature_set, len(mismatches), format_ids(mismatches)),
            )


def clip_spans(query: Query, duration_seconds: float) -> Query:
    """Clip the spans to `duration_seconds`, and drop those that start after it."""
    spans = tuple(
        (start, min(end, duration_seconds))
        for start, end in query.spans_seconds
        if start < duration_seconds
    )
    return replace(query, spans_seconds=spans, duration_seconds=duration_seconds)


def _build_labeled_videos(
    queries: Sequence[Query], durations: dict[str, float]
) -> list[LabeledVideo]:
    """Return the videos that have features, sorted by id, with spans clipped to `durations`."""
    videos = []
    for video_id, group in sorted(group_by_video(queries).items()):
        if not (duration := durations.get(video_id)):
            continue
        clipped_queries = [clip_spans(query, duration) for query in group]
        if labeled_queries := tuple(query for query in clipped_queries if query.spans_seconds):
            videos.append(LabeledVideo(video_id, duration, labeled_queries))
    return videos
