"""Retrieval from visual features: zero-shot, or with a trained run."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import torch

from vidground.grounding.evaluation.metrics import Ranking
from vidground.grounding.inference.zero_shot import ZeroShotRanker
from vidground.grounding.search.moments import Moment, ScoreCurve, widen_span
from vidground.grounding.search.quantization import quantize_vectors
from vidground.grounding.search.retrieval import Retriever
from vidground.grounding.search.speech import EXACT_MATCH_SCORE
from vidground.pipeline.errors import InputError
from vidground.storage.records import Entry, FeatureSet
from vidground.storage.store import Store

if TYPE_CHECKING:
    from vidground.grounding.inference.grounder import Run

# With siglip, a clear match has a cosine of 0.1. It maps to 0.5, like a spoken paraphrase.
COSINE_SCALE = 0.15
MAX_CURVE_STEPS = 2048
CURVE_STEPS_PER_SECOND = 4


class ZeroShotRetriever(Retriever):
    def __init__(self, store: Store, feature_set: FeatureSet, device: str) -> None:
        self.ranker = ZeroShotRanker(store, feature_set, device)
        super().__init__(store, [feature_set], [self.ranker.text_set])

    def refresh(self) -> None:
        super().refresh()
        self.ranker.refresh()

    def calibrate_score(self, score: float) -> float:
        return EXACT_MATCH_SCORE * math.tanh(score / COSINE_SCALE)

    def find_in_video(
        self, video_id: str, sentences: Sequence[str], count: int
    ) -> list[list[Moment]]:
        rankings = self.ranker.rank(video_id, sentences, count)
        return [_create_moments(video_id, ranking) for ranking in rankings]

    def compute_upper_bounds(self, sentence: str) -> dict[str, float]:
        def quantize_rows(video_id: str) -> bytes:
            return quantize_vectors(self.ranker.read_rows(video_id)[0].float().numpy())

        query = self.ranker.get_query_vector(sentence).float().numpy()
        return self.scan_vectors(query, quantize_rows)

    def compute_score_curve(self, video_id: str, sentence: str) -> ScoreCurve:
        stride_seconds = self.store.entry(self.ranker.feature_set, video_id).stride_seconds
        cosines = self.ranker.compute_similarity(video_id, sentence)
        return ScoreCurve("cosine", cosines, stride_seconds)


class RunRetriever(Retriever):
    """A pyramid is indexed: no span outscores its best point. Other models read every video."""

    def __init__(self, store: Store, run: "Run") -> None:
        self.run, self.grounder = run, run.open(store)
        video_sets = [store.find_equivalent_set(s) or s for s in run.video_sets]
        super().__init__(store, video_sets, run.model.cached_text_sets.values())

    def get_model_identity(self) -> tuple[object, object]:
        run = self.run
        name = run.path.resolve(), run.model.device.type  # devices round differently
        return name, (run.model_name, run.settings.model_dump_json(), run.weights_digest)

    def refresh(self) -> None:
        super().refresh()
        self.grounder.refresh()

    def list_entries(self) -> dict[str, Sequence[Entry]]:
        index = self.grounder.features.index
        entries_by_video: dict[str, Sequence[Entry]] = {}
        for video_id in self.grounder.video_ids:
            stored_ids = index.compute_entry_digests([video_id])  # a set may have its own id format
            entries_by_video[video_id] = [
                index.entries[feature_set][stored_id]
                for feature_set in self.feature_sets
                for stored_id in stored_ids[feature_set.id]
            ]
        return entries_by_video

    def find_in_video(
        self, video_id: str, sentences: Sequence[str], count: int
    ) -> list[list[Moment]]:
        rankings = self.grounder.rank(video_id, sentences, count)
        entry = self.store.entry(self.feature_sets[0], video_id)
        min_seconds = min(entry.stride_seconds, 1) / 2
        for span in chain.from_iterable(ranking.spans_seconds for ranking in rankings):
            if span[1] - span[0] < min_seconds:
                span[:] = widen_span(span[0], span[1], min_seconds, entry.duration_seconds)
        return [_create_moments(video_id, ranking) for ranking in rankings]

    @torch.no_grad()
    def compute_upper_bounds(self, sentence: str) -> dict[str, float]:
        from vidground.grounding.models.pyramid.model import PyramidModel  # slow to import

        model = self.run.model
        if type(model) is not PyramidModel:  # a user's subclass may score spans differently
            if (
                len(video_ids := self.list_video_ids()) > 1
                and not self.run.scores_are_probabilities
            ):
                raise InputError(
                    f"{self.run.model_name} scores are not comparable across videos. Select one "
                    "with --video, or omit --run."
                )
            return dict.fromkeys(video_ids, math.inf)

        @torch.no_grad()  # the mode is local to a thread
        def quantize_points(video_id: str) -> bytes:
            points = model.encode_video(self.grounder.features.get_video(video_id))
            parts = points.embeddings, points.biases
            return quantize_vectors(*(part.float().cpu().numpy() for part in parts))

        [query] = model.encode_sentences(self.grounder.prepare_sentences([sentence]))
        logits = self.scan_vectors(query.float().cpu().numpy(), quantize_points)
        scores = torch.tensor(list(logits.values()), dtype=torch.float64).sigmoid()
        scores *= 1 + 1e-6  # the model's float32 sigmoid may round up
        return dict(zip(logits, scores.tolist(), strict=True))

    def compute_score_curve(self, video_id: str, sentence: str) -> ScoreCurve:
        """A step's score is the best of the candidate spans that overlap it, or 0."""
        spans, scores = self.grounder.propose_spans(video_id, sentence)
        duration_seconds = self.get_duration_seconds(video_id)
        step_count = min(math.ceil(duration_seconds * CURVE_STEPS_PER_SECOND), MAX_CURVE_STEPS)
        values, step_seconds = np.zeros(step_count, np.float32), duration_seconds / step_count
        order = scores.argsort()
        for (start, end), score in zip(spans[order] / step_seconds, scores[order], strict=True):
            values[max(int(start), 0) : math.ceil(end)] = score
        return ScoreCurve("score", values, step_seconds)


def _create_moments(video_id: str, ranking: Ranking) -> list[Moment]:
    scored_spans = zip(ranking.spans_seconds.tolist(), ranking.scores.tolist(), strict=True)
    return [Moment(video_id, start, end, score) for (start, end), score in scored_spans]
