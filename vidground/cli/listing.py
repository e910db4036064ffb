"""Progress over, and abridged listing of, many videos or sentences."""

import sys
from collections.abc import Collection, Iterable, Sequence

from vidground.cli.console import print_stdout

_MAX_LISTED_LINES = 20


def track_progress(keys: Collection[str]) -> Iterable[str]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(keys, "Writing", console=console, transient=True, disable=not sys.stderr.isatty())


def print_list(title: str, lines: Sequence[str]) -> None:
    if lines:
        print_stdout(f"{title} ({len(lines):,}):")
    for line in lines[:_MAX_LISTED_LINES]:
        print_stdout(f"  {line}")
    if len(lines) > _MAX_LISTED_LINES:
        print_stdout(f"  and {len(lines) - _MAX_LISTED_LINES:,} more; --json lists them")
