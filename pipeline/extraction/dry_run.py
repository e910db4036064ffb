"""Estimates the work and disk usage of a run, without downloading, decoding or writing."""

import math
from dataclasses import dataclass

from vidground.pipeline.annotations import Annotations
from vidground.pipeline.extraction.planning import plan_extraction
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.videos.durations import read_durations
from vidground.storage.layout.text_packs import MAX_SENTENCES_PER_PACK
from vidground.storage.records import get_row_count

# Files and directories both count toward inode quotas.
INODES_PER_ENTRY, INODES_PER_VIDEO, INODES_PER_PACK = 5, 2, 8
BLOCK_BYTES = 4096
CHARACTERS_PER_TOKEN = 4.5


@dataclass(frozen=True)
class ExtractionEstimate:
    videos: int
    hours: float
    videos_done: int
    videos_left: int
    hours_left: float
    sentences_left: int
    disk_bytes: int
    files: int
    missing: list[str]
    unreadable: dict[str, str]
    weights_to_download: list[str]
    collisions: dict[str, str]  # the reason by id, for files whose id is that of another video
    skipped_sets: dict[str, str]  # why a stored set would not be updated, by id
    warnings: list[str]


def estimate_extraction(
    request: ExtractionRequest, annotations: Annotations | None = None
) -> ExtractionEstimate:
    plan = plan_extraction(request, download=False, annotations=annotations)
    videos = [*plan.completed_videos, *(job.video for job in plan.jobs)]
    seconds_by_id, unreadable = read_durations(videos)
    row_bytes = {
        feature_set: encoder.get_feature_width() * (2 if encoder.dtype == "float16" else 4)
        for feature_set, encoder in plan.required_encoders.items()
    }
    data_bytes, inode_count = 0.0, 0
    for job in plan.jobs:
        inode_count += INODES_PER_VIDEO + INODES_PER_ENTRY * len(job.feature_sets)
        for feature_set in job.feature_sets:
            expected_rows = get_row_count(
                seconds_by_id.get(job.video.id, 0), feature_set.stride_seconds or 1
            )
            data_bytes += expected_rows * row_bytes[feature_set]
    for feature_set, sentences in plan.sentences.items():
        inode_count += INODES_PER_PACK * math.ceil(len(sentences) / MAX_SENTENCES_PER_PACK)
        expected_rows = sum(math.ceil(len(s) / CHARACTERS_PER_TOKEN) + 3 for s in sentences)
        data_bytes += expected_rows * row_bytes[feature_set]
    return ExtractionEstimate(
        videos=len(videos) + len(plan.collisions),
        hours=sum(seconds_by_id.values()) / 3600,
        videos_done=len(plan.completed_videos),
        videos_left=len(plan.jobs),
        hours_left=sum(seconds_by_id.get(job.video.id, 0) for job in plan.jobs) / 3600,
        sentences_left=len({s for sentences in plan.sentences.values() for s in sentences}),
        disk_bytes=round(data_bytes) + inode_count * BLOCK_BYTES,
        files=inode_count,
        missing=plan.missing_ids,
        unreadable=unreadable,
        weights_to_download=[e.name for e in plan.encoders.values() if not e.has_local_weights()],
        collisions={job.video.id: reason for job, reason in plan.collisions.items()},
        skipped_sets=plan.skipped_sets,
        warnings=plan.warnings,
    )
