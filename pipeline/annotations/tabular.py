"""User-defined CSV or JSON rows of video, start, end and sentence, and Charades' length CSV."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from vidground.pipeline.annotations.records import RawQuery
from vidground.pipeline.annotations.timestamps import DecimalMark, detect_decimal_marks, parse_time
from vidground.pipeline.errors import InputError

Row = tuple[str, Mapping[str, object]]
"""A row's location in the file, and its cells by column name."""

_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_LINES = 30
_MAX_HEADER_SEARCH_CHARACTERS = 8192
_SPAN_LENGTH_TOLERANCE_SECONDS = 1.0  # lengths are rounded in either direction, or truncated
_VIDEO_END_TOLERANCE_SECONDS = 0.5
_TIME_ROLES = ("start", "end", "duration")
_HOUR_CLOCK_TIME = re.compile(r"(\d{1,4}):(\d\d?):(\d\d)([.,]\d+)?")
_TIME_UNIT = r"(time|timestamp)?(in)?(s|secs?|seconds|(hh?)?mm?ss)?"
# Matched against a column name's lower-case letters and digits. A role's first pattern wins.
_ROLE_PATTERNS = {
    "video": ("video|videoid", "vid|(video)?(file(name)?|path)|videoname|clip(id)?|youtubeid"),
    "start": ("start", f"(start|begin){_TIME_UNIT}|startime|from|t(ime)?start"),
    "end": ("end", f"(end|stop){_TIME_UNIT}|to|t(ime)?end"),
    "sentence": ("sentence", "query|caption|text|description"),
    "duration": (f"video(duration|length){_TIME_UNIT}", f"duration{_TIME_UNIT}"),
    "query_id": ("queryid", "qid|queryidx"),
}
_TIME_COLUMN = re.compile(r"start|begin|^end|stop|time|span|segment|window|moment|^t\d$")
_UNITS_CELL = re.compile(r"[\[(]?(-?|s|secs?|seconds|(hh:)?mm:ss)[\])]?")
_COLUMN_HINT = "Name the columns video, start, end and sentence."


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _find_role_columns(role: str, names: Sequence[str]) -> list[str]:
    ranked = (
        [name for name in names if re.fullmatch(pattern, _normalize_name(name))]
        for pattern in _ROLE_PATTERNS[role]
    )
    return next(filter(None, ranked), [])


@lru_cache(maxsize=64)
def _resolve_columns(names: tuple[str, ...]) -> dict[str, str]:
    """Return {role: column name}."""
    columns = {}
    for role in _ROLE_PATTERNS:
        matches = _find_role_columns(role, names)
        if len(matches) > 1:
            raise InputError(
                f"the columns {matches[0]!r} and {matches[1]!r} could both be the {role}. "
                "Rename one."
            )
        if matches:
            columns[role] = matches[0]
    # A table without times has unlabelled queries, unless a column name suggests times.
    has_times = columns.keys() & {"start", "end"} or any(
        _TIME_COLUMN.search(_normalize_name(name)) for name in names
    )
    for role in ("video", "start", "end", "sentence") if has_times else ("video", "sentence"):
        if role not in columns:
            raise InputError(
                f"there is no {role!r} column among {list(names)!r:.200}. {_COLUMN_HINT}"
            )
    return columns


def has_start_column(names: Iterable[str]) -> bool:
    return bool(_find_role_columns("start", list(names)))


def _iter_csv_lines(text: str, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and stripped cells of each non-empty row."""
    # Strict, because a stray quote would otherwise merge the following rows into one sentence.
    lines = (line.rstrip(" \n") + "\n" for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    location = "line 1"
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield location, cells
            location = f"line {reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(
            f"{location}: broken quotes ({error}). "
            'Put the whole cell in quotes and double any inside it: "a ""b"" c".'
        ) from None


def _find_header(text: str) -> tuple[int, str, list[str]] | None:
    """Return the header's line number, the delimiter and the column names."""
    for line_number, line in enumerate(
        text[:_MAX_HEADER_SEARCH_CHARACTERS].split("\n")[:_MAX_HEADER_SEARCH_LINES], 1
    ):
        for delimiter in _DELIMITERS:
            names = [name.strip().strip('"') for name in line.split(delimiter)]
            if (
                _is_lengths_header(names)
                or sum(bool(_find_role_columns(role, names)) for role in _ROLE_PATTERNS) >= 2
            ):
                return line_number, delimiter, names
    return None


def _is_lengths_header(names: Iterable[str]) -> bool:
    return {"id", "length", "actions"} <= set(map(_normalize_name, names))


def is_charades_lengths(text: str) -> bool:
    """Return whether `text` is a Charades_v1_*.csv, which has Charades-STA's durations."""
    header = _find_header(text)
    return header is not None and _is_lengths_header(header[2])


def _parse_csv_rows(text: str) -> tuple[list[Row], str]:
    """Return the rows under the header, and the delimiter."""
    if not (header := _find_header(text)):
        first_line = text.lstrip().partition("\n")[0]
        raise InputError(
            f"unknown annotation format: it starts with {first_line!r:.80}. "
            "A CSV needs a header line: video,start,end,sentence"
        )
    line_number, delimiter, _ = header
    lines = _iter_csv_lines(
        "\n" * (line_number - 1) + text.split("\n", line_number - 1)[-1], delimiter
    )
    header_location, names = next(lines)
    if duplicate_names := [name for name in names if name and names.count(name) > 1]:
        raise InputError(
            f"{header_location}: two columns are named {duplicate_names[0]!r}. Rename one."
        )
    column_count = max(index for index, name in enumerate(names, 1) if name)
    if not _is_lengths_header(names):
        _get_cells_by_role(
            header_location, dict.fromkeys(names)
        )  # report header errors at that line
    rows: list[Row] = []
    for location, cells in lines:
        if cells == names or (
            cells[0].startswith("# ") and not any(cells[1:])
        ):  # headers of concatenated files, and comments
            continue
        if not rows and all(_UNITS_CELL.fullmatch(cell) for cell in cells):
            continue
        if any(cells[column_count:]):
            raise InputError(
                f"{location}: {len(cells)} cells under {column_count} column names. "
                f"Put quotes around any sentence or number that contains a {delimiter!r}."
            )
        rows.append(
            (
                location,
                dict(
                    itertools.zip_longest(names[:column_count], cells[:column_count], fillvalue="")
                ),
            )
        )
    return rows, delimiter


def _infer_decimal_mark(times: Iterable[object], delimiter: str) -> DecimalMark | None:
    marks = detect_decimal_marks(times)
    if not marks and delimiter == ";" and any("," in str(time) for time in times):
        return ","  # spreadsheets switch to semicolons exactly where the comma is the decimal mark
    return marks.pop() if len(marks) == 1 else None


def parse_charades_lengths(text: str) -> dict[str, float]:
    """Return {video id: seconds} from a Charades_v1_*.csv."""
    rows, delimiter = _parse_csv_rows(text)
    rows = [
        (location, {_normalize_name(name): cell for name, cell in cells.items()})
        for location, cells in rows
    ]
    decimal_mark = _infer_decimal_mark([cells["length"] for _, cells in rows], delimiter)
    return {
        str(cells["id"]): _parse_time_cell(location, "length", cells["length"], decimal_mark)
        for location, cells in rows
    }


def parse_csv(text: str) -> list[RawQuery]:
    """Return the queries of a user's CSV."""
    return parse_rows(*_parse_csv_rows(text))


def parse_rows(rows: Sequence[Row], delimiter: str = "") -> list[RawQuery]:
    """Return the queries of a user's rows, whether from CSV or JSON."""
    rows_by_role = [(location, _get_cells_by_role(location, cells)) for location, cells in rows]
    times = [cells[role] for _, cells in rows_by_role for role in _TIME_ROLES if role in cells]
    _validate_clock_times(rows_by_role)
    decimal_mark = _infer_decimal_mark(times, delimiter)
    return _propagate_video_durations(
        [
            _parse_row(location, cells_by_role, decimal_mark, _get_other_cells(cells))
            for (location, cells_by_role), (_, cells) in zip(rows_by_role, rows, strict=True)
        ]
    )


def _get_cells_by_role(location: str, cells: Mapping[str, object]) -> dict[str, object]:
    """Return the row's non-empty cells by role, as text except for times that are JSON numbers."""
    try:
        columns = _resolve_columns(tuple(cells))
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
    cells_by_role: dict[str, object] = {}
    for role, name in columns.items():
        cell = cells[name]
        if isinstance(cell, list | dict | bool):
            raise InputError(
                f"{location}: the {role} is {cell!r:.60}. "
                f"Give each row one {role}, as text or a number."
            )
        if cell is not None and (text := str(cell).strip()):
            is_numeric_time = role in _TIME_ROLES and not isinstance(cell, str)
            cells_by_role[role] = cell if is_numeric_time else text
    return cells_by_role


def _get_other_cells(cells: Mapping[str, object]) -> dict[str, object]:
    role_names = _resolve_columns(tuple(cells)).values()
    return {name: cell for name, cell in cells.items() if name and name not in role_names}


def _parse_time_cell(
    location: str, column: str, value: object, decimal_mark: DecimalMark | None
) -> float:
    try:
        return parse_time(value, decimal_mark=decimal_mark)
    except InputError as error:
        raise InputError(f"{location}, {column}: {error}") from None


def _parse_row(
    location: str,
    cells: Mapping[str, object],
    decimal_mark: DecimalMark | None,
    fields: Mapping[str, object],
) -> RawQuery:
    if "video" not in cells:
        raise InputError(f"{location}: the video is blank. Name it on every row.")
    if cells["video"] == "#NAME?":
        raise InputError(
            f"{location}: the video is '#NAME?', which a spreadsheet writes over an id that starts "
            "with a dash. Format the column as text and enter the id again."
        )
    seconds = {
        role: _parse_time_cell(location, role, cells[role], decimal_mark)
        for role in _TIME_ROLES
        if role in cells
    }
    if ("start" in seconds) != ("end" in seconds):
        blank_role = "end" if "start" in seconds else "start"
        raise InputError(
            f"{location}: the {blank_role} is blank. "
            "Give both times, or neither for an unlabelled query."
        )
    spans = ((seconds["start"], seconds["end"]),) if "start" in seconds else ()
    return RawQuery(
        location,
        str(cells["video"]),
        str(cells.get("sentence", "")),
        spans,
        seconds.get("duration"),
        str(cells["query_id"]) if "query_id" in cells else None,
        fields,
    )


def _validate_clock_times(rows: Sequence[Row]) -> None:
    """Reject mm:ss times that a spreadsheet saved as hh:mm:00, such as 0:04 as 00:04:00.

    One real hh:mm:ss time in 60 is a whole minute, so a majority of them is ambiguous, unless one
    is written as hh:mm:00.0. Excel converts only times from 24:00 up, which are always ambiguous.
    """
    locations_by_time = {
        str(cells[role]): location
        for location, cells in reversed(rows)
        for role in _TIME_ROLES
        if role in cells
    }
    clock_times = [
        match
        for time in locations_by_time
        if (match := _HOUR_CLOCK_TIME.fullmatch(time)) and re.search("[1-9]", time)
    ]
    whole_minutes = [match for match in clock_times if match[3] == "00" and not match[4]]
    if not whole_minutes:
        return
    latest = max(whole_minutes, key=lambda match: (int(match[1]), int(match[2])))
    is_confirmed = any(re.search(r":00[.,]0$", match[0]) for match in clock_times)
    if int(latest[1]) >= 24 or (2 * len(whole_minutes) > len(clock_times) and not is_confirmed):
        time = latest[0]
        raise InputError(
            f"{locations_by_time[time]}: {time!r} is ambiguous, since a spreadsheet saves "
            f"the minutes and seconds {time[:-3]} that way. Write the times in seconds, "
            f"or this one as {time}.0 if they do mean hours, minutes and seconds."
        )


def _has_span_lengths(raw_queries: list[RawQuery]) -> bool:
    """Return whether more rows' durations fit their span's length than their video's."""
    span_length_count = video_duration_count = 0
    for raw_query in raw_queries:
        if (duration := raw_query.duration_seconds) is not None:
            for start, end in raw_query.spans_seconds:
                span_length_count += abs(end - start - duration) <= _SPAN_LENGTH_TOLERANCE_SECONDS
                video_duration_count += end <= duration + _VIDEO_END_TOLERANCE_SECONDS
    return span_length_count > video_duration_count


def _propagate_video_durations(raw_queries: list[RawQuery]) -> list[RawQuery]:
    """Set each row's video duration, unless the duration column contains span lengths."""
    if _has_span_lengths(raw_queries):
        return [replace(raw_query, duration_seconds=None) for raw_query in raw_queries]
    durations: dict[str, float] = {}
    for raw_query in raw_queries:
        if raw_query.duration_seconds is None:
            continue
        if (
            first_duration := durations.setdefault(raw_query.video_id, raw_query.duration_seconds)
        ) != raw_query.duration_seconds:
            raise InputError(
                f"{raw_query.location}: {raw_query.video_id!r} lasts "
                f"{raw_query.duration_seconds:g} s here and {first_duration:g} s on an earlier "
                "row. Put the whole video's duration in that column, or remove the column."
            )
    return [
        replace(raw_query, duration_seconds=durations.get(raw_query.video_id))
        for raw_query in raw_queries
    ]
