"""Zero-shot search, with an encoder that embeds frames and sentences in one space."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from vidground.extractors.registry import parse_encoder
from vidground.grounding.evaluation.metrics import Float64Array, Ranking
from vidground.grounding.inference.memory import translate_inference_memory_errors
from vidground.grounding.inference.span_proposals import (
    normalize_vectors,
    rank_spans,
    smooth_features,
)
from vidground.pipeline.errors import InputError
from vidground.pipeline.features.feature_sets import create_feature_set
from vidground.pipeline.features.image_text import get_paired_text_set, has_text_tower
from vidground.pipeline.features.text import TextFeatureProvider
from vidground.storage.errors import NotStoredError
from vidground.storage.records import Entry, FeatureSet
from vidground.storage.store import Selector, Store

DEFAULT_ENCODER = "siglip"
VIDEO_CACHE_SIZE = 8

# Some frames, such as close-ups of a speaker, are moderately similar to every sentence (hubness).
# Subtracting part of these sentences' mean embedding from a query reduces that bias.
GENERIC_SENTENCES = (
    "a video",
    "something is happening",
    "a person is doing something",
    "someone shows something in a video",
    "a scene from a video clip",
    "people are talking",
    "a man is doing something",
    "a woman is doing something",
    "this is a picture of something",
)
GENERIC_WEIGHT = 0.4


def select_searchable_set(store: Store, selector: Selector | None = None) -> FeatureSet:
    """Return the set that `selector` names, or the store's only set with a text tower."""
    if selector is not None:
        return _validate_searchable(store.get_feature_set(selector, "video"))
    candidates = [
        feature_set for feature_set in store.feature_sets() if has_text_tower(feature_set)
    ]
    if not candidates:
        raise NotStoredError(
            f"Zero-shot search needs {DEFAULT_ENCODER} features, and {store.location} has none. "
            f"Add them with `vidground extract -e {DEFAULT_ENCODER}`, or pass --run."
        )
    trained = [feature_set for feature_set in candidates if not feature_set.untrained]
    if len(trained) > 1:
        listing = "".join(
            f"\n  {feature_set}  {feature_set.settings_text}" for feature_set in trained
        )
        raise InputError(f"Several sets can be searched. Name one with --video-features:{listing}")
    return _validate_searchable((trained or candidates)[0])


def resolve_search_set(store: Store | None, selector: Selector | None = None) -> FeatureSet:
    """Like `select_searchable_set`, but fall back to a set that can be extracted."""
    if isinstance(selector, FeatureSet):
        return _validate_searchable(selector)
    if store is not None:
        with suppress(NotStoredError):
            return select_searchable_set(store, selector)
    encoder = parse_encoder(selector or DEFAULT_ENCODER)
    if not encoder.get_paired_encoders():  # checked before the weights are downloaded
        raise InputError(f"{selector} has no text tower to search with. Use {DEFAULT_ENCODER}.")
    return create_feature_set(encoder)


def _validate_searchable(feature_set: FeatureSet) -> FeatureSet:
    if not has_text_tower(feature_set):
        raise InputError(
            f"The rows of {feature_set} cannot be compared with a sentence. Search "
            f"{DEFAULT_ENCODER} features, or train a model on these and pass --run."
        )
    if feature_set.untrained:
        raise InputError(
            f"{feature_set} comes from random weights, so its matches would be meaningless. "
            f"Extract {feature_set.name} without `--weights random`."
        )
    return feature_set


@dataclass(frozen=True)
class _CachedVideo:
    entry: Entry
    rows: torch.Tensor  # (T, D), smoothed; float16, as the product is memory-bound
    spans_seconds: Float64Array  # (T, 2)


class ZeroShotRanker:
    """Ranks spans by cosine similarity. Caches the rows of the most recently used videos."""

    def __init__(
        self, store: Store, selector: Selector | None = None, device: str = "auto"
    ) -> None:
        self.store, self.feature_set = store, select_searchable_set(store, selector)
        self.text_set = get_paired_text_set(self.feature_set)
        self._text_source = TextFeatureProvider(store, self.text_set, device)
        self._query_vectors: dict[str, torch.Tensor] = {}
        self._videos: dict[str, _CachedVideo] = {}  # the most recently used is last

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The store's videos as of the first call, or of the first after `refresh`."""
        return self.store.list_entries(self.feature_set)

    @property
    def video_ids(self) -> list[str]:
        return list(self.entries)

    def refresh(self) -> None:
        vars(self).pop("entries", None)
        self._videos.clear()

    def prepare_sentences(self, sentences: Sequence[str]) -> None:
        """Compute and cache the query vectors of `sentences` in one batch."""
        if uncached := [sentence for sentence in sentences if sentence not in self._query_vectors]:
            queries = normalize_vectors(
                self._embed_sentences(uncached) - GENERIC_WEIGHT * self._generic_embedding
            )
            self._query_vectors.update(zip(uncached, torch.from_numpy(queries).half(), strict=True))

    def get_query_vector(self, sentence: str) -> torch.Tensor:
        """The unit vector that rows are compared with, (D,)."""
        self.prepare_sentences([sentence])
        return self._query_vectors[sentence]

    @translate_inference_memory_errors
    def rank(self, video_id: str, sentences: Sequence[str], count: int = 5) -> list[Ranking]:
        """Return up to `count` disjoint spans for each sentence."""
        if isinstance(sentences, str):
            raise TypeError("rank takes a list of sentences")
        video = self._load_video(video_id)
        rows, spans = video.rows.float().numpy(), video.spans_seconds
        self.prepare_sentences(sentences)
        return [
            rank_spans(rows, self._compute_cosines(video, sentence), spans, count)
            for sentence in sentences
        ]

    @translate_inference_memory_errors
    def compute_similarity(self, video_id: str, sentence: str) -> NDArray[np.float32]:
        """Each row's cosine with the sentence, (T,)."""
        return self._compute_cosines(self._load_video(video_id), sentence)

    def read_rows(self, video_id: str) -> tuple[torch.Tensor, Float64Array]:
        """Read the rows (T, D) that queries are compared with, and their spans. Thread-safe."""
        stored = self.store.read(self.feature_set, video_id)
        return torch.from_numpy(smooth_features(stored.features)).half(), stored.spans_seconds

    def _compute_cosines(self, video: _CachedVideo, sentence: str) -> NDArray[np.float32]:
        return torch.mv(video.rows, self.get_query_vector(sentence)).numpy().astype(np.float32)

    @cached_property
    def _generic_embedding(self) -> NDArray[np.float32]:
        return self._embed_sentences(GENERIC_SENTENCES).mean(axis=0)

    @translate_inference_memory_errors
    def _embed_sentences(self, sentences: Sequence[str]) -> NDArray[np.float32]:
        return normalize_vectors(
            np.stack([features.pooled for features in self._text_source.get_features(sentences)])
        )

    def _load_video(self, video_id: str) -> _CachedVideo:
        entry, cached = (
            self.store.entry(self.feature_set, video_id),
            self._videos.pop(video_id, None),
        )
        if cached is None or cached.entry != entry:
            cached = _CachedVideo(entry, *self.read_rows(video_id))
        self._videos[video_id] = cached
        if len(self._videos) > VIDEO_CACHE_SIZE:
            del self._videos[next(iter(self._videos))]
        return cached
