"""Sentence features, read from the store or computed on a cache miss."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from vidground.extractors.registry import get_encoder_types, parse_encoder, split_spec
from vidground.extractors.runtime.devices import select_device
from vidground.extractors.runtime.runner import Runner
from vidground.pipeline.features.feature_sets import create_encoder_for_set, create_feature_set
from vidground.storage.errors import NotStoredError
from vidground.storage.records import FeatureSet, TextFeatures
from vidground.storage.store import Selector, Store


def encode_sentences(runner: Runner, sentences: Sequence[str]) -> dict[str, TextFeatures]:
    encoded = runner.encode_sentences(sentences)
    return {s: TextFeatures(*parts) for s, parts in zip(sentences, encoded, strict=True)}


class TextFeatureProvider:
    """Provides one text set's features for any sentence. It never writes to the store.

    The set need not be in the store: `selector` may be an encoder spec or another store's set.
    """

    def __init__(self, store: Store, selector: Selector, device: str = "auto") -> None:
        self._store, self._device = store, device
        self.feature_set = _resolve_text_set(store, selector)

    @cached_property
    def _stored_set(self) -> FeatureSet:
        return self._store.find_equivalent_set(self.feature_set) or self.feature_set

    @cached_property
    def _stored_sentences(self) -> set[str]:
        return self._store.list_sentences(self._stored_set)

    @cached_property
    def runner(self) -> Runner:
        return Runner(create_encoder_for_set(self.feature_set.origin), select_device(self._device))

    def get_features(self, sentences: Sequence[str]) -> list[TextFeatures]:
        unique_sentences = list(dict.fromkeys(sentences))
        stored = [sentence for sentence in unique_sentences if sentence in self._stored_sentences]
        features_by_sentence = {}
        if stored:
            features_by_sentence = dict(
                zip(stored, self._store.read_text(self._stored_set, stored), strict=True)
            )
        if missing := [
            sentence for sentence in unique_sentences if sentence not in features_by_sentence
        ]:
            if self.feature_set.origin.is_imported:
                raise NotStoredError(
                    f"{self.feature_set} was imported, so it has no encoder, and "
                    f"{self._store.location} lacks its features for {len(missing):,} of the "
                    f"sentences, such as {missing[0]!r}. Import them, or omit those queries."
                )
            for sentence, encoded in encode_sentences(self.runner, missing).items():
                # Round to the stored dtype, so that cache hits and misses give equal results.
                rounded = (
                    part.astype(self.feature_set.dtype) for part in (encoded.tokens, encoded.pooled)
                )
                features_by_sentence[sentence] = TextFeatures(
                    *(part.astype(np.float32) for part in rounded)
                )
        return [features_by_sentence[sentence] for sentence in sentences]


def _resolve_text_set(store: Store, selector: Selector) -> FeatureSet:
    try:
        return store.get_feature_set(selector, "text")
    except NotStoredError:
        if split_spec(str(selector))[0] not in get_encoder_types():
            raise
        requested = parse_encoder(str(selector))
        text_encoders = [
            encoder
            for encoder in [requested, *requested.get_paired_encoders()]
            if encoder.kind == "text"
        ]
        if not text_encoders:
            raise
        return create_feature_set(text_encoders[0])
