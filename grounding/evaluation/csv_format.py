"""CSV whose text cells a spreadsheet does not evaluate as formulas."""

import csv
import io
import re
from collections.abc import Iterable

_FORMULA_START = re.compile(r"[\t\r\n]|\s*[=+\-@]")


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return CSV text. A string that starts like a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_escape_cell, row) for row in rows)
    return buffer.getvalue()


def _escape_cell(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell
