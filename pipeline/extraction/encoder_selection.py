"""Selects the encoders of a request: those that it names, or else those of the store's sets."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vidground._core.errors import VidgroundError
from vidground._core.spec_parser import parse_spec
from vidground.extractors.base import RANDOM_WEIGHTS, Encoder
from vidground.extractors.registry import get_encoder_types
from vidground.pipeline.errors import InputError
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.features.feature_sets import (
    NoEncoderError,
    create_feature_set,
    restore_encoder,
    validate_weights,
)
from vidground.pipeline.recipes import select_encoders
from vidground.storage.layout.nodes import SET_NAME
from vidground.storage.records import UNKNOWN_DIGEST, FeatureSet
from vidground.storage.selectors import describe_second_set, select_feature_set
from vidground.storage.store import Store

log = logging.getLogger("vidground.planning")


@dataclass(frozen=True)
class EncoderSelection:
    """`restored_encoders` has those of `encoders` that were created from a stored set."""

    encoders: list[Encoder] = field(default_factory=list)
    restored_encoders: dict[FeatureSet, Encoder] = field(default_factory=dict)
    skipped_sets: dict[str, str] = field(default_factory=dict)  # the reason by set id
    stored_sets: list[FeatureSet] = field(default_factory=list)

    def add_restored_set(self, feature_set: FeatureSet, encoder: Encoder) -> None:
        """Of sets that differ only in their weights, keep the one that `encoder` produces."""
        other_set = self._find_restored_set(encoder)
        self.restored_encoders[feature_set] = encoder
        if other_set is None or other_set == feature_set:
            return
        is_produced = (
            create_feature_set(encoder) == feature_set
            if encoder.has_local_weights()
            else feature_set.weights is None
        )
        skipped_set = other_set if is_produced else feature_set
        del self.restored_encoders[skipped_set]
        self.skipped_sets[skipped_set.id] = (
            f"The weights of {skipped_set} have been replaced or moved. "
            f"Pass -e {skipped_set.id}:weights=PATH."
        )

    def get_feature_set(self, encoder: Encoder, download: bool) -> FeatureSet:
        """Return the set of `encoder`. Without `download`, uncached weights make it a guess."""
        if restored_set := self._find_restored_set(encoder):
            return restored_set
        if download or encoder.has_local_weights():
            return create_feature_set(encoder)
        for stored in self.stored_sets:
            if not stored.weights and create_feature_set(encoder, stored.weights_digest) == stored:
                return stored
        return create_feature_set(encoder, UNKNOWN_DIGEST)

    def warn_about_second_sets(self, feature_sets: Iterable[FeatureSet]) -> list[str]:
        """Log and return a warning for each new set whose name the store has already."""
        descriptions = (describe_second_set(new_set, self.stored_sets) for new_set in feature_sets)
        warnings = [
            f"{description} To add to a stored set instead, pass its id to -e."
            for description in descriptions
            if description
        ]
        for warning in warnings:
            log.warning("%s", warning)
        return warnings

    def validate_weights(self, encoders: Mapping[FeatureSet, Encoder], download: bool) -> None:
        """Raise if a restored encoder lacks its set's weights. A complete set needs none."""
        for feature_set, encoder in encoders.items():
            if feature_set in self.restored_encoders and (download or encoder.has_local_weights()):
                try:
                    validate_weights(encoder, feature_set)
                except VidgroundError as error:
                    raise type(error)(
                        f"{error}\nTo update {feature_set.id} from a file, pass "
                        f"-e {feature_set.id}:weights=PATH. To omit it, name the others with -e."
                    ) from error

    def _find_restored_set(self, encoder: Encoder) -> FeatureSet | None:
        return next((s for s, other in self.restored_encoders.items() if other == encoder), None)


def select_request_encoders(request: ExtractionRequest, store: Store | None) -> EncoderSelection:
    """Resolve `request.encoders`, which may have ids of stored sets, and `request.recipe`."""
    is_update = not request.encoders and not request.recipe
    # A run that names a set rewrites its damaged metadata, so only an update raises for that.
    damage_messages: list[str] | None = None if is_update else []
    stored_sets = Store(store.backend, damage_messages).feature_sets() if store else []
    selection = EncoderSelection(stored_sets=stored_sets)
    is_random = request.weights == RANDOM_WEIGHTS

    def add_stored_set(feature_set: FeatureSet, overrides: dict[str, Any]) -> Encoder:
        if is_random and feature_set.kind == "video" and not feature_set.untrained:
            overrides = overrides | {"weights": RANDOM_WEIGHTS}
        selection.encoders.append(encoder := restore_encoder(feature_set, overrides))
        if not overrides:
            selection.add_restored_set(feature_set, encoder)
        return encoder

    if stored_sets and is_update:
        for feature_set in stored_sets:
            try:
                add_stored_set(feature_set, {})
            except NoEncoderError as error:
                selection.skipped_sets[feature_set.id] = str(error)
        if not selection.encoders:
            raise InputError(
                f"No set of {request.store} can be updated, so name an encoder, as in -e i3d.\n"
                + "\n".join(selection.skipped_sets.values())
            )
    else:
        encoder_specs = [spec for spec in request.encoders if not is_set_id(spec)]
        if encoder_specs or not request.encoders:
            selection.encoders.extend(select_encoders(encoder_specs, request.recipe, is_random))
        for spec in filter(is_set_id, request.encoders):
            set_id, overrides = parse_spec(spec, InputError)
            encoder = add_stored_set(select_feature_set(stored_sets, set_id, None), overrides)
            selection.encoders.extend(encoder.get_paired_encoders())
    for reason in selection.skipped_sets.values():
        log.warning("Not updated: %s", reason)
    return selection


def is_set_id(spec: object) -> bool:
    """Whether `spec` is a feature set's id, with or without `:key=value,...`."""
    name = spec.partition(":")[0].strip().lower() if isinstance(spec, str) else ""
    return bool(SET_NAME.fullmatch(name)) and name not in get_encoder_types()
