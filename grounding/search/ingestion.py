"""On-demand feature extraction for a video file that is searched."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from vidground.pipeline.decoding.worker.client import DecoderProcess
from vidground.pipeline.errors import InputError, VideoError
from vidground.pipeline.extraction.planning import VideoPlan
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.extraction.runner import run_plan
from vidground.pipeline.features.feature_sets import create_encoder_for_set
from vidground.pipeline.videos.discovery import VideoFile, find_videos
from vidground.storage.errors import StoreError
from vidground.storage.records import FeatureSet, VideoRecord
from vidground.storage.store import Store

log = logging.getLogger("vidground.search")

PROBE_TIMEOUT_SECONDS = 60


def find_single_video(path: Path, frame_rate: float | None) -> VideoFile:
    request = ExtractionRequest.parse(store="unused", frame_rate=frame_rate)
    videos = find_videos([path], request.frame_rate)
    if len(videos) != 1:
        raise InputError(
            f"{path} holds {len(videos)} videos, and search takes one. Run `vidground extract` on "
            "a directory first; a directory of images needs --frame-rate."
        )
    return videos[0]


def identify_video(video: VideoFile, store: Store | None) -> VideoFile:
    """Return `video` with its `cached_record`, and its stored id if that includes directories."""
    stored_record = _find_stored_record(video, store) if store else None
    video = replace(video, id=stored_record.video_id) if stored_record else video
    try:
        return replace(video, cached_record=video.create_record(stored_record))
    except VideoError as error:
        raise VideoError(f"Cannot read {video.path}: {error}.") from error


def _find_stored_record(video: VideoFile, store: Store) -> VideoRecord | None:
    for directory in video.path.parents:
        video_id = (video.path.parent.relative_to(directory) / video.id).as_posix()
        if (record := store.get_video_record(video_id)) and record.path == str(video.path):
            return record
    return store.get_video_record(video.id)


def is_served(store: Store, video: VideoFile, plan: VideoPlan) -> bool:
    """Whether `store` serves all planned sets for the content of `video` as it is."""
    stored_record = store.get_video_record(video.id)
    return bool(plan.completed_videos) and all(
        stored_record is None or stored_record.digest in (None, record.digest)
        for record in plan.changed_records
    )


def validate_extractable(video: VideoFile, sets: Sequence[FeatureSet]) -> None:
    """Raise before any store is written if `video` is unreadable or a set has no encoder."""
    try:
        with closing(DecoderProcess(PROBE_TIMEOUT_SECONDS)) as decoder:
            decoder.probe_video(video.path, video.frame_rate)
    except VideoError as error:
        raise VideoError(f"Cannot read {video.path}: {error}.") from error
    for feature_set in sets:
        create_encoder_for_set(feature_set)


def can_add_video(store: Store, video: VideoFile, plan: VideoPlan) -> bool:
    """Return False if `store` is read-only, or has another or an imported video with this id."""
    is_imported = store.get_video_record(video.id) is None and any(
        store.has_entry(feature_set, video.id, None) for feature_set in store.feature_sets()
    )
    if plan.collisions or is_imported:
        log.info("The store has another video %r, so this one is not added.", video.id)
        return False
    try:
        with store.claim_video(video.id, video.create_record(None).digest):
            return True
    except StoreError as error:
        log.info("%s So the features of %r are not stored.", error, video.id)
        return False


def run_video_plan(store: Store, video: VideoFile, plan: VideoPlan, device: str) -> None:
    sets = [feature_set for job in plan.jobs for feature_set in job.feature_sets]
    if sets:
        log.info("Extracting %s from %s", ", ".join(map(str, sets)), video.path)
    request = ExtractionRequest.parse(
        store=store.location, device=device, frame_rate=video.frame_rate
    )
    report = run_plan(request, plan.with_encoders({s: create_encoder_for_set(s) for s in sets}))
    if report.stopped:
        raise StoreError(report.stopped)
    if report.failed:
        raise VideoError(f"Cannot read {video.path}: {report.failed[video.id]}.")
