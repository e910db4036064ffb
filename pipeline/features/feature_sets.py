"""Conversion between an encoder and its feature set."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vidground._core.plugins import get_class_path
from vidground.extractors.base import RANDOM_WEIGHTS, Encoder, RowEncoder
from vidground.extractors.registry import create_encoder, get_encoder_types
from vidground.pipeline.errors import InputError
from vidground.storage.records import FeatureSet


class NoEncoderError(InputError):
    """No available encoder produces the feature set."""


def create_feature_set(encoder: Encoder, weights_digest: str | None = None) -> FeatureSet:
    """Return the encoder's feature set. Without `weights_digest`, this downloads the weights."""
    source = encoder.get_weight_source()
    return FeatureSet(
        name=encoder.name,
        kind=encoder.kind,
        revision=encoder.revision,
        settings=encoder.settings,
        weights_digest=weights_digest or encoder.get_weights_digest(),
        dtype=encoder.dtype,
        stride_seconds=encoder.stride if isinstance(encoder, RowEncoder) else None,
        untrained=encoder.weights == RANDOM_WEIGHTS,
        weights=encoder.weights,
        details={
            "summary": encoder.summary,
            "weights_origin": encoder.weights or source.origin,
            "licence": source.license,
            "class": get_class_path(type(encoder)),  # shown to the user, and never imported
        },
    )


def create_encoder_for_set(feature_set: FeatureSet) -> Encoder:
    """Create the encoder that produces exactly `feature_set`."""
    encoder = restore_encoder(feature_set)
    validate_weights(encoder, feature_set)
    return encoder


def restore_encoder(feature_set: FeatureSet, overrides: Mapping[str, Any] | None = None) -> Encoder:
    """Create an encoder with the set's settings and `overrides`, without reading its weights.

    Only registered encoders are considered, so a store never causes an import.
    """
    if feature_set.is_imported:
        raise NoEncoderError(f"{feature_set} was imported, so it has no encoder.")
    if feature_set.name not in get_encoder_types():
        class_path = feature_set.details.get("class", "my_module.MyEncoder")
        spec = shlex.quote(f"{class_path}:{feature_set.settings_text}".removesuffix(":"))
        raise NoEncoderError(
            f"{feature_set} comes from the encoder {feature_set.name!r}, which is not built in, "
            f"and code that a store names is never imported. If you trust it, pass -e {spec} to "
            f"extract, --encoder {class_path} to other commands, or in Python call "
            "vidground.register_encoder with the class."
        )
    if (revision := get_encoder_types()[feature_set.name].revision) != feature_set.revision:
        raise NoEncoderError(
            f"{feature_set} comes from revision {feature_set.revision} of {feature_set.name}, and "
            f"this vidground has revision {revision}. Extract it again."
        )
    weights = feature_set.weights
    if weights not in (None, RANDOM_WEIGHTS) and not Path(weights).exists():
        weights = None  # a path on another machine; the default weights may be identical
    settings = feature_set.settings | {"weights": weights, "dtype": feature_set.dtype}
    return create_encoder(feature_set.name, settings | dict(overrides or {}))


def validate_weights(encoder: Encoder, feature_set: FeatureSet) -> None:
    """Raise InputError unless `encoder` produces `feature_set`. This downloads the weights."""
    if create_feature_set(encoder) != feature_set:
        raise InputError(
            f"The local weights differ from those of {feature_set}, which came from "
            f"{feature_set.details.get('weights_origin')}. Restore those, or extract it again."
        )
