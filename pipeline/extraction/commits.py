"""The rules for changing a stored video. Extraction writes records and entries only through here.

Served rows are superseded only by a decoded video at the same path, or with `replace`. Each write
checks this again while it holds the video's claim, so the rule also holds between concurrent runs.
"""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from vidground.pipeline.decoding.probe import DECODING_REVISION
from vidground.pipeline.errors import VideoError
from vidground.storage.records import DECODING_REVISION_KEY, Entry, FeatureSet, VideoRecord
from vidground.storage.store import Store
from vidground.storage.transcripts import Transcript


class VideoIdCollisionError(VideoError):
    """The store has a different video with the same id."""


@dataclass(frozen=True)
class StoredVideo:
    """A video id's record and its extracted entries by set id, including stale ones."""

    record: VideoRecord | None
    entries: dict[str, Entry]

    @classmethod
    def read(
        cls, store: Store, video_id: str, set_ids: Iterable[str] | None = None
    ) -> "StoredVideo":
        return cls(
            store.get_video_record(video_id), store.list_extracted_entries(video_id, set_ids)
        )

    def has_other_content(self, digest: str | None) -> bool:
        """Whether recording `digest` would supersede rows that are served."""
        return any(
            entry.is_current(self.record) and entry.source_digest != digest
            for entry in self.entries.values()
        )

    def validate_replacement(self, record: VideoRecord, replace: bool) -> None:
        """Raise VideoIdCollisionError if both the path and the digest of `record` differ."""
        if replace or not self.has_other_content(record.digest):
            return
        # `verify --repair` deletes a damaged record, and with it the path.
        stored_path = self.record.path if self.record and self.record.digest else None
        if stored_path and os.path.realpath(stored_path) == os.path.realpath(record.path):
            return
        raise VideoIdCollisionError(
            f"the store has another video with the id {record.video_id!r}, from "
            f"{stored_path or 'an unknown path'}. To keep both, rename this file, or pass "
            "--ids relative-path with a directory that contains both. To replace the stored "
            "video, pass --replace"
        )

    def update_served_revision(self, record: VideoRecord) -> VideoRecord:
        """Supersede the outdated entries if any other entry was decoded correctly."""
        if any(
            entry.source_digest == record.digest and not entry.is_outdated(record)
            for entry in self.entries.values()
        ):
            return dataclasses.replace(record, min_served_revision=record.min_decoding_revision)
        return record


def add_probe_result(record: VideoRecord, min_decoding_revision: int) -> VideoRecord:
    return dataclasses.replace(
        record, probe_revision=DECODING_REVISION, min_decoding_revision=min_decoding_revision
    )


def inherit_revisions(record: VideoRecord, stored_record: VideoRecord | None) -> VideoRecord:
    """Return `record` with the revisions that `stored_record` knows for the same content."""
    if stored_record is None or stored_record.digest != record.digest:
        return record
    return dataclasses.replace(
        record,
        probe_revision=max(record.probe_revision, stored_record.probe_revision),
        min_decoding_revision=max(
            record.min_decoding_revision, stored_record.min_decoding_revision
        ),
        min_served_revision=max(record.min_served_revision, stored_record.min_served_revision),
    )


def commit_revisions(store: Store, record: VideoRecord) -> None:
    """Store only the revisions of `record`, and only if the store has its content."""
    with store.claim_video(record.video_id, record.digest):
        stored_record = store.get_video_record(record.video_id)
        if stored_record and (updated := inherit_revisions(stored_record, record)) != stored_record:
            store.write_video_record(updated)


def commit_record(store: Store, record: VideoRecord, replace: bool) -> None:
    """Record the path and signature of a file whose content has been extracted before."""
    with store.claim_video(record.video_id, record.digest):
        stored_record = store.get_video_record(record.video_id)
        if stored_record is None or stored_record.digest != record.digest:
            StoredVideo.read(store, record.video_id).validate_replacement(record, replace)
        store.write_video_record(inherit_revisions(record, stored_record))


def commit_rows(
    store: Store,
    record: VideoRecord,
    rows_by_set: Mapping[FeatureSet, NDArray[Any]],
    provenance_by_set: Mapping[FeatureSet, Mapping[str, Any]],
    duration_seconds: float,
    replace: bool,
    transcripts: Mapping[FeatureSet, Transcript | None] | None = None,
) -> None:
    """Commit a decoded video. `record` must include its probe's result."""
    with store.claim_video(record.video_id, record.digest):
        stored = StoredVideo.read(store, record.video_id)
        stored.validate_replacement(record, replace)
        if (record := inherit_revisions(record, stored.record)) != stored.record:
            store.write_video_record(record)
        for feature_set, rows in rows_by_set.items():
            store.write(
                feature_set,
                record.video_id,
                rows,
                duration_seconds=duration_seconds,
                source_digest=record.digest,
                provenance={
                    **provenance_by_set[feature_set],
                    DECODING_REVISION_KEY: DECODING_REVISION,
                },
                min_decoding_revision=record.min_decoding_revision,
                transcript=(transcripts or {}).get(feature_set),
            )
        # Last, so that a reader gets the old rows of `rows_by_set` until it gets the new ones.
        if record.min_served_revision < record.min_decoding_revision:
            store.write_video_record(
                dataclasses.replace(record, min_served_revision=record.min_decoding_revision)
            )


def commit_failure(
    store: Store, record: VideoRecord, reason: str, feature_sets: Sequence[FeatureSet]
) -> None:
    """Record why the file of `record` failed, without superseding any rows."""
    with store.claim_video(record.video_id, record.digest):
        stored = StoredVideo.read(store, record.video_id)
        if stored.has_other_content(record.digest):
            kept_record = stored.record or VideoRecord(record.video_id, record.path, None, None)
            record = dataclasses.replace(kept_record, failed_path=record.path)
        elif record.digest is None and stored.record:  # stale entries must stay stale
            record = stored.record
        store.write_video_record(
            dataclasses.replace(
                inherit_revisions(record, stored.record),
                failure=reason,
                failed_sets=[feature_set.id for feature_set in feature_sets],
            )
        )
