"""Text features, packed many sentences to an array. A pack's group is written last."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched
from typing import Annotated

import numpy as np

from vidground.storage.backends.base import StorageBackend
from vidground.storage.errors import DamagedEntryError, NotStoredError
from vidground.storage.layout import nodes
from vidground.storage.records import FeatureSet, TextFeatures
from vidground.storage.schema import Key

MAX_SENTENCES_PER_PACK = 512
_PACK_AXES = ("token", "sentence")


@dataclass(frozen=True)
class Pack:
    """The attributes of a pack's group."""

    sentences: Annotated[list[str], Key("sentences")]
    token_counts: Annotated[list[int], Key("token_counts")]
    provenance: Annotated[dict[str, object], Key("provenance")] = field(default_factory=dict)


def read_pack(backend: StorageBackend, node: str, pack: Pack) -> dict[str, TextFeatures]:
    description = f"{len(pack.sentences)} sentences such as {pack.sentences[0]!r}"
    tokens = nodes.read_array(backend, f"{node}/tokens", sum(pack.token_counts), description)
    pooled = nodes.read_array(backend, f"{node}/pooled", len(pack.sentences), description)
    tokens_by_sentence = np.split(tokens, np.cumsum(pack.token_counts)[:-1])
    return dict(zip(pack.sentences, map(TextFeatures, tokens_by_sentence, pooled), strict=True))


def list_packs(backend: StorageBackend, feature_set: FeatureSet) -> dict[str, Pack]:
    """Return the set's committed packs by node."""
    names = filter(nodes.PACK_NAME.fullmatch, backend.list_directories(feature_set.id))
    pack_nodes = [f"{feature_set.id}/{name}" for name in names]
    packs = backend.map(lambda node: nodes.read_record(backend, Pack, node), pack_nodes)
    return {node: pack for node, pack in zip(pack_nodes, packs, strict=True) if pack}


class TextIndex:
    """Reads a set's sentences. The packs are listed again only if a sentence is not found."""

    def __init__(self, backend: StorageBackend, feature_set: FeatureSet) -> None:
        self._backend, self._feature_set = backend, feature_set
        self._pack_by_sentence: dict[str, tuple[str, Pack]] = {}

    def refresh(self) -> set[str]:
        """List the packs, and return their sentences."""
        self._pack_by_sentence = {
            sentence: item
            for item in list_packs(self._backend, self._feature_set).items()
            for sentence in item[1].sentences
        }
        return set(self._pack_by_sentence)

    def read(self, sentences: Sequence[str]) -> list[TextFeatures]:
        with suppress(NotStoredError, DamagedEntryError):  # a pack was added or replaced since
            return self._read_indexed(sentences)
        self.refresh()
        return self._read_indexed(sentences)

    def _read_indexed(self, sentences: Sequence[str]) -> list[TextFeatures]:
        packs, sentences_by_node = {}, defaultdict(set)
        for sentence in sentences:
            if (item := self._pack_by_sentence.get(sentence)) is None:
                raise NotStoredError(
                    f"{self._feature_set} has no features for the sentence {sentence!r}."
                )
            node, packs[item[0]] = item
            sentences_by_node[node].add(sentence)

        def read_sentences(node: str) -> dict[str, TextFeatures]:
            features = read_pack(self._backend, node, packs[node])
            if len(sentences_by_node[node]) == len(features):
                return features
            # Copies, so that one sentence doesn't keep its whole pack in memory.
            return {
                s: TextFeatures(features[s].tokens.copy(), features[s].pooled.copy())
                for s in sentences_by_node[node]
            }

        parts = self._backend.map(read_sentences, packs)
        features_by_sentence = {s: features for part in parts for s, features in part.items()}
        return [features_by_sentence[sentence] for sentence in sentences]


def write_text(
    backend: StorageBackend,
    feature_set: FeatureSet,
    features: Mapping[str, TextFeatures],
    provenance: Mapping[str, object],
) -> list[str]:
    """Commit `features` in packs, and return their nodes."""
    pack_nodes = []
    for sentences in map(list, batched(features, MAX_SENTENCES_PER_PACK)):
        tokens = [features[sentence].tokens for sentence in sentences]
        pooled = [features[sentence].pooled for sentence in sentences]
        token_counts = [len(rows) for rows in tokens]
        arrays = [
            nodes.cast_for_storage(values, feature_set.dtype, f"sentences in {feature_set}")
            for values in (np.concatenate(tokens), np.stack(pooled))
        ]
        # Named by content, so writers that race on the same sentences share one pack.
        digest = hashlib.sha256(json.dumps(sentences).encode())
        if feature_set.is_imported:  # its sentences do not determine its values
            for values in (np.array(token_counts), *arrays):
                digest.update(values.tobytes())
        pack_nodes.append(node := f"{feature_set.id}/{digest.hexdigest()[:16]}")
        for name, axis, values in zip(nodes.PACK_ARRAYS, _PACK_AXES, arrays, strict=True):
            nodes.write_array(backend, f"{node}/{name}", values, axis)
        nodes.write_record(backend, node, Pack(sentences, token_counts, {**provenance}))
    return pack_nodes


def replace_text(
    backend: StorageBackend,
    feature_set: FeatureSet,
    features: Mapping[str, TextFeatures],
    provenance: Mapping[str, object],
) -> None:
    """Commit `features` to an imported set, and then remove their sentences from older packs."""
    old_packs = list_packs(backend, feature_set)
    new_nodes = write_text(backend, feature_set, features, provenance)
    for node, pack in old_packs.items():
        if node not in new_nodes and not features.keys().isdisjoint(pack.sentences):
            kept = {
                s: text for s, text in read_pack(backend, node, pack).items() if s not in features
            }
            write_text(backend, feature_set, kept, pack.provenance)
            nodes.delete_node(backend, node)
