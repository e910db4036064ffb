"""A store's contents and failures, computed from its metadata alone."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from vidground.storage.errors import DamagedEntryError
from vidground.storage.records import FeatureSet, VideoRecord
from vidground.storage.store import Store, StoreLike, open_store


@dataclass(frozen=True)
class FeatureSetStatus:
    feature_set: FeatureSet
    video_count: int = 0
    row_count: int = 0
    video_seconds: float = 0.0
    sentence_count: int = 0
    missing_video_count: int = 0  # known videos without an up-to-date entry in this set
    decoders: dict[str, int] = field(default_factory=dict)  # video count by decoder
    missing_video_ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StoreStatus:
    feature_sets: list[FeatureSetStatus]
    failures: list[VideoRecord]
    damage_messages: list[str]  # unreadable metadata; `verify_store` also checks the arrays


def get_status(store: StoreLike) -> StoreStatus:
    """Return the size of each feature set, the failed videos and any damaged metadata."""
    damage_messages: list[str] = []
    store = Store(open_store(store).backend, damage_messages)
    videos = store.list_video_records()
    set_statuses, video_ids_by_set = [], {}
    for feature_set in store.feature_sets():
        if feature_set.kind == "text":
            try:
                set_statuses.append(
                    FeatureSetStatus(
                        feature_set, sentence_count=len(store.list_sentences(feature_set))
                    )
                )
            except DamagedEntryError as error:
                damage_messages.append(str(error))
            continue
        entries = store.list_entries(feature_set, videos)
        video_ids_by_set[feature_set.id] = {
            video_id
            for video_id, entry in entries.items()
            if not entry.is_outdated(videos.get(video_id))
        }
        decoders = Counter(entry.provenance.get("decoder") for entry in entries.values())
        set_statuses.append(
            FeatureSetStatus(
                feature_set,
                video_count=len(entries),
                row_count=sum(entry.rows for entry in entries.values()),
                video_seconds=sum(entry.duration_seconds for entry in entries.values()),
                decoders={name: count for name, count in decoders.items() if name},
            )
        )
    set_statuses = [
        _add_missing_videos(status, videos, video_ids_by_set) for status in set_statuses
    ]
    # A failure is resolved once all of its failed sets have the video, from any job.
    failures = [
        record
        for record in videos.values()
        if not record.failed_path
        and any(
            record.video_id not in video_ids_by_set[s]
            for s in record.failed_sets
            if s in video_ids_by_set
        )
    ]
    # A file that did not replace a stored video is resolved once it is removed or has another id.
    ids_by_path = {record.path: record.video_id for record in videos.values()}
    failures += [
        replace(record, path=record.failed_path)
        for record in videos.values()
        if record.failed_path
        and os.path.lexists(record.failed_path)
        and ids_by_path.get(record.failed_path, record.video_id) == record.video_id
    ]
    return StoreStatus(set_statuses, failures, damage_messages)


def _add_missing_videos(
    status: FeatureSetStatus, recorded_ids: Iterable[str], ids_by_set: Mapping[str, set[str]]
) -> FeatureSetStatus:
    if (own_ids := ids_by_set.get(status.feature_set.id)) is None:
        return status
    known_ids = set(recorded_ids)
    if status.feature_set.is_imported:
        # Imports have no records. A set that shares no id has another id format, such as v_ID.
        known_ids.update(*(ids for ids in ids_by_set.values() if not ids.isdisjoint(own_ids)))
    missing_ids = sorted(known_ids - own_ids)
    return replace(status, missing_video_count=len(missing_ids), missing_video_ids=missing_ids)
