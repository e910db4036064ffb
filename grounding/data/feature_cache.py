"""Video lookup across feature sets, and an in-memory cache of model inputs."""

import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from threading import Lock
from typing import Any

from vidground.grounding.models.base import GroundingModel, SentenceFeatures, VideoFeatures
from vidground.pipeline.features.text import TextFeatureProvider
from vidground.pipeline.videos.ids import match_ids
from vidground.storage.records import Entry, FeatureSet, Rows, TextFeatures
from vidground.storage.store import Store

log = logging.getLogger("vidground.features")


def compute_entry_digest(entry: Entry) -> str:
    """Identify an entry's rows and times. The array's name has its source's or content's digest."""
    identity = f"{entry.array} {entry.duration_seconds:.3f} {entry.stride_seconds:.6f}"
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


class VideoIndex:
    """The videos present in all of a model's feature sets, whose id formats may differ."""

    def __init__(self, store: Store, sets: dict[str, list[FeatureSet]]) -> None:
        self.store, self.sets = store, sets
        self._stored_ids: dict[tuple[FeatureSet, str], str] = {}

    @cached_property
    def entries(self) -> dict[FeatureSet, dict[str, Entry]]:
        videos = self.store.list_video_records()
        feature_sets = [feature_set for group in self.sets.values() for feature_set in group]
        return {
            feature_set: self.store.list_entries(feature_set, videos)
            for feature_set in feature_sets
        }

    def resolve_videos(self, video_ids: Iterable[str]) -> dict[str, float]:
        """Return the duration in seconds of each stored video, and register its id for reading."""
        requested_ids = list(dict.fromkeys(video_ids))
        durations = dict.fromkeys(requested_ids, 0.0)
        for feature_set, entries in self.entries.items():
            matches = match_ids(requested_ids, entries, paths=self.store)
            self._stored_ids |= {
                (feature_set, video_id): stored_id for video_id, stored_id in matches.items()
            }
            durations = {
                video_id: max(seconds, entries[matches[video_id]].duration_seconds)
                for video_id, seconds in durations.items()
                if video_id in matches
            }
        return durations

    def get_durations_by_set(
        self, video_ids: Collection[str]
    ) -> dict[FeatureSet, dict[str, float]]:
        """Return each set's duration in seconds for `video_ids`, which must be resolved already."""
        return {
            feature_set: {
                video_id: entries[self._stored_ids[feature_set, video_id]].duration_seconds
                for video_id in video_ids
            }
            for feature_set, entries in self.entries.items()
        }

    def get_stored_id(self, video_id: str) -> str:
        """Return a resolved video's id in the first set. Any other id is returned unchanged."""
        return self._stored_ids.get((next(iter(self.entries)), video_id), video_id)

    def compute_entry_digests(self, video_ids: Collection[str]) -> dict[str, dict[str, str]]:
        """Return digests by set id and stored id for `video_ids`, which must be resolved."""
        return {
            feature_set.id: {
                stored_id: compute_entry_digest(entries[stored_id])
                for stored_id in sorted({self._stored_ids[feature_set, id_] for id_ in video_ids})
            }
            for feature_set, entries in self.entries.items()
        }

    def get_widths(self) -> dict[str, int]:
        """Return the feature width of each role. At least one video must be resolved already."""
        return {
            role: sum(
                next(iter(self.entries[feature_set].values())).width for feature_set in feature_sets
            )
            for role, feature_sets in self.sets.items()
        }

    def read_rows(self, video_id: str) -> dict[str, list[Rows]]:
        return {
            role: [
                self.store.read(
                    feature_set, self._stored_ids.get((feature_set, video_id), video_id)
                )
                for feature_set in feature_sets
            ]
            for role, feature_sets in self.sets.items()
        }

    def read_video(
        self, video_id: str, preprocess: Callable[[dict[str, list[Rows]], float], VideoFeatures]
    ) -> VideoFeatures:
        """Read a video's rows, and pass them with their duration in seconds to `preprocess`."""
        rows_by_role = self.read_rows(video_id)
        duration_seconds = max(
            float(rows.spans_seconds[-1, 1]) for group in rows_by_role.values() for rows in group
        )
        return preprocess(rows_by_role, duration_seconds)


class FeatureCache:
    """A thread-safe cache of preprocessed videos and sentence features.

    Videos are cached up to `cache_gigabytes`, and the rest are read on every access. There is no
    eviction: an epoch visits every video, so it would not raise the hit rate.
    """

    def __init__(
        self,
        model: GroundingModel[Any],
        index: VideoIndex,
        text_sources: Mapping[str, TextFeatureProvider],
        cache_gigabytes: float = 0,
    ) -> None:
        self.index, self._preprocess_video = index, model.preprocess_video
        self._text_sources = {role: text_sources[role] for role in model.cached_text_sets}
        self._videos: dict[str, VideoFeatures] = {}
        self._sentences: dict[str, dict[str, TextFeatures]] = {}
        self._remaining_bytes = cache_gigabytes * 1e9
        self._lock = Lock()

    def get_video(self, video_id: str) -> VideoFeatures:
        if video_id in self._videos:
            return self._videos[video_id]
        video = self.index.read_video(video_id, self._preprocess_video)
        size_bytes = sum(rows.features.nbytes for rows in video.rows.values())
        with self._lock:
            if size_bytes <= self._remaining_bytes and video_id not in self._videos:
                self._videos[video_id] = video
                self._remaining_bytes -= size_bytes
        return video

    def get_sentences(self, texts: Sequence[str]) -> list[SentenceFeatures]:
        """Return the features of `texts`. Prefetch them in one call: store reads are batched."""
        with self._lock:
            if uncached := [text for text in dict.fromkeys(texts) if text not in self._sentences]:
                features_by_role = {
                    role: source.get_features(uncached)
                    for role, source in self._text_sources.items()
                }
                for index, text in enumerate(uncached):
                    self._sentences[text] = {
                        role: rows[index] for role, rows in features_by_role.items()
                    }
        return [SentenceFeatures(text, self._sentences[text]) for text in texts]
