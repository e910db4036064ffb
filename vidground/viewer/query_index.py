"""The annotated queries of each video, with the spans of a predictions file."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vidground.grounding.evaluation.prediction_files import Prediction
from vidground.grounding.evaluation.scorer import Scorer
from vidground.json_output import Json
from vidground.pipeline.annotations import AnnotationsLike, Query, read_annotations
from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.ids import match_ids
from vidground.storage.backends.base import PathLike
from vidground.storage.store import Store

MAX_WORST_QUERIES = 200
MAX_PREDICTED_SPANS = 5


@dataclass(frozen=True)
class _ScoredQuery:
    query: Query
    prediction: Prediction
    iou: float  # of the first span

    def get_sort_key(self) -> tuple[float, float]:
        """Lowest IoU first. Many queries tie at 0, so the most confident of those come first."""
        score = next(iter(self.prediction.scores), math.nan)
        return self.iou, 0 if math.isnan(score) else -score


class QueryIndex:
    """`predictions` are paired with the queries and scored as `evaluate` does."""

    def __init__(
        self, annotations: AnnotationsLike | None = None, predictions: PathLike | None = None
    ) -> None:
        if predictions and not annotations:
            raise InputError("--predictions needs the --annotations that they were made for.")
        self._predictions_path = predictions
        self._queries: dict[str, list[Query]] = defaultdict(list)
        self._scored_queries: dict[str, _ScoredQuery] = {}
        if not annotations:
            return
        annotations = read_annotations(annotations)
        for query in annotations.queries:
            self._queries[query.video_id].append(query)
        if predictions:
            scorer = Scorer(annotations)
            scored = scorer.score_predictions(predictions)
            self._scored_queries = {
                query.query_id: _ScoredQuery(query, prediction, iou)
                for query, prediction, iou in zip(
                    scorer.queries, scored.predictions, scored.scores["mIoU"].tolist(), strict=True
                )
            }

    def match_videos(self, store: Store, video_ids: Iterable[str]) -> dict[str, list[Query]]:
        """Return the queries of each of `video_ids` that has any."""
        queries_by_video: dict[str, list[Query]] = defaultdict(list)
        for annotated_id, video_id in match_ids(self._queries, video_ids, paths=store).items():
            queries_by_video[video_id] += self._queries[annotated_id]
        return dict(queries_by_video)

    def serialize_query(self, query: Query) -> Json:
        result: Json = {
            "id": query.query_id,
            "sentence": query.sentence,
            "spans": query.spans_seconds,
        }
        if scored := self._scored_queries.get(query.query_id):
            predicted_spans = scored.prediction.spans_seconds[:MAX_PREDICTED_SPANS]
            result |= {"predicted_spans": predicted_spans, "iou": scored.iou}
        return result

    def summarize_predictions(self, queries_by_key: Mapping[str, list[Query]]) -> Json | None:
        """Return the counts and the worst answered queries. The keys are those of the videos."""
        if not self._predictions_path:
            return None
        keys = {query.query_id: key for key, group in queries_by_key.items() for query in group}
        all_scored = self._scored_queries.values()
        answered = [scored for scored in all_scored if scored.prediction.spans_seconds]
        worst = sorted(answered, key=_ScoredQuery.get_sort_key)[:MAX_WORST_QUERIES]
        return {
            "path": str(self._predictions_path),
            "queries": len(all_scored),
            "unanswered": len(all_scored) - len(answered),
            "mean_iou": sum(scored.iou for scored in all_scored) / len(all_scored),
            "worst": [
                self.serialize_query(scored.query)
                | {"video_id": scored.query.video_id, "key": keys.get(scored.query.query_id)}
                for scored in worst
            ],
        }
