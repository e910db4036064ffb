"""An encoder's top classes over time, read from a video's stored features."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from vidground.extractors.base import VideoEncoder
from vidground.extractors.classifiers import Classifier
from vidground.extractors.errors import EncoderError
from vidground.extractors.registry import create_encoder
from vidground.pipeline.errors import InputError
from vidground.pipeline.features.feature_sets import create_encoder_for_set
from vidground.storage.errors import NotStoredError
from vidground.storage.records import FeatureSet
from vidground.storage.store import Selector, Store, StoreLike, open_store


@dataclass(frozen=True)
class TopClasses:
    feature_set: FeatureSet
    spans_seconds: NDArray[np.float64]  # (T, 2)
    labels: list[list[str]]  # (T, count), most probable first
    probabilities: NDArray[np.float32]  # (T, count); for a segmenter, fractions of the frame


def list_classifiable_sets(store: Store, video_id: str) -> list[FeatureSet]:
    """Return the sets that have `video_id` and a classifier. No weights are loaded."""
    return [
        feature_set
        for feature_set in store.feature_sets()
        if _has_video(store, feature_set, video_id) and _may_classify(feature_set)
    ]


def top_classes(
    store: StoreLike, video_id: str, selector: Selector | None = None, count: int = 5
) -> TopClasses:
    """Return the `count` most probable classes of each row of `video_id`.

    `selector` may be omitted if exactly one set with a classifier has the video.
    """
    if count < 1:
        raise InputError(f"count must be 1 or more, not {count}.")
    store = open_store(store)
    feature_set = store.get_feature_set(
        selector or _get_only_classifiable_set(store, video_id), "video"
    )
    rows = store.read(feature_set, video_id)
    classifier = _load_classifier(feature_set)
    with torch.inference_mode():
        probabilities = classifier.compute_probabilities(torch.tensor(rows.features))
        top_k = probabilities.topk(min(count, len(classifier.labels)))
    labels = [[classifier.labels[index] for index in row] for row in top_k.indices.tolist()]
    return TopClasses(feature_set, rows.spans_seconds, labels, top_k.values.numpy())


@lru_cache(maxsize=8)
def _load_classifier(feature_set: FeatureSet) -> Classifier:
    encoder = create_encoder_for_set(feature_set)
    if isinstance(encoder, VideoEncoder) and (classifier := encoder.load_classifier()):
        return classifier
    raise InputError(
        f"{feature_set} has no classifier with known labels. Extract one that has, such as i3d."
    )


def _get_only_classifiable_set(store: Store, video_id: str) -> FeatureSet:
    candidates = list_classifiable_sets(store, video_id)
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        ids = ", ".join(feature_set.id for feature_set in candidates)
        raise InputError(
            f"{video_id!r} has classes in {len(candidates)} sets. Select one of: {ids}."
        )
    if not any(_has_video(store, feature_set, video_id) for feature_set in store.feature_sets()):
        raise NotStoredError(f"The store has no features of {video_id!r}. See `vidground status`.")
    raise InputError(
        f"No features of {video_id!r} come from an encoder with a classifier. Extract one that "
        "has, such as i3d."
    )


def _has_video(store: Store, feature_set: FeatureSet, video_id: str) -> bool:
    try:
        return feature_set.kind == "video" and bool(store.entry(feature_set, video_id))
    except NotStoredError:
        return False


def _may_classify(feature_set: FeatureSet) -> bool:
    settings = feature_set.settings | {"weights": feature_set.weights}
    try:
        encoder = create_encoder(feature_set.name, settings)
        return isinstance(encoder, VideoEncoder) and encoder.may_have_classifier()
    except EncoderError:  # imported features, or a model whose directory no longer exists
        return False
