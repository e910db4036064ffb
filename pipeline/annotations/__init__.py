"""Sentences and their time spans, read from the benchmarks' files or a user's own."""

from vidground.pipeline.annotations.reader import AnnotationsLike, read_annotations
from vidground.pipeline.annotations.records import (
    AnnotationFile,
    AnnotationIssue,
    Annotations,
    IssueType,
    Query,
)
from vidground.pipeline.annotations.timestamps import parse_time

__all__ = [
    "AnnotationFile",
    "AnnotationIssue",
    "Annotations",
    "AnnotationsLike",
    "IssueType",
    "Query",
    "parse_time",
    "read_annotations",
]
