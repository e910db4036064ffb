"""Validation shared by all formats: clip spans, drop invalid queries and assign ids."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vidground.pipeline.annotations.records import AnnotationIssue, IssueType, Query, RawQuery, Span
from vidground.pipeline.errors import InputError

# JSON can escape half of a UTF-16 pair, as in a truncated emoji. Tokenizers reject the result.
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def normalize_sentence(sentence: str) -> str:
    """Remove invisible differences that some tokenizers distinguish."""
    return unicodedata.normalize("NFC", sentence).replace("\xa0", " ").strip()


def validate_queries(
    raw_queries: Sequence[RawQuery], path: Path
) -> tuple[list[Query], list[AnnotationIssue]]:
    """Return one file's valid queries and its issues.

    A query without an id gets its 1-based position in the file. Dropped queries keep their
    positions, so fixing one changes no other id. Rows with the same id, video and sentence are
    merged into one query with several spans.
    """
    queries: dict[str, Query] = {}
    issues: list[AnnotationIssue] = []
    for position, raw_query in enumerate(raw_queries, 1):
        if raw_query.duration_seconds is not None and raw_query.duration_seconds <= 0:
            raise InputError(
                f"{raw_query.location}: the duration is {raw_query.duration_seconds:g} s. "
                "Correct or remove it."
            )
        sentence = normalize_sentence(raw_query.sentence)
        spans, query_issues = _clip_spans(raw_query.spans_seconds, raw_query.duration_seconds)
        if surrogate := _SURROGATE.search(sentence):
            sentence = _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", sentence)
            detail = f"the sentence has the unpaired surrogate {surrogate[0]!a}"
            query_issues.append((IssueType.INVALID_UNICODE, detail))
        if not sentence:
            query_issues = [(IssueType.NO_SENTENCE, "the sentence is blank")]
        query = Query(
            raw_query.query_id or str(position),
            raw_query.video_id,
            sentence,
            spans,
            raw_query.duration_seconds,
            raw_query.fields,
            raw_query.annotator_spans_seconds,
        )
        is_valid = bool(sentence and (spans or not raw_query.spans_seconds))
        dropped_query = None if is_valid else replace(query, spans_seconds=())
        issues += [
            AnnotationIssue(kind, path, raw_query.location, query.video_id, detail, dropped_query)
            for kind, detail in query_issues
        ]
        if is_valid:
            queries[query.query_id] = _merge_queries(
                queries.get(query.query_id), query, raw_query.location
            )
    # A query survives the loss of one row if another row with its id is valid.
    return list(queries.values()), [
        replace(issue, dropped_query=None)
        if issue.dropped_query and issue.dropped_query.query_id in queries
        else issue
        for issue in issues
    ]


def _clip_spans(
    spans: tuple[Span, ...], duration: float | None
) -> tuple[tuple[Span, ...], list[tuple[IssueType, str]]]:
    max_seconds = float("inf") if duration is None else duration
    valid_spans, query_issues = [], []
    for start, end in spans:
        reasons_to_drop = {
            IssueType.REVERSED_SPAN: start > end,
            IssueType.EMPTY_SPAN: start == end,
            IssueType.OUTSIDE_VIDEO: start < end and (start >= max_seconds or end <= 0),
        }
        is_inside = not reasons_to_drop[IssueType.OUTSIDE_VIDEO]
        reasons_to_clip = {
            IssueType.NEGATIVE_START: is_inside and start < 0,
            IssueType.END_PAST_VIDEO: is_inside and end > max_seconds,
        }
        if not any(reasons_to_drop.values()):
            valid_spans.append((max(start, 0.0), min(end, max_seconds)))
        for issue_type, applies in (reasons_to_drop | reasons_to_clip).items():
            if applies:
                duration_text = "" if duration is None else f" of {round(duration, 6)} s"
                query_issues.append(
                    (issue_type, f"{round(start, 6)} to {round(end, 6)} s{duration_text}")
                )
    return tuple(valid_spans), query_issues


def _merge_queries(previous: Query | None, query: Query, location: str) -> Query:
    if previous is None:
        return query
    if (previous.video_id, previous.sentence) != (query.video_id, query.sentence):
        raise InputError(
            f"{location}: the query id {query.query_id!r} already belongs to "
            f"{previous.sentence!r:.60} in {previous.video_id!r}. Give each query a unique id."
        )
    return replace(previous, spans_seconds=previous.spans_seconds + query.spans_seconds)
