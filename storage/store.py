"""The feature store. docs/store.md gives its layout and commit protocol."""

import hashlib
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from numpy.typing import NDArray

from vidground.storage.backends.base import (
    PathLike,
    StorageBackend,
    open_backend,
    strip_temporary_suffix,
)
from vidground.storage.errors import (
    DamagedEntryError,
    InvalidFeaturesError,
    NotStoredError,
    StoreError,
)
from vidground.storage.layout import claims, deletion, nodes, text_packs
from vidground.storage.layout.nodes import VIDEOS_NODE
from vidground.storage.records import (
    Entry,
    FeatureKind,
    FeatureSet,
    Rows,
    TextFeatures,
    VideoRecord,
    get_row_spans,
)
from vidground.storage.schema import from_attributes
from vidground.storage.selectors import select_feature_set
from vidground.storage.transcripts import TRANSCRIPT_SET_NAME, Transcript

log = logging.getLogger("vidground.store")

FORMAT_VERSION = 1

Selector = str | FeatureSet


def open_store(location: "StoreLike", *, create: bool = False) -> "Store":
    """Open the store in a local directory or at an s3:// URL. A `Store` is returned unchanged.

    Nothing is written unless `create` is set and `location` is empty or does not exist.
    """
    if isinstance(location, Store):
        return location
    backend = open_backend(location)
    is_empty = not backend.exists(nodes.METADATA_FILE) and all(
        strip_temporary_suffix(item.key) == nodes.METADATA_FILE for item in backend.walk("")
    )
    if is_empty and not create:
        raise NotStoredError(f"There is no feature store at {location}. Check the path.")
    if is_empty:
        nodes.write_group(backend, "", {"vidground_format": FORMAT_VERSION})
    version = (nodes.read_group(backend, "") or {}).get("vidground_format")
    if version is None:
        raise StoreError(
            f"{location} is not a feature store, but contains other files. Check the path."
        )
    if version != FORMAT_VERSION:
        raise StoreError(
            f"{location} has format {version}, and this vidground reads format {FORMAT_VERSION}. "
            "Upgrade vidground."
        )
    return Store(backend)


def find_store(location: "StoreLike") -> "Store | None":
    """Open the store at `location`, or return None if that is empty or does not exist."""
    try:
        return open_store(location)
    except NotStoredError:
        return None


def validate_set_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name):
        raise StoreError(f"{name!r} is not a valid set name. Use letters, digits, - and _.")


class Store:
    """A feature store. Any number of processes may read and write it concurrently.

    A selector is a feature set's name (`i3d`), its id, `name:key=value,...` or the `FeatureSet`.
    """

    def __init__(self, backend: StorageBackend, damage_messages: list[str] | None = None) -> None:
        """If `damage_messages` is a list, listings append to it and skip damaged records."""
        self.backend, self._damage_messages = backend, damage_messages
        self._feature_sets: dict[str, FeatureSet] = {}
        self._warned_set_ids: set[str] = set()
        self._text_indexes: dict[FeatureSet, text_packs.TextIndex] = {}

    def __repr__(self) -> str:
        return f"Store({self.location!r})"

    @property
    def location(self) -> str:
        return self.backend.location

    def feature_sets(self) -> list[FeatureSet]:
        """Return the store's feature sets, sorted by id."""
        for name in (set_ids := self.list_set_ids()):
            if name not in self._feature_sets and (
                feature_set := self._load_listed(FeatureSet, name)
            ):
                self._feature_sets[name] = feature_set
        return [self._feature_sets[name] for name in set_ids if name in self._feature_sets]

    def list_set_ids(self) -> list[str]:
        """Return the names of the sets' nodes, whether or not their metadata is readable."""
        return list(filter(nodes.SET_NAME.fullmatch, self.backend.list_directories("")))

    def get_feature_set(self, selector: Selector, kind: FeatureKind | None = None) -> FeatureSet:
        if isinstance(selector, FeatureSet):
            return selector
        return select_feature_set(self.feature_sets(), selector, kind)

    def get_stored_sets(
        self, selectors: Selector | Iterable[Selector], kind: FeatureKind | None = None
    ) -> list[FeatureSet]:
        """Return the distinct sets of `selectors`. Even a `FeatureSet` must be in this store."""
        selectors = [selectors] if isinstance(selectors, Selector) else selectors
        names = (item if isinstance(item, str) else item.id for item in selectors)
        return list(dict.fromkeys(self.get_feature_set(name, kind) for name in names))

    def find_equivalent_set(self, feature_set: FeatureSet) -> FeatureSet | None:
        """Return `feature_set` if it is stored, or else a set with the same `origin`."""
        if feature_set in (stored_sets := self.feature_sets()):
            return feature_set
        return next((stored for stored in stored_sets if stored.origin == feature_set.origin), None)

    def add_feature_set(self, feature_set: FeatureSet) -> None:
        validate_set_name(feature_set.name)
        if not self.backend.exists(nodes.get_metadata_key(VIDEOS_NODE)):
            nodes.write_group(self.backend, VIDEOS_NODE, {})
        if self._load_if_valid(FeatureSet, feature_set.id) is None:
            nodes.write_record(self.backend, feature_set.id, feature_set)

    def list_video_records(self) -> dict[str, VideoRecord]:
        """Return the record of every video that extraction has processed, including failed ones."""
        return {record.video_id: record for record in self._load_all(VideoRecord, VIDEOS_NODE)}

    def get_video_record(self, video_id: str) -> VideoRecord | None:
        return self._load_if_valid(VideoRecord, f"{VIDEOS_NODE}/{nodes.get_node_name(video_id)}")

    def write_video_record(self, record: VideoRecord) -> None:
        """Commit `record`. Entries from any other digest than `record.digest` become stale."""
        nodes.write_record(
            self.backend, f"{VIDEOS_NODE}/{nodes.get_node_name(record.video_id)}", record
        )

    def claim_video(self, video_id: str, digest: str | None) -> AbstractContextManager[None]:
        """Wait for and exclude the writers of other content than `digest` under `video_id`."""
        node = f"{VIDEOS_NODE}/{nodes.get_node_name(video_id)}"
        return claims.hold_claim(self.backend, node, digest)

    def list_extracted_entries(
        self, video_id: str, set_ids: Iterable[str] | None = None
    ) -> dict[str, Entry]:
        """Return the video's entries by set id, including stale ones and excluding imports."""
        name = nodes.get_node_name(video_id)
        return {
            set_id: entry
            for set_id in (self.list_set_ids() if set_ids is None else set_ids)
            if (entry := self._load_if_valid(Entry, f"{set_id}/{name}")) and entry.source_digest
        }

    def video_ids(self, selector: Selector) -> list[str]:
        """Return the ids of the videos that have a current entry in the set."""
        return list(self.list_entries(selector))

    def list_entries(
        self, selector: Selector, videos: Mapping[str, VideoRecord] | None = None
    ) -> dict[str, Entry]:
        """Return the set's current entries. Pass `videos` to avoid rereading it for each set."""
        videos = self.list_video_records() if videos is None else videos
        feature_set, entries = self.get_feature_set(selector, "video"), {}
        for entry in self._load_all(Entry, feature_set.id):
            if entry.is_current(record := videos.get(entry.video_id)):
                self._warn_if_outdated(feature_set, entry, record)
                entries[entry.video_id] = entry
        return entries

    def has_entry(self, feature_set: FeatureSet, video_id: str, source_digest: str | None) -> bool:
        return self.find_entry(feature_set, video_id, source_digest) is not None

    def find_entry(
        self, feature_set: FeatureSet, video_id: str, source_digest: str | None
    ) -> Entry | None:
        """Return the committed entry, if it has `source_digest` and its shard exists."""
        node = f"{feature_set.id}/{nodes.get_node_name(video_id)}"
        entry = self._load_if_valid(Entry, node)
        is_complete = (
            entry is not None
            and (entry.video_id, entry.source_digest) == (video_id, source_digest)
            and self.backend.exists(f"{node}/{entry.array}/{nodes.SHARD_FILE}")
        )
        return entry if is_complete else None

    def entry(self, selector: Selector, video_id: str) -> Entry:
        """Return a video's entry. Raises NotStoredError if it is absent or stale."""
        feature_set = self.get_feature_set(selector, "video")
        entry = nodes.read_record(
            self.backend, Entry, f"{feature_set.id}/{nodes.get_node_name(video_id)}"
        )
        record = self.get_video_record(video_id)
        if entry is None or entry.video_id != video_id:
            failure_message = f" It failed: {record.failure}" if record and record.failure else ""
            raise NotStoredError(f"{feature_set} has no video {video_id!r}.{failure_message}")
        if not entry.is_current(record):
            raise NotStoredError(
                f"An earlier vidground misread the file of {video_id!r}, so its rows in "
                f"{feature_set} do not match those in its other sets. Extract it again."
                if entry.is_outdated(record)
                else f"The file of {video_id!r} has changed since {feature_set} was extracted. "
                "Extract it again."
            )
        self._warn_if_outdated(feature_set, entry, record)
        return entry

    def read(self, selector: Selector, video_id: str) -> Rows:
        """Return a video's (T, D) features and the time span of each row."""
        feature_set = self.get_feature_set(selector, "video")
        entry = self.entry(feature_set, video_id)
        try:
            return self.read_entry(feature_set, entry)
        except DamagedEntryError:
            latest_entry = self.entry(feature_set, video_id)
            if latest_entry == entry:
                raise
            return self.read_entry(feature_set, latest_entry)  # replaced during the read

    def read_entry(self, feature_set: FeatureSet, entry: Entry) -> Rows:
        spans = get_row_spans(entry.rows, entry.stride_seconds, entry.duration_seconds)
        return Rows(self.read_entry_objects(feature_set, entry)[1], spans)

    def read_entry_objects(
        self, feature_set: FeatureSet, entry: Entry
    ) -> tuple[nodes.ArrayObjects, NDArray[Any]]:
        """Return the stored bytes of the entry's array, and its validated values."""
        node = f"{feature_set.id}/{nodes.get_node_name(entry.video_id)}/{entry.array}"
        description = f"video {entry.video_id!r} in {feature_set}"
        return nodes.read_array_objects(self.backend, node, entry.rows, description)

    def read_transcript(
        self, video_id: str, selector: Selector = TRANSCRIPT_SET_NAME
    ) -> Transcript:
        """Return a video's timed text, which `-e transcript` extracts."""
        feature_set = self.get_feature_set(selector, "video")
        if feature_set.name != TRANSCRIPT_SET_NAME or feature_set.is_imported:
            raise NotStoredError(f"{feature_set} has no timed text. Extract with -e transcript.")
        return Transcript.from_attributes(self.entry(feature_set, video_id).transcript, video_id)

    def write(
        self,
        feature_set: FeatureSet,
        video_id: str,
        features: NDArray[Any],
        *,
        duration_seconds: float,
        stride_seconds: float | None = None,
        source_digest: str | None = None,
        provenance: Mapping[str, Any] | None = None,
        min_decoding_revision: int = 1,
        transcript: Transcript | None = None,
    ) -> None:
        """Commit (T, D) `features` to a set that has been added, replacing any previous entry."""
        stride_seconds = stride_seconds or feature_set.stride_seconds
        if not stride_seconds:
            raise InvalidFeaturesError(f"stride_seconds is required to write {video_id!r}.")
        values = nodes.cast_for_storage(
            features, feature_set.dtype, f"{video_id!r} in {feature_set}"
        )
        content_digest = source_digest or hashlib.sha256(values.tobytes()).hexdigest()
        if min_decoding_revision > 1:  # earlier revisions stored other values for this source
            versioned_digest = f"{content_digest}@{min_decoding_revision}"
            content_digest = hashlib.sha256(versioned_digest.encode()).hexdigest()
        transcript_attributes = transcript.to_attributes() if transcript else None
        if transcript_attributes:
            versioned_digest = f"{content_digest}+{transcript_attributes['checksum']}"
            content_digest = hashlib.sha256(versioned_digest.encode()).hexdigest()
        row_count, width = values.shape
        # Writers of the same name have equal content and shape, so their objects are compatible.
        array_name = f"features_{content_digest[:16]}_{row_count}x{width}"
        times = float(duration_seconds), float(stride_seconds)
        sources = source_digest, {**(provenance or {})}
        entry = Entry(
            video_id, array_name, row_count, width, *times, *sources, transcript_attributes
        )
        self.commit_entry(feature_set, entry, nodes.encode_array(values, "time"))

    def commit_entry(
        self, feature_set: FeatureSet, entry: Entry, objects: nodes.ArrayObjects
    ) -> None:
        """Write `entry` and its encoded array, replacing any previous entry."""
        node = f"{feature_set.id}/{nodes.get_node_name(entry.video_id)}"
        # The video's claim does not exclude a writer that has the same file and other cues.
        with (
            claims.hold_claim(self.backend, node, entry.content_digest)
            if entry.transcript
            else nullcontext()
        ):
            stored_attributes = nodes.read_group_or_empty(self.backend, node)
            previous_entry = from_attributes(Entry, stored_attributes)
            nodes.write_array_objects(self.backend, f"{node}/{entry.array}", objects)
            nodes.write_record(self.backend, node, entry, stored_attributes)
            if previous_entry and previous_entry.array != entry.array:
                nodes.delete_array(self.backend, f"{node}/{previous_entry.array}")

    def delete_videos(
        self, video_ids: Sequence[str], features: Selector | Iterable[Selector] = ()
    ) -> None:
        """Delete the videos' entries from `features`. All ids must exist.

        Without `features`, delete them from every set, and their records too.
        """
        set_ids = [s.id for s in self.get_stored_sets(features, "video")]
        deletion.delete_videos(
            self.backend, video_ids, set_ids or [*self.list_set_ids(), VIDEOS_NODE]
        )

    def delete_feature_sets(self, features: Selector | Iterable[Selector]) -> list[FeatureSet]:
        """Delete whole sets, and return them. All must exist."""
        for feature_set in (feature_sets := self.get_stored_sets(features)):
            deletion.delete_feature_set(self.backend, feature_set)
            self._feature_sets.pop(feature_set.id, None)
            self._text_indexes.pop(feature_set, None)
        return feature_sets

    def list_sentences(self, selector: Selector) -> set[str]:
        return self._get_text_index(selector).refresh()

    def read_text(self, selector: Selector, sentences: Sequence[str]) -> list[TextFeatures]:
        """Return each sentence's features. Batch the sentences: each call reads whole packs."""
        if isinstance(sentences, str):
            raise TypeError("sentences must be a sequence of strings, not a string")
        return self._get_text_index(selector).read(sentences)

    def write_text(
        self,
        feature_set: FeatureSet,
        features: Mapping[str, TextFeatures],
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        text_packs.write_text(self.backend, feature_set, features, provenance or {})

    def replace_text(
        self,
        feature_set: FeatureSet,
        features: Mapping[str, TextFeatures],
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        """Like `write_text`, for sentences that an imported set may have already."""
        text_packs.replace_text(self.backend, feature_set, features, provenance or {})

    def _get_text_index(self, selector: Selector) -> text_packs.TextIndex:
        feature_set = self.get_feature_set(selector, "text")
        new_index = text_packs.TextIndex(self.backend, feature_set)
        return self._text_indexes.setdefault(feature_set, new_index)

    def _warn_if_outdated(
        self, feature_set: FeatureSet, entry: Entry, record: VideoRecord | None
    ) -> None:
        if entry.is_outdated(record) and feature_set.id not in self._warned_set_ids:
            self._warned_set_ids.add(feature_set.id)
            log.warning(
                "%s has videos that an earlier vidground misread, such as %r. Extract them again.",
                feature_set,
                entry.video_id,
            )

    def _load_if_valid[Record](self, record_type: type[Record], node: str) -> Record | None:
        """Treat a damaged record as absent, for callers that then rewrite it."""
        return from_attributes(record_type, nodes.read_group_or_empty(self.backend, node))

    def _load_listed[Record](self, record_type: type[Record], node: str) -> Record | None:
        try:
            return nodes.read_record(self.backend, record_type, node)
        except DamagedEntryError as error:
            if self._damage_messages is None:
                raise
            self._damage_messages.append(str(error))
            return None

    def _load_all[Record](self, record_type: type[Record], parent: str) -> list[Record]:
        child_nodes = [f"{parent}/{name}" for name in self.backend.list_directories(parent)]
        records = self.backend.map(lambda node: self._load_listed(record_type, node), child_nodes)
        return [record for record in records if record]


StoreLike = Store | PathLike
