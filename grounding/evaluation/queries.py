"""Selection of annotated queries. Whatever a command excludes, it reports."""

import logging
from dataclasses import replace

from vidground.pipeline.annotations import Annotations, AnnotationsLike, Query, read_annotations
from vidground.pipeline.errors import InputError

log = logging.getLogger("vidground.evaluation")

MAX_LISTED_ISSUES = 3


def get_dropped_queries(annotations: Annotations) -> list[Query]:
    """Return the queries with a blank sentence or only invalid spans, without their spans."""
    paths_and_queries = dict.fromkeys(
        (issue.path, issue.dropped_query) for issue in annotations.issues if issue.dropped_query
    )
    used_ids, dropped_queries = {query.query_id for query in annotations.queries}, []
    for path, query in paths_and_queries:
        query_id = query.query_id
        while query_id in used_ids:  # ids are unique only within a file
            query_id = f"{path.stem}-{query_id}"
        used_ids.add(query_id)
        dropped_queries.append(replace(query, query_id=query_id))
    return dropped_queries


def warn_on_dropped_annotations(annotations: Annotations, purpose: str) -> None:
    issues = [issue for issue in annotations.issues if issue.kind.resolution == "dropped"]
    if not issues:
        return
    dropped_count = len(get_dropped_queries(annotations))
    log.warning(
        "Invalid spans or sentences (%d) are excluded from %s, and with them %d of %d queries. "
        "`vidground annotations FILE` lists all. For example:%s",
        *(len(issues), purpose, dropped_count, len(annotations.queries) + dropped_count),
        "".join(
            f"\n  {issue.path}, {issue.location}: {issue.kind.replace('_', ' ')} ({issue.detail})"
            for issue in issues[:MAX_LISTED_ISSUES]
        ),
    )


def get_labeled_queries(source: AnnotationsLike, purpose: str) -> list[Query]:
    annotations = read_annotations(source)
    labeled_queries = [query for query in annotations.queries if query.spans_seconds]
    if not labeled_queries:
        files = ", ".join(str(file.path) for file in annotations.files) or "the annotations"
        raise InputError(
            f"There are no ground-truth spans in {files}. Pass a labeled split for {purpose}."
        )
    for file in annotations.files:
        if file.split_filters:
            sources = " or ".join(f"{file.path}:{condition}" for condition in file.split_filters)
            raise InputError(f"{file.path} has several splits. For {purpose}, pass {sources}.")
    warn_on_dropped_annotations(annotations, purpose)
    if unlabeled_count := len(annotations.queries) - len(labeled_queries):
        log.warning(
            "Queries without spans, which are excluded from %s: %d", purpose, unlabeled_count
        )
    return labeled_queries


def get_scored_queries(annotations: Annotations) -> list[Query]:
    """Return the queries that predictions are scored on."""
    queries = get_labeled_queries(annotations, "scoring")
    if any(file.format == "Charades-STA" for file in annotations.files) and not all(
        query.duration_seconds for query in queries
    ):
        log.warning(
            "Charades-STA has no durations, so ends are not clipped and scores differ from those "
            "with clipping. Put Charades_v1_test.csv or Charades_v1_train.csv beside the file."
        )
    return queries
