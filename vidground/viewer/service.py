"""The viewer's responses. Requests identify a video by its `key`: the percent-encoded id."""

from collections.abc import Container, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from threading import Lock
from urllib.parse import quote

from vidground.grounding.search.moments import Modality
from vidground.grounding.search.searched_video import SearchedVideo
from vidground.grounding.search.searcher import Search
from vidground.json_output import (
    Json,
    serialize_entry,
    serialize_feature_set,
    serialize_moment,
    serialize_store_status,
)
from vidground.pipeline.annotations import Query
from vidground.pipeline.errors import InputError
from vidground.pipeline.features.classification import list_classifiable_sets, top_classes
from vidground.pipeline.features.transcripts import list_transcript_sets
from vidground.pipeline.videos.transcoding import Transcoder, open_transcoder
from vidground.storage.errors import DamagedEntryError, NotStoredError, StoreError
from vidground.storage.records import Entry, FeatureSet
from vidground.storage.store import Store, StoreLike, open_store
from vidground.storage.summary import get_status
from vidground.viewer import timeline_data
from vidground.viewer.query_index import QueryIndex

SEGMENT_SECONDS = 4
MAX_SEARCH_RESULTS = 8


def encode_video_key(video_id: str) -> str:
    return quote(video_id, safe="", errors="surrogatepass")


def open_tolerant_store(location: StoreLike) -> Store:
    """Open a store whose listings skip damaged records. The store's page reports them."""
    return Store(open_store(location).backend, damage_messages=[])


class ViewerService:
    """Rereads the store for each page, so that a running extraction can be monitored."""

    def __init__(self, search: Search, query_index: QueryIndex) -> None:
        """`search` has `skip_damaged` set, and a store from `open_tolerant_store`."""
        self.store, self._search, self._query_index = search.store, search, query_index
        self._model_lock, self._search_is_stale = Lock(), False
        self._open_cached = lru_cache(64)(self._open_transcoder)

    def get_overview(self) -> Json:
        summary, records = get_status(self.store), self.store.list_video_records()
        entries_by_video: dict[str, dict[str, Entry]] = {video_id: {} for video_id in records}
        for feature_set in self._list_video_sets():
            for video_id, entry in self.store.list_entries(feature_set, records).items():
                entries_by_video.setdefault(video_id, {})[feature_set.id] = entry
        warnings, queries_by_video = list(summary.damage_messages), {}
        try:
            queries_by_video = self._query_index.match_videos(self.store, entries_by_video)
        except InputError as error:  # ambiguous ids
            warnings.append(str(error))
        queries_by_key = {
            encode_video_key(video_id): queries for video_id, queries in queries_by_video.items()
        }
        self._search_is_stale = True  # refreshing now would wait for a search in progress
        return serialize_store_status(summary, self.store.location) | {
            "search": self._get_search_state(),
            "warnings": warnings,
            "predictions": self._query_index.summarize_predictions(queries_by_key),
            "videos": [
                {
                    "id": video_id,
                    "key": encode_video_key(video_id),
                    "duration": _get_duration_seconds(entries.values()),
                    "sets": list(entries),
                    "has_file": video_id in records,
                    "queries": len(queries_by_video.get(video_id, ())),
                }
                for video_id, entries in sorted(entries_by_video.items())
                if entries
            ],
        }

    def get_video(self, video_id: str) -> Json:
        entries, warnings = self._read_entries(video_id)
        transcript = None
        try:
            transcript = self._read_transcript(video_id, entries)
        except DamagedEntryError as error:
            warnings.append(str(error))
        return {
            "id": video_id,
            "duration": _get_duration_seconds(entries.values()),
            "search": self._get_search_state(),
            "warnings": warnings,
            "transcript": transcript,
            "sets": [
                serialize_feature_set(feature_set) | {"entry": serialize_entry(entry)}
                for feature_set, entry in entries.items()
            ],
            "queries": list(map(self._query_index.serialize_query, self._get_queries(video_id))),
        }

    def get_transcoder(self, video_id: str) -> Transcoder:
        """Requests reach files only through this method, which takes the path from the store."""
        record = self.store.get_video_record(video_id)
        if record is None or record.video_id != video_id:
            raise NotStoredError(f"The store names no file for {video_id!r}.")
        changed_ns = 0
        with suppress(OSError):  # opening the file raises a more specific error
            changed_ns = Path(record.path).stat().st_ctime_ns
        return self._open_cached(video_id, (record.path, record.digest, changed_ns))

    def get_playback_info(self, video_id: str) -> Json:
        transcoder = self.get_transcoder(video_id)
        return {
            "path": str(transcoder.path),
            "duration": _get_duration_seconds(self._read_entries(video_id)[0].values()),
            "direct": transcoder.media_type is not None,
            "has_audio": transcoder.has_audio,
            "aspect": transcoder.geometry.width / transcoder.geometry.height,
            "segment_seconds": SEGMENT_SECONDS,
        }

    def render_heatmap(self, video_id: str, set_id: str) -> bytes:
        return timeline_data.render_heatmap(self.store.read(set_id, video_id).features)

    def list_classifiable_sets(self, video_id: str) -> list[str]:
        return [feature_set.id for feature_set in list_classifiable_sets(self.store, video_id)]

    def get_classes(self, video_id: str, set_id: str) -> Json:
        with self._model_lock:
            top = top_classes(self.store, video_id, set_id)
        return {
            "tracks": timeline_data.build_class_tracks(top),
            "top_classes": timeline_data.list_top_classes(top),
        }

    def find_moments(self, sentence: str, video_id: str | None, within: Modality | None) -> Json:
        """The response names its model, since the server may restart under an open page."""
        with self._model_lock:
            if video_id is None:
                moments = self._search.find(sentence, count=MAX_SEARCH_RESULTS, within=within)
                coverage = self._search.get_coverage(within)
                feature_sets = coverage.feature_sets
                details: Json = {
                    "coverage": {
                        "searched": coverage.searched_count,
                        "stored": coverage.stored_count,
                    }
                }
            else:
                video = self._get_searched_video(video_id, within)
                moments = video.find(sentence, MAX_SEARCH_RESULTS, within)
                retrievers = filter(None, [video.visual, video.speech])
                feature_sets = [item for retriever in retrievers for item in retriever.feature_sets]
                curve = video.compute_score_curve(sentence)
                details = {
                    "curve": curve and timeline_data.serialize_curve(curve),
                    "has_maps": bool(video.visual) and self._search.has_maps,
                }
            return (
                details
                | self._get_search_state()
                | {
                    "sets": [feature_set.id for feature_set in feature_sets],
                    "is_truncated": self._search.is_truncated(sentence, within),
                    "moments": [
                        serialize_moment(moment) | {"key": encode_video_key(moment.video_id)}
                        for moment in moments
                    ],
                }
            )

    def render_score_maps(self, sentence: str, video_id: str) -> bytes:
        with self._model_lock:
            maps = self._get_searched_video(video_id).maps(sentence, self._get_queries(video_id))
            return maps.render_figure("png")

    def _get_searched_video(self, video_id: str, within: Modality | None = None) -> SearchedVideo:
        if self._search_is_stale:  # only a search across the store detects changes by itself
            self._search_is_stale = False
            self._search.refresh()
        return self._search.get_stored_video(video_id, within)

    def _open_transcoder(self, video_id: str, version: object) -> Transcoder:
        record = self.store.get_video_record(video_id)
        assert record
        return open_transcoder(record)

    def _get_search_state(self) -> Json:
        try:
            return {"model": self._search.describe_model(), "modalities": self._search.modalities}
        except (InputError, StoreError) as error:
            return {"unavailable_reason": str(error)}

    def _list_video_sets(self) -> list[FeatureSet]:
        return [
            feature_set for feature_set in self.store.feature_sets() if feature_set.kind == "video"
        ]

    def _read_entries(self, video_id: str) -> tuple[dict[FeatureSet, Entry], list[str]]:
        """Return the video's entries, and the recorded or detected causes of any missing ones."""
        entries, warnings = {}, []
        for feature_set in self._list_video_sets():
            try:
                entries[feature_set] = self.store.entry(feature_set, video_id)
            except NotStoredError:
                continue
            except DamagedEntryError as error:
                warnings.append(str(error))
        record = self.store.get_video_record(video_id)
        stored_set_ids = {feature_set.id for feature_set in entries}
        if record and record.failure and not (entries and stored_set_ids >= {*record.failed_sets}):
            path = record.failed_path or record.path
            warnings.append(f"The extraction of {video_id!r} from {path} failed: {record.failure}")
        if not entries:
            raise NotStoredError(
                "\n".join(warnings) or f"The store has no features of a video {video_id!r}."
            )
        return entries, warnings

    def _read_transcript(self, video_id: str, stored_sets: Container[FeatureSet]) -> Json | None:
        for feature_set in list_transcript_sets(self.store):
            if feature_set in stored_sets:
                transcript = self.store.read_transcript(video_id, feature_set)
                cues = [(cue.start_seconds, cue.end_seconds, cue.text) for cue in transcript.cues]
                return {"source": transcript.source, "cues": cues}
        return None

    def _get_queries(self, video_id: str) -> list[Query]:
        return self._query_index.match_videos(self.store, [video_id]).get(video_id, [])


def _get_duration_seconds(entries: Iterable[Entry]) -> float:
    return max(entry.duration_seconds for entry in entries)
