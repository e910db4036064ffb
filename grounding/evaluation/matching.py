"""Pairing of predictions with annotated queries."""

import logging
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import pairwise

from vidground.grounding.evaluation.prediction_files import Prediction
from vidground.pipeline.annotations import Query
from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.ids import match_ids

log = logging.getLogger("vidground.evaluation")


def pair_predictions(
    predictions: Sequence[Prediction], queries: Sequence[Query], dropped_queries: Sequence[Query]
) -> tuple[list[Prediction], int]:
    """Return each query's prediction, and the count of `predictions` that match no query.

    A query without a prediction gets one without spans. Those for `dropped_queries` are ignored.
    """
    matches = _match_predictions(predictions, [*queries, *dropped_queries])
    paired = [p or Prediction(q.query_id, ()) for p, q in zip(matches, queries, strict=False)]
    unused_count = len({p.query_id for p in predictions} - {p.query_id for p in matches if p})
    if unanswered_count := count_unanswered(paired):
        log.warning(
            "Queries without a prediction, which count as misses: %d of %d",
            *(unanswered_count, len(paired)),
        )
    if unused_count:
        log.warning("Predictions that match no query: %d. Check the split.", unused_count)
    if unsorted := [p for p in paired if any(a < b for a, b in pairwise(p.scores))]:
        log.warning(
            "Queries whose spans are not in order of score: %d, such as %r. Recall ranks spans "
            "as listed, so sort them by descending score.",
            *(len(unsorted), unsorted[0].query_id),
        )
    return paired, unused_count


def count_unanswered(predictions: Sequence[Prediction]) -> int:
    return sum(not prediction.spans_seconds for prediction in predictions)


def normalize_sentence(sentence: str) -> str:
    """Normalize Unicode form, case, whitespace and final punctuation for comparison."""
    return " ".join(unicodedata.normalize("NFC", sentence.casefold()).split()).rstrip(".!?\u3002 ")


def _match_predictions(
    predictions: Sequence[Prediction], queries: Sequence[Query]
) -> list[Prediction | None]:
    """Return each query's prediction, matched by id or else by video and sentence.

    An id match with a different video or sentence is rejected: ids are unique only within a file.
    """
    video_id_map = match_ids(
        (p.video_id for p in predictions if p.video_id), (query.video_id for query in queries)
    )
    by_id = {prediction.query_id: prediction for prediction in predictions}
    by_content = {
        (video_id_map.get(p.video_id or ""), normalize_sentence(p.sentence or "")): p
        for p in predictions
    }
    matched, mismatches = [], []
    for query in queries:
        id_match = prediction = by_id.get(query.query_id)
        if not (prediction and _has_same_content(prediction, query, video_id_map)):
            prediction = by_content.get((query.video_id, normalize_sentence(query.sentence)))
        if id_match and not prediction:
            mismatches.append(
                f"prediction {_format_item(id_match)}, but query {_format_item(query)}"
            )
        matched.append(prediction)
    if not any(matched):
        fallback_example = (
            f"prediction {_format_item(predictions[0])}, but query {_format_item(queries[0])}"
        )
        raise InputError(
            "No prediction matches any query. "
            f"For example, {next(iter(mismatches), fallback_example)}. "
            "Pass the annotations that the predictions were made for."
        )
    if mismatches:
        log.warning(
            "Predictions with a query's id but another video or sentence: %d. For example, %s.",
            *(len(mismatches), mismatches[0]),
        )
    return matched


def _has_same_content(
    prediction: Prediction, query: Query, video_id_map: Mapping[str, str]
) -> bool:
    same_video = not prediction.video_id or video_id_map.get(prediction.video_id) == query.video_id
    return same_video and normalize_sentence(
        prediction.sentence or query.sentence
    ) == normalize_sentence(query.sentence)


def _format_item(item: Prediction | Query) -> str:
    sentence = f" is {item.sentence!r:.300}" if item.sentence else " has no sentence"
    return f"{item.query_id!r}{sentence}" + (f" in {item.video_id!r}" if item.video_id else "")
