"""Evaluation of predictions, with a fixed-span baseline that ignores video and sentence."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NotRequired, TypedDict, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from vidground.grounding.evaluation.average_precision import compute_map_by_length
from vidground.grounding.evaluation.breakdown import group_queries, score_groups
from vidground.grounding.evaluation.matching import count_unanswered
from vidground.grounding.evaluation.metrics import IOU_THRESHOLDS, SpanGroups, average_scores
from vidground.grounding.evaluation.per_query_file import PER_QUERY_OUTPUT, write_per_query_file
from vidground.grounding.evaluation.prediction_files import PredictionsLike, load_predictions
from vidground.grounding.evaluation.queries import (
    get_labeled_queries,
)
from vidground.grounding.evaluation.query_scores import get_map_spans, score_recall
from vidground.grounding.evaluation.scorer import Scorer
from vidground.pipeline.annotations import AnnotationsLike, IssueType, Query
from vidground.pipeline.errors import InputError
from vidground.storage.backends.base import PathLike

GRID_STEPS = 32

IouThresholdsLike = Iterable[float] | float | str


# Percentages. The functional syntax allows keys that are not identifiers.
_Top1Scores = TypedDict(
    "_Top1Scores", {"R1@0.3": float, "R1@0.5": float, "R1@0.7": float, "mIoU": float}
)
_Top5Scores = TypedDict("_Top5Scores", {"R5@0.3": float, "R5@0.5": float, "R5@0.7": float})
_DidemoScores = TypedDict("_DidemoScores", {"Rank@1": float, "Rank@5": float}, total=False)
_MapScores = TypedDict(
    "_MapScores",
    {
        "mAP": float,
        "mAP@0.5": float,
        "mAP@0.75": float,
        "mAP_short": float | None,
        "mAP_middle": float | None,
        "mAP_long": float | None,
    },
)


class FixedSpanScores(_Top1Scores):
    """The baseline that predicts `start` to `end` for every query, and its scores."""

    start: float
    end: float
    unit: Literal["fraction of the video", "seconds"]


class EvaluationReport(_Top1Scores, _Top5Scores, _DidemoScores, _MapScores):
    """The result of `evaluate` with the default `iou_thresholds`."""

    queries: int
    queries_dropped: int
    queries_without_duration: int
    queries_without_prediction: int
    predictions_without_query: int
    true_ends_clipped: int
    most_spans_per_query: int
    fixed_span: FixedSpanScores
    by: NotRequired[dict[str, list[dict[str, Any]]]]  # each group's "group", "queries" and scores


@overload
def evaluate(
    predictions: PredictionsLike,
    annotations: AnnotationsLike,
    train: AnnotationsLike | None = None,
    *,
    by: str | Iterable[str] = (),
    per_query: PathLike | None = None,
) -> EvaluationReport: ...
@overload
def evaluate(
    predictions: PredictionsLike,
    annotations: AnnotationsLike,
    train: AnnotationsLike | None = None,
    *,
    iou_thresholds: IouThresholdsLike,
    by: str | Iterable[str] = (),
    per_query: PathLike | None = None,
) -> dict[str, Any]: ...
def evaluate(
    predictions: PredictionsLike,
    annotations: AnnotationsLike,
    train: AnnotationsLike | None = None,
    *,
    iou_thresholds: IouThresholdsLike = IOU_THRESHOLDS,
    by: str | Iterable[str] = (),
    per_query: PathLike | None = None,
) -> EvaluationReport | dict[str, Any]:
    """Return percentages under keys such as "R1@0.5", "mIoU" and "mAP", counts, and "fixed_span".

    `predictions` is a file, its parsed JSON, or the result of `predict`. A query without a
    prediction counts as a miss, and one without a valid span is counted in "queries_dropped" and
    not scored. The fixed-span baseline is fitted on `train`, or by default on `annotations`.
    `iou_thresholds` selects the recall keys, such as "R1@0.1" for 0.1, and does not affect mAP.
    `by` adds the scores of each group under "by", for "length", "position", "video" or the name of
    an annotation field. `per_query` is a CSV file to write, with a row for each scored query.
    """
    thresholds = parse_iou_thresholds(iou_thresholds)
    if per_query:
        PER_QUERY_OUTPUT.validate_path(per_query)
    parsed = load_predictions(predictions)
    scorer = Scorer(annotations)
    queries = scorer.queries
    groupings = {
        name: group_queries(queries, name) for name in ([by] if isinstance(by, str) else by)
    }
    scored = scorer.score_predictions(parsed, thresholds)
    paired, query_scores = scored.predictions, scored.scores
    report: dict[str, Any] = {
        **average_scores(query_scores),
        **compute_map_by_length(
            get_map_spans(paired, queries), [query.spans_seconds for query in queries]
        ),
        "queries": len(queries),
        "queries_dropped": len(scorer.dropped_queries),
        "queries_without_duration": sum(not query.duration_seconds for query in queries),
        "queries_without_prediction": count_unanswered(paired),
        "predictions_without_query": scored.unmatched_count,
        "true_ends_clipped": scorer.annotations.issue_counts[IssueType.END_PAST_VIDEO],
        "most_spans_per_query": max(len(prediction.spans_seconds) for prediction in paired),
        "fixed_span": evaluate_fixed_span(
            queries, get_labeled_queries(train, "the fixed span") if train else queries, thresholds
        ),
    }
    if groupings:
        report["by"] = {
            name: score_groups(groups, query_scores) for name, groups in groupings.items()
        }
    if per_query:
        write_per_query_file(per_query, paired, queries, query_scores)
    return report


def parse_iou_thresholds(values: IouThresholdsLike) -> list[float]:
    """Return sorted, distinct thresholds from numbers, one number, or text such as "0.1,0.3"."""
    if isinstance(values, str):
        items = values.split(",")
    else:
        # Through str, float32(0.3) is 0.3 instead of 0.30000001, and True is not a number.
        items = [str(value) for value in (values if np.iterable(values) else [values])]
    thresholds = set()
    for item in items or [""]:
        try:
            threshold = round(float(item), 12)  # 0.1 * 3 must give the key "R1@0.3"
        except ValueError:
            threshold = math.nan
        if not 0 < threshold <= 1:
            raise InputError(
                f"Invalid IoU threshold {item!r:.80} in {values!r:.80}. --iou (iou_thresholds in "
                "Python) takes one or more numbers above 0 and at most 1, such as 0.1,0.3."
            )
        thresholds.add(threshold)
    return sorted(thresholds)


def score_spans(
    spans: Sequence[ArrayLike],
    queries: Sequence[Query],
    iou_thresholds: Sequence[float] = IOU_THRESHOLDS,
) -> dict[str, float]:
    """Compute recall and mIoU, with `spans` clipped to each video's duration."""
    return average_scores(score_recall(spans, queries, iou_thresholds))


def evaluate_fixed_span(
    queries: Sequence[Query],
    fit_queries: Sequence[Query],
    iou_thresholds: Sequence[float] = IOU_THRESHOLDS,
) -> FixedSpanScores:
    """Fit the span with the best R1@0.5 on `fit_queries`; return its R1 and mIoU on `queries`.

    Of tied spans, the one that starts first, and then ends first, is chosen.
    The span is a fraction of each video, on a grid of GRID_STEPS. If any duration is unknown, it is
    in seconds, on a grid of the ground-truth bounds' quantiles.
    """
    is_relative = all(query.duration_seconds for query in [*queries, *fit_queries])

    def get_scales(group: Sequence[Query]) -> np.ndarray:
        return np.array([[query.duration_seconds if is_relative else 1] for query in group])

    true_spans = SpanGroups([query.spans_seconds for query in fit_queries])
    scale = get_scales(fit_queries)
    edges = np.linspace(0, 1, GRID_STEPS + 1)
    if not is_relative:
        edges = np.quantile(true_spans.spans, edges)
    grid = edges[np.transpose(np.triu_indices(len(edges), 1))]
    best_span = max(
        grid,
        key=lambda span: (true_spans.compute_max_iou((span * scale)[:, None]) >= 0.5).sum(),
    )
    scores = score_spans(list(best_span * get_scales(queries)), queries, iou_thresholds)
    baseline = {key: value for key, value in scores.items() if not key.startswith("R5")} | {
        "start": float(best_span[0]),
        "end": float(best_span[1]),
        "unit": "fraction of the video" if is_relative else "seconds",
    }
    return cast(FixedSpanScores, baseline)
