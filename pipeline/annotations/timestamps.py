"""Parsing of times in seconds or clock notation, with locale-specific separators."""

import math
import re
import sys
import unicodedata
from collections.abc import Iterable
from typing import Literal

from vidground.pipeline.errors import InputError

DecimalMark = Literal[".", ","]

_CLOCK_TIME = re.compile(r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,6}):([0-5]\d(?:[.,]\d+)?)")
_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?")
_GROUPED_NUMBER = re.compile(
    r"[1-9]\d{0,2}(?P<group>[.,'’\s])\d{3}(?:(?!(?P=group))(?P<mark>[.,])\d+)?"  # noqa: RUF001
)
_UNIT_SUFFIX = re.compile(r"(?<=\d)\s?(?:s|secs?|seconds?)$", re.IGNORECASE)


def parse_time(value: object, *, decimal_mark: DecimalMark | None = None) -> float:
    """Return the seconds in 96.5, "96.5", "96,5", "1:36.5" (minutes and seconds) or "00:01:36.5".

    `decimal_mark` is the separator used by the file, which determines whether "1,234" is a
    thousand seconds or one. It applies only to text: an int or float is always seconds.

    Raises:
        InputError: the value is not a finite time, or is ambiguous.
    """
    if isinstance(value, int | float) and not isinstance(value, bool):
        if not abs(value) <= sys.float_info.max:  # also true of NaN
            raise _create_invalid_time_error(value)
        return float(value)
    text = _normalize_text(value)
    if clock := _CLOCK_TIME.fullmatch(text):
        hours, minutes, seconds_text = clock.groups()
        whole_seconds, _, fraction = seconds_text.replace(",", ".").partition(".")
        # Joined as text, so that "1:36.1" parses to exactly the same float as "96.1".
        return float(
            f"{int(hours or 0) * 3600 + int(minutes) * 60 + int(whole_seconds)}.{fraction}"
        )
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        separator = grouped["group"]
        if separator == "," and not grouped["mark"] and decimal_mark is None:
            raise InputError(
                f"{value!r} is ambiguous: "
                f"write {text.replace(',', '')} or {text.replace(',', '.')}."
            )
        if grouped["mark"] or separator != (decimal_mark or "."):
            text = text.replace(separator, "")
    if _NUMBER.fullmatch(text) and math.isfinite(seconds := float(text.replace(",", "."))):
        return seconds
    raise _create_invalid_time_error(value)


def _create_invalid_time_error(value: object) -> InputError:
    return InputError(
        f"{value!r:.60} is not a time. "
        "Write seconds (96.5), minutes and seconds (1:36) or 00:01:36."
    )


def detect_decimal_marks(values: Iterable[object]) -> set[DecimalMark]:
    """Return the unambiguous decimal marks in `values`: "1,5" has one, "1,500" none."""
    marks: set[DecimalMark] = set()
    for value in values:
        if not isinstance(value, str):
            continue
        text = _normalize_text(value)
        if grouped := _GROUPED_NUMBER.fullmatch(text):
            text = grouped["mark"] or ""
        elif not _NUMBER.fullmatch(text):
            continue
        if "." in text:
            marks.add(".")
        if "," in text:
            marks.add(",")
    return marks


def _normalize_text(value: object) -> str:
    """Return the value's text without its unit, and with full-width digits converted to ASCII."""
    return _UNIT_SUFFIX.sub("", unicodedata.normalize("NFKC", str(value)).strip())
