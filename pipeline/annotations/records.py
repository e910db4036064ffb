"""The records that reading annotation files returns."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

Span = tuple[float, float]


@dataclass(frozen=True)
class Query:
    """One sentence about one video. `spans_seconds` is empty when the query is unlabelled.

    `fields` has the file's other keys or columns. `annotator_spans_seconds` has each annotator's
    span if several marked the one moment, as in DiDeMo.
    """

    query_id: str
    video_id: str
    sentence: str
    spans_seconds: tuple[Span, ...]
    duration_seconds: float | None
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    annotator_spans_seconds: tuple[Span, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class RawQuery:
    """A query as parsed, before validation. `location` is its position, such as "line 12"."""

    location: str
    video_id: str
    sentence: str
    spans_seconds: tuple[Span, ...] = ()
    duration_seconds: float | None = None
    query_id: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    annotator_spans_seconds: tuple[Span, ...] = ()


class IssueType(StrEnum):
    """The type of issue found in a span or sentence."""

    END_PAST_VIDEO = "end_past_video"
    NEGATIVE_START = "negative_start"
    EMPTY_SPAN = "empty_span"
    REVERSED_SPAN = "reversed_span"
    OUTSIDE_VIDEO = "outside_video"
    NO_SENTENCE = "no_sentence"
    INVALID_UNICODE = "invalid_unicode"

    @property
    def resolution(self) -> str:
        """How the reader resolved the issue."""
        if self is IssueType.INVALID_UNICODE:
            return "replaced"
        return (
            "clipped" if self in (IssueType.END_PAST_VIDEO, IssueType.NEGATIVE_START) else "dropped"
        )


@dataclass(frozen=True)
class AnnotationIssue:
    """One clipped, replaced or dropped span or sentence, and its location in the file.

    `dropped_query` is the query, without spans, if the issue removed it from `Annotations.queries`.
    """

    kind: IssueType
    path: Path
    location: str
    video_id: str
    detail: str
    dropped_query: Query | None = field(default=None, compare=False)


@dataclass(frozen=True)
class AnnotationFile:
    """A file that was read, its detected format, and the number of its valid queries.

    If those are from several splits, `split_filters` has the FIELD=VALUE that selects each.
    """

    path: Path
    format: str
    query_count: int = field(default=0, compare=False)
    split_filters: tuple[str, ...] = field(default=(), compare=False)
    has_query_ids: bool = field(default=True, compare=False)  # False if the ids are positions


@dataclass(frozen=True)
class Annotations:
    """The valid queries of one or more files, in file order, with unique ids."""

    queries: tuple[Query, ...]
    issues: tuple[AnnotationIssue, ...] = ()
    files: tuple[AnnotationFile, ...] = ()

    @property
    def video_ids(self) -> tuple[str, ...]:
        """The ids as written in the files. `match_ids` maps them to stored video ids."""
        return tuple(dict.fromkeys(query.video_id for query in self.queries))

    @property
    def sentences(self) -> tuple[str, ...]:
        """Each distinct sentence, once."""
        return tuple(dict.fromkeys(query.sentence for query in self.queries))

    @property
    def issue_counts(self) -> dict[IssueType, int]:
        """The number of issues of each type, including zeros."""
        counts = Counter(issue.kind for issue in self.issues)
        return {kind: counts[kind] for kind in IssueType}
