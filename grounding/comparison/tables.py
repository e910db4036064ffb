"""Markdown, LaTeX and CSV tables, in which a row's name is never interpreted as markup."""

import html
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vidground.grounding.evaluation.csv_format import format_csv

_HEADER = ("Name", "Seeds")
# An underscore inside a word is not emphasis.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # Braces prevent ligatures, and \\ from reading [ or * as its argument.
    | {character: f"{{{character}}}" for character in "[*!?"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


@dataclass(frozen=True)
class Cell:
    value: float
    standard_deviation: float | None
    interval: tuple[float, float] | None
    is_best: bool
    is_difference: bool = False

    def format_value(self, plus_minus: str) -> str:
        text = f"{self.value:+z.2f}" if self.is_difference else f"{self.value:.2f}"
        if self.standard_deviation is None:
            return text
        return f"{text} {plus_minus} {self.standard_deviation:.2f}"

    def format_interval(self) -> str:
        return "[{:z.2f}, {:z.2f}]".format(*self.interval) if self.interval else ""


@dataclass(frozen=True)
class Table:
    """`cells` has a list for each of `row_names`, with a cell for each of `metric_names`."""

    metric_names: Sequence[str]
    row_names: Sequence[str]
    source_counts: Sequence[int]
    cells: Sequence[Sequence[Cell]]

    def list_rows(self) -> list[tuple[str, int, Sequence[Cell]]]:
        return list(zip(self.row_names, self.source_counts, self.cells, strict=True))


def render_markdown(table: Table) -> str:
    def format_cell(cell: Cell) -> str:
        value = cell.format_value("\N{PLUS-MINUS SIGN}")
        return f"{f'**{value}**' if cell.is_best else value} {cell.format_interval()}".strip()

    header, *rows = _pad_columns(
        [
            [*_HEADER, *table.metric_names],
            *(
                [_escape_markdown(name), str(count), *map(format_cell, cells)]
                for name, count, cells in table.list_rows()
            ),
        ]
    )
    separator = ["-" * len(cell) for cell in header]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, separator, *rows])


def render_latex(table: Table) -> str:
    """A booktabs `tabular`. Intervals have their own line, which halves a column's width."""

    def format_value(cell: Cell) -> str:
        value = cell.format_value(r"$\pm$").replace("-", "$-$")
        return rf"\textbf{{{value}}}" if cell.is_best else value

    rows = [[*_HEADER, *map(_escape_latex, table.metric_names)]]
    for name, count, cells in table.list_rows():
        rows.append([_escape_latex(name), str(count), *map(format_value, cells)])
        if cells[0].interval:
            rows.append(["", "", *(rf"{{\scriptsize ${c.format_interval()}$}}" for c in cells)])
    header, *lines = (" & ".join(row) + r" \\" for row in _pad_columns(rows))
    column_types = "l" + "c" * (len(rows[0]) - 1)
    body = "\n".join([r"\toprule", header, r"\midrule", *lines, r"\bottomrule"])
    return f"\\begin{{tabular}}{{{column_types}}}\n{body}\n\\end{{tabular}}\n"


def render_csv(table: Table) -> str:
    def list_numbers(cell: Cell) -> list[float | None]:
        return [cell.value, cell.standard_deviation, *(cell.interval or (None, None))]

    suffixes = ("", "_std", "_low", "_high")
    rows: list[Sequence[object]] = [
        ["name", "seeds", *(name + suffix for name in table.metric_names for suffix in suffixes)]
    ]
    rows += [
        [name, count, *(number for cell in cells for number in list_numbers(cell))]
        for name, count, cells in table.list_rows()
    ]
    return format_csv(rows)


RENDERERS: dict[str, Callable[[Table], str]] = {
    "markdown": render_markdown,
    "latex": render_latex,
    "csv": render_csv,
}


def _escape_markdown(text: str) -> str:
    return html.escape(_MARKDOWN_SYNTAX.sub(r"\\\g<0>", text), quote=False)


def _escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX_ESCAPES))


def _pad_columns(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [list(map(str.ljust, row, widths)) for row in rows]
