"""Detection and parsing of the published benchmark annotations, in JSON and text."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from vidground.pipeline.annotations.dataset_records import RECORD_TYPES, DatasetRecord
from vidground.pipeline.annotations.json_stream import iter_json_values
from vidground.pipeline.annotations.records import RawQuery
from vidground.pipeline.annotations.timestamps import parse_time
from vidground.pipeline.errors import InputError

_CHARADES_LINE = re.compile(r"\s*([^\s,;{\[]+)\s+(\S+)\s+([^\s#]+)\s*##(.*)")


def iter_json_records(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (location, object) from JSON Lines, an array or an object keyed by id."""
    for line, value in iter_json_values(text):
        for location, record in _split_document(f"line {line}", value):
            if not isinstance(record, dict):
                raise InputError(f"{location}: expected a JSON object but found {record!r:.60}.")
            yield location, record


def _split_document(location: str, document: Any) -> list[tuple[str, Any]]:
    """Return the location and value of each record in `document`."""

    def has_nested_key(key: str) -> bool:
        return any(isinstance(item, dict) and key in item for item in document.values())

    match document:
        case list(items) | {"videos": [{"clips": _}, *_] as items}:  # the latter is Ego4D
            return [(f"item {number}", item) for number, item in enumerate(items, 1)]
        case {"database": dict(videos)}:  # YouCook2
            return _split_keyed_records(videos, "video")
        case dict() if has_nested_key("sentences"):  # ActivityNet Captions and TACoS
            return _split_keyed_records(document, "video")
        case dict() if has_nested_key("ext_timestamps"):  # MAD
            return _split_keyed_records(document, "query")
    return [(location, document)]


def _split_keyed_records(records: dict[str, Any], key_type: str) -> list[tuple[str, Any]]:
    """Add each key to its record, as "video_id" or "query_id" according to `key_type`."""
    return [
        (f"{key_type} {key!r}", item | {f"{key_type}_id": key} if isinstance(item, dict) else item)
        for key, item in records.items()
    ]


def detect_record_type(record: dict[str, Any]) -> type[DatasetRecord] | None:
    """Return the dataset format that `record` matches, if any."""
    return next(
        (record_type for record_type in RECORD_TYPES if record_type.required_keys <= record.keys()),
        None,
    )


def parse_record(
    record_type: type[DatasetRecord], location: str, record: dict[str, Any]
) -> Iterator[RawQuery]:
    """Yield the queries of one JSON object, or raise InputError naming the invalid field."""
    try:
        return record_type.model_validate(record).iter_queries(location)
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        reasons = {"missing": f"it is missing, and {record_type.format} annotations need it."}
        if first_error["type"] == "value_error":
            reasons["value_error"] = str(first_error["ctx"]["error"])
        reason = reasons.get(
            first_error["type"], f"{first_error['msg']}, but it is {first_error['input']!r:.60}."
        )
        raise InputError(f"{location}, field {field!r}: {reason}") from None


def is_charades(text: str) -> bool:
    """Return whether the first line is in Charades-STA format."""
    return bool(_CHARADES_LINE.match(text.lstrip().partition("\n")[0]))


def parse_charades(text: str, durations_seconds: dict[str, float]) -> Iterator[RawQuery]:
    """Yield the queries of lines such as "3MSZA 24.3 30.4##person turn a light on."."""
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        if not (match := _CHARADES_LINE.fullmatch(line)):
            raise InputError(
                f"line {number}: expected 'VIDEO START END##SENTENCE' but found {line!r:.80}."
            )
        video_id, start, end, sentence = match.groups()
        try:
            span = (parse_time(start), parse_time(end))
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
        yield RawQuery(
            f"line {number}", video_id, sentence, (span,), durations_seconds.get(video_id)
        )
