"""Console output. Results go to stdout and everything else to stderr, never parsed as markup."""

import io
import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def configure_streams() -> None:
    """Escape characters that the locale cannot encode, instead of raising UnicodeEncodeError."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def escape_control_characters(text: object) -> str:
    """Escape terminal control characters, which file names and sentences can contain."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def print_stdout(text: object = "") -> None:
    print(escape_control_characters(text), flush=True)


def print_stderr(text: object) -> None:
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns without truncation or wrapping, so that ids can be copied."""
    from rich.cells import cell_len, set_cell_size

    lines = [[escape_control_characters(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print_stdout("  ".join(map(set_cell_size, line, widths)).rstrip())
