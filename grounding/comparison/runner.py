"""The `compare` entry point."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vidground.grounding.comparison.bootstrap import compute_interval, resample_means
from vidground.grounding.comparison.curves import (
    CURVE_IOU_THRESHOLDS,
    RowCurves,
    validate_curves_path,
    write_curves,
)
from vidground.grounding.comparison.results import (
    Comparison,
    ComparisonRow,
    ScoreSummary,
    SourceScores,
)
from vidground.grounding.comparison.sources import Source, group_sources
from vidground.grounding.evaluation.evaluator import (
    IouThresholdsLike,
    parse_iou_thresholds,
    score_spans,
)
from vidground.grounding.evaluation.matching import count_unanswered
from vidground.grounding.evaluation.metrics import IOU_THRESHOLDS, average_scores
from vidground.grounding.evaluation.prediction_files import Prediction
from vidground.grounding.evaluation.query_scores import score_queries
from vidground.grounding.evaluation.scorer import ScoredPredictions, Scorer
from vidground.pipeline.annotations import AnnotationsLike, Query
from vidground.pipeline.errors import InputError
from vidground.storage.backends.base import PathLike
from vidground.storage.store import StoreLike, open_store

log = logging.getLogger("vidground.comparison")

DEFAULT_RESAMPLE_COUNT = 2000
MAX_RESAMPLE_COUNT = 100_000

_ScoredSources = list[tuple[Source, ScoredPredictions]]


def compare(
    sources: PathLike | Iterable[Any] | Mapping[str, Any],
    annotations: AnnotationsLike,
    *,
    store: StoreLike | None = None,
    model: str | type | Iterable[str | type] = (),
    iou_thresholds: IouThresholdsLike = IOU_THRESHOLDS,
    metrics: str | Iterable[str] = (),
    resample_count: int = DEFAULT_RESAMPLE_COUNT,
    curves: PathLike | None = None,
    device: str = "auto",
) -> Comparison:
    """Score runs and predictions on `annotations`. Runs that differ only in seed form one row.

    A source is a run, a directory of runs, a prediction file, or a result of `train`, `sweep`,
    `load_run` or `predict`. "NAME=PATH", or a mapping from names to sources, names the rows, and
    the sources of one name form one row. Runs need `store`, and `model` names the class of each
    user's model among them. `metrics` selects the columns of tables. `curves` is a figure to write.
    """
    thresholds = parse_iou_thresholds(iou_thresholds)
    if not (isinstance(resample_count, int) and 0 <= resample_count <= MAX_RESAMPLE_COUNT):
        raise InputError(
            f"--resamples (resample_count in Python) must be an integer from 0 to "
            f"{MAX_RESAMPLE_COUNT}, not {resample_count!r}."
        )
    if curves:
        validate_curves_path(curves)
    scorer = Scorer(annotations)
    metric_names = _select_metric_names(metrics, scorer.queries, thresholds)
    groups = group_sources(sources)
    runs = [source.run for group in groups.values() for source in group if source.run]
    if runs and store is None:
        raise InputError(
            f"{runs[0].path} is a run. Pass --store (store in Python) for its features."
        )
    models = [model] if isinstance(model, str | type) else list(model)
    opened_store = open_store(store) if runs and store is not None else None

    def score_source(source: Source) -> ScoredPredictions:
        label = source.path or "the given predictions"
        log.info("Scoring %s", label)
        try:
            predictions = source.predictions
            if source.run and opened_store is not None:
                predictions = source.run.predict_spans(
                    scorer.annotations, opened_store, models, device
                )
            return scorer.score_predictions(predictions, thresholds)
        except InputError as error:
            raise InputError(f"Cannot score {label}: {error}") from error

    scored_groups = {name: [(s, score_source(s)) for s in group] for name, group in groups.items()}
    video_ids = [query.video_id for query in scorer.queries]
    video_count = len(set(video_ids))
    if video_count < 2:  # every resample would be the same
        resample_count = 0
    rows = _summarize_groups(scored_groups, video_ids, resample_count)
    if curves:
        write_curves(
            curves, {name: _compute_curves(g, scorer.queries) for name, g in scored_groups.items()}
        )
    return Comparison(rows, metric_names, len(video_ids), video_count, resample_count)


def _select_metric_names(
    metrics: str | Iterable[str], queries: Sequence[Query], iou_thresholds: Sequence[float]
) -> list[str]:
    """Validate `metrics`, or return the scores that are usually reported for `queries`."""
    example = next((q for q in queries if not q.annotator_spans_seconds), queries[0])
    known_names = list(score_queries([Prediction("", ())], [example], iou_thresholds))
    items = metrics.split(",") if isinstance(metrics, str) else metrics
    names = list(dict.fromkeys(filter(None, (str(item).strip() for item in items))))
    if unknown_names := [name for name in names if name not in known_names]:
        raise InputError(
            f"There is no score {unknown_names[0]!r:.80}. Choose from: {', '.join(known_names)}. "
            "--iou (iou_thresholds in Python) sets other thresholds."
        )
    has_multiple_spans = any(len(query.spans_seconds) > 1 for query in queries)
    return names or [
        name
        for name in known_names
        if name.startswith(("R1@", "Rank@", "mIoU")) or (name == "mAP" and has_multiple_spans)
    ]


def _summarize_groups(
    groups: Mapping[str, _ScoredSources], video_ids: Sequence[str], resample_count: int
) -> list[ComparisonRow]:
    # (rows, metrics, Q): each query's percentages, averaged over a row's sources.
    values = 100 * np.array(
        [np.mean([[*s.scores.values()] for _, s in group], axis=0) for group in groups.values()]
    )
    samples = resample_means(values.transpose(2, 0, 1), video_ids, resample_count)
    rows: list[ComparisonRow] = []
    for row_index, (name, group) in enumerate(groups.items()):
        sources = [_summarize_source(source, scored) for source, scored in group]
        summaries = {}
        for index, key in enumerate(sources[0].scores):
            scores = [source.scores[key] for source in sources]
            mean, row_samples = float(np.mean(scores)), samples[:, row_index, index]
            summaries[key] = ScoreSummary(
                mean,
                float(np.std(scores, ddof=1)) if len(scores) > 1 else None,
                compute_interval(row_samples),
                mean - rows[0].scores[key].mean if rows else 0.0,
                compute_interval(row_samples - samples[:, 0, index]),
            )
        rows.append(ComparisonRow(name, sources, summaries))
    return rows


def _summarize_source(source: Source, scored: ScoredPredictions) -> SourceScores:
    model, seed = (source.run.model_name, source.run.seed) if source.run else (None, None)
    return SourceScores(
        source.path,
        model,
        seed,
        count_unanswered(scored.predictions),
        average_scores(scored.scores),
    )


def _compute_curves(group: _ScoredSources, queries: Sequence[Query]) -> RowCurves:
    recalls = []
    for _, scored in group:
        spans = [prediction.spans_seconds for prediction in scored.predictions]
        scores = score_spans(spans, queries, CURVE_IOU_THRESHOLDS)
        recalls.append([scores[f"R1@{threshold}"] for threshold in CURVE_IOU_THRESHOLDS])
    return RowCurves(recalls, [source.run.history for source, _ in group if source.run])
