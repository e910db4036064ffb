"""Selects the videos of a request: those under its paths that its annotations name."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from vidground.pipeline.annotations import Annotations
from vidground.pipeline.errors import InputError
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.videos.discovery import VideoFile, find_videos, validate_unique_ids
from vidground.pipeline.videos.durations import find_audio_only
from vidground.pipeline.videos.ids import format_ids, match_ids

log = logging.getLogger("vidground.planning")

_FORMAT_SUFFIX = re.compile(r"\.f\d[\w-]*$")  # of a stream that yt-dlp left unmerged


@dataclass(frozen=True)
class VideoSelection:
    videos: list[VideoFile] = field(default_factory=list)
    missing_ids: list[str] = field(default_factory=list)  # annotated ids that match no file
    annotated_seconds: dict[str, float] = field(default_factory=dict)  # by video id


def select_videos(request: ExtractionRequest, annotations: Annotations | None) -> VideoSelection:
    if not request.videos:
        raise InputError("Name the videos to read: files, or directories to search.")
    input_paths = ", ".join(map(str, request.videos[:3]))
    videos = find_videos(request.videos, request.frame_rate, request.ids == "relative-path")
    if not (videos := _exclude_audio_only(videos, _find_competing_files(videos))):
        raise InputError(f"No videos were found in {input_paths}.")
    if annotations is None:
        validate_unique_ids(videos)
        return VideoSelection(videos)
    annotated_ids = list(annotations.video_ids)
    try:
        matches = _match_videos(annotated_ids, videos)
    except InputError:  # an id matches several files, of which some may have no video
        matches = _match_videos(annotated_ids, videos := _exclude_audio_only(videos, videos))
    if not matches:
        example = (
            f", and the files have ids such as {videos[0].id!r} ({videos[0].path})"
            if videos
            else ""
        )
        raise InputError(
            f"No video in {input_paths} is annotated: the annotations name ids such as "
            f"{annotated_ids[0]!r}{example}."
        )
    matched_ids = set(matches.values())
    videos = [video for video in videos if video.id in matched_ids]
    if missing_ids := [video_id for video_id in annotated_ids if video_id not in matches]:
        log.warning("Annotated videos without a file: %s", format_ids(missing_ids))
    validate_unique_ids(videos)
    annotated_seconds = {
        matches[query.video_id]: query.duration_seconds
        for query in annotations.queries
        if query.duration_seconds and query.video_id in matches
    }
    return VideoSelection(videos, missing_ids, annotated_seconds)


def _match_videos(annotated_ids: list[str], videos: list[VideoFile]) -> dict[str, str]:
    id_counts = Counter(video.id for video in videos)
    paths = {video.id: video.path for video in videos if id_counts[video.id] == 1}
    try:
        return match_ids(annotated_ids, id_counts, paths=paths)
    except InputError:
        validate_unique_ids(videos)  # its error names the files and `--ids`
        raise


def _find_competing_files(videos: Iterable[VideoFile]) -> list[VideoFile]:
    """Return the files that share an id or a download. Opening all files would slow a rerun."""
    videos_by_name = defaultdict(list)
    for video in videos:
        videos_by_name[_FORMAT_SUFFIX.sub("", video.id)].append(video)
    return [video for group in videos_by_name.values() if len(group) > 1 for video in group]


def _exclude_audio_only(videos: list[VideoFile], candidates: list[VideoFile]) -> list[VideoFile]:
    if audio_files := find_audio_only(candidates):
        log.info(
            "Skipping files without video (%d), such as %s.", len(audio_files), audio_files[0].path
        )
    excluded = set(audio_files)
    return [video for video in videos if video not in excluded]
