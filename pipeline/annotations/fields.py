"""The other keys or columns of annotation files, and the selection of queries by their values."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from vidground.pipeline.annotations.records import Query, RawQuery
from vidground.pipeline.errors import InputError

_FILTERED_PATH = re.compile(r"(.+?):([^:=/]+)=(.+)")
_SCALAR_TYPES = (str, int, float, bool)


def get_field_values(query: Query | RawQuery, name: str) -> list[str]:
    """Return the field's distinct values as text: several for a list, none if blank or nested."""
    value = query.fields.get(name)
    items = value if isinstance(value, list) else (value,)
    texts = (_normalize_value(item) for item in items if isinstance(item, _SCALAR_TYPES))
    return list(dict.fromkeys(filter(None, texts)))


def list_field_names(queries: Sequence[Query] | Sequence[RawQuery]) -> list[str]:
    """Return the names of the fields that have a value in any of `queries`."""
    names = dict.fromkeys(name for query in queries for name in query.fields)
    return [name for name in names if any(get_field_values(query, name) for query in queries)]


def find_field_name(requested_name: str, names: Iterable[str]) -> str | None:
    """Return the name that equals `requested_name`, or else the first that does except for case."""
    key = _normalize_value(requested_name).casefold()
    matches = [name for name in names if _normalize_value(name).casefold() == key]
    return requested_name if requested_name in matches else next(iter(matches), None)


def split_filter(source: Path) -> tuple[Path, tuple[str, str] | None]:
    """Split "FILE:FIELD=VALUE" into the path and (FIELD, VALUE), unless a file has that name."""
    if (match := _FILTERED_PATH.fullmatch(str(source))) and not os.path.lexists(source):
        return Path(match[1]), (match[2], match[3])
    return source, None


def filter_queries(raw_queries: Sequence[RawQuery], field_name: str, value: str) -> list[RawQuery]:
    """Return the queries whose field has `value` in any case, with their ids in the whole file."""
    names = list_field_names(raw_queries)
    if (name := find_field_name(field_name, names)) is None:
        raise InputError(f"there is no field {field_name!r} among {names!r:.300}.")
    key = _normalize_value(value).casefold()
    selected_queries = [
        replace(query, query_id=query.query_id or str(position))
        for position, query in enumerate(raw_queries, 1)
        if key in map(str.casefold, get_field_values(query, name))
    ]
    if not selected_queries:
        values = dict.fromkeys(v for query in raw_queries for v in get_field_values(query, name))
        raise InputError(f"no query has {name}={value}. Its values are {list(values)!r:.300}.")
    return selected_queries


def _normalize_value(value: object) -> str:
    return unicodedata.normalize("NFC", " ".join(str(value).split()))
