"""Compares video files with a store: by digest, and by the revision that decoded each entry."""

import dataclasses
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from vidground.pipeline.decoding.probe import DECODING_REVISION
from vidground.pipeline.decoding.worker.client import DecoderProcess
from vidground.pipeline.errors import VideoError
from vidground.pipeline.extraction import commits
from vidground.pipeline.extraction.commits import StoredVideo, VideoIdCollisionError
from vidground.pipeline.videos.discovery import VideoFile
from vidground.pipeline.videos.durations import map_with_decoders
from vidground.pipeline.videos.ids import format_ids
from vidground.pipeline.videos.sidecars import has_changed_sidecar
from vidground.storage.errors import StoreError
from vidground.storage.records import Entry, FeatureSet, VideoRecord
from vidground.storage.store import Store

log = logging.getLogger("vidground.planning")

PROBES_PER_PROCESS = 8  # a probe reads the whole file


@dataclass
class VideoComparison:
    """`record` is None if the file is unreadable, or has not been hashed since its id is new.

    `entries` are those of `feature_sets` that have the file's digest, except those whose subtitle
    file has changed. `stored` is None if the stored record alone shows that the file is unchanged
    and its revisions have been checked.
    """

    video: VideoFile
    feature_sets: tuple[FeatureSet, ...]
    record: VideoRecord | None = None
    stored_record: VideoRecord | None = None
    stored: StoredVideo | None = None
    entries: dict[FeatureSet, Entry] = field(default_factory=dict)
    collision: str | None = None
    has_new_subtitles: bool = False

    @property
    def missing_sets(self) -> tuple[FeatureSet, ...]:
        return tuple(
            s for s in self.feature_sets if not is_up_to_date(self.entries.get(s), self.record)
        )

    def get_changed_record(self) -> VideoRecord | None:
        """Return the record to write now. That of new content is written once it is decoded."""
        stored_record = self.stored_record
        if not (self.record and stored_record and stored_record.digest == self.record.digest):
            return None if self.missing_sets else self.record
        # A failure of sets that are complete, as after a subtitle file is restored, is cleared.
        complete_ids = {s.id for s in self.feature_sets if s not in self.missing_sets}
        is_resolved = (
            stored_record.failed_sets
            and not stored_record.failed_path
            and complete_ids.issuperset(stored_record.failed_sets)
        )
        if stored_record.failed_path != self.record.path and not is_resolved:
            stored_record = dataclasses.replace(
                stored_record, failure=None, failed_sets=[], failed_path=None
            )
        return None if self.record == stored_record else self.record

    def list_unverified_sets(self) -> list[str]:
        """Return the ids of all sets whose entry for this content may have been misread."""
        return [
            set_id
            for set_id, entry in (self.stored.entries.items() if self.stored else [])
            if self.record
            and entry.source_digest == self.record.digest
            and not is_up_to_date(entry, self.record)
        ]


def is_up_to_date(entry: Entry | None, record: VideoRecord | None) -> bool:
    """Whether `entry`, which has the digest of `record`, is known to be decoded correctly."""
    if entry is None or record is None:
        return False
    is_verified = max(entry.decoding_revision, record.probe_revision) >= DECODING_REVISION
    return is_verified and not entry.is_outdated(record)


def compare_videos(
    videos: Sequence[VideoFile],
    feature_sets: tuple[FeatureSet, ...],
    store: Store,
    replace: bool,
    decoder_timeout: float,
    read_only: bool,
) -> list[VideoComparison]:
    set_ids = store.list_set_ids()

    def compare_video(video: VideoFile) -> VideoComparison:
        return _compare_video(video, feature_sets, store, set_ids, replace)

    def probe_video(decoder: DecoderProcess, comparison: VideoComparison) -> None:
        assert comparison.record
        with suppress(VideoError):  # the entries stay unverified, so the engine reports the error
            probe = decoder.probe_video(comparison.video.path, comparison.video.frame_rate)
            record = commits.add_probe_result(comparison.record, probe.min_decoding_revision)
            comparison.record = record
            if not read_only:  # for each file, so that an interrupted run does not probe it again
                with suppress(StoreError):  # the store may be read-only
                    commits.commit_revisions(store, record)
                    if stored_record := comparison.stored_record:
                        comparison.stored_record = commits.inherit_revisions(stored_record, record)

    with ThreadPoolExecutor(8) as pool:  # overlaps hashing and network file system or S3 latency
        comparisons = list(pool.map(compare_video, videos))
    if unprobed := [
        c
        for c in comparisons
        if c.record and c.record.probe_revision < DECODING_REVISION and c.list_unverified_sets()
    ]:
        log.info("Checking the videos that an earlier vidground extracted (%d).", len(unprobed))
        map_with_decoders(probe_video, unprobed, decoder_timeout, PROBES_PER_PROCESS)
    for comparison in comparisons:
        if comparison.stored and comparison.record:
            comparison.record = comparison.stored.update_served_revision(comparison.record)
    _log_superseded_videos(comparisons)
    return comparisons


def _compare_video(
    video: VideoFile,
    feature_sets: tuple[FeatureSet, ...],
    store: Store,
    set_ids: list[str],
    replace: bool,
) -> VideoComparison:
    stored_record, stored = store.get_video_record(video.id), None
    if stored_record is None:
        stored = StoredVideo(None, store.list_extracted_entries(video.id, set_ids))
        if not stored.entries:
            return VideoComparison(video, feature_sets)
    try:
        record = commits.inherit_revisions(video.create_record(stored_record), stored_record)
    except VideoError:  # the engine gets the same error, and records it
        return VideoComparison(video, feature_sets)
    # A record that inherited a probe's result has the stored digest.
    if (
        record.probe_revision < DECODING_REVISION
        or record.min_served_revision < record.min_decoding_revision
    ):
        stored = stored or StoredVideo.read(store, video.id, set_ids)
    video = dataclasses.replace(video, cached_record=record)
    comparison = VideoComparison(video, feature_sets, record, stored_record, stored)
    try:
        if stored:
            stored.validate_replacement(record, replace)
    except VideoIdCollisionError as error:
        return VideoComparison(video, feature_sets, collision=str(error))
    for feature_set in feature_sets:
        entry = store.find_entry(feature_set, video.id, record.digest)
        if entry and has_changed_sidecar(entry, video.path, feature_set):
            comparison.has_new_subtitles = True
        elif entry:
            comparison.entries[feature_set] = entry
    return comparison


def _log_superseded_videos(comparisons: Sequence[VideoComparison]) -> None:
    modified_ids, misread_ids, other_set_ids = [], [], set()
    for comparison in comparisons:
        if not (comparison.stored and (record := comparison.record)):
            continue
        if comparison.missing_sets and comparison.stored.has_other_content(record.digest):
            modified_ids.append(record.video_id)
        if record.min_decoding_revision > 1 and (set_ids := comparison.list_unverified_sets()):
            misread_ids.append(record.video_id)
            other_set_ids |= set(set_ids) - {s.id for s in comparison.feature_sets}
    if modified_ids:
        log.warning(
            "Modified since extraction; their rows are replaced if they decode: %s",
            format_ids(modified_ids),
        )
    if subtitled_ids := [c.video.id for c in comparisons if c.has_new_subtitles]:
        log.warning(
            "New or modified subtitle files replace the transcripts of: %s",
            format_ids(subtitled_ids),
        )
    if misread_ids:
        log.warning(
            "An earlier vidground misread the times, stream, crop or brightness of these videos, "
            "so they are extracted again: %s",
            format_ids(misread_ids),
        )
    if other_set_ids:
        log.warning(
            "These sets are not in this run, and will lack those videos until they are extracted "
            "again too: %s",
            format_ids(sorted(other_set_ids)),
        )
