"""Scoring of any number of prediction sets against one set of annotations."""

from collections.abc import Sequence
from dataclasses import dataclass

from vidground.grounding.evaluation.matching import pair_predictions
from vidground.grounding.evaluation.metrics import IOU_THRESHOLDS
from vidground.grounding.evaluation.prediction_files import (
    Prediction,
    PredictionsLike,
    load_predictions,
)
from vidground.grounding.evaluation.queries import get_dropped_queries, get_scored_queries
from vidground.grounding.evaluation.query_scores import QueryScores, score_queries
from vidground.pipeline.annotations import AnnotationsLike, read_annotations


@dataclass(frozen=True)
class ScoredPredictions:
    """`predictions` and each array of `scores` have an item for each of `Scorer.queries`.

    An unanswered query's prediction has no spans. `scores["mIoU"]` is the first span's IoU.
    """

    predictions: list[Prediction]
    scores: QueryScores
    unmatched_count: int  # of the given predictions


class Scorer:
    def __init__(self, annotations: AnnotationsLike) -> None:
        self.annotations = read_annotations(annotations)
        self.queries = get_scored_queries(self.annotations)
        self.dropped_queries = get_dropped_queries(self.annotations)

    def score_predictions(
        self, predictions: PredictionsLike, iou_thresholds: Sequence[float] = IOU_THRESHOLDS
    ) -> ScoredPredictions:
        paired, unmatched_count = pair_predictions(
            load_predictions(predictions), self.queries, self.dropped_queries
        )
        scores = score_queries(paired, self.queries, iou_thresholds)
        return ScoredPredictions(paired, scores, unmatched_count)
