"""Copies committed features between stores, under the rules of `commits` for changing a video."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from vidground.pipeline.annotations import AnnotationsLike, read_annotations
from vidground.pipeline.errors import InputError
from vidground.pipeline.extraction.commits import (
    StoredVideo,
    VideoIdCollisionError,
    inherit_revisions,
)
from vidground.pipeline.videos.ids import match_ids
from vidground.storage.backends.base import open_backend
from vidground.storage.errors import DamagedEntryError, StoreError
from vidground.storage.exchange.destination import Destination
from vidground.storage.exchange.importer import ProgressWrapper
from vidground.storage.layout import text_packs
from vidground.storage.records import Entry, FeatureSet, VideoRecord
from vidground.storage.store import Selector, Store, StoreLike, open_store
from vidground.storage.transcripts import Transcript

S3_THREAD_COUNT, LOCAL_THREAD_COUNT = 32, 4  # local threads overlap the waits for `fsync`


@dataclass
class CopyReport:
    """Video ids by result. A video counts as copied if any of its entries was written."""

    store: str
    feature_sets: list[FeatureSet]
    missing: list[str]  # requested ids that none of the source's selected sets has
    damage_messages: list[str]  # the source's unreadable metadata and text packs
    copied: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # collisions and damage, by video id
    sentences: int = 0  # newly stored, summed over the text sets
    colliding_sentences: dict[str, list[str]] = field(default_factory=dict)  # by set id
    stopped: str | None = None  # the error that aborted the copy, such as a full disk

    @property
    def ok(self) -> bool:
        problems = self.failed, self.missing, self.damage_messages, self.colliding_sentences
        return not (any(problems) or self.stopped)


@dataclass(frozen=True)
class _SourceVideo:
    video_id: str
    record: VideoRecord | None
    entries: Mapping[FeatureSet, Entry]


def copy_store(
    source: StoreLike,
    *,
    store: StoreLike,
    features: Selector | Iterable[Selector] = (),
    videos: str | Iterable[str] | None = None,
    annotations: AnnotationsLike | None = None,
    progress: ProgressWrapper = iter,
) -> CopyReport:
    """Copy features from `source` into `store`, which is created or added to.

    `features` selects sets, by default all. `videos` and `annotations` select the videos that
    either names, and `annotations` also the sentences. Each entry is validated and committed
    atomically. A video whose id has other content in `store` is listed in the report's `failed`.
    """
    damage_messages: list[str] = []
    source = Store(open_store(source).backend, damage_messages)
    location = store.location if isinstance(store, Store) else open_backend(store).location
    if Path(location).resolve() == Path(source.location).resolve():
        raise InputError(f"The source and --store are both {location}. Name another destination.")
    if not (feature_sets := source.get_stored_sets(features) or source.feature_sets()):
        raise InputError(f"{source.location} has no feature sets, so there is nothing to copy.")
    requested_ids = None if videos is None else [videos] if isinstance(videos, str) else [*videos]
    sentences = None
    if annotations:
        loaded_annotations = read_annotations(annotations)
        requested_ids = [*(requested_ids or []), *loaded_annotations.video_ids]
        sentences = set(loaded_annotations.sentences)
    source_videos, missing_ids = _select_videos(source, feature_sets, requested_ids)

    destination = Destination(store)
    for feature_set in feature_sets:
        destination.warn_about_second_set(feature_set)
    report = CopyReport(location, feature_sets, missing_ids, damage_messages)
    try:
        _copy_videos(source, destination, source_videos, report, progress)
        for feature_set in feature_sets:
            if feature_set.kind == "text":
                _copy_sentences(source, destination, feature_set, sentences, report)
    except StoreError as error:
        if destination.store is None:  # it could not be created, so nothing has started
            raise
        report.stopped = str(error)
    return report


def _select_videos(
    source: Store, feature_sets: list[FeatureSet], requested_ids: list[str] | None
) -> tuple[list[_SourceVideo], list[str]]:
    """Return the videos to copy, and the requested ids that match none."""
    if not (video_sets := [s for s in feature_sets if s.kind == "video"]):
        return [], []
    records, set_ids = source.list_video_records(), {s.id for s in video_sets}
    entries_by_video: dict[str, dict[FeatureSet, Entry]] = defaultdict(dict)
    matched_ids: set[str] = set()
    for feature_set in video_sets:
        entries = source.list_entries(feature_set, records)
        if requested_ids is not None:  # for each set, since their id formats may differ
            matches = match_ids(requested_ids, entries, paths=source)
            matched_ids.update(matches)
            entries = {video_id: entries[video_id] for video_id in matches.values()}
        for video_id, entry in entries.items():
            entries_by_video[video_id][feature_set] = entry
    if requested_ids is None:  # `status` of a merged store lists the failures of every part
        for video_id, record in records.items():
            if set_ids.intersection(record.failed_sets):
                entries_by_video.setdefault(video_id, {})
    elif not matched_ids:
        raise InputError(
            f"{source.location} has none of the requested videos, {requested_ids[:3]}, in "
            f"{', '.join(sorted(set_ids))}. `vidground status` shows its contents."
        )
    return (
        [_SourceVideo(id_, records.get(id_), entries) for id_, entries in entries_by_video.items()],
        [id_ for id_ in dict.fromkeys(requested_ids or ()) if id_ not in matched_ids],
    )


def _copy_videos(
    source: Store,
    destination: Destination,
    videos: list[_SourceVideo],
    report: CopyReport,
    progress: ProgressWrapper,
) -> None:
    uses_s3 = any(location.startswith("s3://") for location in (source.location, report.store))
    pool = ThreadPoolExecutor(S3_THREAD_COUNT if uses_s3 else LOCAL_THREAD_COUNT)
    try:
        futures = {v.video_id: pool.submit(_copy_video, source, destination, v) for v in videos}
        failure_only_ids = {video.video_id for video in videos if not video.entries}
        for video_id in progress(futures):
            try:
                was_copied = futures[video_id].result()
            except (VideoIdCollisionError, DamagedEntryError) as error:
                report.failed[video_id] = str(error)
            else:
                if video_id not in failure_only_ids:
                    (report.copied if was_copied else report.unchanged).append(video_id)
    finally:
        pool.shutdown(cancel_futures=True)


def _copy_video(source: Store, destination: Destination, video: _SourceVideo) -> bool:
    """Commit the entries that the destination lacks. Return whether there were any."""
    store, record = destination.store, video.record
    pending_sets = _find_pending_sets(store, video) if store else list(video.entries)
    if not pending_sets and (video.entries or (store and store.get_video_record(video.video_id))):
        return False
    objects_by_set = {}
    for feature_set in pending_sets:  # before the claim, which a slow read could outlast
        entry = video.entries[feature_set]
        objects_by_set[feature_set], _ = source.read_entry_objects(feature_set, entry)
        if entry.transcript is not None:
            Transcript.from_attributes(entry.transcript, entry.video_id)  # validates its checksum
    store = destination.open_for_writing(*pending_sets)
    digests = [
        record.digest if record else None,
        *(e.content_digest for e in video.entries.values()),
    ]
    with store.claim_video(video.video_id, next(filter(None, digests), None)):
        pending_sets = [s for s in _find_pending_sets(store, video) if s in objects_by_set]
        stored_record = store.get_video_record(video.video_id)
        if record and (
            stored_record is None
            or (pending_sets and record.digest not in (None, stored_record.digest))
        ):
            store.write_video_record(stored_record := record)
        for feature_set in pending_sets:
            store.commit_entry(feature_set, video.entries[feature_set], objects_by_set[feature_set])
        # Last, so that a reader gets the outdated rows until it gets the new ones.
        if stored_record and (merged := inherit_revisions(stored_record, record)) != stored_record:
            store.write_video_record(merged)
    return bool(pending_sets)


def _find_pending_sets(store: Store, video: _SourceVideo) -> list[FeatureSet]:
    """Return the sets in which `store` lacks the video. Raises if its id has other content."""
    if not video.entries:
        return []
    stored = StoredVideo.read(store, video.video_id)
    record = inherit_revisions(video.record, stored.record) if video.record else None
    record = record if record and record.digest else stored.record  # the one after the copy
    digests = {entry.source_digest for entry in video.entries.values()} - {None}
    record_digest = record.digest if record else None
    if any(
        stored.has_other_content(digest) or record_digest not in (None, digest)
        for digest in digests or filter(None, [record_digest])
    ):
        origin = f", from {stored.record.path}" if stored.record else ""
        raise VideoIdCollisionError(
            f"the destination has another video with this id{origin}. It was kept: to replace "
            "it, run `vidground forget` on it first."
        )
    pending_sets = []
    for feature_set, entry in video.entries.items():
        # Any other entry is stale or lacks its shard, and is replaced as in an extraction.
        served_digests = dict.fromkeys([entry.source_digest, None, record_digest])
        candidates = (store.find_entry(feature_set, video.video_id, d) for d in served_digests)
        existing = next((e for e in candidates if e and e.is_current(stored.record)), None)
        if existing is None or (existing.is_outdated(record) and not entry.is_outdated(record)):
            if not entry.is_current(record):
                raise VideoIdCollisionError(
                    f"an earlier vidground misread the file for {feature_set}, so those rows do "
                    "not match the destination's. Extract it again."
                )
            pending_sets.append(feature_set)
        elif not entry.is_outdated(record) and not existing.has_same_content(entry):
            raise VideoIdCollisionError(
                f"the destination has other features for this id in {feature_set}. They were "
                "kept: to replace them, run `vidground forget` on them first."
            )
    return pending_sets


def _copy_sentences(
    source: Store,
    destination: Destination,
    feature_set: FeatureSet,
    selected_sentences: Collection[str] | None,
    report: CopyReport,
) -> None:
    store = destination.store
    stored_sentences = store.list_sentences(feature_set) if store else set()
    try:
        packs = text_packs.list_packs(source.backend, feature_set)
    except DamagedEntryError as error:
        report.damage_messages.append(str(error))
        return
    for node, pack in packs.items():
        sentences = [
            s for s in pack.sentences if selected_sentences is None or s in selected_sentences
        ]
        new_sentences = [s for s in sentences if s not in stored_sentences]
        # An encoder's features follow from the sentence, but those of an import do not.
        shared_sentences = [
            s for s in sentences if feature_set.is_imported and s in stored_sentences
        ]
        if not (new_sentences or shared_sentences):
            continue
        try:
            features = text_packs.read_pack(source.backend, node, pack)
        except DamagedEntryError as error:
            report.damage_messages.append(str(error))
            continue
        store = destination.open_for_writing(feature_set)
        stored_features = store.read_text(feature_set, shared_sentences)
        for sentence, stored in zip(shared_sentences, stored_features, strict=True):
            if not stored.is_close(features[sentence]):
                report.colliding_sentences.setdefault(feature_set.id, []).append(sentence)
        store.write_text(feature_set, {s: features[s] for s in new_sentences}, pack.provenance)
        stored_sentences.update(new_sentences)
        report.sentences += len(new_sentences)
