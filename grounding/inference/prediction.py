"""Ranked spans for every query of an annotation file."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from vidground.grounding.data.splits import group_by_video, warn_on_duration_mismatch
from vidground.grounding.evaluation.metrics import RANKS, Ranking
from vidground.grounding.evaluation.outputs import OutputType
from vidground.grounding.evaluation.prediction_files import (
    PREDICTION_OUTPUT,
    SUBMISSION_OUTPUT,
    Prediction,
    write_predictions,
    write_submission,
)
from vidground.grounding.evaluation.queries import get_dropped_queries
from vidground.grounding.evaluation.query_scores import get_default_span_count
from vidground.grounding.inference.grounder import Run, load_run
from vidground.grounding.inference.run_directory import validate_not_run_file
from vidground.grounding.inference.zero_shot import ZeroShotRanker
from vidground.pipeline.annotations import AnnotationsLike, Query, read_annotations
from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.ids import format_ids, match_ids
from vidground.storage.backends.base import PathLike
from vidground.storage.store import Selector, Store, StoreLike, open_store

log = logging.getLogger("vidground.prediction")

LOG_INTERVAL_SECONDS = 20


class Ranker(Protocol):
    def prepare_sentences(self, sentences: Sequence[str]) -> object: ...

    def rank(self, video_id: str, sentences: Sequence[str], count: int = ...) -> list[Ranking]: ...


def predict(
    annotations: AnnotationsLike,
    *,
    store: StoreLike,
    run: Run | PathLike | None = None,
    out: PathLike | None = None,
    submission: PathLike | None = None,
    count: int | None = None,
    video_features: Selector | None = None,
    device: str = "auto",
) -> list[Prediction]:
    """Return up to `count` spans for each query, in order; none if its video has no features.

    `count` defaults to 5, or to the 10 that mAP scores if any query has several annotated spans.
    Queries that `read_annotations` drops follow the others. One with a blank sentence has no spans.
    Without `run`, this is zero-shot search on `video_features`. The predictions are written to
    `out`, and in the YouMakeup challenge's format to `submission`.
    """
    if count is not None and count < 1:
        raise InputError(f"The span count per query must be 1 or more, not {count}.")
    if run is not None and video_features:
        raise InputError("A run reads the features that it was trained on. Omit --video-features.")
    annotations = read_annotations(annotations)
    queries = (*annotations.queries, *get_dropped_queries(annotations))
    annotations = replace(annotations, queries=queries)
    count = count or get_default_span_count(queries)
    store = open_store(store)
    outputs = [(out, PREDICTION_OUTPUT), (submission, SUBMISSION_OUTPUT)]
    _validate_outputs(outputs, [file.path for file in annotations.files], store)
    ranker: Ranker
    if run is None:
        ranker = zero_shot = ZeroShotRanker(store, video_features, device)
        video_id_map = match_ids(annotations.video_ids, zero_shot.video_ids, paths=store)
        durations = {
            video_id: zero_shot.entries[stored_id].duration_seconds
            for video_id, stored_id in video_id_map.items()
        }
        warn_on_duration_mismatch(queries, {zero_shot.feature_set: durations})
    else:
        ranker = grounder = (run if isinstance(run, Run) else load_run(run, device)).open(store)
        durations = grounder.features.index.resolve_videos(annotations.video_ids)
        warn_on_duration_mismatch(queries, grounder.features.index.get_durations_by_set(durations))
        video_id_map = {video_id: video_id for video_id in durations}
    if not video_id_map:
        raise InputError(
            f"None of the annotated videos, such as {queries[0].video_id!r}, has the features "
            f"needed in {store.location}. Extract them, or check --store and the annotated ids."
        )
    if missing_ids := [
        video_id for video_id in annotations.video_ids if video_id not in video_id_map
    ]:
        log.warning(
            "Annotated videos without features (%d) get no spans: %s",
            *(len(missing_ids), format_ids(missing_ids)),
        )
    if blank_ids := [query.query_id for query in queries if not query.sentence]:
        log.warning(
            "Queries with a blank sentence (%d) get no spans: %s",
            *(len(blank_ids), format_ids(blank_ids)),
        )
    ranker.prepare_sentences(
        [query.sentence for query in queries if query.sentence and query.video_id in video_id_map]
    )
    predictions = rank_queries(ranker, queries, video_id_map, count)
    if out:
        write_predictions(predictions, out)
    if submission:
        write_submission(predictions, submission)
    return predictions


def rank_queries(
    ranker: Ranker,
    queries: Sequence[Query],
    video_id_map: Mapping[str, str],
    count: int = max(RANKS),
) -> list[Prediction]:
    """Rank `queries`. `video_id_map` maps each annotated id that `ranker` has to its id there."""
    rankings: dict[tuple[str, str], Ranking] = {}  # by video id and sentence
    next_log_seconds, ranked_count = time.monotonic() + LOG_INTERVAL_SECONDS, 0
    for video_id, group in group_by_video(queries).items():
        sentences = list(dict.fromkeys(query.sentence for query in group if query.sentence))
        if sentences and video_id in video_id_map:
            keys = [(video_id, sentence) for sentence in sentences]
            results = ranker.rank(video_id_map[video_id], sentences, count)
            rankings.update(zip(keys, results, strict=True))
        ranked_count += len(group)
        if time.monotonic() > next_log_seconds:
            next_log_seconds = time.monotonic() + LOG_INTERVAL_SECONDS
            log.info("Ranked %d of %d queries", ranked_count, len(queries))
    predictions = []
    for query in queries:
        ranking = rankings.get((query.video_id, query.sentence))
        spans = tuple(map(tuple, ranking.spans_seconds.tolist())) if ranking else ()
        scores = tuple(ranking.scores.tolist()) if ranking else ()
        predictions.append(
            Prediction(query.query_id, spans, scores, query.video_id, query.sentence)
        )
    return predictions


def _validate_outputs(
    outputs: Sequence[tuple[PathLike | None, OutputType]], inputs: Sequence[Path], store: Store
) -> None:
    """Reject unwritable or conflicting `outputs` before inference starts."""
    reserved_paths = {path.resolve() for path in inputs}
    for output, output_type in outputs:
        if not output:
            continue
        path = Path(output).expanduser().resolve()
        validate_not_run_file(output)
        if Path(store.location).resolve() in path.parents:
            raise InputError(f"{output} is inside the store. Use a path outside it.")
        if path in reserved_paths:
            raise InputError(f"Writing {output} would replace an input or another output.")
        reserved_paths.add(output_type.validate_path(output))
