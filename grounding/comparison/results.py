"""The result of `compare`, and its `--json` keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vidground.grounding.comparison.bootstrap import CONFIDENCE_PERCENT
from vidground.grounding.comparison.tables import RENDERERS, Cell, Table
from vidground.pipeline.errors import InputError


@dataclass(frozen=True)
class ScoreSummary:
    """One score of one row, in percent. `difference` is `mean` minus that of the first row.

    `standard_deviation` is None for a single source, and the intervals without resamples.
    """

    mean: float
    standard_deviation: float | None
    interval: tuple[float, float] | None
    difference: float
    difference_interval: tuple[float, float] | None


@dataclass(frozen=True)
class SourceScores:
    """The scores of one run or set of predictions. Only a run has `model` and `seed`."""

    path: Path | None
    model: str | None
    seed: int | None
    unanswered_count: int
    scores: dict[str, float]


@dataclass(frozen=True)
class ComparisonRow:
    name: str
    sources: list[SourceScores]
    scores: dict[str, ScoreSummary]


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. `metric_names` are the scores that tables show."""

    rows: list[ComparisonRow]
    metric_names: list[str]
    query_count: int
    video_count: int
    resample_count: int

    def format_table(self, table_format: str = "markdown", *, differences: bool = False) -> str:
        """Return a "markdown", "latex" or "csv" table.

        With `differences`, each row after the first has its difference from the first.
        """
        if table_format not in RENDERERS:
            raise InputError(
                f"There is no table format {table_format!r}. Choose from: {', '.join(RENDERERS)}."
            )
        cells = [
            [
                self._create_cell(row, name, differences and row is not self.rows[0])
                for name in self.metric_names
            ]
            for row in self.rows
        ]
        names, source_counts = [r.name for r in self.rows], [len(r.sources) for r in self.rows]
        return RENDERERS[table_format](Table(self.metric_names, names, source_counts, cells))

    def format_caption(self) -> str:
        parts = [f"Percentages over {self.query_count:,} queries in {self.video_count:,} videos."]
        if any(len(row.sources) > 1 for row in self.rows):
            parts.append("Several seeds give a mean and a sample standard deviation.")
        if self.resample_count:
            parts.append(
                f"Intervals are {CONFIDENCE_PERCENT}%, from {self.resample_count:,} bootstrap "
                "resamples of the videos."
            )
        return " ".join(parts)

    def to_json(self) -> dict[str, Any]:
        return {
            "queries": self.query_count,
            "videos": self.video_count,
            "resamples": self.resample_count,
            "confidence_percent": CONFIDENCE_PERCENT,
            "rows": [
                {
                    "name": row.name,
                    "scores": {key: _serialize_summary(item) for key, item in row.scores.items()},
                    "sources": list(map(_serialize_source, row.sources)),
                }
                for row in self.rows
            ],
        }

    def _create_cell(self, row: ComparisonRow, metric_name: str, is_difference: bool) -> Cell:
        summary = row.scores[metric_name]
        means = [other.scores[metric_name].mean for other in self.rows]
        is_best = min(means) < summary.mean == max(means)
        if is_difference:
            return Cell(summary.difference, None, summary.difference_interval, is_best, True)
        return Cell(summary.mean, summary.standard_deviation, summary.interval, is_best)


def _serialize_summary(summary: ScoreSummary) -> dict[str, Any]:
    return {
        "mean": summary.mean,
        "std": summary.standard_deviation,
        "interval": summary.interval,
        "difference": summary.difference,
        "difference_interval": summary.difference_interval,
    }


def _serialize_source(source: SourceScores) -> dict[str, Any]:
    return {
        "path": source.path and str(source.path),
        "model": source.model,
        "seed": source.seed,
        "queries_without_prediction": source.unanswered_count,
        "scores": source.scores,
    }
