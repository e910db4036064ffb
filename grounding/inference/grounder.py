"""Loading a trained run, and ranking spans of stored videos with it."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from vidground.extractors.runtime.devices import select_device
from vidground.extractors.weights.custom import compute_state_digest
from vidground.grounding.data.feature_cache import FeatureCache, VideoIndex, compute_entry_digest
from vidground.grounding.evaluation.metrics import Float64Array, Ranking, apply_nms
from vidground.grounding.inference.memory import translate_inference_memory_errors
from vidground.grounding.inference.run_directory import RunDirectory
from vidground.grounding.models.base import GroundingModel, SentenceFeatures
from vidground.grounding.models.custom import CustomModelAdapter
from vidground.grounding.models.lgi import LocalGlobalModel
from vidground.grounding.models.registry import (
    ModelLike,
    get_model_spec,
    resolve_run_model,
    resolve_settings,
)
from vidground.grounding.models.temporal_map.model import TemporalMapModel
from vidground.pipeline.errors import InputError
from vidground.pipeline.features.text import TextFeatureProvider
from vidground.storage.errors import NotStoredError
from vidground.storage.records import FeatureSet
from vidground.storage.store import Store, StoreLike, open_store

log = logging.getLogger("vidground.prediction")

SENTENCE_BATCH_SIZE = 16
ENCODED_VIDEO_CACHE_SIZE = 8
CHECKED_ENTRY_COUNT = 8  # per set; reading every entry would slow down each search


class Grounder:
    """Ranks spans for sentences, with an LRU cache of encoded videos."""

    def __init__(self, model: GroundingModel[Any], features: FeatureCache) -> None:
        self.model, self.features = model.eval(), features
        self._get_encoded_video = lru_cache(ENCODED_VIDEO_CACHE_SIZE)(self._encode_video)

    @property
    def video_ids(self) -> list[str]:
        """The videos that have all the features that the model reads."""
        index = self.features.index
        return list(index.resolve_videos(next(iter(index.entries.values()))))

    def refresh(self) -> None:
        """Invalidate the cached listing and encoded videos. The text encoders stay loaded."""
        self.features.index = VideoIndex(self.features.index.store, self.features.index.sets)
        self._get_encoded_video.cache_clear()

    @torch.no_grad()
    @translate_inference_memory_errors
    def propose_spans(self, video_id: str, sentence: str) -> tuple[Float64Array, Float64Array]:
        """Return the candidate spans before NMS, (M, 2) in seconds, and their scores (M,)."""
        encoded, duration_seconds = self._get_encoded_video(video_id)
        spans, scores = self.model.propose_spans(encoded, self.prepare_sentences([sentence]))
        return spans.reshape(-1, 2) * duration_seconds, scores[0].cpu().double().numpy()

    @torch.no_grad()
    @translate_inference_memory_errors
    def rank(self, video_id: str, sentences: Sequence[str], count: int = 5) -> list[Ranking]:
        """Return up to `count` spans for each sentence, after NMS."""
        encoded, duration_seconds = self._get_encoded_video(video_id)
        prepared, rankings = self.prepare_sentences(sentences), []
        for start in range(0, len(prepared), SENTENCE_BATCH_SIZE):
            spans, scores = self.model.propose_spans(
                encoded, prepared[start : start + SENTENCE_BATCH_SIZE]
            )
            settings = self.model.settings
            rankings += apply_nms(
                spans,
                scores.cpu().numpy(),
                settings.nms_iou,
                count,
                settings.soft_nms_sigma,
                settings.nms_voting_iou,
            )
        return [
            Ranking(ranking.spans_seconds * duration_seconds, ranking.scores)
            for ranking in rankings
        ]

    @torch.no_grad()
    @translate_inference_memory_errors
    def compute_score_maps(self, video_id: str, sentence: str) -> dict[str, Float64Array]:
        """The `agnostic`, `conditioned` (DPTMO only) and `joint` scores, each (N, N).

        Cell (i, j) spans i / N to (j + 1) / N of the video, and is NaN if not a candidate.
        """
        if not isinstance(self.model, TemporalMapModel):
            raise InputError("Only dptmo and mmn have score maps. Pass a run of one of those.")
        scores = self.model.compute_scores(
            self._get_encoded_video(video_id)[0], self.prepare_sentences([sentence])
        )
        candidates = self.model.candidates.numpy()
        maps = {name: np.full(candidates.shape, np.nan) for name in scores}
        for name, values in scores.items():
            maps[name][candidates] = values[0].cpu().numpy()
        return maps

    def _encode_video(self, video_id: str) -> tuple[Any, float]:
        video = self.features.get_video(video_id)
        return self.model.encode_video(video), video.duration_seconds

    @translate_inference_memory_errors
    def prepare_sentences(self, sentences: Sequence[str]) -> list[SentenceFeatures]:
        """Read or encode the features of `sentences` in batches, and cache them."""
        if isinstance(sentences, str):
            raise TypeError("rank takes a list of sentences")
        if not all(text.strip() for text in sentences):
            raise InputError("A sentence is empty. Describe the moment that you are looking for.")
        return self.features.get_sentences([text.strip() for text in sentences])


class Run:
    """A trained run: its best checkpoint, settings and input feature sets.

    It is path-like, so it is accepted wherever its directory is.
    """

    @translate_inference_memory_errors
    def __init__(
        self, directory: RunDirectory, device: torch.device, model: ModelLike | None = None
    ) -> None:
        record = directory.read_record()
        self.path, self.model_name, self.inputs = directory.path, record.model_name, record.inputs
        self._entry_digests = record.entry_digests
        self.training_sentences = record.training_sentences
        registered_name = resolve_run_model(self.model_name, model)
        network_type = get_model_spec(registered_name).network
        known_keys = network_type.settings_type.model_fields.keys()
        if unknown_keys := sorted(record.settings.keys() - known_keys):
            log.warning("Ignoring unknown settings of %s: %s", self.path, ", ".join(unknown_keys))
        overrides = {key: value for key, value in record.settings.items() if key in known_keys}
        self.settings = resolve_settings(registered_name, overrides=overrides)
        weights = directory.load_best_weights()
        with torch.random.fork_rng(devices=[]):
            self.model = network_type(self.settings, record.inputs)
        try:
            self.model.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(
                f"The checkpoint in {self.path} does not match the settings in its run.json. "
                "Undo any edit of that file or of the model's layers, or train again."
            ) from error
        self.weights_digest = compute_state_digest(weights)
        self.model.to(device).optimize_for_inference()

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def video_sets(self) -> list[FeatureSet]:
        """The video feature sets that the model requires."""
        return list(
            dict.fromkeys(
                feature_set for group in self.inputs.video_sets.values() for feature_set in group
            )
        )

    @property
    def has_maps(self) -> bool:
        return isinstance(self.model, TemporalMapModel)

    @property
    def scores_are_probabilities(self) -> bool:
        """Whether scores can rank the spans of different videos. LGI's cannot."""
        if isinstance(self.model, CustomModelAdapter):
            return self.model.network.scores_are_probabilities
        return not isinstance(self.model, LocalGlobalModel)

    def open(self, store: StoreLike) -> Grounder:
        """Bind the model to `store`. Raises InputError if it lacks a training feature set."""
        store = open_store(store)
        video_sets = {
            role: [self._find_stored_set(store, expected) for expected in group]
            for role, group in self.inputs.video_sets.items()
        }
        device = str(self.model.device)
        text_sources = {
            role: TextFeatureProvider(store, feature_set, device)
            for role, feature_set in self.model.cached_text_sets.items()
        }
        index = VideoIndex(store, video_sets)
        return Grounder(self.model, FeatureCache(self.model, index, text_sources))

    def _find_stored_set(self, store: Store, expected: FeatureSet) -> FeatureSet:
        """Return the training set `expected`, or its exported and imported copy."""
        if stored_set := store.find_equivalent_set(expected):
            if expected.is_imported or stored_set == expected:
                self._warn_on_replaced_rows(store, stored_set, expected.id)
            return stored_set
        differences = [
            f" Its {actual} has different settings: {actual.describe_differences(expected)}."
            for actual in store.feature_sets()
            if actual.name == expected.name
        ]
        raise InputError(
            f"{self.path} was trained on {expected} ({expected.settings_text}), which "
            f"{store.location} lacks.{''.join(differences)} "
            "Extract it with the same settings, or train on this store."
        )

    def _warn_on_replaced_rows(self, store: Store, feature_set: FeatureSet, set_id: str) -> None:
        """An imported set keeps its id when `import --replace` fills it with other features."""
        digests = list(self._entry_digests.get(set_id, {}).items())
        for video_id, digest in digests[:: len(digests) // CHECKED_ENTRY_COUNT + 1]:
            with suppress(NotStoredError):
                entry = store.entry(feature_set, video_id)
                if entry.source_digest is None and compute_entry_digest(entry) != digest:
                    log.warning(
                        "The rows of %r in %s are not those that %s was trained on. If other "
                        "features were imported under this name, train again.",
                        *(video_id, feature_set, self.path),
                    )
                    return


def load_run(
    path: Run | str | os.PathLike[str], device: str = "auto", *, model: ModelLike | None = None
) -> Run:
    """Load a run directory from disk. Query it with `load_run(path).open(store).rank(...)`.

    The run of a user's model needs its class or dotted path as `model`, unless an entry point
    registers it or this process has named it already.
    """
    return Run(RunDirectory(path), select_device(device), model)
