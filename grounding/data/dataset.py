"""A PyTorch dataset of annotated queries, for the user's own training loop."""

import logging
from collections.abc import Mapping, Sequence
from itertools import batched

from torch.utils.data import Dataset

from vidground.grounding.data.feature_cache import VideoIndex
from vidground.grounding.data.roles import FeatureSpecs, select_text_sources, select_video_sets
from vidground.grounding.data.shared_arrays import ArrayKey, SharedArrays
from vidground.grounding.data.splits import clip_spans, warn_on_duration_mismatch
from vidground.grounding.evaluation.queries import warn_on_dropped_annotations
from vidground.grounding.models.base import VideoFeatures
from vidground.grounding.models.batch import GroundingItem
from vidground.grounding.models.pooling import join_sets
from vidground.grounding.models.settings import SENTENCE, VIDEO, Settings
from vidground.pipeline.annotations import AnnotationsLike, Query, read_annotations
from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.ids import format_ids
from vidground.storage.records import Rows, TextFeatures
from vidground.storage.store import StoreLike, open_store

log = logging.getLogger("vidground.dataset")

VIDEOS_PER_READ = 32  # concurrent requests, on S3


class GroundingDataset(Dataset[GroundingItem]):
    """One item for each query of `annotations` whose video has features. See `collate_batch`.

    `video_features` are joined by time, on the rows of the finest set or on `clips` equal clips.
    All sentences, and videos up to `cache_gigabytes`, are read once into memory that the workers
    share. Other videos are read on every access. `device` encodes unstored sentences.
    """

    def __init__(
        self,
        store: StoreLike,
        annotations: AnnotationsLike,
        video_features: FeatureSpecs = (),
        text_features: FeatureSpecs = (),
        *,
        clips: int | None = None,
        cache_gigabytes: float = 4,
        device: str = "auto",
    ) -> None:
        if clips is not None and not (isinstance(clips, int) and clips >= 1):
            raise InputError(f"clips must be None or an integer of at least 1, not {clips!r}.")
        store, roles = open_store(store), Settings().get_roles()
        self.clips = clips
        self._index = VideoIndex(store, select_video_sets(store, roles, video_features))
        text_source = select_text_sources(store, roles, text_features, device)[SENTENCE]
        self.video_sets, self.text_set = self._index.sets[VIDEO], text_source.feature_set

        annotations = read_annotations(annotations)
        warn_on_dropped_annotations(annotations, "the dataset")
        self._durations_seconds = self._index.resolve_videos(annotations.video_ids)
        self.missing_videos = sorted({*annotations.video_ids} - self._durations_seconds.keys())
        self.queries = self._select_queries(annotations.queries)
        self.video_width = self._index.get_widths()[VIDEO]

        self._arrays = SharedArrays()
        self._video_keys: dict[str, tuple[ArrayKey, ArrayKey]] = {}
        self._cache_videos(cache_gigabytes * 1e9)
        sentences = list(dict.fromkeys(query.sentence for query in self.queries))
        texts = text_source.get_features(sentences)
        self._text_keys = {
            sentence: (self._arrays.add(text.tokens), self._arrays.add(text.pooled))
            for sentence, text in zip(sentences, texts, strict=True)
        }
        self.text_width = len(texts[0].pooled)

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> GroundingItem:
        query = self.queries[index]
        keys = self._video_keys.get(query.video_id)
        rows = Rows(*map(self._arrays.get, keys)) if keys else self._read_rows(query.video_id)
        text = TextFeatures(*map(self._arrays.get, self._text_keys[query.sentence]))
        return GroundingItem.create(query, self._durations_seconds[query.video_id], rows, text)

    def _select_queries(self, queries: Sequence[Query]) -> list[Query]:
        durations = self._durations_seconds
        warn_on_duration_mismatch(queries, self._index.get_durations_by_set(durations))
        selected, out_of_range_ids = [], []
        for query in queries:
            if query.video_id in durations:
                clipped_query = clip_spans(query, durations[query.video_id])
                if query.spans_seconds and not clipped_query.spans_seconds:
                    out_of_range_ids.append(query.query_id)
                else:
                    selected.append(clipped_query)
        if not selected:
            raise InputError(
                f"None of the {len(queries)} queries lies in a video that has the features of "
                f"{' and '.join(map(str, self.video_sets))}. Check the store and the annotated ids."
            )
        for description, ids in (
            ("Annotated videos without features", self.missing_videos),
            ("Queries that start after their video ends", out_of_range_ids),
        ):
            if ids:
                log.warning("%s (%d) are excluded: %s", description, len(ids), format_ids(ids))
        return selected

    def _cache_videos(self, max_bytes: float) -> None:
        video_ids = dict.fromkeys(query.video_id for query in self.queries) if max_bytes else {}
        for group in batched(video_ids, VIDEOS_PER_READ):
            videos = self._index.store.backend.map(self._read_rows, group)
            for video_id, rows in zip(group, videos, strict=True):
                if self._arrays.size_bytes + rows.features.nbytes > max_bytes:
                    return
                keys = self._arrays.add(rows.features), self._arrays.add(rows.spans_seconds)
                self._video_keys[video_id] = keys

    def _read_rows(self, video_id: str) -> Rows:
        return self._index.read_video(video_id, self._preprocess_video).rows[VIDEO]

    def _preprocess_video(
        self, sets: Mapping[str, Sequence[Rows]], duration_seconds: float
    ) -> VideoFeatures:
        rows = join_sets(sets[VIDEO], duration_seconds, self.clips)
        return VideoFeatures(duration_seconds, {VIDEO: rows})
