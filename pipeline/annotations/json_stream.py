"""Strict reading of JSON and JSON Lines, and the JSON form of query ids."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from vidground.pipeline.errors import InputError

_NON_WHITESPACE = re.compile(r"\S")
_MAX_INTEGER_DIGITS = 640  # the lowest limit that Python's int() can be configured to
# Canonical integers of at most 15 digits, which readers that use float64 preserve exactly.
_INTEGER_ID = re.compile(r"0|[1-9][0-9]{0,14}")


def iter_json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each document's first line number and value: one for JSON, many for JSON Lines.

    12.0 is parsed as the integer 12, because pandas writes integer ids that way.

    Raises:
        InputError: the JSON is invalid, is nested too deeply or has a duplicate key. The message
            starts in lower case and omits the file name, for the caller to prefix.
    """
    decoder = json.JSONDecoder(
        object_pairs_hook=_create_object, parse_float=_parse_float, parse_int=_parse_integer
    )
    line_number, start_offset, end_offset = 1, 0, 0
    while match := _NON_WHITESPACE.search(text, end_offset):
        line_number += text.count("\n", start_offset, match.start())
        start_offset = match.start()
        try:
            value, end_offset = decoder.raw_decode(text, start_offset)
        except json.JSONDecodeError as error:
            raise InputError(
                f"line {error.lineno}, column {error.colno}: invalid JSON ({error.msg})."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"the JSON that starts on line {line_number} cannot be used: {error}."
            ) from None
        yield line_number, value


def encode_query_id(query_id: str) -> int | str:
    """Return the `qid` to write: an integer if that is lossless, as Moment-DETR expects."""
    return int(query_id) if _INTEGER_ID.fullmatch(query_id) else query_id


def _parse_float(text: str) -> float:
    return _parse_integer(text[:-2]) if text.endswith(".0") else float(text)


def _parse_integer(text: str) -> int:
    if len(text) > _MAX_INTEGER_DIGITS:
        raise ValueError(f"the number {text:.10}... has {len(text):,} digits")
    return int(text)


def _create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Reject a duplicate key, since keeping only its last value would silently drop data."""
    json_object = dict(pairs)
    if len(json_object) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"one object has the key {key!r} twice. Merge the two entries")
    return json_object
