"""Queries of one video."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from vidground.grounding.evaluation.matching import normalize_sentence
from vidground.grounding.search.fusion import merge_rankings, validate_modality
from vidground.grounding.search.moments import Modality, Moment, ScoreCurve
from vidground.grounding.search.queries import parse_sentence
from vidground.grounding.search.retrieval import Retriever
from vidground.grounding.search.score_maps import ScoreMaps
from vidground.grounding.search.segmentation import Segment, Steps, find_segments, select_labels
from vidground.grounding.search.speech import SpeechRetriever
from vidground.grounding.search.visual import RunRetriever, ZeroShotRetriever
from vidground.pipeline.annotations import Annotations, AnnotationsLike, Query, read_annotations
from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.ids import match_ids
from vidground.storage.errors import NotStoredError
from vidground.storage.records import FeatureSet, VideoRecord


@dataclass(frozen=True)
class SearchedVideo:
    """One video, ready for any number of sentences. A retriever is None if it lacks the video."""

    visual: ZeroShotRetriever | RunRetriever | None
    speech: SpeechRetriever | None
    stored_id: str
    record: VideoRecord | None

    @property
    def video_id(self) -> str:
        return self.record.video_id if self.record else self.stored_id

    def find(self, sentence: str, count: int = 5, within: Modality | None = None) -> list[Moment]:
        """Up to `count` moments, best first. By default they match pictures or speech."""
        sentence = parse_sentence(sentence, count)
        rankings = {
            retriever: retriever.find_in_video(self.stored_id, [sentence], count)[0]
            for retriever in self._select_retrievers(within)
        }
        return [
            replace(moment, video_id=self.video_id, record=self.record)
            for moment in merge_rankings(rankings, count)
        ]

    def segment(
        self,
        steps: Steps | None = None,
        *,
        ordered: bool = False,
        training_sentences: bool = False,
    ) -> list[Segment]:
        """Return non-overlapping labelled spans, by time.

        The labels are `steps` (strings, or a file with one on each line), or else the run's
        training sentences. `training_sentences` adds those to `steps`. If `ordered`, each step gets
        exactly one span, in the given order. Without a run, pictures or speech are used, whichever
        matches the labels better.
        """
        run = self.visual.run if isinstance(self.visual, RunRetriever) else None
        retrievers = self._select_retrievers("visual" if run else None)
        labels = select_labels(steps, run, ordered, training_sentences)
        return find_segments(retrievers, self.stored_id, labels, ordered)

    def compute_similarity(self, sentence: str) -> tuple[FeatureSet, NDArray[np.float32]] | None:
        """Return the searched set and each row's cosine similarity (T,), or None with a run."""
        if not isinstance(self.visual, ZeroShotRetriever):
            return None
        curve = self.visual.compute_score_curve(self.stored_id, parse_sentence(sentence))
        return self.visual.ranker.feature_set, curve.values

    def compute_score_curve(self, sentence: str) -> ScoreCurve | None:
        """Return the visual score over time, or None if the video has only a transcript."""
        if self.visual is None:
            return None
        return self.visual.compute_score_curve(self.stored_id, parse_sentence(sentence))

    def maps(self, sentence: str, queries: AnnotationsLike | Sequence[Query] = ()) -> ScoreMaps:
        """A run's 2D maps, with the true spans if one of `queries` is this sentence and video.

        `queries` are annotation files, what `read_annotations` returns, or some of its queries.
        """
        if not isinstance(self.visual, RunRetriever):
            raise InputError("Zero-shot search has no score maps. Pass a dptmo run with --run.")
        sentence = parse_sentence(sentence)
        [best_moment] = self.visual.find_in_video(self.stored_id, [sentence], 1)[0]
        matching_queries = [
            query
            for query in _load_queries(queries)
            if normalize_sentence(query.sentence) == normalize_sentence(sentence)
        ]
        video_id_map = match_ids([query.video_id for query in matching_queries], [self.video_id])
        return ScoreMaps(
            self.video_id,
            sentence,
            self.visual.grounder.features.get_video(self.stored_id).duration_seconds,
            self.visual.grounder.compute_score_maps(self.stored_id, sentence),
            (best_moment.start_seconds, best_moment.end_seconds),
            [
                span
                for query in matching_queries
                if query.video_id in video_id_map
                for span in query.spans_seconds
            ],
        )

    def _select_retrievers(self, within: Modality | None) -> list[Retriever]:
        validate_modality(within)
        by_modality = {"visual": self.visual, "speech": self.speech}
        if selected := [r for name, r in by_modality.items() if r and within in (None, name)]:
            return list(selected)
        missing = "transcript" if within == "speech" else "visual features"
        raise NotStoredError(
            f"{self.video_id!r} has no {missing} to search. Run `vidground extract`."
        )


def _load_queries(source: AnnotationsLike | Sequence[Query]) -> Sequence[Query]:
    if isinstance(source, str | os.PathLike | Annotations):
        return read_annotations(source).queries
    paths = [item for item in source if not isinstance(item, Query)]
    queries = [item for item in source if isinstance(item, Query)]
    return [*queries, *read_annotations(paths).queries] if paths else queries
