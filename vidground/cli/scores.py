"""Tables of grounding scores."""

from collections.abc import Mapping, Sequence
from typing import Any

from vidground.cli.console import print_stdout, print_table


def format_query_count(count: int) -> str:
    return f"{count} {'query' if count == 1 else 'queries'}"


def format_percentages(scores: Mapping[str, Any], metric_names: list[str]) -> list[str]:
    return ["-" if scores.get(key) is None else f"{scores[key]:.2f}" for key in metric_names]


def print_scores(
    name: str, scores: Mapping[str, Any], fixed_span: Mapping[str, Any], query_count: int
) -> None:
    metric_names = [key for key in scores if key.startswith(("R1@", "R5@", "mIoU"))]
    rows = [
        [name, *format_percentages(scores, metric_names)],
        ["fixed span", *format_percentages(fixed_span, metric_names)],
    ]
    print_table([format_query_count(query_count), *metric_names], rows)
    start, end, unit = fixed_span["start"], fixed_span["end"], fixed_span["unit"]
    print_stdout(
        f"The fixed span, {start:.3g} to {end:.3g} ({unit}), ignores both video and sentence."
    )


def print_breakdown(name: str, groups: Sequence[Mapping[str, Any]]) -> None:
    metric_names = [key for key in groups[0] if key.startswith(("R", "mIoU")) or key == "mAP"]
    rows = [
        [group["group"] or "(blank)", group["queries"], *format_percentages(group, metric_names)]
        for group in groups
    ]
    print_stdout()
    print_table([name, "queries", *metric_names], rows)
