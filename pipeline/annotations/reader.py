"""Read annotation files, detect their format from their content, and merge them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from vidground.pipeline.annotations import dataset_formats, tabular
from vidground.pipeline.annotations.dataset_records import RECORD_TYPES
from vidground.pipeline.annotations.fields import filter_queries, get_field_values, split_filter
from vidground.pipeline.annotations.records import (
    AnnotationFile,
    Annotations,
    Query,
    RawQuery,
)
from vidground.pipeline.annotations.validation import validate_queries
from vidground.pipeline.errors import InputError
from vidground.storage.backends.base import PathLike

_MAX_FILE_BYTES = 1 << 30
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx, .ods and .numbers; .xls

AnnotationsLike = Annotations | PathLike | Iterable[Annotations | PathLike]


def read_annotations(paths: AnnotationsLike) -> Annotations:
    """Read and merge annotation files, in any of the formats in docs/annotations.md.

    An `Annotations` object may replace any path. Charades-STA takes its durations from a Charades
    CSV among `paths`, or else from any Charades_v1_*.csv in its directory. If two files use the
    same query id, every id is prefixed with its file's stem, as in "dev_step-1".
    "FILE:FIELD=VALUE" reads only the queries that have this value.

    Raises:
        InputError: a file is missing, malformed or ambiguous, or has no usable query.
    """
    unique_sources: dict[object, Annotations | Path] = {}
    for source in [paths] if isinstance(paths, Annotations | str | os.PathLike) else paths:
        if not isinstance(source, Annotations):
            # Path.expanduser raises RuntimeError for a name such as "~labels.csv".
            path = Path(os.path.expanduser(source))  # noqa: PTH111
            unique_sources[path.resolve()] = path
        elif source.queries:
            unique_sources[id(source)] = source
        else:
            raise InputError("The Annotations object has no queries.")
    if not (sources := list(unique_sources.values())):
        raise InputError("No annotation file was given.")
    texts = {
        source: _read_text(split_filter(source)[0])
        for source in sources
        if isinstance(source, Path)
    }
    length_files = {path: text for path, text in texts.items() if tabular.is_charades_lengths(text)}
    if len(length_files) == len(sources):
        raise InputError(
            f"{sources[0]} contains Charades' video lengths but no queries. "
            "Pass charades_sta_train.txt or charades_sta_test.txt as well."
        )
    parts = [
        _parse_file(source, texts[source], length_files) if isinstance(source, Path) else source
        for source in sources
        if isinstance(source, Annotations) or source not in length_files
    ]
    return parts[0] if len(parts) == 1 else _merge_annotations(parts)


def _parse_file(source: Path, text: str, length_files: dict[Path, str]) -> Annotations:
    path, field_filter = split_filter(source)
    is_charades = dataset_formats.is_charades(text)
    lengths = _read_charades_lengths(path, length_files) if is_charades else {}
    with _prefix_errors(path):
        format_name, raw_queries = _parse_queries(text, lengths)
        has_query_ids = all(raw_query.query_id for raw_query in raw_queries)
        if field_filter:
            raw_queries = filter_queries(raw_queries, *field_filter)
        queries, issues = validate_queries(raw_queries, path)
    if not queries:
        message = f"{path} has no usable query."
        if issues:
            message += f" The first was dropped at {issues[0].location}: {issues[0].detail}."
        raise InputError(message)
    split_filters = _list_split_filters(format_name, queries)
    file = AnnotationFile(path, format_name, len(queries), split_filters, has_query_ids)
    return Annotations(tuple(queries), tuple(issues), (file,))


def _list_split_filters(format_name: str, queries: list[Query]) -> tuple[str, ...]:
    """Return a FIELD=VALUE for each split of `queries`, or none if there is only one split."""
    filters = dict.fromkeys(
        f"{record_type.split_field}={value}"
        for record_type in RECORD_TYPES
        if record_type.format == format_name and record_type.split_field
        for query in queries
        for value in get_field_values(query, record_type.split_field)
    )
    return tuple(filters) if len(filters) > 1 else ()


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(
                f"{path} is over 1 GiB, too large for an annotation file. "
                "Check the path, or split the file."
            )
        return path.read_text(encoding="utf-8-sig")
    except IsADirectoryError:
        raise InputError(
            f"{path} is a directory. Pass the annotation files that it contains."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read the annotation file {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        if error.object.startswith(_WORKBOOK_SIGNATURES):
            raise InputError(
                f"{path} is a spreadsheet workbook or an archive. "
                "Save the sheet as 'CSV UTF-8', or unpack the archive, and pass that file."
            ) from None
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}: line {line} is not UTF-8 text. "
            "If it is an annotation file, save it as UTF-8 (in a spreadsheet: 'CSV UTF-8')."
        ) from None


def _read_charades_lengths(path: Path, length_files: dict[Path, str]) -> dict[str, float]:
    texts = length_files or {
        sibling: _read_text(sibling) for sibling in sorted(path.parent.glob("Charades_v1_*.csv"))
    }
    lengths: dict[str, float] = {}
    for source, text in texts.items():
        if tabular.is_charades_lengths(text):
            with _prefix_errors(source):
                lengths |= tabular.parse_charades_lengths(text)
    return lengths


def _parse_queries(text: str, charades_lengths: dict[str, float]) -> tuple[str, list[RawQuery]]:
    """Return the format's name and the file's queries."""
    if not text.strip():
        raise InputError("the file is empty.")
    if dataset_formats.is_charades(text):
        return "Charades-STA", list(dataset_formats.parse_charades(text, charades_lengths))
    if not text.lstrip().startswith(("{", "[")):
        return "CSV", tabular.parse_csv(text)
    records = list(dataset_formats.iter_json_records(text))
    first_record = records[0][1] if records else {}
    # User-defined rows may use a benchmark's keys for everything except the times.
    if not tabular.has_start_column(first_record) and (
        record_type := dataset_formats.detect_record_type(first_record)
    ):
        return record_type.format, [
            raw_query
            for record in records
            for raw_query in dataset_formats.parse_record(record_type, *record)
        ]
    return "JSON rows", tabular.parse_rows(records)


def _merge_annotations(parts: list[Annotations]) -> Annotations:
    query_ids = [query_id for part in parts for query_id in _collect_query_ids(part)]
    if len(set(query_ids)) < len(query_ids):
        prefixes = [part.files[0].path.stem if part.files else "annotations" for part in parts]
        if len(set(prefixes)) < len(prefixes):
            prefixes = [f"{prefix}{number}" for number, prefix in enumerate(prefixes, 1)]
        parts = list(map(_prefix_query_ids, parts, prefixes))
    return Annotations(
        tuple(query for part in parts for query in part.queries),
        tuple(issue for part in parts for issue in part.issues),
        tuple(file for part in parts for file in part.files),
    )


def _collect_query_ids(annotations: Annotations) -> set[str]:
    """Return the ids of valid and dropped queries, since predictions are keyed by both."""
    dropped_queries = [issue.dropped_query for issue in annotations.issues if issue.dropped_query]
    return {query.query_id for query in (*annotations.queries, *dropped_queries)}


def _prefix_query_ids(annotations: Annotations, prefix: str) -> Annotations:
    def add_prefix(query: Query) -> Query:
        return replace(query, query_id=f"{prefix}-{query.query_id}")

    issues = tuple(
        replace(issue, dropped_query=issue.dropped_query and add_prefix(issue.dropped_query))
        for issue in annotations.issues
    )
    return replace(annotations, queries=tuple(map(add_prefix, annotations.queries)), issues=issues)
