"""Import other tools' text features into a store, where they are keyed by sentence."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

from vidground.storage.errors import InvalidFeaturesError, StoreError
from vidground.storage.exchange.destination import Destination
from vidground.storage.exchange.importer import (
    ImportReport,
    ProgressWrapper,
    cast_imported_values,
    create_imported_set,
)
from vidground.storage.exchange.text_readers import SourceText
from vidground.storage.layout import text_packs
from vidground.storage.records import FeatureSet, TextFeatures
from vidground.storage.store import StoreLike

_WIDTH_SAMPLE_COUNT = 32


def import_texts(
    texts_by_sentence: Mapping[str, Sequence[SourceText]],
    location: StoreLike,
    *,
    name: str | None,
    key: str | None,
    dtype: str | None,
    origin_attributes: dict[str, Any] | None,
    source_path: str,
    replace: bool,
    progress: ProgressWrapper,
) -> ImportReport:
    """Commit the sentences, a pack at a time. The report lists sentences in place of video ids."""
    width = _find_common_width(texts_by_sentence, key)
    feature_set = create_imported_set(name, "text", {"width": width}, dtype, origin_attributes)
    destination, provenance = Destination(location), {"imported_from": source_path}
    destination.warn_about_second_set(feature_set)
    store = destination.store
    stored_sentences = store.list_sentences(feature_set) if store else set()
    report = ImportReport(feature_set, [], [], {}, [])
    for sentences in batched(progress(texts_by_sentence), text_packs.MAX_SENTENCES_PER_PACK):
        features = {}
        for sentence in sentences:
            try:
                features[sentence] = _read_sentence(texts_by_sentence[sentence], key, feature_set)
            except InvalidFeaturesError as error:
                report.failed[sentence] = str(error)
        shared_sentences = [sentence for sentence in features if sentence in stored_sentences]
        stored_features = store.read_text(feature_set, shared_sentences) if store else []
        for sentence, stored in zip(shared_sentences, stored_features, strict=True):
            if stored.is_close(features[sentence]):
                report.unchanged.append(sentence)
                del features[sentence]
            elif not replace:
                report.failed[sentence] = (
                    f"{feature_set} already has other features for this sentence. "
                    "Import under another --name, or pass --replace."
                )
                del features[sentence]
        if features:
            store = destination.open_for_writing(feature_set)
            write = (
                store.write_text if stored_sentences.isdisjoint(features) else store.replace_text
            )
            write(feature_set, features, provenance)
            report.imported.extend(features)
    return report


def _find_common_width(
    texts_by_sentence: Mapping[str, Sequence[SourceText]], key: str | None
) -> int:
    """Return the most common width among the first readable sentences."""
    width_counts: Counter[int] = Counter()
    first_reason = None
    for first_text, *_ in texts_by_sentence.values():
        try:
            width_counts[len(first_text.read(key).pooled)] += 1
        except InvalidFeaturesError as error:
            first_reason = first_reason or str(error)
        if width_counts.total() == _WIDTH_SAMPLE_COUNT:
            break
    if not width_counts:
        raise StoreError(
            f"No sentence can be imported ({len(texts_by_sentence):,} failed). {first_reason}"
        )
    return width_counts.most_common(1)[0][0]


def _read_sentence(
    texts: Sequence[SourceText], key: str | None, feature_set: FeatureSet
) -> TextFeatures:
    """Return the features as they will be read back. Several queries may share the sentence."""
    first_text, *other_texts = texts
    features, width = first_text.read(key), feature_set.settings["width"]
    if len(features.pooled) != width:
        raise InvalidFeaturesError(
            f"{first_text.location} has width {len(features.pooled)}, expected {width} as in the "
            "others."
        )
    tokens, pooled = (
        cast_imported_values(values, feature_set.dtype, first_text.location).astype("float32")
        for values in (features.tokens, features.pooled[None])
    )
    for text in other_texts:
        if not features.is_close(text.read(key)):
            raise InvalidFeaturesError(
                f"{first_text.location} and {text.location} have different features for one "
                "sentence, and a store keeps one for each. Remove one of them."
            )
    return TextFeatures(tokens, pooled[0])
