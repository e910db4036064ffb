"""Plots of a run's 2D temporal maps and the ground truth, as in the DPTMO paper's Figure 7."""

import io
import os
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vidground.grounding.evaluation.metrics import Float64Array, compute_iou
from vidground.grounding.evaluation.outputs import OutputType
from vidground.pipeline.errors import InputError

Span = tuple[float, float]

FORMATS = ("png", "pdf", "svg")
# Stored in each figure's metadata, which all three formats leave uncompressed.
FIGURE_CREATOR = "vidground-score-maps"
FIGURE_OUTPUT = OutputType("vidground search --plot", lambda data: FIGURE_CREATOR.encode() in data)
TITLES = {"agnostic": "Query-agnostic", "conditioned": "Query-conditioned", "joint": "Joint"}
GROUND_TRUTH_MARKER = {
    "marker": "o",
    "s": 150,
    "facecolors": "none",
    "edgecolors": "#00b866",
    "lw": 2,
}
PREDICTION_MARKER = {"marker": "x", "s": 55, "color": "#1e6bff", "lw": 2}


@dataclass(frozen=True)
class ScoreMaps:
    """In each map (N, N), cell (i, j) spans i / N to (j + 1) / N of the video, or is NaN."""

    video_id: str
    sentence: str
    duration_seconds: float
    maps: dict[str, Float64Array]
    predicted_seconds: Span
    true_seconds: Sequence[Span] = ()

    def get_panels(self) -> dict[str, Float64Array]:
        """Return the maps by title, preceded by the ground-truth IoU map if there is one."""
        panels = {title: self.maps[name] for name, title in TITLES.items() if name in self.maps}
        if not self.true_seconds:
            return panels
        joint = self.maps["joint"]
        edges = np.linspace(0, self.duration_seconds, len(joint) + 1)
        cells = np.stack(np.meshgrid(edges[:-1], edges[1:], indexing="ij"), axis=-1)
        ious = compute_iou(cells[:, :, None], self.true_seconds).max(axis=-1)
        return {"Ground truth (IoU)": np.where(np.isnan(joint), np.nan, ious), **panels}

    def render_figure(self, file_format: str = "png") -> bytes:
        from matplotlib.figure import Figure

        panels, duration = self.get_panels(), self.duration_seconds
        figure = Figure(figsize=(3.5 * len(panels), 3.5), layout="compressed")
        # Offset a span by half a cell, so that its marker is at the center of its cell.
        half_cell = np.array([1, -1]) * duration / len(self.maps["joint"]) / 2
        markers = [(span, "true", GROUND_TRUTH_MARKER) for span in self.true_seconds]
        markers.append((self.predicted_seconds, "predicted", PREDICTION_MARKER))
        all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
            image = axes.imshow(values, "OrRd", extent=(0, duration, duration, 0), vmin=0)
            figure.colorbar(image)
            axes.set(title=title, xlabel="end (s)", ylabel="start (s)", facecolor="#eceef2")
            for span, name, style in markers:
                start, end = np.clip(span + half_cell, 0, duration)
                label = f"{name}: {span[0]:.1f} to {span[1]:.1f} s"
                axes.scatter(end, start, label=label, clip_on=False, **style)
        all_axes[0].legend(loc="lower left", fontsize="small")
        heading = textwrap.shorten(f"{self.video_id}: {self.sentence}", 80 * len(panels))
        printable = "".join(c if c.isprintable() else "?" for c in heading)
        figure.suptitle(textwrap.fill(printable, 36 * len(panels)), parse_math=False)
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(
                buffer, format=file_format, dpi=130, metadata={"Creator": FIGURE_CREATOR}
            )
        return buffer.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a png, pdf or svg. An existing file is replaced only if it is such a figure."""
        FIGURE_OUTPUT.write_file(path, self.render_figure(get_figure_format(Path(path))))


def get_figure_format(path: Path) -> str:
    if (file_format := path.suffix.lower().removeprefix(".")) not in FORMATS:
        raise InputError(f"Cannot save a figure as {path}. Use the suffix .png, .pdf or .svg.")
    return file_format
